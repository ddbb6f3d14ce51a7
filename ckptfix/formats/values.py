"""The numbers in a lazy tensor, as numpy arrays."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfix.formats.dtypes import BFLOAT16, FLOAT16, DType
from ckptfix.formats.errors import UnknownFormatError
from ckptfix.formats.tensor import Tensor

_INFINITY_BITS = {FLOAT16: 0x7C00, BFLOAT16: 0x7F80}


def _decode(data: bytes, dtype: DType) -> NDArray[Any]:
    if dtype == BFLOAT16:  # The upper half of an fp32.
        return (np.frombuffer(data, "<u2").astype(np.uint32) << np.uint32(16)).view(np.float32)
    if dtype.numpy is None:
        raise UnknownFormatError(f"holds {dtype} numbers, which ckptfix can copy but not compute with")
    return np.frombuffer(data, dtype.numpy)


def pieces(tensor: Tensor) -> Iterator[NDArray[Any]]:
    """The values in row-major order, in flat arrays of bounded size."""
    return (_decode(chunk, tensor.dtype) for chunk in tensor.chunks())


def paired(first: Tensor, second: Tensor) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Pieces that cover the same elements of two tensors of one shape, whatever their strides and types."""
    others = pieces(second)
    other: NDArray[Any] = np.empty(0)
    for piece in pieces(first):
        while len(piece):
            other = other if len(other) else next(others)
            length = min(len(piece), len(other))
            yield piece[:length], other[:length]
            piece, other = piece[length:], other[length:]


def to_array(tensor: Tensor) -> NDArray[Any]:
    """The whole tensor at once; for those known to be small."""
    return _decode(b"".join(tensor.chunks()), tensor.dtype).reshape(tensor.shape)


def number(value: object) -> float | None:
    """A plain number, whether it was saved as one or as a tensor of one element."""
    if isinstance(value, Tensor) and value.numel == 1 and value.dtype.is_float:
        return float(to_array(value).item())
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64):
        return float(value)
    return None


def is_finite(tensor: Tensor) -> bool:
    if infinity := _INFINITY_BITS.get(tensor.dtype):
        return all(magnitudes.max() < infinity for magnitudes in _magnitudes(tensor))
    return not tensor.dtype.is_float or all(np.isfinite(piece).all() for piece in pieces(tensor))


def has_zero(tensor: Tensor) -> bool:
    return not all(piece.all() for piece in (_magnitudes if tensor.dtype in _INFINITY_BITS else pieces)(tensor))


def _magnitudes(tensor: Tensor) -> Iterator[NDArray[np.uint16]]:
    """16-bit floats without their sign, as integers, which keep their order and which numpy is far faster with."""
    return (np.frombuffer(chunk, "<u2") & np.uint16(0x7FFF) for chunk in tensor.chunks())


def has_nan(tensor: Tensor) -> bool:
    return any(np.isnan(piece).any() for piece in pieces(tensor))


def rows_not_finite(tensor: Tensor) -> list[int]:
    rows: set[int] = set()
    position, width = 0, tensor.numel // max(tensor.shape[0], 1)
    for piece in pieces(tensor):
        rows.update(np.unique((np.flatnonzero(~np.isfinite(piece)) + position) // width).tolist())
        position += len(piece)
    return sorted(rows)


def is_zero(tensor: Tensor) -> bool:
    return not any(piece.any() for piece in pieces(tensor))


def identical(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have the same type, shape and bits."""
    return (first.dtype, first.shape) == (second.dtype, second.shape) and _digest(first) == _digest(second)


def _digest(tensor: Tensor) -> bytes:
    digest = hashlib.sha256()
    for chunk in tensor.chunks():
        digest.update(chunk)
    return digest.digest()
