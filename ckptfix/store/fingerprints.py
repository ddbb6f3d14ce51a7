"""What a journal records of a file, to tell later whether it is still the same."""

import hashlib
import struct
from pathlib import Path

from ckptfix.core import bulk
from ckptfix.store import disk

_KIND = "crcs"
_PIECE = 1 << 20  # Part of the stored format.
_PER_JOB = 32

# What has been worked out during one command, so that no file is read twice.
Known = dict[tuple[object, ...], str | None]


class Reading:
    """A fingerprint in the making. A caller with a thread to spare may take some of its jobs, and run each to its end.

    It is the SHA-256 of the size and of each MiB's CRC-32. That of the bytes would take longer than copying them.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._is_plain = path, path.is_file() and not path.is_symlink()
        self._size = path.stat().st_size if self._is_plain else 0
        self._crcs = [0] * -(-self._size // _PIECE)
        self._firsts = iter(range(0, len(self._crcs), _PER_JOB))
        self.jobs = map(self._job, self._firsts)

    def result(self) -> str | None:
        if not self._is_plain:
            return disk.fingerprint(self._path)
        if left := list(self._firsts):
            bulk.run(f"Reading {self._path.name}", self._size - left[0] * _PIECE, [self._job(own) for own in left])
        summed = struct.pack(f"<Q{len(self._crcs)}I", self._size, *self._crcs)
        return f"{_KIND}:{hashlib.sha256(summed).hexdigest()}"

    def _job(self, first: int) -> bulk.Job:
        buffer = memoryview(bytearray(min(_PIECE, self._size)))
        with self._path.open("rb") as stream:
            stream.seek(first * _PIECE)
            for index in range(first, min(first + _PER_JOB, len(self._crcs))):
                count = stream.readinto(buffer)
                self._crcs[index] = bulk.crc32(buffer[:count], 0)
                yield count


def of(path: Path) -> str | None:
    return Reading(path).result()


def matches(path: Path, recorded: str | None, known: Known) -> bool:
    """By the kind that was recorded: journals of format 1 have the SHA-256 of the bytes."""
    if recorded is None or not disk.exists(path):
        return recorded is None and not disk.exists(path)
    stat, compute = path.lstat(), of if recorded.startswith(f"{_KIND}:") else disk.fingerprint
    key = (path, compute, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if key not in known:
        known[key] = compute(path)
    return known[key] == recorded
