"""Adam's second moments were kept in fp16 and rounded to zero.

The script loads them into fp32, divides by almost nothing, and moves weights by thousands of times the learning rate.
Widening the file can't bring the values back, so the fix is a warm start.
"""

from collections.abc import Iterator

import numpy as np

from ckptfix.checkpoint import State
from ckptfix.findings import Finding, Safety, Severity
from ckptfix.formats import values
from ckptfix.identity.moments import adam_step, moment
from ckptfix.rules import fixes
from ckptfix.target import Resume
from ckptfix.wording import count

CODE = "moments-underflowed"
_WILDEST_STEP = 10  # In learning rates. With default betas, healthy Adam stays under 7.27.


def check(resume: Resume) -> Iterator[Finding]:
    for saved, wanted in fixes.named_optimizers(resume) if resume.reads_values else ():
        steps = [
            _largest_unbraked_step(saved.state[name], group.settings)
            for group in saved.groups
            for name in group.names
            if name in saved.state
        ]
        if wild := [step for step in steps if step > _WILDEST_STEP]:
            message = (
                f"second moments have rounded to zero in {count(len(wild), 'optimizer state')}, "
                f"so a step could move a weight by {max(wild):,.0f} x the learning rate"
            )
            fix = fixes.warm_start(resume, wanted, Safety.LOSSY)
            yield Finding(CODE, Severity.ERROR, message, wanted.file, fix, is_silent=True)


def _largest_unbraked_step(state: State, settings: State) -> float:
    """Of any float type, since someone may have widened the file by hand."""
    first, second = moment(state, 1), moment(state, 2)
    if not (first and second and first.dtype.is_float and (first.dtype, first.shape) == (second.dtype, second.shape)):
        return 0.0
    if not any((piece == 0).any() for piece in values.pieces(second)):
        return 0.0
    momentum = values.to_array(first)[values.to_array(second) == 0]
    largest = np.abs(momentum[np.isfinite(momentum)]).max(initial=0, keepdims=True)
    return float(adam_step(largest, np.zeros(1), state, settings).item())
