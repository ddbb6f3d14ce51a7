"""The numbers in a lazy tensor, as numpy arrays."""

import hashlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfix.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from ckptfix.core.file_errors import UnknownFormatError
from ckptfix.core.tensor import CHUNK, Extremes, Tensor

_INFINITY_BITS = {FLOAT16: 0x7C00, BFLOAT16: 0x7F80, FLOAT32: 0x7F8 << 20, FLOAT64: 0x7FF << 52}


def as_float32(bits: NDArray[np.uint16], dtype: DType) -> NDArray[np.float32]:
    """Return the fp32 values of fp16 or bf16 numbers that are given as their bits."""
    if dtype == BFLOAT16:  # A bf16 is the upper half of an fp32.
        return np.asarray(bits.astype("<u4") << np.uint32(16)).view(np.float32)
    return _every_float16().take(bits, mode="wrap")  # The lookup is twice as fast as numpy's cast.


@cache
def _every_float16() -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype="<u2").view("<f2").astype("<f4")


def _decode(data: bytes, dtype: DType) -> NDArray[Any]:
    if dtype == BFLOAT16:
        return as_float32(np.frombuffer(data, "<u2"), dtype)
    if dtype.numpy is None:
        raise UnknownFormatError(f"holds {dtype} numbers, which ckptfix can copy but not compute with")
    return np.frombuffer(data, dtype.numpy)


def pieces(tensor: Tensor) -> Iterator[NDArray[Any]]:
    """Yield the values in row-major order, in flat arrays of bounded size."""
    return (_decode(chunk, tensor.dtype) for chunk in tensor.chunks())


def paired(first: Tensor, second: Tensor) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Yield pairs of arrays that cover the same elements of two tensors.

    The tensors must have the same shape, but may differ in strides and type.
    """
    return _aligned(pieces(first), pieces(second))


def _aligned(
    firsts: Iterator[NDArray[Any]], others: Iterator[NDArray[Any]]
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Yield pairs of arrays of equal length, cut from two series of arrays with the same total length."""
    other: NDArray[Any] = np.empty(0)
    for piece in firsts:
        while len(piece):
            other = other if len(other) else next(others)
            length = min(len(piece), len(other))
            yield piece[:length], other[:length]
            piece, other = piece[length:], other[length:]


def to_array(tensor: Tensor) -> NDArray[Any]:
    """Return the whole tensor as one array. Use it only for tensors that are known to be small."""
    return _decode(b"".join(tensor.chunks()), tensor.dtype).reshape(tensor.shape)


def first_rows(tensor: Tensor, count: int) -> NDArray[np.float32]:
    """Return the first `count` rows of a small float tensor, as an fp32 matrix. The other rows are not read."""
    shape = (min(tensor.shape[0], count), *tensor.shape[1:])
    rows = to_array(Tensor(tensor.dtype, shape, tensor.storage, tensor.offset, tensor.strides))
    return rows.reshape(len(rows), -1).astype("f4", copy=False)


def first_columns(tensor: Tensor, count: int) -> NDArray[np.float32]:
    """Return the first `count` columns of a small float tensor, as the rows of an fp32 matrix.

    The other columns lie between them, so they are read, but never decoded.
    """
    width = tensor.numel // tensor.shape[0] * tensor.dtype.size
    kept = min(count * tensor.dtype.size, width)
    rows = np.ndarray(tensor.shape[:1], f"V{kept}", b"".join(tensor.chunks()), strides=(width,))
    return _decode(rows.tobytes(), tensor.dtype).reshape(len(rows), -1).T.astype("f4", order="C")


def number(value: object) -> float | None:
    """Return a saved number or a float tensor of one element as a float, and None for anything else."""
    if type(value) is float:
        return value
    if isinstance(value, Tensor) and value.numel == 1 and value.dtype.is_float:
        known = value.storage.scalar if value.storage.dtype is value.dtype else None
        return float((_decode(known, value.dtype) if known else to_array(value)).item())
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64):
        return float(value)
    return None


def is_finite(tensor: Tensor) -> bool:
    """Return whether the tensor has no NaN and no infinity. Only fp16, bf16, fp32 and fp64 tensors are checked."""
    infinity, known = _INFINITY_BITS.get(tensor.dtype), _extremes(tensor)
    if infinity is None or (known and known.largest < infinity):
        return True
    return all(int(magnitudes.max()) < infinity for magnitudes in _magnitudes(tensor))


def has_zero(tensor: Tensor) -> bool:
    if (known := _extremes(tensor)) and known.smallest:
        return False
    return not all(piece.all() for piece in (_magnitudes if tensor.dtype.is_float else pieces)(tensor))


def largest_where_zero(tensor: Tensor, other: Tensor) -> float:
    """Return the largest finite magnitude in `tensor` where `other`, of the same type and shape, is zero."""
    largest, width = 0, tensor.dtype.size
    for magnitudes, other_magnitudes in _aligned(_magnitudes(tensor), _magnitudes(other)):
        mask = (other_magnitudes == 0) & (magnitudes < _INFINITY_BITS[tensor.dtype])
        largest = max(largest, int((magnitudes * mask).max()))
    return float(_decode(largest.to_bytes(width, "little"), tensor.dtype).item())


def _extremes(tensor: Tensor) -> Extremes | None:
    """Return the extremes of the tensor's whole storage, if they are known and apply to it.

    They answer most questions about a sound tensor without reading it again.
    """
    storage = tensor.storage
    return storage.extremes if storage.dtype is tensor.dtype and tensor.numel else None


def magnitude_mask(width: int) -> int:
    """Return a mask of all the bits but the sign, for a float of `width` bytes."""
    return (1 << 8 * width - 1) - 1


def _magnitudes(tensor: Tensor) -> Iterator[NDArray[Any]]:
    """Yield arrays of the floats' bits without the sign, as integers.

    The integers have the same order as the magnitudes, and numpy is far faster with them.
    """
    kind = np.dtype(f"<u{tensor.dtype.size}")
    mask = kind.type(magnitude_mask(kind.itemsize))
    return (np.frombuffer(chunk, kind) & mask for chunk in tensor.chunks())


def has_nan(tensor: Tensor) -> bool:
    return any(np.isnan(piece).any() for piece in pieces(tensor))


def rows_not_finite(tensor: Tensor) -> list[int]:
    """Return the sorted indices of the rows that hold a NaN or an infinity."""
    rows: set[int] = set()
    position, width = 0, tensor.numel // max(tensor.shape[0], 1)
    for piece in pieces(tensor):
        rows.update(np.unique((np.flatnonzero(~np.isfinite(piece)) + position) // width).tolist())
        position += len(piece)
    return sorted(rows)


def is_zero(tensor: Tensor) -> bool:
    """Return whether every element of the tensor is zero."""
    known = _extremes(tensor)
    if known and (known.smallest or not known.largest):
        return not known.largest
    if known and next(_magnitudes(Tensor(tensor.dtype, (), tensor.storage, tensor.offset, ()))).any():
        return False  # The first element is nearly always enough to show that a tensor is not zero.
    return not any(piece.any() for piece in (_magnitudes if tensor.dtype.is_float else pieces)(tensor))


def trailing_zeros(tensor: Tensor) -> int:
    """Return how many bytes at the tensor's end are zero, in whole elements, or 0 if it is not `in_file`."""
    place, known = tensor.in_file, _extremes(tensor)
    if place is None or (known and known.smallest):
        return 0
    stop, step = place.size, 1 << 12
    while stop:
        start = max(stop - step, 0)
        if rest := len(b"".join(place.chunks(start, stop)).rstrip(b"\0")):
            return (place.size - start - rest) // tensor.dtype.size * tensor.dtype.size
        stop, step = start, CHUNK
    return place.size


def identical(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors have the same type, shape and bits."""
    return (first.dtype, first.shape) == (second.dtype, second.shape) and _digest(first) == _digest(second)


def _digest(tensor: Tensor) -> bytes:
    digest = hashlib.sha256()
    for chunk in tensor.chunks():
        digest.update(chunk)
    return digest.digest()
