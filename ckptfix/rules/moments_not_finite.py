"""The optimizer's state holds NaN or infinity.

The next step would pass a NaN on to the weights, and an infinite second moment freezes its weight. If the weights are
still finite, a warm start saves them.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Safety, Severity
from ckptfix.formats import values
from ckptfix.formats.tensor import tensors_in
from ckptfix.rules import not_finite, state_fixes
from ckptfix.target import Resume
from ckptfix.wording import count

CODE = "moments-not-finite"


def check(resume: Resume) -> Iterator[Finding]:
    for saved, wanted in state_fixes.fitting_optimizers(resume) if resume.reads_values else ():
        if bad := [name for name, state in saved.state.items() if not all(map(values.is_finite, tensors_in(state)))]:
            message = f"there is NaN or infinity in {count(len(bad), 'optimizer state')}"
            fix = state_fixes.warm_start(resume, wanted, Safety.LOSSY)
            first = next(tensor for tensor in tensors_in(saved.state[bad[0]]) if not values.is_finite(tensor))
            found = not_finite.named(bad, first)
            yield Finding(CODE, Severity.ERROR, message, wanted.file, fix, found, is_silent=True)
