"""Tensors that are cut from others or put together from them.

A computed tensor is built whole, and only while it is being read.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfix.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType
from ckptfix.core.tensor import CHUNK, Tensor
from ckptfix.formats import values


@dataclass(frozen=True)
class _Computed:
    compute: Callable[[], NDArray[Any]]
    dtype: DType
    size: int

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        with np.errstate(over="ignore"):  # An infinity is found when the result is checked.
            numbers = self.compute().astype(self.dtype.numpy or "<f4")
        data = ((numbers.view("<u4") >> 16).astype("<u2") if self.dtype == BFLOAT16 else numbers).tobytes()
        for first in range(start, stop, CHUNK):
            yield data[first : min(first + CHUNK, stop)]


def computed(dtype: DType, shape: tuple[int, ...], compute: Callable[[], NDArray[Any]]) -> Tensor:
    """Return a tensor whose values come from calling `compute` each time that it is read.

    Use bf16 only for numbers that it holds exactly, because they are truncated and not rounded.
    """
    return Tensor.dense(dtype, shape, _Computed(compute, dtype, math.prod(shape) * dtype.size))


def holding(dtypes: Iterable[DType]) -> DType:
    """Return the narrowest type that holds the numbers of all these float types."""
    kinds = set(dtypes)
    return kinds.pop() if len(kinds) == 1 else FLOAT64 if FLOAT64 in kinds else FLOAT32


def scalar(number: float) -> Tensor:
    """Return an fp32 tensor with no dimensions that holds this number."""
    return computed(FLOAT32, (), lambda: np.array([number]))


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else computed(tensor.dtype, shape, lambda: values.to_array(tensor))


def cut(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """Return a view of the tensor from `start` to `stop` along one axis."""
    shape = (*tensor.shape[:axis], stop - start, *tensor.shape[axis + 1 :])
    return replace(tensor, shape=shape, offset=tensor.offset + start * tensor.strides[axis])


def stacked(tensors: list[Tensor]) -> Tensor:
    """Return the tensors concatenated along their first axis."""
    shape = (sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:])
    dtype = holding(tensor.dtype for tensor in tensors)
    return computed(dtype, shape, lambda: np.concatenate([values.to_array(tensor) for tensor in tensors]))
