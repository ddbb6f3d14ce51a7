"""Trained weights are NaN or infinite.

The run had diverged before this save. Zeroing the values would only hide that, so go back to an earlier checkpoint.
If only the EMA has them, it can start again from the weights, which is lossy.
"""

import re
from collections.abc import Iterator

from ckptfix.checkpoint import Weight
from ckptfix.findings import Finding, Safety, Severity
from ckptfix.formats import values
from ckptfix.formats.dtypes import FLOAT16
from ckptfix.formats.tensor import tensors_in
from ckptfix.rules import not_finite, weight_fixes
from ckptfix.target import Resume
from ckptfix.wording import count

CODE = "weights-not-finite"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    averaged = checkpoint.average and checkpoint.average.component
    groups: dict[bool, list[Weight]] = {}
    for weight in checkpoint.weights if resume.reads_values else ():
        groups.setdefault(bool(weight.name and weight.name.component == averaged), []).append(weight)
    for is_average, weights in groups.items():
        if bad := [weight for weight in weights if _has_diverged(weight)]:
            noun = "EMA tensor" if is_average else "weight tensor"
            message = f"there is NaN or infinity in {len(bad):,} of {count(len(weights), noun)}"
            states = (tensor for saved in checkpoint.optimizers.values() for tensor in tensors_in(saved.state))
            if any(tensor.dtype == FLOAT16 for tensor in states):
                message += ". They were trained in pure fp16, where Adam's eps rounds to zero: keep them in fp32"
            fix = weight_fixes.new_average(resume, Safety.LOSSY) if is_average else None
            found = not_finite.named([weight.key for weight in bad], bad[0].tensor)
            yield Finding(CODE, Severity.ERROR, message, bad[0].file, fix, found, is_silent=True)


def _has_diverged(weight: Weight) -> bool:
    """A buffer may be infinite by design, as an attention mask is. Those have other names than parameters."""
    if values.is_finite(weight.tensor):
        return False
    is_parameter = bool(re.search(r"weight|bias$|lora|embed|shadow_params", weight.key))
    return is_parameter or values.has_nan(weight.tensor)
