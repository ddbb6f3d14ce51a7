"""The record of one change, in `.ckptfix/NNNN/`. docs/safety.md describes the format, which is a released one."""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from ckptfix import __version__
from ckptfix.core.errors import CkptfixError
from ckptfix.core.file_errors import DamagedFileError
from ckptfix.formats import jsonfile
from ckptfix.store import disk

VERSION = 2  # It differs from 1 only in the kind of its fingerprints.
FILE = "journal.json"


@dataclass(frozen=True)
class Entry:
    """One file that a change adds, replaces or removes."""

    name: str
    before: str | None  # This and `after` are fingerprints, or None where there is no such file.
    after: str | None


@dataclass(frozen=True)
class Journal:
    """The record of one change to a folder. `home` is the numbered folder that holds it and the backups."""

    home: Path
    is_done: bool  # This is False while files are moving, in either direction.
    gate: str
    entries: tuple[Entry, ...]
    reasons: tuple[str, ...]
    version: int = VERSION

    @property
    def folder(self) -> Path:
        return self.home.parent.parent

    def backup(self, name: str) -> Path:
        """Return where the original of the named file is kept."""
        return self.home / "old" / name

    @property
    def held_gate(self) -> Path:
        """The path where a gate that doesn't itself change is kept while other files move."""
        return self.home / "held" / self.gate

    def reserve(self) -> None:
        """Take the space that moving the files will need, in either direction, so that a full disk can't stop it."""
        for path in [self.held_gate, *(self.backup(entry.name) for entry in self.entries if entry.before)]:
            disk.make_folder(path.parent)
        self._draft(is_done=True)
        self._draft(is_done=False)

    def saved(self, *, is_done: bool) -> "Journal":
        """Write the journal to disk in the given state, by one rename, and return it with that state."""
        disk.check_still_locked(self.folder)
        disk.move(self._draft(is_done=is_done), self.home / FILE)
        return replace(self, is_done=is_done)

    def _draft(self, *, is_done: bool) -> Path:
        """Return the path of a draft of the journal in this state, writing it unless it is already there."""
        record = {
            "version": self.version,
            "written_by": f"ckptfix {__version__}",
            "state": "done" if is_done else "moving",
            "gate": self.gate,
            "reasons": self.reasons,
            "files": [asdict(entry) for entry in self.entries],
        }
        draft, data = self.home / f"{FILE}.{record['state']}", json.dumps(record, indent=1).encode()
        if draft.is_symlink() or not (
            draft.is_file() and draft.stat().st_size == len(data) and draft.read_bytes() == data
        ):
            draft.unlink(missing_ok=True)
            disk.create(draft, lambda stream: stream.write(data))
        return draft


def homes(folder: Path) -> list[Path]:
    """Return the numbered folder of each change, oldest first."""
    numbered = [path for path in disk.entries(disk.home_of(folder), "[0-9]*") if path.name.isdecimal()]
    return sorted((disk.check_inside(folder, path) for path in numbered), key=lambda path: int(path.name))


def leftovers(folder: Path) -> list[Path]:
    """Return the folders that a killed process left behind and that hold no originals to restore.

    They hold files that were staged and never moved in, or backups that were being deleted.
    """
    unused = [home for home in homes(folder) if not (home / FILE).is_file()]
    return unused + [path for path in disk.entries(disk.home_of(folder), "[0-9]*.deleting") if not path.is_symlink()]


def read_all(folder: Path) -> list[Journal]:
    """Return the folder's journals, oldest first.

    A numbered folder without a journal is skipped, since its change stopped before it moved anything. If such a folder
    does hold originals, this raises.
    """
    journals = []
    for home in homes(folder):
        if (home / FILE).is_file():
            journals.append(_read(home))
        elif any((home / side).is_dir() and disk.listing(home / side) for side in ("old", "held")):
            raise CkptfixError(f"{home / FILE} is missing, but the originals beside it are not; move them back by hand")
    return journals


def discard(home: Path) -> None:
    """Delete a change's numbered folder, which must hold no originals."""
    disk.check_still_locked(home.parent.parent)
    (home / FILE).unlink(missing_ok=True)
    shutil.rmtree(home)
    with suppress(OSError):
        home.parent.rmdir()


def _read(home: Path) -> Journal:
    path = home / FILE
    try:
        record = jsonfile.read(path)
        if record["version"] not in (1, VERSION):
            raise CkptfixError(f"{path} has format version {record['version']!r}; upgrade ckptfix to read it")
        entries = tuple(Entry(_checked_name(item["name"]), item["before"], item["after"]) for item in record["files"])
        if not all(
            isinstance(fingerprint, str | None) for entry in entries for fingerprint in (entry.before, entry.after)
        ):
            raise ValueError("a fingerprint is not text")
        is_done = {"done": True, "moving": False}[record["state"]]
        journal = Journal(
            home, is_done, _checked_name(record["gate"]), entries, tuple(record["reasons"]), record["version"]
        )
    except (ValueError, KeyError, TypeError, DamagedFileError) as error:
        raise CkptfixError(f"{path} is damaged ({error}). The originals are in {home / 'old'}") from error
    for name in [journal.gate, *(entry.name for entry in entries)]:
        for place in (journal.folder / name, journal.backup(name), journal.held_gate):
            disk.check_inside(journal.folder, place.parent)
    return journal


def _checked_name(name: Any) -> str:
    """Return a file name from a journal, or raise `ValueError` if it could lead out of the checkpoint's files."""
    for path in (PurePosixPath(name), PureWindowsPath(name)):
        if path.anchor or not path.parts or {"..", disk.HOME} & set(path.parts) or "\0" in name:
            raise ValueError(f"{name!r} is not a file in the checkpoint")
    return str(name)
