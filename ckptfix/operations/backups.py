"""Restore the originals, or delete them."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from ckptfix.errors import CkptfixError
from ckptfix.operations.paths import checkpoint_folder
from ckptfix.store import copy, disk, journal, rollback
from ckptfix.store.changes import Changes


@dataclass(frozen=True)
class Undo:
    path: Path
    repairs: int
    restored: tuple[str, ...]
    removed: tuple[str, ...]


@dataclass(frozen=True)
class Clean:
    path: Path
    repairs: int
    size: int


def undo(path: Path, *, dry_run: bool = False, output: Path | None = None) -> Undo:
    folder = checkpoint_folder(path)
    if output:
        copy.check_destination(folder, output)
    with nullcontext() if dry_run or output else disk.locked(folder):
        records, present = journal.read_all(folder), disk.listing(folder)
        originals = rollback.originals(folder, records)
        if output and not dry_run:
            # A link in the backups may be relative to where it used to be.
            files = {n: (folder / n).parent / p.readlink() if p.is_symlink() else p for n, p in originals.items()}
            copy.write_copy(files, Changes({}, frozenset(), records[0].gate if records else "", ()), output)
        elif not dry_run:
            rollback.undo(folder)
    restored = sorted(name for name, place in originals.items() if present.get(name) != place)
    return Undo(folder, len(records), tuple(restored), tuple(sorted(present.keys() - originals.keys())))


def clean(path: Path, *, dry_run: bool = False) -> Clean:
    folder = checkpoint_folder(path)
    with nullcontext() if dry_run else disk.locked(folder):
        if rollback.is_interrupted(folder):
            raise CkptfixError(
                f"a change to {folder} was interrupted and its backups are needed; repair or undo it first"
            )
        size = sum(file.lstat().st_size for home in journal.homes(folder) for file in disk.listing(home).values())
        result = Clean(folder, len(journal.read_all(folder)), size)
        if not dry_run:
            rollback.delete_backups(folder)
    return result
