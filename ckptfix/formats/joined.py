"""Tensors that are put together from pieces as they are read, so that they take no more memory than those in files."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ckptfix.core.dtypes import DType
from ckptfix.core.tensor import CHUNK, Extremes, Tensor

Shape = tuple[int, ...]
_MOST_AXES = 8  # One tensor may be split along at most this many axes.


@dataclass(frozen=True)
class Box:
    """A piece of a tensor, and the index of its first element in the whole tensor."""

    corner: Shape
    tensor: Tensor


def end_to_end(dtype: DType, shape: Shape, parts: Sequence[Tensor]) -> Tensor:
    """Return a tensor whose elements, in row-major order, are those of the parts, one part after another."""
    return _joined_tensor(dtype, shape, _EndToEnd(tuple(parts)), parts)


def tiled(dtype: DType, shape: Shape, boxes: Sequence[Box]) -> Tensor:
    """Return the tensor that these boxes make up. They must cover each element of the shape exactly once."""
    boxes = sorted((box for box in boxes if box.tensor.numel), key=lambda box: box.corner)
    parts = [box.tensor for box in boxes]
    if all(part.shape[1:] == shape[1:] for part in parts):
        return end_to_end(dtype, shape, parts)
    return _joined_tensor(dtype, shape, _Tiled(dtype, shape, tuple(boxes)), parts)


def stretch(flat: Tensor, start: int, stop: int) -> Tensor:
    """Return a view of a 1-D tensor from `start` to `stop`. The view is shorter if the tensor ends first."""
    return _view(flat, (start,), (max(min(stop, flat.numel) - start, 0),))


def is_covered(shape: Shape, boxes: Sequence[tuple[Shape, Shape]]) -> bool:
    """Return whether the boxes, each a corner and a shape, cover each element of `shape` exactly once.

    If they do, their corners cancel out against each other and the whole shape's, when counted with alternating signs.
    """
    if any(len(corner) != len(shape) or len(sizes) != len(shape) for corner, sizes in boxes):
        return False
    boxes = [(corner, sizes) for corner, sizes in boxes if math.prod(sizes)]
    if not math.prod(shape):
        return not boxes
    split_axes = [
        axis
        for axis, length in enumerate(shape)
        if any(box_corner[axis] or box_shape[axis] != length for box_corner, box_shape in boxes)
    ]
    if len(split_axes) > _MOST_AXES:
        return False
    signs: Counter[Shape] = Counter()
    for sign, (corner, sizes) in [(-1, ((0,) * len(shape), shape)), *((1, box) for box in boxes)]:
        for far in product((0, 1), repeat=len(split_axes)):
            point = tuple(corner[axis] + is_far * sizes[axis] for axis, is_far in zip(split_axes, far, strict=True))
            signs[point] += sign * (-1) ** sum(far)
    return not any(signs.values())


def _joined_tensor(dtype: DType, shape: Shape, source: "_EndToEnd | _Tiled", parts: Sequence[Tensor]) -> Tensor:
    """Return a tensor that reads from `source`. It gets the parts' combined extremes, if all of those are known."""
    whole = Tensor.dense(dtype, shape, source)
    known = [part.storage.extremes for part in parts if part.storage.extremes and part.storage.dtype is dtype]
    if known and len(known) == len(parts):
        whole.storage.extremes = Extremes(
            min(extremes.smallest for extremes in known), max(extremes.largest for extremes in known)
        )
    return whole


def _view(tensor: Tensor, corner: Shape, shape: Shape) -> Tensor:
    offset = tensor.offset + sum(at * stride for at, stride in zip(corner, tensor.strides, strict=True))
    return replace(tensor, shape=shape, offset=offset)


@dataclass(frozen=True)
class _EndToEnd:
    parts: tuple[Tensor, ...]

    @property
    def size(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        end = 0
        for part in self.parts:
            position, end = end, end + part.nbytes
            for chunk in part.chunks() if start < end and position < stop else ():
                if wanted := chunk[max(start - position, 0) : max(stop - position, 0)]:
                    yield wanted
                position += len(chunk)


@dataclass(frozen=True)
class _Tiled:
    dtype: DType
    shape: Shape
    boxes: tuple[Box, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        end = 0
        for corner, shape in self._regions((0,) * len(self.shape), self.shape):
            position, end = end, end + math.prod(shape) * self.dtype.size
            if start < end and position < stop:
                yield self._gather(corner, shape)[max(start - position, 0) : stop - position]

    def _regions(self, corner: Shape, shape: Shape) -> Iterator[tuple[Shape, Shape]]:
        """Yield the corner and shape of regions of at most CHUNK bytes that cover this one, in row-major order."""
        if math.prod(shape) * self.dtype.size <= CHUNK:
            yield corner, shape
            return
        axis = next(axis for axis, n in enumerate(shape) if n > 1)
        half = shape[axis] // 2
        for at, n in ((corner[axis], half), (corner[axis] + half, shape[axis] - half)):
            yield from self._regions((*corner[:axis], at, *corner[axis + 1 :]), (*shape[:axis], n, *shape[axis + 1 :]))

    def _gather(self, corner: Shape, shape: Shape) -> bytes:
        """Return the bytes of one region, copied from every box that overlaps it."""
        region = np.empty(shape, f"V{self.dtype.size}")
        for box in self.boxes:
            low = np.maximum(corner, box.corner)
            sizes = np.minimum(np.add(corner, shape), np.add(box.corner, box.tensor.shape)) - low
            if (sizes > 0).all():
                part = _view(box.tensor, tuple((low - box.corner).tolist()), tuple(sizes.tolist()))
                place = tuple(slice(at, at + n) for at, n in zip(low - corner, sizes, strict=True))
                region[place] = np.frombuffer(b"".join(part.chunks()), region.dtype).reshape(part.shape)
        return region.tobytes()
