"""Make a new folder out of files that arrive one by one. It appears whole, by one rename, or not at all.

Until then the files wait in `.ckptfix/` under names that no loader knows, where the next try finds them.
"""

import hashlib
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckptfix.core.errors import CkptfixError
from ckptfix.store import disk


@dataclass(frozen=True)
class Expected:
    """A file to download, with the means to fetch it and to check a copy of it."""

    size: int
    fetch: Callable[[Path], Path]  # It puts the checked file in the given scratch folder and returns its path.
    is_right: Callable[[Path], bool]


def staging_folder(destination: Path) -> Path:
    """Return the folder that holds the unfinished download of `destination`."""
    root = disk.backup_owner(destination.parent) / disk.HOME
    staging = root / f"download-{destination.name}"
    if root.is_symlink() or staging.is_symlink():
        raise CkptfixError(f"{root} is or holds a link, and ckptfix keeps unfinished downloads there; move it away")
    return staging


def receive(destination: Path, files: Mapping[str, Expected], *, is_lone: bool = False) -> None:
    """Fetch the files that an earlier try didn't leave behind, and move them all to `destination` in one rename.

    The names must be plain relative paths. `destination` must be absent or an empty folder. With `is_lone`, it is the
    path of the single file instead.
    """
    staging = staging_folder(destination)
    disk.make_folder(staging)
    with disk.locked(staging):
        try:
            parts = {name: staging / hashlib.sha256(name.encode()).hexdigest()[:16] for name in files}
            _clear(staging, {part for name, part in parts.items() if part.is_file() and files[name].is_right(part)})
            absent = [name for name, part in parts.items() if not part.exists()]
            _require_space(staging, sum(files[name].size for name in absent))
            for name in absent:
                disk.move(files[name].fetch(staging / "incoming"), parts[name])
                disk.sync_folder(parts[name])  # Despite its name, this syncs a file too.
            for name, part in parts.items():
                if disk.exists(staging / "whole" / name):
                    raise CkptfixError(f"{name} and another file have the same name on this filesystem")
                disk.move(part, staging / "whole" / name)
            if destination.is_dir():
                destination.rmdir()
            disk.move(staging / "whole" / destination.name if is_lone else staging / "whole", destination)
        finally:
            with suppress(OSError):
                _clear(staging, {path for path in staging.iterdir() if path.is_file()})
                staging.rmdir()
                staging.parent.rmdir()


def _clear(staging: Path, kept: set[Path]) -> None:
    """Delete everything in the staging folder except the paths in `kept`."""
    for path in set(staging.iterdir()) - kept:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _require_space(staging: Path, needed: int) -> None:
    try:
        disk.require_space(staging, needed)
    except CkptfixError as error:  # Drop the advice to use --output, which is meant for a repair.
        raise CkptfixError(str(error).rpartition(", or ")[0]) from None
