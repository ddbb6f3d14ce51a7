"""A reader for the zip container of `torch.save`: one inner folder of records, which are stored uncompressed.

`zipfile` would work, but it loads a directory of whatever size a file claims, and takes several times as long over each
record.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ckptfix.core import bulk
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.tensor import CHUNK, ByteSource, FileRange
from ckptfix.formats import impostors, limits

LOCAL_SIGNATURE = b"PK\x03\x04"
_LOCAL = struct.Struct("<4s22xHH")
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END = struct.Struct("<4s6xHII2x")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s28xQQQ")
_IN_EXTRA = 0xFFFFFFFF  # This stands in for a number that needs 64 bits, which is in the zip64 extra field.
_STORED, _DEFLATED = 0, 8
_MALFORMED = "has a zip directory that is damaged"


class NoDirectoryError(DamagedFileError):
    """The end of the file, which holds the zip directory, is missing."""


@dataclass(frozen=True, eq=False)
class ZipRecord:
    """One file inside the zip."""

    source: ByteSource
    crc: int  # `torch.load` never checks it. 0 means that the writer computed none.

    def is_intact(self) -> bool:
        """Return whether the bytes match the CRC. A record without a CRC counts as intact."""
        if not self.crc:
            return True
        crc = 0
        for chunk in self.source.chunks(0, self.source.size):
            crc = bulk.crc32(chunk, crc)
        return crc == self.crc


@dataclass(frozen=True)
class _Deflated:
    """A compressed record, from a file that was unpacked and zipped again. torch still loads such files."""

    packed: FileRange
    size: int

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        inflater, inputs = zlib.decompressobj(-zlib.MAX_WBITS), self.packed.chunks(0, self.packed.size)

        def take(count: int) -> bytes:
            data = bytearray()
            while len(data) < count:
                packed = inflater.unconsumed_tail or next(inputs, b"")
                try:
                    piece = inflater.decompress(packed, count - len(data))
                except zlib.error as error:
                    raise DamagedFileError("has a compressed record that is damaged") from error
                if not piece and (inflater.eof or not packed):
                    raise DamagedFileError("has a compressed record that is cut short")
                data += piece
            return bytes(data)

        for position in range(0, start, CHUNK):
            take(min(CHUNK, start - position))
        for position in range(start, stop, CHUNK):
            yield take(min(CHUNK, stop - position))


def read(path: Path) -> dict[str, ZipRecord]:
    """Return each record by its name below the inner folder.

    That folder keeps the name that the file was first saved under.
    """
    size = path.stat().st_size
    records, names, total = {}, [], 0
    with path.open("rb") as stream:
        try:
            entries = list(_entries(*_read_directory(stream, size)))
        except struct.error as error:
            raise DamagedFileError(_MALFORMED) from error
        for name, method, crc, packed, length, offset in entries:
            start = data_start(stream, offset) if offset < size else None
            if start is None or start + packed > size or (method == _STORED and packed != length):
                raise DamagedFileError(f"has lost the record {name}: its zip directory points at other bytes")
            source = FileRange(path, start, packed, crc if method == _STORED else 0)
            records[name.partition("/")[2]] = ZipRecord(source if method == _STORED else _Deflated(source, length), crc)
            names.append(name)
            total += packed
    if total > size:
        raise DamagedFileError("has records that overlap")
    if "data.pkl" not in records:
        raise impostors.packed(names[0] if names else "nothing")
    return records


def data_start(stream: IO[bytes], offset: int) -> int | None:
    """Return where the data of the record with its header at `offset` starts, or None if no header is there."""
    stream.seek(offset)
    header = stream.read(_LOCAL.size)
    if len(header) < _LOCAL.size:
        return None
    signature, name_length, extra_length = _LOCAL.unpack(header)
    return offset + _LOCAL.size + name_length + extra_length if signature == LOCAL_SIGNATURE else None


def _read_directory(stream: IO[bytes], size: int) -> tuple[bytes, int]:
    """Return the zip directory's bytes and its number of entries.

    The directory is found through the end record, which only a comment may follow.
    """
    stream.seek(max(size - (1 << 16) - _END.size - _LOCATOR.size, 0))
    tail = stream.read((1 << 16) + _END.size + _LOCATOR.size)
    end_offset = tail.rfind(b"PK\x05\x06", 0, max(len(tail) - _END.size + 4, 0))
    if end_offset < _LOCATOR.size:
        raise NoDirectoryError(f"is cut short or overwritten: no zip directory ends its {size:,} bytes")
    _, count, length, offset = _END.unpack_from(tail, end_offset)
    signature, end64_offset = _LOCATOR.unpack_from(tail, end_offset - _LOCATOR.size)
    if signature == b"PK\x06\x07":
        stream.seek(min(end64_offset, size))
        signature, count, length, offset = _END64.unpack(stream.read(_END64.size))
        if signature != b"PK\x06\x06":
            raise DamagedFileError(_MALFORMED)
    if offset + length > size or count * _ENTRY.size > length:
        raise DamagedFileError(_MALFORMED)
    limits.check(count - 16, limits.TENSORS, "tensors")  # A few records hold none.
    limits.check(length, limits.HEADER, "bytes of zip directory")
    stream.seek(offset)
    return stream.read(length), count


def _entries(directory: bytes, count: int) -> Iterator[tuple[str, int, int, int, int, int]]:
    """Yield each file's name, compression method, CRC, packed size, unpacked size and header offset."""
    at = 0
    for _ in range(count):
        signature, flags, method, crc, packed, length, *lengths, offset = _ENTRY.unpack_from(directory, at)
        if signature != b"PK\x01\x02":
            raise DamagedFileError(_MALFORMED)
        if flags & 1 or method not in (_STORED, _DEFLATED):
            raise UnknownFormatError("is a zip that is encrypted, or compressed in a way that torch doesn't read")
        at += _ENTRY.size
        name = directory[at : at + lengths[0]].decode(errors="replace")
        if _IN_EXTRA in (length, packed, offset):
            extra = directory[at + lengths[0] : at + lengths[0] + lengths[1]]
            length, packed, offset = _with_zip64_values(extra, [length, packed, offset])
        at += sum(lengths)
        if not name.endswith("/"):
            yield name, method, crc, packed, length, offset


def _with_zip64_values(extra: bytes, numbers: list[int]) -> list[int]:
    """Return the numbers, with each placeholder replaced by its 64-bit value from the zip64 extra field."""
    at = 0
    while (field := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(_IN_EXTRA)}Q", extra, at + 4))
    return [next(wide) if number == _IN_EXTRA else number for number in numbers]
