"""The record of one change, in `.ckptfix/NNNN/`. docs/safety.md describes the format, which is a released one."""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from ckptfix import __version__
from ckptfix.errors import CkptfixError
from ckptfix.store import disk

VERSION = 1
FILE = "journal.json"


@dataclass(frozen=True)
class Entry:
    name: str
    before: str | None  # Fingerprints, None where there is no such file.
    after: str | None


@dataclass(frozen=True)
class Journal:
    home: Path
    is_done: bool  # False while files are moving, in either direction.
    gate: str
    entries: tuple[Entry, ...]
    reasons: tuple[str, ...]

    @property
    def folder(self) -> Path:
        return self.home.parent.parent

    def backup(self, name: str) -> Path:
        return self.home / "old" / name

    @property
    def held_gate(self) -> Path:
        """Where a gate that doesn't itself change waits while other files move."""
        return self.home / "held" / self.gate

    def saved(self, *, is_done: bool) -> "Journal":
        record = {
            "version": VERSION,
            "written_by": f"ckptfix {__version__}",
            "state": "done" if is_done else "moving",
            "gate": self.gate,
            "reasons": self.reasons,
            "files": [asdict(entry) for entry in self.entries],
        }
        draft = self.home / f"{FILE}.new"
        draft.unlink(missing_ok=True)
        disk.create(draft, lambda stream: stream.write(json.dumps(record, indent=1).encode()))
        disk.move(draft, self.home / FILE)
        return replace(self, is_done=is_done)


def homes(folder: Path) -> list[Path]:
    """One for each change, oldest first."""
    root = folder / disk.HOME
    if not disk.exists(root):
        return []
    if root.is_symlink() or not root.is_dir():
        raise CkptfixError(f"{root} is not a real folder, and ckptfix keeps its backups there; move it away")
    numbered = [path for path in root.iterdir() if path.name.isdecimal()]
    return sorted((_inside(folder, path) for path in numbered), key=lambda path: int(path.name))


def read_all(folder: Path) -> list[Journal]:
    """Oldest first. A home without a journal is from a change that stopped before it moved anything."""
    journals = []
    for home in homes(folder):
        if (home / FILE).exists():
            journals.append(_read(home))
        elif any((home / side).is_dir() and disk.listing(home / side) for side in ("old", "held")):
            raise CkptfixError(f"{home / FILE} is missing, but the originals beside it are not; move them back by hand")
    return journals


def discard(home: Path) -> None:
    """For a home that holds no originals."""
    (home / FILE).unlink(missing_ok=True)
    shutil.rmtree(home)
    with suppress(OSError):
        home.parent.rmdir()


def _read(home: Path) -> Journal:
    path = home / FILE
    try:
        record = json.loads(path.read_bytes())
        if record["version"] != VERSION:
            raise CkptfixError(f"{path} has format version {record['version']!r}; upgrade ckptfix to read it")
        entries = tuple(Entry(_name(item["name"]), item["before"], item["after"]) for item in record["files"])
        is_done = {"done": True, "moving": False}[record["state"]]
        journal = Journal(home, is_done, _name(record["gate"]), entries, tuple(record["reasons"]))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CkptfixError(f"{path} is damaged ({error}). The originals are in {home / 'old'}") from error
    for name in [journal.gate, *(entry.name for entry in entries)]:
        for place in (journal.folder / name, journal.backup(name), journal.held_gate):
            _inside(journal.folder, place.parent)
    return journal


def _name(name: Any) -> str:
    for path in (PurePosixPath(name), PureWindowsPath(name)):
        if path.anchor or not path.parts or {"..", disk.HOME} & set(path.parts) or "\0" in name:
            raise ValueError(f"{name!r} is not a file in the checkpoint")
    return str(name)


def _inside(folder: Path, path: Path) -> Path:
    if not path.resolve().is_relative_to(folder.resolve()):
        raise CkptfixError(f"{path} is a link that leads out of the checkpoint; ckptfix won't move files through it")
    return path
