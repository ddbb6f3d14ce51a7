"""Set a whole checkpoint aside, where no trainer lists it, and bring it back. Each is one rename.

docs/safety.md describes the format, which is a released one. Its version is in the folder's name.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from ckptfix.core.errors import CkptfixError
from ckptfix.store import disk

_FOLDER = "aside-v1"


def _home(run: Path) -> Path:
    keeper = disk.keeper(run)
    root = keeper / disk.HOME
    if root.is_symlink() or (root / _FOLDER).is_symlink():
        raise CkptfixError(f"{root} is or holds a link, and ckptfix keeps its backups there; move it away")
    return root / _FOLDER / ("here" if keeper == run else "checkpoints")


def listing(run: Path) -> list[Path]:
    """Oldest first."""
    home = _home(run)
    turns = (
        [path for path in home.iterdir() if path.name.isdecimal() and not path.is_symlink()] if home.is_dir() else []
    )
    return [folder for turn in sorted(turns, key=lambda path: int(path.name)) for folder in turn.iterdir()]


def put(checkpoint: Path) -> Path:
    """In a numbered folder of its own, since the run may save under the same name again."""
    turn = max((int(folder.parent.name) for folder in listing(checkpoint.parent)), default=0) + 1
    destination = _home(checkpoint.parent) / f"{turn:04}" / checkpoint.name
    disk.move(checkpoint, destination)
    return destination


def check_restorable(run: Path) -> None:
    folders = listing(run)
    for folder in folders:
        if disk.exists(run / folder.name) or sum(other.name == folder.name for other in folders) > 1:
            raise CkptfixError(
                f"{folder.name} was set aside and has been saved again since. Move one of them away first; "
                f"the one that was set aside is {folder}"
            )


def restore(run: Path) -> None:
    check_restorable(run)
    for folder in listing(run):
        disk.move(folder, run / folder.name)
    _tidy(run)


def delete(run: Path) -> None:
    for folder in listing(run):
        gone = folder.parent.with_name(f"{folder.parent.name}.deleting")  # Half a checkpoint must never come back.
        disk.move(folder.parent, gone)
    for gone in _home(run).glob("*.deleting"):
        shutil.rmtree(gone)
    _tidy(run)


def _tidy(run: Path) -> None:
    home = _home(run)
    for folder in [*home.glob("*"), home, home.parent, home.parent.parent]:
        with suppress(OSError):
            folder.rmdir()
