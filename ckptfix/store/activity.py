"""Whether a trainer is still writing to a folder."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ckptfix.store import disk

_RECENT, _WATCH = 600, 1.5  # Seconds.


def is_being_written(folder: Path) -> bool:
    """A save that was killed looks the same in the files, so this looks for a writer, or for change."""
    try:
        stamps = disk.stamps(disk.listing(folder))
        newest = max([folder.stat().st_mtime, *(nanoseconds / 1e9 for _, nanoseconds in stamps.values())])
        if time.time() - newest > _RECENT:
            return False
        return _has_writer(folder.resolve()) or _changes(folder, stamps)
    except FileNotFoundError:  # A temporary file, or the trainer's rotation.
        return True


def _changes(folder: Path, stamps: Mapping[str, tuple[int, int]]) -> bool:
    """For a writer on another machine, or between two files."""
    time.sleep(_WATCH)
    return disk.stamps(disk.listing(folder)) != stamps


def _has_writer(folder: Path) -> bool:
    """Only Linux tells, and gives a link's mode the access that the file was opened with."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    if descriptor.readlink().is_relative_to(folder) and descriptor.lstat().st_mode & 0o200:
                        return True
    return False
