"""A single pass over a file's data, on a few threads.

It checks each CRC, and records each storage's extremes for the `values` module.
"""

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

_PIECE = 1 << 22  # A piece of this size stays in the processor's cache from the read to its last use.
_JOB = 1 << 25  # A job takes spans until it has at least this many bytes.
_FEW = 8  # With more tensors than this in a piece, calls for each tensor would cost more than an extra pass.


@dataclass(eq=False)
class _Span:
    """A range of bytes to scan, and what is known about it so far."""

    source: FileRange
    width: int  # This is the size of its floats in bytes, or 0 if it holds no floats.
    expected_crc: int  # This is 0 if there is no CRC to check.
    crc: int = 0
    smallest: int = 1 << 64
    largest: int = 0
    scalar: bytes | None = None


@dataclass(eq=False)
class _Window:
    """The bytes that one read brings in.

    Threads wait for each other at every call, so small tensors share their calls.
    """

    offset: int
    parts: list[tuple[_Span, int, int]]  # Each span comes with its start and stop in the window.
    size: int = 0
    width: int = 0  # All of its floats have this size, except in spans that hold a single float.


# This maps each span's offset to whether its CRC holds, its extremes, and its bytes if it is a single float.
_Results = dict[int, tuple[bool, Extremes | None, bytes | None]]
_cache: ContextVar[dict[tuple[object, ...], _Results] | None] = ContextVar("memory", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Cache scans inside this block, so that an unchanged file is scanned only once, even if it has been moved."""
    known = _cache.get()
    token = _cache.set({} if known is None else known)
    try:
        yield
    finally:
        _cache.reset(token)


def check(path: Path, content: Content) -> None:
    """Scan a file, and store the extremes of its floats in their storages. Raise DamagedFileError if a CRC fails."""
    if isinstance(content, TorchZip):
        storages: Sequence[Storage] = content.storages
        records = list(content.records.values())
    else:
        storages, records = [tensor.storage for tensor in content.tensors.values()], []
    floats = [
        (storage, storage.source, storage.dtype.size)
        for storage in storages
        if storage.dtype and storage.dtype.is_float and storage.source.size
    ]
    ranges = {
        record.source.offset: (record.source, 0)
        for record in records
        if isinstance(record.source, FileRange) and record.source.size
    }
    ranges |= {source.offset: (source, width) for _, source, width in floats if isinstance(source, FileRange)}
    in_order = (ranges[offset] for offset in sorted(ranges))
    results = _scan(path, [_Span(source, width, source.crc) for source, width in in_order])
    damaged = sum(not is_intact for is_intact, *_ in results.values())
    damaged += sum(not record.is_intact() for record in records if not isinstance(record.source, FileRange))
    if damaged:
        raise DamagedFileError(f"has changed since it was saved: the CRC fails for {damaged} of its records")
    for storage, source, width in floats:
        if isinstance(source, FileRange) and ranges[source.offset] == (source, width):
            _, storage.extremes, storage.scalar = results[source.offset]


def _scan(path: Path, spans: Sequence[_Span]) -> _Results:
    """Return the result for each span, from the cache if this file has already been scanned."""
    cache, key = _cache.get(), None
    if cache is not None and (stat := path.stat()).st_ino:  # Some mounts don't number their files.
        key = (path.name, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns)
        if key in cache:
            return cache[key]
    batches = _batches(spans)
    results: _Results = {}
    total = sum(span.source.size for span in spans)
    bulk.run(f"Checking {path.name}", total, [_job(path, batch, results) for batch in batches])
    if cache is not None and key:
        cache[key] = results
    return results


def _batches(spans: Sequence[_Span]) -> list[list[_Span]]:
    """Return the spans in order, grouped into one batch for each job."""
    batches: list[list[_Span]] = []
    size = 0
    for span in spans:
        if not batches or size >= _JOB:
            batches.append([])
            size = 0
        batches[-1].append(span)
        size += span.source.size
    return batches


def _windows(spans: Sequence[_Span]) -> Iterator[_Window]:
    """Yield the reads that cover these spans. Each is at most `_PIECE` bytes long."""
    window = _Window(spans[0].source.offset, [])
    for span in spans:
        source = span.source
        width = 0 if span.width == source.size else span.width
        for start in range(source.offset, source.offset + source.size, _PIECE):
            stop = min(start + _PIECE, source.offset + source.size)
            is_compatible = not width or (window.width in (0, width) and (start - window.offset) % width == 0)
            if not (is_compatible and window.offset <= start and stop - window.offset <= _PIECE):
                yield window
                window = _Window(start, [])
            window.parts.append((span, start - window.offset, stop - window.offset))
            window.size, window.width = max(window.size, stop - window.offset), window.width or width
    yield window


def _job(path: Path, spans: Sequence[_Span], results: _Results) -> bulk.Job:
    """Scan these spans, yielding the number of bytes done after each read, and then store their results."""
    extent = max(span.source.offset + span.source.size for span in spans) - spans[0].source.offset
    buffer = np.empty(min(_PIECE, extent) // 8 * 8 + 16, np.uint8)  # `reduceat` needs an element where a part stops.
    with path.open("rb", buffering=0) as stream:
        for window in _windows(spans):
            stream.seek(window.offset)
            _read_fully(stream, buffer.data[: window.size])
            _measure_window(window, buffer)
            yield sum(stop - start for _, start, stop in window.parts)
    for span in spans:
        extremes = Extremes(span.smallest, span.largest) if span.width else None
        results[span.source.offset] = (span.crc == span.expected_crc, extremes, span.scalar)


def _measure_window(window: _Window, buffer: NDArray[np.uint8]) -> None:
    """Update the CRC and the extremes of each span in the window, from the bytes in `buffer`."""
    raw, width, floats, edges = buffer.data, window.width, [], []
    for span, start, stop in window.parts:
        if span.expected_crc:
            span.crc = bulk.crc32(raw[start:stop], span.crc)
        if span.width == span.source.size:
            span.scalar = bytes(raw[start:stop])
            span.smallest = span.largest = int.from_bytes(span.scalar, "little") & magnitude_mask(span.width)
        elif span.width:
            floats.append(span)
            edges += [start // width, stop // width]
    if floats:
        bits = buffer.view(f"<u{width}")[: max(edges) + 1]
        measure = _extremes_separately if len(floats) <= _FEW else _extremes_together
        for span, (smallest, largest) in zip(floats, measure(bits, edges), strict=True):
            span.smallest, span.largest = min(span.smallest, smallest), max(span.largest, largest)


def _extremes_separately(bits: NDArray[Any], edges: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield bounds on the smallest and largest magnitude of each part, measuring one part at a time.

    Most parts take one pass: no magnitude exceeds the bitwise OR of them all, and below 2 that bound is close enough.
    """
    mask = magnitude_mask(bits.itemsize)
    unions = np.bitwise_or.reduceat(bits, edges)[::2].tolist()
    for start, stop, union in zip(edges[::2], edges[1::2], unions, strict=True):
        part = bits[start:stop]
        if (largest := union & mask) > mask >> 1:
            # As unsigned integers the negative floats come last, and as signed ones the positive.
            largest = max(int(part.max()) & mask, int(part.view(f"<i{bits.itemsize}").max()))
        yield 0 if union > mask else int(np.minimum.reduce(part)), largest


def _extremes_together(bits: NDArray[Any], edges: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Return the smallest and largest magnitude of each part, in three passes and three calls for all parts.

    Every second result of `reduceat` is for the gap between two parts, and is skipped.
    """
    bits &= bits.dtype.type(magnitude_mask(bits.itemsize))
    least, most = (ufunc.reduceat(bits, edges)[::2].tolist() for ufunc in (np.minimum, np.maximum))
    return zip(least, most, strict=True)


def _read_fully(stream: RawIOBase, piece: memoryview) -> None:
    while len(piece):
        if not (count := stream.readinto(piece)):
            raise DamagedFileError("ends in the middle of a tensor")
        piece = piece[count:]
