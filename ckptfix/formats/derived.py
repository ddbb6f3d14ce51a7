"""Tensors that are computed as they are written, so that they take no more memory than those in files."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfix.core.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, DType
from ckptfix.core.tensor import CHUNK, InMemory, Tensor
from ckptfix.formats import values

_STEP = 1 << 17


@dataclass(frozen=True)
class _Converted:
    """The bytes of a tensor, multiplied by `factor` and converted to `dtype`."""

    tensor: Tensor
    dtype: DType
    factor: float

    @property
    def size(self) -> int:
        return self.tensor.numel * self.dtype.size

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        position, step = 0, CHUNK // self.dtype.size
        for piece in values.pieces(self.tensor):
            for first in range(0, len(piece), step):
                data = self._encode(piece[first : first + step])
                if wanted := data[max(start - position, 0) : max(stop - position, 0)]:
                    yield wanted
                position += len(data)

    def _encode(self, numbers: NDArray[Any]) -> bytes:
        with np.errstate(over="ignore"):  # An infinity is found when the result is inspected.
            if self.factor != 1:
                numbers = numbers.astype("f8") * self.factor
            if self.dtype != BFLOAT16:
                return numbers.astype(self.dtype.numpy).tobytes()
            bits = numbers.astype("<f4").view("<u4")
        # This rounds to the nearest bf16 value, with ties to even.
        return bytes(((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype("<u2"))


@dataclass(frozen=True)
class _Widened:
    """The bytes of a 16-bit float tensor as fp32, converted straight from its bits."""

    tensor: Tensor

    @property
    def size(self) -> int:
        return self.tensor.numel * 4

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        position = 0
        for chunk in self.tensor.chunks():
            bits = np.frombuffer(chunk, "<u2")
            for first in range(0, len(bits), _STEP):
                data = values.as_float32(bits[first : first + _STEP], self.tensor.dtype).tobytes()
                if wanted := data[max(start - position, 0) : max(stop - position, 0)]:
                    yield wanted
                position += len(data)


def widened(tensor: Tensor, dtype: DType) -> Tensor:
    """Return the tensor converted to a wider dtype."""
    is_half_to_fp32 = dtype == FLOAT32 and tensor.dtype in (FLOAT16, BFLOAT16)
    return Tensor.dense(dtype, tensor.shape, _Widened(tensor) if is_half_to_fp32 else _Converted(tensor, dtype, 1))


def scaled(tensor: Tensor, factor: float) -> Tensor:
    """Return the tensor multiplied by `factor`, in the same dtype."""
    return Tensor.dense(tensor.dtype, tensor.shape, _Converted(tensor, tensor.dtype, factor))


def positions(count: int) -> Tensor:
    """Return the equivalent of `torch.arange(count)[None]`."""
    return Tensor.dense(BY_NAME["int64"], (1, count), InMemory(np.arange(count, dtype="<i8").tobytes()))
