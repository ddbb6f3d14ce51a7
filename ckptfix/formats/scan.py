"""One pass over a file's data, on a few threads: it checks each CRC, and notes each storage's extremes for `values`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from io import RawIOBase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ckptfix import bulk
from ckptfix.formats.detect import Content
from ckptfix.formats.errors import DamagedFileError
from ckptfix.formats.tensor import Extremes, FileRange, Storage
from ckptfix.formats.torchzip import TorchZip

_PIECE = 1 << 22  # It stays in the processor's cache from the read to the last look at it.
_JOB = 1 << 25
_MAGNITUDE = {width: (1 << 8 * width - 1) - 1 for width in (2, 4, 8)}  # All of a float's bits but its sign.

_Span = tuple[FileRange, int]  # With the size of its floats, or 0.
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
    spans = {r.source.offset: (r.source, 0) for r in records if isinstance(r.source, FileRange) and r.source.size}
    spans |= {source.offset: (source, width) for _, source, width in floats if isinstance(source, FileRange)}
    found = _found(path, [spans[offset] for offset in sorted(spans)])
    damaged = sum(not is_intact for is_intact, *_ in found.values())
    damaged += sum(not record.is_intact() for record in records if not isinstance(record.source, FileRange))
    if damaged:
        raise DamagedFileError(f"has changed since it was saved: the CRC fails for {damaged} of its records")
    for storage, source, width in floats:
        if isinstance(source, FileRange) and spans[source.offset] == (source, width):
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
        size += span[0].size
    found: _Found = {}
    total = sum(source.size for source, _ in spans)
    bulk.run(f"Checking {path.name}", total, [_job(path, batch, found) for batch in batches])
    if memory is not None and key:
        memory[key] = found
    return found


@dataclass(eq=False)
class _Tally:
    """What is known of a span so far."""

    source: FileRange
    width: int
    crc: int = 0
    smallest: int = 1 << 64
    largest: int = 0
    scalar: bytes | None = None


@dataclass(eq=False)
class _Window:
    """What one read brings in. Threads wait for each other at every call, so small tensors share their calls."""

    offset: int
    parts: list[tuple[_Tally, int, int]]  # With where each starts and stops in the window.
    size: int = 0
    width: int = 0  # That of all its floats, but for single ones.


def _windows(tallies: Sequence[_Tally]) -> Iterator[_Window]:
    window = _Window(tallies[0].source.offset, [])
    for tally in tallies:
        source = tally.source
        width = 0 if tally.width == source.size else tally.width
        for start in range(source.offset, source.offset + source.size, _PIECE):
            stop = min(start + _PIECE, source.offset + source.size)
            is_alike = not width or (window.width in (0, width) and (start - window.offset) % width == 0)
            if not (is_alike and window.offset <= start and stop - window.offset <= _PIECE):
                yield window
                window = _Window(start, [])
            window.parts.append((tally, start - window.offset, stop - window.offset))
            window.size, window.width = max(window.size, stop - window.offset), window.width or width
    yield window


def _job(path: Path, spans: Sequence[_Span], found: _Found) -> bulk.Job:
    tallies = [_Tally(*span) for span in spans]
    extent = max(source.offset + source.size for source, _ in spans) - spans[0][0].offset
    buffer = np.empty(min(_PIECE, extent) // 8 * 8 + 16, np.uint8)  # `reduceat` needs an element where a part stops.
    with path.open("rb", buffering=0) as stream:
        for window in _windows(tallies):
            stream.seek(window.offset)
            _fill(stream, buffer.data[: window.size])
            _count(window, buffer)
            yield sum(stop - start for _, start, stop in window.parts)
    for own in tallies:
        extremes = Extremes(own.smallest, own.largest) if own.width else None
        found[own.source.offset] = (own.crc == own.source.crc, extremes, own.scalar)


def _count(window: _Window, buffer: NDArray[np.uint8]) -> None:
    raw, width, floats, edges = buffer.data, window.width, [], []
    for tally, start, stop in window.parts:
        if tally.source.crc:
            tally.crc = bulk.crc32(raw[start:stop], tally.crc)
        if tally.width == tally.source.size:
            tally.scalar = bytes(raw[start:stop])
            tally.smallest = tally.largest = int.from_bytes(tally.scalar, "little") & _MAGNITUDE[tally.width]
        elif tally.width:
            floats.append(tally)
            edges += [start // width, stop // width]
    if floats:
        bits = buffer.view(f"<u{width}")[: max(edges) + 1]
        bits &= bits.dtype.type(_MAGNITUDE[width])
        # Every other result is of the gap between two parts.
        least, most = (kind.reduceat(bits, edges)[::2].tolist() for kind in (np.minimum, np.maximum))
        for tally, smallest, largest in zip(floats, least, most, strict=True):
            tally.smallest, tally.largest = min(tally.smallest, smallest), max(tally.largest, largest)


def _fill(stream: RawIOBase, piece: memoryview) -> None:
    while len(piece):
        if not (count := stream.readinto(piece)):
            raise DamagedFileError("ends in the middle of a tensor")
        piece = piece[count:]
