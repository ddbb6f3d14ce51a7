"""Lazy tensors: shape and dtype are known at once, and bytes are read in bounded pieces when asked for."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from ckptfix.core.dtypes import DType
from ckptfix.core.file_errors import DamagedFileError

CHUNK = 4 << 20  # This is a multiple of every element size, so no piece splits an element.
LARGE = 1 << 18  # From this size up, bytes that are only copied are left to the filesystem, which may share them.


class ByteSource(Protocol):
    """Bytes that can be read from any position."""

    @property
    def size(self) -> int: ...

    def chunks(self, start: int, stop: int) -> Iterator[bytes]: ...


def read_chunks(stream: IO[bytes], count: int) -> Iterator[bytes]:
    """Yield the next `count` bytes of a stream in pieces, and raise DamagedFileError if it ends first."""
    while count > 0:
        wanted = min(CHUNK, count)
        chunk = stream.read(wanted)
        if len(chunk) < wanted:
            raise DamagedFileError("ends in the middle of a tensor")
        count -= wanted
        yield chunk


@dataclass(frozen=True)
class FileRange:
    """A range of bytes in a file."""

    path: Path
    offset: int
    size: int
    crc: int = 0  # This is the CRC that the file records for these bytes, or 0 if it records none.

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        if 0 < stop - start <= CHUNK and len(data := self._read_at_once(start, stop)) == stop - start:
            yield data
            return
        with self.path.open("rb") as stream:
            stream.seek(self.offset + start)
            yield from read_chunks(stream, stop - start)

    def _read_at_once(self, start: int, stop: int) -> bytes:
        """Return as much of the range as one `os.pread` gives, or no bytes if that can't be used.

        For a small tensor, opening a stream would take longer than reading it.
        """
        if not (isinstance(self.path, Path) and hasattr(os, "pread")):
            return b""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            return os.pread(descriptor, stop - start, self.offset + start)
        finally:
            os.close(descriptor)

    def copy_to(self, stream: IO[bytes], start: int, stop: int) -> None:
        """Write the bytes from `start` to `stop` to a stream.

        A stream may have a `copy_from` method, which copies as much of a large range as it can without reading it.
        """
        if stop - start >= LARGE and (copy_from := getattr(stream, "copy_from", None)):
            start += copy_from(self.path, self.offset + start, stop - start)
        if start < stop:
            stream.writelines(self.chunks(start, stop))


@dataclass(frozen=True)
class InMemory:
    """Bytes that are held in memory."""

    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        yield self.data[start:stop]


class Extremes(NamedTuple):
    """Bounds on the magnitudes of floats, given as their bits without the sign.

    As integers, those bits have the same order as the magnitudes, with NaN above infinity.
    """

    smallest: int  # It may be 0 if any number is negative.
    largest: int  # It is exact at 0, and from 2.0 up.


@dataclass(eq=False)
class Storage:
    """A run of bytes that one or more tensors view. Tensors share memory when they hold the same object."""

    source: ByteSource
    dtype: DType | None  # This is None for torch's untyped storage.
    device: str = "cpu"
    extremes: Extremes | None = None  # This is set once its file has been scanned.
    scalar: bytes | None = None  # The scan keeps the bytes here if they are a single float, such as a `step` of Adam.


@dataclass(frozen=True, eq=False)
class Tensor:
    """A strided view of a storage, whose bytes are read only when they are asked for."""

    dtype: DType
    shape: tuple[int, ...]
    storage: Storage
    offset: int  # The offset and the strides count elements, not bytes.
    strides: tuple[int, ...]
    requires_grad: bool = False
    is_parameter: bool = False
    attributes: Mapping[str, object] | None = None  # Paged and compiled optimizers set such Python attributes.

    @classmethod
    def dense(cls, dtype: DType, shape: tuple[int, ...], source: ByteSource) -> Tensor:
        """Return a contiguous tensor whose elements are the bytes of `source`, in row-major order."""
        strides = [1] * len(shape)
        for axis in range(len(shape) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * max(shape[axis], 1)
        return cls(dtype, shape, Storage(source, dtype if dtype.storage else None), 0, tuple(strides))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.size

    @property
    def extent(self) -> int:
        """Return how many elements of the storage lie from the first that this tensor views to the last."""
        if not self.numel:
            return 0
        return 1 + sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)

    def chunks(self) -> Iterator[bytes]:
        """Yield the bytes of the elements in row-major order, in pieces of at most CHUNK bytes."""
        if not self.numel:
            return
        if self._is_dense():
            yield from self._storage_chunks()
        elif self.nbytes <= CHUNK:
            yield self._gather()
        else:
            outermost = next(axis for axis, length in enumerate(self.shape) if length > 1)
            for half in self._halves(outermost):
                yield from half.chunks()

    @property
    def in_file(self) -> FileRange | None:
        """Return the range of a file that holds the elements in row-major order, or None if there is none."""
        source = self.storage.source
        if not (isinstance(source, FileRange) and self._is_dense()):
            return None
        return FileRange(source.path, source.offset + self.offset * self.dtype.size, self.nbytes)

    def _is_dense(self) -> bool:
        expected = 1
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if length > 1 and stride != expected:
                return False
            expected *= length
        return True

    def _storage_chunks(self) -> Iterator[bytes]:
        start = self.offset * self.dtype.size
        return self.storage.source.chunks(start, start + self.extent * self.dtype.size)

    def _halves(self, axis: int) -> tuple[Tensor, Tensor]:
        before, n, after = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        return (
            replace(self, shape=(*before, n // 2, *after)),
            replace(self, shape=(*before, n - n // 2, *after), offset=self.offset + n // 2 * self.strides[axis]),
        )

    def _gather(self) -> bytes:
        """Return the row-major bytes of a small view, which may be spread thinly over a huge storage."""
        import numpy as np

        size = self.dtype.size
        if self.extent * size <= CHUNK:
            strides = tuple(s * size if n > 1 else 0 for n, s in zip(self.shape, self.strides, strict=True))
            return np.ndarray(self.shape, f"V{size}", b"".join(self._storage_chunks()), strides=strides).tobytes()
        widest = max(range(len(self.shape)), key=lambda axis: self.strides[axis] * (self.shape[axis] > 1))
        parts = [np.frombuffer(half._gather(), f"V{size}").reshape(half.shape) for half in self._halves(widest)]
        return np.concatenate(parts, axis=widest).tobytes()


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yield the tensors in nested dicts, lists and tuples.

    Each container is visited once, because a pickle can make a container hold itself.
    """
    pending, seen = [value], set()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, dict | list | tuple):
            seen.add(id(item))
            pending += reversed(item.values() if isinstance(item, dict) else item)
