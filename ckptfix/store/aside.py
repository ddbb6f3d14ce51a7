"""Set a whole checkpoint aside, where no trainer lists it, and bring it back. Each is one rename.

docs/safety.md describes the format, which is a released one. Its version is in the folder's name.
"""

import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ckptfix.core.errors import CkptfixError
from ckptfix.store import disk

_FOLDER = "aside-v1"


def _home(run: Path) -> Path:
    """Return the folder that holds the run's set-aside checkpoints."""
    keeper = disk.backup_owner(run)
    root = keeper / disk.HOME
    if root.is_symlink() or (root / _FOLDER).is_symlink():
        raise CkptfixError(f"{root} is or holds a link, and ckptfix keeps its backups there; move it away")
    return root / _FOLDER / ("here" if keeper == run else "checkpoints")


def listing(run: Path) -> list[Path]:
    """Return the run's set-aside checkpoints, in the order in which they were set aside."""
    home = _home(run)
    numbered_folders = (
        [path for path in home.iterdir() if path.name.isdecimal() and not path.is_symlink()] if home.is_dir() else []
    )
    return [
        folder
        for numbered in sorted(numbered_folders, key=lambda path: int(path.name))
        for folder in numbered.iterdir()
    ]


def put(checkpoint: Path, name: str | None = None) -> Path:
    """Set a checkpoint aside, under another `name` if that is given, and return its new path.

    Each goes into a separate numbered folder, since the run may save under the same name again.
    """
    number = max((int(folder.parent.name) for folder in listing(checkpoint.parent)), default=0) + 1
    destination = _home(checkpoint.parent) / f"{number:04}" / (name or checkpoint.name)
    disk.move(checkpoint, destination)
    return destination


def check_restorable(run: Path, in_the_way: Collection[Path] = ()) -> None:
    """Raise if a set-aside checkpoint has the name of another, or of something in the run that isn't `in_the_way`."""
    folders = listing(run)
    for folder in folders:
        is_taken = disk.exists(run / folder.name) and run / folder.name not in in_the_way
        if is_taken or sum(other.name == folder.name for other in folders) > 1:
            raise CkptfixError(
                f"{folder.name} was set aside and has been saved again since. Move one of them away first; "
                f"the one that was set aside is {folder}"
            )


def restore(run: Path, in_the_way: Collection[Path] = ()) -> None:
    """Move every set-aside checkpoint back into the run. The unfinished saves `in_the_way` are set aside for them."""
    check_restorable(run, in_the_way)
    folders = listing(run)
    for save in in_the_way:
        put(save, f".{save.name}.unfinished-{time.time_ns()}")  # No trainer lists it, should a later undo restore it.
    for folder in folders:
        disk.move(folder, run / folder.name)
    _remove_empty_folders(_home(run))


def delete(run: Path) -> None:
    """Delete every set-aside checkpoint of the run."""
    _delete(listing(run), _home(run))


def discard(kept: Path) -> None:
    """Delete one set-aside checkpoint, given by the path that `put` returned."""
    _delete([kept], kept.parent.parent)


def _delete(folders: list[Path], home: Path) -> None:
    for folder in folders:
        # Rename it first, so that a half-deleted checkpoint can never be restored.
        disk.move(folder.parent, folder.parent.with_name(f"{folder.parent.name}.deleting"))
    for to_delete in home.glob("*.deleting"):
        shutil.rmtree(to_delete)
    _remove_empty_folders(home)


def _remove_empty_folders(home: Path) -> None:
    for folder in [*home.glob("*"), home, home.parent, home.parent.parent]:
        with suppress(OSError):
            folder.rmdir()
