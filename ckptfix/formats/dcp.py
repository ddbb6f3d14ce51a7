"""A reader for the shards of torch.distributed.checkpoint.

A shard is a series of `torch.save` files, back to back, at the offsets that the index gives.
"""

import io
import math
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from ckptfix.core.dtypes import DType
from ckptfix.core.file_errors import DamagedFileError
from ckptfix.core.tensor import FileRange, Tensor
from ckptfix.formats import archive, impostors, joined, scan, torchzip
from ckptfix.formats.dcp_index import IndexEntry, Piece
from ckptfix.formats.inert import Global
from ckptfix.formats.torchzip import TorchZip


@dataclass(frozen=True)
class Shard:
    """The value of each piece in one shard, and the names that the pickles of the opened pieces import."""

    values: Mapping[Piece, Any]
    globals: frozenset[Global]


def by_file(entries: Sequence[IndexEntry]) -> dict[str, dict[Piece, DType | None]]:
    """Return the pieces in each shard file, each with its dtype, or with None if it is not a tensor."""
    files: dict[str, dict[Piece, DType | None]] = {}
    for entry in entries:
        for piece in entry.pieces:
            files.setdefault(piece.file, {})[piece] = entry.dtype
    return files


def read_shard(path: Path, pieces: Mapping[Piece, DType | None], *, reads_values: bool) -> Shard:
    """Read these pieces from one shard, and raise DamagedFileError if it doesn't hold them.

    Without `reads_values`, only scalars and values that are not tensors are opened now.
    """
    size, expected_size = path.stat().st_size, max(piece.offset + piece.length for piece in pieces)
    with path.open("rb") as stream:
        impostors.check(stream.read(256))
        if size < expected_size:
            raise impostors.cut_short(size, expected_size)
        if zeros_error := impostors.zero_tail(stream, expected_size):
            raise zeros_error
    values, opened = {}, []
    for piece, dtype in pieces.items():
        if dtype and piece.shape and not reads_values:
            values[piece] = Tensor.dense(dtype, piece.shape, _Unopened(path, piece, dtype))
        else:
            opened.append(_open(path, piece, dtype))
            values[piece] = opened[-1].value
    names = frozenset(name for content in opened for name in content.globals)
    if reads_values:
        records = {
            f"{number}/{name}": record
            for number, content in enumerate(opened)
            for name, record in content.records.items()
        }
        storages = tuple(storage for content in opened for storage in content.storages)
        scan.check(path, TorchZip(None, names, 2, records, storages))
    return Shard(values, names)


def assembled(entries: Sequence[IndexEntry], shards: Mapping[str, Shard]) -> dict[tuple[str | int, ...], Any]:
    """Return each whole value by its path, leaving out those that have a piece in a shard that is not given."""
    values = {}
    for entry in entries:
        if all(piece.file in shards for piece in entry.pieces):
            boxes = [joined.Box(piece.corner, shards[piece.file].values[piece]) for piece in entry.pieces]
            values[entry.path] = joined.tiled(entry.dtype, entry.shape, boxes) if entry.dtype else boxes[0].tensor
    return values


def _open(path: Path, piece: Piece, dtype: DType | None) -> TorchZip:
    """Read one piece, check it against the index, and make its byte ranges refer to the shard's file."""
    try:
        content = torchzip.read(cast(Path, _Window(path, piece.offset, piece.length)))
    except DamagedFileError as error:
        raise DamagedFileError(
            f"doesn't hold at byte {piece.offset:,} what its index lists: it is damaged, or from another save"
        ) from error
    value = content.value
    if dtype and not (isinstance(value, Tensor) and (value.dtype, value.shape) == (dtype, piece.shape)):
        raise DamagedFileError("holds other tensors than its index lists: it is from another rank or another save")

    def in_shard(source: Any) -> Any:
        return replace(source, path=path, offset=piece.offset + source.offset) if type(source) is FileRange else source

    for storage in content.storages:
        storage.source = in_shard(storage.source)
    records = {name: archive.ZipRecord(in_shard(record.source), record.crc) for name, record in content.records.items()}
    return replace(content, records=records)


@dataclass(frozen=True)
class _Unopened:
    """The bytes of a piece that is opened only when they are read."""

    path: Path
    piece: Piece
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.piece.shape) * self.dtype.size

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        tensor = _open(self.path, self.piece, self.dtype).value
        return joined.end_to_end(self.dtype, tensor.shape, [tensor]).storage.source.chunks(start, stop)


@dataclass(frozen=True)
class _Window:
    """A range of a file, which imitates a `Path` so that the readers treat it as a separate file."""

    path: Path
    start: int
    size: int

    def stat(self) -> os.stat_result:
        return os.stat_result((stat.S_IFREG, 0, 0, 1, 0, 0, self.size, 0, 0, 0))

    def open(self, mode: str = "rb", buffering: int = -1) -> io.RawIOBase:
        return _WindowStream(self)


class _WindowStream(io.RawIOBase):
    def __init__(self, window: _Window) -> None:
        self._window, self._position = window, 0
        self._stream = window.path.open("rb")

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._window.size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._window.start + self._position)
        data = self._stream.read(max(min(len(buffer), self._window.size - self._position), 0))
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if hasattr(self, "_stream"):
            self._stream.close()
        super().close()
