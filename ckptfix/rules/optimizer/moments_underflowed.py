"""Adam's second moments were kept in fp16 and rounded to zero.

The script loads them into fp32, divides by almost nothing, and moves weights by thousands of times the learning rate.
Widening the file can't bring the values back, so the fix is a warm start. It is only a warning where the saved eps is
large enough to keep every step under 10 x the rate.
"""

from collections.abc import Iterator

import numpy as np

from ckptfix.core.checkpoint import OptimizerKind, State
from ckptfix.core.dtypes import FLOAT16
from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.core.tensor import Tensor, tensors_in
from ckptfix.core.wording import count
from ckptfix.formats import values
from ckptfix.models.optimizers.moments import adam_step, moment
from ckptfix.rules.optimizer import state_fixes

CODE = "moments-underflowed"
_LARGEST_SAFE_STEP = 10  # The unit is the learning rate. With default betas, healthy Adam stays under 7.27.


def check(resume: Resume) -> Iterator[Finding]:
    for saved, wanted in state_fixes.fitting_optimizers(resume) if resume.reads_values else ():
        states = [(saved.state[n], group.settings) for group in saved.groups for n in group.names if n in saved.state]
        if saved.kind is OptimizerKind.OTHER:  # Its step may not divide by the second moment, so only fp16 is suspect.
            states = [pair for pair in states if any(tensor.dtype == FLOAT16 for tensor in tensors_in(pair[0]))]
        steps = [(_largest_underflowed_step(state, settings), state) for state, settings in states]
        too_large = [step for step, _ in steps if step > _LARGEST_SAFE_STEP]
        held_by_eps = [step for step, state in steps if step and any(t.dtype == FLOAT16 for t in tensors_in(state))]
        if too_large or held_by_eps:
            message = (
                f"second moments have rounded to zero in {count(len(too_large or held_by_eps), 'optimizer state')}, "
            )
            if too_large:
                message += f"so a step could move a weight by {max(too_large):,.0f} x the learning rate"
            else:
                message += "and only a large eps keeps their steps calm"
            fix = state_fixes.warm_start(resume, wanted, Safety.LOSSY)
            yield Finding(
                CODE, Severity.ERROR if too_large else Severity.WARNING, message, wanted.file, fix, is_silent=True
            )


def _largest_underflowed_step(state: State, settings: State) -> float:
    """Return the largest Adam step, in learning rates, among the weights whose second moment has rounded to zero.

    Return 0 if there are none. Moments of any float type count, since someone may have widened the file by hand.
    """
    first, second = moment(state, 1), moment(state, 2)
    if not (first and second and first.dtype.is_float and (first.dtype, first.shape) == (second.dtype, second.shape)):
        return 0.0
    if not values.has_zero(second) or not _was_half(first):
        return 0.0
    largest = values.largest_where_zero(first, second)
    return float(adam_step(np.array([largest]), np.zeros(1), state, settings).item())


def _was_half(moment: Tensor) -> bool:
    """Return whether fp16 could hold these numbers. Zeros among wider ones were put there, as by ReLoRA's pruning."""
    numbers = next(values.pieces(moment))
    with np.errstate(over="ignore"):
        return moment.dtype.size == 2 or bool((numbers.astype(np.float16) == numbers).all())
