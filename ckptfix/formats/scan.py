"""One pass over a file's data, on a few threads: it checks each CRC, and notes each storage's extremes for `values`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from io import RawIOBase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfix.core import bulk
from ckptfix.core.file_errors import DamagedFileError
from ckptfix.core.tensor import Extremes, FileRange, Storage
from ckptfix.formats.detect import Content
from ckptfix.formats.torchzip import TorchZip
from ckptfix.formats.values import magnitude_mask

_PIECE = 1 << 22  # It stays in the processor's cache from the read to the last look at it.
_JOB = 1 << 25
_FEW = 8  # With more tensors in a piece, calls would cost more than a pass.


@dataclass(eq=False)
class _Span:
    """Bytes to go through, and what is known of them so far."""

    source: FileRange
    width: int  # The size of its floats, or 0.
    wanted: int  # The CRC that it must have, or 0.
    crc: int = 0
    smallest: int = 1 << 64
    largest: int = 0
    scalar: bytes | None = None


@dataclass(eq=False)
class _Window:
    """What one read brings in. Threads wait for each other at every call, so small tensors share their calls."""

    offset: int
    parts: list[tuple[_Span, int, int]]  # With where each starts and stops in the window.
    size: int = 0
    width: int = 0  # That of all its floats, but for single ones.


_Found = dict[int, tuple[bool, Extremes | None, bytes | None]]  # By offset: whether the CRC holds, and what it is.
_memory: ContextVar[dict[tuple[object, ...], _Found] | None] = ContextVar("memory", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Within this, a file that has not changed is gone through only once, even if it has been moved."""
    known = _memory.get()
    token = _memory.set({} if known is None else known)
    try:
        yield
    finally:
        _memory.reset(token)


def check(path: Path, content: Content) -> None:
    """Raises if a CRC fails."""
    if isinstance(content, TorchZip):
        storages: Sequence[Storage] = content.storages
        records = list(content.records.values())
    else:
        storages, records = [tensor.storage for tensor in content.tensors.values()], []
    floats = [(s, s.source, s.dtype.size) for s in storages if s.dtype and s.dtype.is_float and s.source.size]
    ranges = {r.source.offset: (r.source, 0) for r in records if isinstance(r.source, FileRange) and r.source.size}
    ranges |= {source.offset: (source, width) for _, source, width in floats if isinstance(source, FileRange)}
    in_order = (ranges[offset] for offset in sorted(ranges))
    found = _found(path, [_Span(source, width, source.crc) for source, width in in_order])
    damaged = sum(not is_intact for is_intact, *_ in found.values())
    damaged += sum(not record.is_intact() for record in records if not isinstance(record.source, FileRange))
    if damaged:
        raise DamagedFileError(f"has changed since it was saved: the CRC fails for {damaged} of its records")
    for storage, source, width in floats:
        if isinstance(source, FileRange) and ranges[source.offset] == (source, width):
            _, storage.extremes, storage.scalar = found[source.offset]


def _found(path: Path, spans: Sequence[_Span]) -> _Found:
    memory, key = _memory.get(), None
    if memory is not None and (stat := path.stat()).st_ino:  # Some mounts don't number their files.
        key = (path.name, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns)
        if key in memory:
            return memory[key]
    batches: list[list[_Span]] = []
    size = 0
    for span in spans:
        if not batches or size >= _JOB:
            batches.append([])
            size = 0
        batches[-1].append(span)
        size += span.source.size
    found: _Found = {}
    total = sum(span.source.size for span in spans)
    bulk.run(f"Checking {path.name}", total, [_job(path, batch, found) for batch in batches])
    if memory is not None and key:
        memory[key] = found
    return found


def _windows(spans: Sequence[_Span]) -> Iterator[_Window]:
    window = _Window(spans[0].source.offset, [])
    for span in spans:
        source = span.source
        width = 0 if span.width == source.size else span.width
        for start in range(source.offset, source.offset + source.size, _PIECE):
            stop = min(start + _PIECE, source.offset + source.size)
            is_alike = not width or (window.width in (0, width) and (start - window.offset) % width == 0)
            if not (is_alike and window.offset <= start and stop - window.offset <= _PIECE):
                yield window
                window = _Window(start, [])
            window.parts.append((span, start - window.offset, stop - window.offset))
            window.size, window.width = max(window.size, stop - window.offset), window.width or width
    yield window


def _job(path: Path, spans: Sequence[_Span], found: _Found) -> bulk.Job:
    extent = max(span.source.offset + span.source.size for span in spans) - spans[0].source.offset
    buffer = np.empty(min(_PIECE, extent) // 8 * 8 + 16, np.uint8)  # `reduceat` needs an element where a part stops.
    with path.open("rb", buffering=0) as stream:
        for window in _windows(spans):
            stream.seek(window.offset)
            _fill(stream, buffer.data[: window.size])
            _count(window, buffer)
            yield sum(stop - start for _, start, stop in window.parts)
    for own in spans:
        extremes = Extremes(own.smallest, own.largest) if own.width else None
        found[own.source.offset] = (own.crc == own.wanted, extremes, own.scalar)


def _count(window: _Window, buffer: NDArray[np.uint8]) -> None:
    raw, width, floats, edges = buffer.data, window.width, [], []
    for span, start, stop in window.parts:
        if span.wanted:
            span.crc = bulk.crc32(raw[start:stop], span.crc)
        if span.width == span.source.size:
            span.scalar = bytes(raw[start:stop])
            span.smallest = span.largest = int.from_bytes(span.scalar, "little") & magnitude_mask(span.width)
        elif span.width:
            floats.append(span)
            edges += [start // width, stop // width]
    if floats:
        bits = buffer.view(f"<u{width}")[: max(edges) + 1]
        measure = _each_alone if len(floats) <= _FEW else _together
        for span, (smallest, largest) in zip(floats, measure(bits, edges), strict=True):
            span.smallest, span.largest = min(span.smallest, smallest), max(span.largest, largest)


def _each_alone(bits: NDArray[Any], edges: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Most take one pass: no magnitude is above all of their bits together, and below 2 that bound is close enough."""
    mask = magnitude_mask(bits.itemsize)
    unions = np.bitwise_or.reduceat(bits, edges)[::2].tolist()
    for start, stop, united in zip(edges[::2], edges[1::2], unions, strict=True):
        own = bits[start:stop]
        if (largest := united & mask) > mask >> 1:
            # As unsigned integers the negative floats come last, and as signed ones the positive.
            largest = max(int(own.max()) & mask, int(own.view(f"<i{bits.itemsize}").max()))
        yield 0 if united > mask else int(np.minimum.reduce(own)), largest


def _together(bits: NDArray[Any], edges: Sequence[int]) -> Iterator[tuple[int, int]]:
    """In three passes, but as few calls. Every other result of `reduceat` is of the gap between two parts."""
    bits &= bits.dtype.type(magnitude_mask(bits.itemsize))
    least, most = (kind.reduceat(bits, edges)[::2].tolist() for kind in (np.minimum, np.maximum))
    return zip(least, most, strict=True)


def _fill(stream: RawIOBase, piece: memoryview) -> None:
    while len(piece):
        if not (count := stream.readinto(piece)):
            raise DamagedFileError("ends in the middle of a tensor")
        piece = piece[count:]
