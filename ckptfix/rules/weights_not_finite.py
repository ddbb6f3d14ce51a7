"""Trained weights are NaN or infinite.

The run had diverged before this save. Zeroing the values would only hide that, so go back to an earlier checkpoint.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.formats import values
from ckptfix.target import Resume
from ckptfix.wording import count, listed

CODE = "weights-not-finite"


def check(resume: Resume) -> Iterator[Finding]:
    weights = resume.checkpoint.weights if resume.reads_values else ()
    if bad := [weight for weight in weights if not values.is_finite(weight.tensor)]:
        message = f"there is NaN or infinity in {len(bad):,} of {count(len(weights), 'weight tensor')}"
        yield Finding(CODE, Severity.ERROR, message, bad[0].file, found=listed((w.key for w in bad), 1), is_silent=True)
