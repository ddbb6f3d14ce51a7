"""A writer for the zip container of `torch.save`. It never seeks, because some mounts can't seek in a new file."""

import struct
from collections.abc import Iterable
from typing import IO

from ckptfix.core import bulk
from ckptfix.core.tensor import LARGE, ByteSource, FileRange
from ckptfix.formats.archive import LOCAL_SIGNATURE

_ALIGNMENT = 64  # `torch.load(mmap=True)` needs the data to be aligned.
_IN_EXTRA = 0xFFFFFFFF
# These header fields mean: zip64; UTF-8 names, with the CRC after the data; not compressed; dated 1980-01-01.
_COMMON = struct.pack("<5H", 45, 0x808, 0, 0, 0x21)


def write(stream: IO[bytes], records: Iterable[tuple[str, ByteSource]]) -> None:
    """Write the records as a zip file. The same records always give the same bytes."""
    directory, count, position = bytearray(), 0, 0
    for record, source in records:
        name, size = f"archive/{record}".encode(), source.size
        header = _local_header(name, source, position)
        stream.write(header)
        crc = _write_data(stream, source)
        descriptor = struct.pack("<4sIQQ" if size >= _IN_EXTRA else "<4sIII", b"PK\x07\x08", crc, size, size)
        stream.write(descriptor)
        directory += _entry(name, crc, size, position)
        count, position = count + 1, position + len(header) + size + len(descriptor)
    length = len(directory)
    directory += struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, length, position)
    directory += struct.pack("<4sIQI", b"PK\x06\x07", 0, position + length, 1)
    short = [*[min(count, 0xFFFF)] * 2, min(length, _IN_EXTRA), min(position, _IN_EXTRA)]
    stream.write(directory + struct.pack("<4s4xHHII2x", b"PK\x05\x06", *short))


def _local_header(name: bytes, source: ByteSource, position: int) -> bytes:
    """Return the header of a record that starts at `position`, padded so that its data is aligned.

    A large aligned record that is copied from a file keeps its offset within a filesystem block.
    """
    extra = struct.pack("<HH16x", 1, 16) if source.size >= _IN_EXTRA else b""
    start = position + 30 + len(name) + len(extra) + 4
    padding = -start % _ALIGNMENT
    if isinstance(source, FileRange) and source.size >= LARGE and source.offset % _ALIGNMENT == 0:
        padding = (source.offset - start) % bulk.BLOCK
    extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
    return LOCAL_SIGNATURE + _COMMON + struct.pack("<12xHH", len(name), len(extra)) + name + extra


def _write_data(stream: IO[bytes], source: ByteSource) -> int:
    """Write a record's data, and return its CRC.

    A record that is only copied keeps its original CRC, so a later check of the CRC also checks the copy.
    """
    if isinstance(source, FileRange) and source.crc:
        source.copy_to(stream, 0, source.size)
        return source.crc
    crc = 0
    for chunk in source.chunks(0, source.size):
        crc = bulk.crc32(chunk, crc)
        stream.write(chunk)
    return crc


def _entry(name: bytes, crc: int, size: int, offset: int) -> bytes:
    """Return a record's entry in the zip directory."""
    wide = [number for number in (size, size, offset) if number >= _IN_EXTRA]
    extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    size, offset = min(size, _IN_EXTRA), min(offset, _IN_EXTRA)
    numbers = struct.pack("<IIIHH10xI", crc, size, size, len(name), len(extra), offset)
    return b"PK\x01\x02" + struct.pack("<H", 45) + _COMMON + numbers + name + extra
