"""The zip container of `torch.save`: one inner folder of records, which are stored aligned and uncompressed."""

import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ckptfix.formats.errors import DamagedFileError, UnknownFormatError
from ckptfix.formats.tensor import FileRange, Source, read_chunks

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP64_FIELD = 20
_ALIGNMENT = 64


@dataclass(frozen=True)
class Record:
    source: Source
    crc: int

    def is_intact(self) -> bool:
        """`torch.load` never checks this. A CRC of 0 means that the writer computed none."""
        if not self.crc:
            return True
        crc = 0
        for chunk in self.source.chunks(0, self.source.size):
            crc = zlib.crc32(chunk, crc)
        return crc == self.crc


@dataclass(frozen=True)
class _Deflated:
    """A record of a file that was unpacked and zipped again. torch still loads those."""

    path: Path
    member: str
    size: int

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        with _as_damage("has a compressed record that is damaged"), zipfile.ZipFile(self.path) as archive:
            stream = archive.open(self.member)
            stream.seek(start)
            yield from read_chunks(stream, stop - start)


@contextmanager
def _as_damage(cause: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, struct.error) as error:
        raise DamagedFileError(cause) from error


def read(path: Path) -> dict[str, Record]:
    """Each record by its name below the inner folder, which keeps the name that the file was first saved under."""
    size = path.stat().st_size
    with path.open("rb") as stream:
        with _as_damage(f"is cut short or overwritten: no zip directory ends its {size:,} bytes"):
            members = zipfile.ZipFile(stream).infolist()
        return {
            member.filename.partition("/")[2]: Record(_source(path, stream, size, member), member.CRC)
            for member in members
            if not member.filename.endswith("/")
        }


def _source(path: Path, stream: IO[bytes], size: int, member: zipfile.ZipInfo) -> Source:
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnknownFormatError("is a zip that is encrypted, or compressed in a way that torch doesn't read")
    if member.compress_type == zipfile.ZIP_DEFLATED:
        return _Deflated(path, member.filename, member.file_size)
    if 0 <= member.header_offset <= size - _LOCAL_HEADER.size:
        stream.seek(member.header_offset)
        signature, name_length, extra_length = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
        start = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        if signature == b"PK\x03\x04" and start + member.file_size <= size:
            return FileRange(path, start, member.file_size)
    raise DamagedFileError(f"has lost the record {member.filename}: its zip directory points at other bytes")


def write(stream: IO[bytes], records: Iterable[tuple[str, int, Iterable[bytes]]]) -> None:
    """Write (name, size, pieces) records. The same records always give the same bytes."""
    with zipfile.ZipFile(stream, "w") as archive:
        for name, size, pieces in records:
            member = zipfile.ZipInfo(f"archive/{name}")
            is_large = size > zipfile.ZIP64_LIMIT
            header = _LOCAL_HEADER.size + len(member.filename) + 4 + _ZIP64_FIELD * is_large
            padding = -(stream.tell() + header) % _ALIGNMENT  # For `torch.load(mmap=True)`.
            member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=is_large) as record:
                for piece in pieces:
                    record.write(piece)
