"""The EMA's tensors are not those of the model: some are missing, or have other shapes.

If it is the EMA that lacks them, it can start again from the weights, which is lossy.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import count, listed
from ckptfix.rules.weights import weight_fixes

CODE = "ema-mismatch"


def check(resume: Resume) -> Iterator[Finding]:
    average, wanted = resume.checkpoint.average, resume.loader.average
    if average is None or average.listed or wanted is None or not wanted.fresh_weights:
        return
    ema_shapes = {name: t.shape for name, t in resume.checkpoint.tensors.items() if name.component == wanted.component}
    model_shapes = {weight.name: weight.tensor.shape for weight in wanted.fresh_weights if weight.name}
    if ema_shapes and (
        wrong := [name for name in {**model_shapes, **ema_shapes} if ema_shapes.get(name) != model_shapes.get(name)]
    ):
        fix = weight_fixes.new_ema(resume, Safety.LOSSY) if ema_shapes.keys() <= model_shapes.keys() else None
        message = f"the EMA and the model disagree on {count(len(wrong), 'tensor')}"
        yield Finding(CODE, Severity.ERROR, message, wanted.file, fix, listed(wrong, 1))
