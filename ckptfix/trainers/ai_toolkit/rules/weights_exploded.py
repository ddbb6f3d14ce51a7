"""The LoRA's weights are finite, but far larger than training makes them.

The run has diverged. ai-toolkit shows a NaN loss as 0 and skips the step, so such weights never turn NaN, and it goes
on saving them. A save counts as exploded if its largest value is above 10,000, or both above 10 and a hundred times
that of the job's oldest save. `--lossy` sets such saves aside, if an earlier one is sound.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.tensor import Tensor
from ckptfix.formats import values
from ckptfix.trainers.ai_toolkit.checkpoint import JobCheckpoint

CODE = "weights-exploded"
_SURELY_SOUND, _LARGEST, _GROWTH = 10, 10_000, 100


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    if isinstance(checkpoint, JobCheckpoint) and resume.reads_values:
        file = checkpoint.save.files[-1]
        if fault := of_file(file, (weight.tensor for weight in checkpoint.weights), None):
            needs = "start the job again with a lower learning rate, or put back a copy of an earlier save"
            yield Finding(CODE, Severity.ERROR, fault, file, needs=needs, is_silent=True)


def of_file(file: str, tensors: Iterable[Tensor], oldest: Iterable[Tensor] | None) -> str | None:
    """Return how a file's weights have exploded, or None if they have not. NaN is left to another rule."""
    largest, limit = _largest(tensors), min(_LARGEST, _GROWTH * _largest(oldest or ()) or _LARGEST)
    return f"{file} has weights as large as {largest:.3g}" if max(limit, _SURELY_SOUND) < largest < np.inf else None


def _largest(tensors: Iterable[Tensor]) -> float:
    matrices = (tensor for tensor in tensors if len(tensor.shape) > 1 and tensor.dtype.is_float and tensor.numel)
    return float(np.max([np.abs(piece).max() for tensor in matrices for piece in values.pieces(tensor)], initial=0))
