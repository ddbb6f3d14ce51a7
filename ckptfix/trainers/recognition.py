"""Tell whether a folder is a checkpoint, and whether its save was finished."""

import re
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path

from ckptfix.core.errors import UnsupportedError
from ckptfix.saves import accelerate_state as state
from ckptfix.saves.folder import Folder
from ckptfix.store import aside, disk, journal, record
from ckptfix.trainers import registry

_NAMES = (r"checkpoint(-[0-9]|_[0-9]+$)", *(trainer.names for trainer in registry.ALL if trainer.names))
_MARKERS = tuple(trainer.marker for trainer in registry.ALL if trainer.marker)
# This maps the file that a trainer writes last to a pattern for the names of that trainer's folders.
_LAST_FILES = {trainer.last_file: trainer.names or "" for trainer in registry.ALL if trainer.last_file}


def is_checkpoint(name: str, files: Container[str]) -> bool:
    """Return whether a folder is a checkpoint, by its name or by the names of its files. It may be on the Hub."""
    return any(re.match(pattern, name) for pattern in _NAMES) or any(marker in files for marker in _MARKERS)


def is_checkpoint_folder(path: Path) -> bool:
    """Return whether this local path is a checkpoint folder."""
    return path.is_dir() and is_checkpoint(path.resolve().name, [name for name in _MARKERS if (path / name).exists()])


def holds_several(folder: Path) -> bool:
    """Return whether the folder holds the weights of several saves, which makes it a run and not a save.

    ai-toolkit keeps one optimizer beside the weights of every save.
    """
    return bool(by_age(folder))


def by_age(folder: Path) -> Sequence[Path]:
    """Return the saves in a folder in the order of age that its trainer needs, or none if their ages don't matter."""
    return next(filter(None, (trainer.by_age(folder) for trainer in registry.ALL if trainer.by_age)), ())


def is_one_save(path: Path) -> bool:
    return is_checkpoint_folder(path) and not holds_several(path)


def has_reused_name(path: Path) -> bool:
    """Return whether a save under this name would take the place of one from another step."""
    return any(trainer.reuses_name(path) for trainer in registry.ALL if trainer.reuses_name)


def finished_saves(run: Path) -> set[Path]:
    """Return the folders in a run that have the file which their trainer writes last, for any rank."""
    return {
        file.parent.resolve()
        for name, names in _LAST_FILES.items()
        for file in run.glob(f"*/{name.replace('_0.', '_*.')}")
        if re.match(names, file.parent.name)
    }


def held_back(run: Path) -> Path | None:
    """Return the whole checkpoint that the hook set aside for a save which never ended, if the run has no other."""
    if not (run / disk.HOME).is_dir() or finished_saves(run):
        return None
    for kept in reversed(aside.listing(run)):
        if (saved := record.read(kept)) and not saved.is_overwritten:
            files = disk.listing(kept)
            return kept if all(record.is_unchanged(saved, name, files) for name in saved.files) else None
    return None


def is_unfinished(path: Path, older: Sequence[Path]) -> bool:
    """Return whether a save lacks the last files that the older saves of its run have.

    One that ckptfix has repaired, or that the hook has recorded, is taken as it is.
    """
    last_files = [name for name, names in _LAST_FILES.items() if re.match(names, path.name)]
    finished = ((save, name) for save in reversed(older) for name in last_files if (save / name).exists())
    finished_save, last_file = next(finished, (None, ""))
    if finished_save is None or journal.read_all(path) or record.read(path):
        return False
    folder = Folder(path, disk.listing(path), reads_values=False)
    if last_file.endswith(".json"):
        return folder.use_json(last_file) is None
    # accelerate writes the registered objects after that file. An earlier script may have registered more of them.
    registered = [file.name for file in finished_save.iterdir() if re.fullmatch(state.CUSTOM, file.name)]
    expected = [last_file, *(name for name in registered if name in folder.files or record.read(finished_save))]
    with suppress(UnsupportedError):
        return any(folder.peek(name).damage for name in expected)
    return False
