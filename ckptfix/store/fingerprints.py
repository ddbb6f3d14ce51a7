"""What a journal records of a file, to tell later whether it is still the same."""

import hashlib
from pathlib import Path

from ckptfix import bulk
from ckptfix.store import disk

_KIND = "crcs"
_PIECE = 1 << 20  # Part of the stored format.
_PER_JOB = 16

# What has been worked out during one command, so that no file is read twice.
Known = dict[tuple[object, ...], str | None]


def of(path: Path) -> str | None:
    """The SHA-256 of the size and of each MiB's CRC-32. That of the bytes would take longer than copying them."""
    if path.is_symlink() or not path.is_file():
        return disk.fingerprint(path)
    size = path.stat().st_size
    crcs = bytearray(4 * -(-size // _PIECE))

    def job(first: int) -> bulk.Job:
        buffer = memoryview(bytearray(min(_PIECE, size)))
        with path.open("rb") as stream:
            stream.seek(first * _PIECE)
            for index in range(first, min(first + _PER_JOB, len(crcs) // 4)):
                count = stream.readinto(buffer)
                crcs[4 * index : 4 * index + 4] = bulk.crc32(buffer[:count], 0).to_bytes(4, "little")
                yield count

    bulk.run(f"Reading {path.name}", size, [job(first) for first in range(0, len(crcs) // 4, _PER_JOB)])
    return f"{_KIND}:{hashlib.sha256(size.to_bytes(8, 'little') + crcs).hexdigest()}"


def matches(path: Path, recorded: str | None, known: Known) -> bool:
    """By the kind that was recorded: journals of format 1 have the SHA-256 of the bytes."""
    if recorded is None or not disk.exists(path):
        return recorded is None and not disk.exists(path)
    stat, compute = path.lstat(), of if recorded.startswith(f"{_KIND}:") else disk.fingerprint
    key = (path, compute, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if key not in known:
        known[key] = compute(path)
    return known[key] == recorded
