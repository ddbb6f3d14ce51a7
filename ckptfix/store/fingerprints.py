"""The fingerprints that a journal records, to tell later whether a file is still the same."""

import hashlib
import math
import struct
from pathlib import Path

from ckptfix.core import bulk
from ckptfix.store import disk

_KIND = "crcs"
_PIECE = 1 << 20  # This size is part of the stored format.
_PIECES_PER_JOB = 32

# This caches the fingerprints computed during one command, so that no file is read twice.
Cache = dict[tuple[object, ...], str | None]


def of(path: Path) -> str | None:
    """Return the SHA-256 of a file's size and of each MiB's CRC-32. Hashing its bytes would be slower than a copy."""
    if not path.is_file() or path.is_symlink():
        return disk.fingerprint(path)
    size = path.stat().st_size
    crcs = [0] * math.ceil(size / _PIECE)

    def job(first: int) -> bulk.Job:
        buffer = memoryview(bytearray(min(_PIECE, size)))
        with path.open("rb") as stream:
            stream.seek(first * _PIECE)
            for index in range(first, min(first + _PIECES_PER_JOB, len(crcs))):
                count = stream.readinto(buffer)
                crcs[index] = bulk.crc32(buffer[:count], 0)
                yield count

    bulk.run(f"Reading {path.name}", size, [job(first) for first in range(0, len(crcs), _PIECES_PER_JOB)])
    summed = struct.pack(f"<Q{len(crcs)}I", size, *crcs)
    return f"{_KIND}:{hashlib.sha256(summed).hexdigest()}"


def matches(path: Path, recorded: str | None, known: Cache) -> bool:
    """Return whether the file has the recorded fingerprint, where None means that there is no file.

    It computes the same kind as was recorded, since journals of format 1 have the SHA-256 of the bytes.
    """
    if recorded is None or not disk.exists(path):
        return recorded is None and not disk.exists(path)
    stat, compute = path.lstat(), of if recorded.startswith(f"{_KIND}:") else disk.fingerprint
    key = (path, compute, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if key not in known:
        known[key] = compute(path)
    return known[key] == recorded
