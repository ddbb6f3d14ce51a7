"""Detect whether a trainer is still writing to a folder."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ckptfix.store import disk

_RECENT = 600  # A folder that has not changed for this many seconds is not being written.
_WATCH = 1.5  # A folder is watched for changes for this many seconds.


def is_being_written(folder: Path) -> bool:
    """Return whether a process is still writing to the folder, or to the file if a checkpoint is one.

    A save that was killed leaves the same files as one in progress, so this looks for a writer or for a change.
    """
    try:
        stamps = _stamps(folder)
        newest = max([folder.stat().st_mtime, *(nanoseconds / 1e9 for _, nanoseconds in stamps.values())])
        if time.time() - newest > _RECENT:
            return False
        return _has_writer(folder.resolve()) or _changes_while_watched(folder, stamps)
    except FileNotFoundError:  # A temporary file vanished, or the trainer is deleting an old checkpoint.
        return True


def _changes_while_watched(folder: Path, stamps: Mapping[str, tuple[int, int]]) -> bool:
    """Wait briefly, and return whether the folder's files now differ from `stamps`.

    This detects a writer that is on another machine, or that is between two files.
    """
    time.sleep(_WATCH)
    return _stamps(folder) != stamps


def _stamps(path: Path) -> dict[str, tuple[int, int]]:
    return disk.stamps(disk.listing(path) if path.is_dir() else {path.name: path})


def _has_writer(folder: Path) -> bool:
    """Return whether a process on this machine has a file in the folder open for writing.

    This works only on Linux, where the mode of each link in /proc shows the access that the file was opened with.
    """
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    if descriptor.readlink().is_relative_to(folder) and descriptor.lstat().st_mode & 0o200:
                        return True
    return False
