"""Recognise a save that was cut short after the hook had set aside the checkpoint of the same name."""

from contextlib import suppress
from pathlib import Path

from ckptfix.core.errors import CkptfixError
from ckptfix.saves import siblings
from ckptfix.store import aside, record

_OF_STATE = (".safetensors", ".bin", ".pkl")


def whole_copy(folder: Path) -> Path | None:
    """Return the set-aside checkpoint of this name, if the hook saw its save end and this folder is only a part."""
    with suppress(CkptfixError, OSError):
        for kept in reversed(aside.listing(folder.absolute().parent)):
            if kept.name == folder.name and folder.is_dir() and (saved := record.read(kept)):
                names = (name for name in saved.files if name.endswith(_OF_STATE))
                is_torn = record.read(folder) is None and any(_lacks(folder, kept, name) for name in names)
                return kept if is_torn else None
    return None


def _lacks(folder: Path, kept: Path, name: str) -> bool:
    if not (folder / name).exists():
        return True
    return siblings.content_of(folder, name) is None and siblings.content_of(kept, name) is not None
