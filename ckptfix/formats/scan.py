"""One pass over a file's data, on a few threads: it checks each CRC, and notes each storage's extremes for `values`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from io import RawIOBase
from pathlib import Path

import numpy as np

from ckptfix import bulk
from ckptfix.formats.detect import Content
from ckptfix.formats.errors import DamagedFileError
from ckptfix.formats.tensor import Extremes, FileRange, Storage
from ckptfix.formats.torchzip import TorchZip

_PIECE = 1 << 20  # It stays in the processor's cache from the read to the last look at it.
_JOB = 1 << 24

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


def _job(path: Path, spans: Sequence[_Span], found: _Found) -> bulk.Job:
    buffer = np.empty(_PIECE, np.uint8)
    raw, views = buffer.data, {width: buffer.view(f"<u{width}") for width in (2, 4, 8)}
    masks = {width: view.dtype.type((1 << 8 * width - 1) - 1) for width, view in views.items()}
    with path.open("rb", buffering=0) as stream:
        for source, width in spans:
            stream.seek(source.offset)
            crc, smallest, largest, scalar = 0, 1 << 64, 0, None
            for start in range(0, source.size, _PIECE):
                piece = raw[: min(_PIECE, source.size - start)]
                _fill(stream, piece)
                if source.crc:
                    crc = bulk.crc32(piece, crc)
                if width == source.size:
                    scalar = bytes(piece)
                    smallest = largest = int.from_bytes(scalar, "little") & int(masks[width])
                elif width:
                    bits = views[width][: len(piece) // width]
                    bits &= masks[width]
                    smallest, largest = min(smallest, int(bits.min())), max(largest, int(bits.max()))
                yield len(piece)
            found[source.offset] = (crc == source.crc, Extremes(smallest, largest) if width else None, scalar)


def _fill(stream: RawIOBase, piece: memoryview) -> None:
    while len(piece):
        if not (count := stream.readinto(piece)):
            raise DamagedFileError("ends in the middle of a tensor")
        piece = piece[count:]
