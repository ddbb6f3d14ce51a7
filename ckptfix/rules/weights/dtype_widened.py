"""What `upcast` was asked for: trained weights, their EMA and optimizer state in fp32. `repair` never does it.

A wider file holds the same numbers. It can't cure "Attempting to unscale FP16 gradients": loading copies values into
the live parameters, which keep the dtype that the script gave them. `ckptfix run` cures that. Nothing can bring back
what fp16 has rounded away.
"""

from collections.abc import Collection

from ckptfix.core.dtypes import FLOAT32
from ckptfix.core.edits import ReplaceTensors
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count, listed
from ckptfix.formats import derived

CODE = "dtype-widened"


def widening(weights: Collection[Tensor], moments: Collection[Tensor]) -> Finding:
    """Return the note whose fix widens these weights and optimizer tensors to fp32."""
    tensors = [*weights, *moments]
    counts = [count(len(group), noun) for group, noun in ((weights, "weight"), (moments, "optimizer tensor")) if group]
    edit = ReplaceTensors({tensor: derived.widened(tensor, FLOAT32) for tensor in tensors})
    message = f"{listed(counts)} in {listed(tensor.dtype for tensor in tensors)}"
    return Finding(CODE, Severity.INFO, message, fix=Fix(Safety.EXACT, "widen them to fp32", (edit,)))


def limit() -> Finding:
    """Return the note that widening a file can't cure the error about unscaling FP16 gradients."""
    message = (
        'no file can cure "Attempting to unscale FP16 gradients": the script must keep its trained parameters in fp32, '
        "as diffusers' own do when they are given --mixed_precision fp16"
    )
    return Finding(CODE, Severity.INFO, message)
