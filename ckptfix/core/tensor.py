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

CHUNK = 4 << 20  # A multiple of every element size, so no piece splits an element.
LARGE = 1 << 18  # From this size up, bytes that are only copied are left to the filesystem, which may share them.


class ByteSource(Protocol):
    """Bytes that can be read from any position."""

    @property
    def size(self) -> int: ...

    def chunks(self, start: int, stop: int) -> Iterator[bytes]: ...


def read_chunks(stream: IO[bytes], count: int) -> Iterator[bytes]:
    while count > 0:
        wanted = min(CHUNK, count)
        chunk = stream.read(wanted)
        if len(chunk) < wanted:
            raise DamagedFileError("ends in the middle of a tensor")
        count -= wanted
        yield chunk


@dataclass(frozen=True)
class FileRange:
    path: Path
    offset: int
    size: int
    crc: int = 0  # As its file records it, if it does.

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        if 0 < stop - start <= CHUNK and len(data := self._at_once(start, stop)) == stop - start:
            yield data
            return
        with self.path.open("rb") as stream:
            stream.seek(self.offset + start)
            yield from read_chunks(stream, stop - start)

    def _at_once(self, start: int, stop: int) -> bytes:
        """As much as one call gives. For a small tensor, making a stream would take longer than reading it."""
        if not (isinstance(self.path, Path) and hasattr(os, "pread")):
            return b""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            return os.pread(descriptor, stop - start, self.offset + start)
        finally:
            os.close(descriptor)

    def copy_to(self, stream: IO[bytes], start: int, stop: int) -> None:
        """A stream may have `copy_from`, which takes as many of the bytes as it can without reading them."""
        if stop - start >= LARGE and (copy_from := getattr(stream, "copy_from", None)):
            start += copy_from(self.path, self.offset + start, stop - start)
        if start < stop:
            stream.writelines(self.chunks(start, stop))


@dataclass(frozen=True)
class Held:
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        yield self.data[start:stop]


class Extremes(NamedTuple):
    """Bounds on the bits of floats without their sign, which as integers keep their order, with NaN above infinity."""

    smallest: int  # It may be 0 if any number is negative.
    largest: int  # It is exact at 0, and from 2.0 up.


@dataclass(eq=False)
class Storage:
    """A run of bytes that one or more tensors view. Tensors share memory when they hold the same object."""

    source: ByteSource
    dtype: DType | None  # None for torch's untyped storage.
    device: str = "cpu"
    extremes: Extremes | None = None  # Once its file has been scanned.
    scalar: bytes | None = None  # Likewise, if it is a single float, such as each of Adam's steps.


@dataclass(frozen=True, eq=False)
class Tensor:
    dtype: DType
    shape: tuple[int, ...]
    storage: Storage
    offset: int  # In elements, like the strides.
    strides: tuple[int, ...]
    requires_grad: bool = False
    is_parameter: bool = False
    attributes: Mapping[str, object] | None = None  # Python attributes, as paged and compiled optimizers set them.

    @classmethod
    def dense(cls, dtype: DType, shape: tuple[int, ...], source: ByteSource) -> Tensor:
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
        """How many elements of the storage lie from the first that this tensor views to the last."""
        if not self.numel:
            return 0
        return 1 + sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)

    def chunks(self) -> Iterator[bytes]:
        """The elements in row-major order, in pieces of at most CHUNK bytes."""
        if not self.numel:
            return
        if self._is_dense():
            yield from self._span()
        elif self.nbytes <= CHUNK:
            yield self._gather()
        else:
            outermost = next(axis for axis, n in enumerate(self.shape) if n > 1)
            for half in self._halves(outermost):
                yield from half.chunks()

    @property
    def in_file(self) -> FileRange | None:
        """Where its elements lie in row-major order, if anywhere."""
        source = self.storage.source
        if not (isinstance(source, FileRange) and self._is_dense()):
            return None
        return FileRange(source.path, source.offset + self.offset * self.dtype.size, self.nbytes)

    def _is_dense(self) -> bool:
        expected = 1
        for n, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if n > 1 and stride != expected:
                return False
            expected *= n
        return True

    def _span(self) -> Iterator[bytes]:
        start = self.offset * self.dtype.size
        return self.storage.source.chunks(start, start + self.extent * self.dtype.size)

    def _halves(self, axis: int) -> tuple[Tensor, Tensor]:
        before, n, after = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        return (
            replace(self, shape=(*before, n // 2, *after)),
            replace(self, shape=(*before, n - n // 2, *after), offset=self.offset + n // 2 * self.strides[axis]),
        )

    def _gather(self) -> bytes:
        """A small view, which may be spread thinly over a huge storage."""
        import numpy as np

        size = self.dtype.size
        if self.extent * size <= CHUNK:
            strides = tuple(s * size if n > 1 else 0 for n, s in zip(self.shape, self.strides, strict=True))
            return np.ndarray(self.shape, f"V{size}", b"".join(self._span()), strides=strides).tobytes()
        widest = max(range(len(self.shape)), key=lambda axis: self.strides[axis] * (self.shape[axis] > 1))
        parts = [np.frombuffer(half._gather(), f"V{size}").reshape(half.shape) for half in self._halves(widest)]
        return np.concatenate(parts, axis=widest).tobytes()


def tensors_in(value: object) -> Iterator[Tensor]:
    """Those in nested dicts, lists and tuples. A pickle can make such containers hold themselves."""
    pending, seen = [value], set()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, dict | list | tuple):
            seen.add(id(item))
            pending += reversed(item.values() if isinstance(item, dict) else item)
