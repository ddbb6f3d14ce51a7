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
    size: int
    fetch: Callable[[Path], Path]  # Puts the checked file somewhere in the given scratch folder, and says where.
    is_right: Callable[[Path], bool]


def waiting_room(destination: Path) -> Path:
    root = disk.keeper(destination.parent) / disk.HOME
    room = root / f"download-{destination.name}"
    if root.is_symlink() or room.is_symlink():
        raise CkptfixError(f"{root} is or holds a link, and ckptfix keeps unfinished downloads there; move it away")
    return room


def receive(destination: Path, files: Mapping[str, Expected], *, is_lone: bool = False) -> None:
    """The names must be plain ones. `destination` is absent or an empty folder, or for a lone file, that file."""
    room = waiting_room(destination)
    disk.make_folder(room)
    with disk.locked(room):
        try:
            parts = {name: room / hashlib.sha256(name.encode()).hexdigest()[:16] for name in files}
            _clear(room, {part for name, part in parts.items() if part.is_file() and files[name].is_right(part)})
            absent = [name for name, part in parts.items() if not part.exists()]
            _require_space(room, sum(files[name].size for name in absent))
            for name in absent:
                disk.move(files[name].fetch(room / "incoming"), parts[name])
                disk.sync_folder(parts[name])  # It syncs a file as well.
            for name, part in parts.items():
                if disk.exists(room / "whole" / name):
                    raise CkptfixError(f"{name} and another file have the same name on this filesystem")
                disk.move(part, room / "whole" / name)
            if destination.is_dir():
                destination.rmdir()
            disk.move(room / "whole" / destination.name if is_lone else room / "whole", destination)
        finally:
            with suppress(OSError):
                _clear(room, {path for path in room.iterdir() if path.is_file()})
                room.rmdir()
                room.parent.rmdir()


def _clear(room: Path, kept: set[Path]) -> None:
    for path in set(room.iterdir()) - kept:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _require_space(room: Path, needed: int) -> None:
    try:
        disk.require_space(room, needed)
    except CkptfixError as error:  # Its advice is for a repair.
        raise CkptfixError(str(error).rpartition(", or ")[0]) from None
