"""The fp16 loss scale has fallen to almost nothing, or is not a number.

The scaler halves it after each step that overflows, so this run overflowed step after step. With such a scale the
gradients vanish, or the weights turn to NaN. A new scaler cures the file but not the overflow: try bf16.
"""

import math
from collections.abc import Iterator

from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Precision, Resume
from ckptfix.rules.optimizer import state_fixes

CODE = "scaler-collapsed"
_LOWEST_SCALE = 2**-8  # 24 halvings from the default. A scale under 1 already makes gradients smaller.


def is_collapsed(scale: float) -> bool:
    return not _LOWEST_SCALE <= scale < math.inf


def check(resume: Resume) -> Iterator[Finding]:
    for file, state in resume.checkpoint.scalers.items():
        if resume.loader.precision is Precision.FP16 and is_collapsed(state["scale"]):
            cause = (
                "fp16 overflowed step after step" if math.isfinite(state["scale"]) else "every step would be skipped"
            )
            message = f"the loss scale is {state['scale']:.3g}: {cause}"
            yield Finding(
                CODE, Severity.ERROR, message, file, state_fixes.new_scaler(file, Safety.LOSSY), is_silent=True
            )
