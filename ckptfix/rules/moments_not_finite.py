"""The optimizer's state holds NaN or infinity.

The next step would pass a NaN on to the weights, and an infinite second moment freezes its weight. If the weights are
still finite, a warm start saves them.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Safety, Severity
from ckptfix.formats import values
from ckptfix.identity import moments
from ckptfix.rules import fixes
from ckptfix.target import Resume
from ckptfix.wording import count, listed

CODE = "moments-not-finite"


def check(resume: Resume) -> Iterator[Finding]:
    for saved, wanted in fixes.named_optimizers(resume) if resume.reads_values else ():
        if bad := [
            name for name, state in saved.state.items() if not all(map(values.is_finite, moments.tensors(state)))
        ]:
            message = f"there is NaN or infinity in {count(len(bad), 'optimizer state')}"
            fix = fixes.warm_start(resume, wanted, Safety.LOSSY)
            yield Finding(CODE, Severity.ERROR, message, wanted.file, fix, listed(bad, 1), is_silent=True)
