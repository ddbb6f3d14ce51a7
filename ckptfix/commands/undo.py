"""Restore a changed checkpoint's original files from their backups (`undo`), or delete the backups (`clean`)."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from ckptfix.commands.inspect import inspect_place
from ckptfix.commands.paths import Place, locate
from ckptfix.core.errors import CkptfixError, UnsupportedError
from ckptfix.core.target import Target
from ckptfix.rules.files import backups_remain
from ckptfix.store import ages, copy, disk, fingerprints, journal, record, rollback
from ckptfix.store.changes import Changes
from ckptfix.store.fingerprints import Cache
from ckptfix.store.journal import Journal
from ckptfix.targets import libraries
from ckptfix.trainers import recognition


@dataclass(frozen=True)
class Undo:
    """The result of `undo`: how many repairs were taken back, and which files were restored or removed."""

    path: Path
    repairs: int
    restored: tuple[str, ...]
    removed: tuple[str, ...]


@dataclass(frozen=True)
class Clean:
    """The result of `clean`: how many repairs lost their backups, and how many bytes those took."""

    path: Path
    repairs: int
    size: int


def undo(path: Path, *, dry_run: bool = False, output: Path | None = None, known: Cache | None = None) -> Undo:
    """Restore the original files, in place or as a copy in `output`.

    `known` caches fingerprints. With the one from a dry run, files that have not changed since are not read again.
    """
    place, known = locate(path), {} if known is None else known
    folder = place.folder
    if output:
        copy.check_destination(place.path, output)
    with nullcontext() if dry_run or output else disk.locked(folder):
        records, present = place.journals(), place.files()
        originals = rollback.originals(folder, records, present, known)
        if output and not dry_run:
            # A link in the backups may be relative to where it used to be.
            files = {
                name: (folder / name).parent / original.readlink() if original.is_symlink() else original
                for name, original in originals.items()
            }
            files |= {} if place.is_lone else record.files_in(folder)
            copy.write_copy(files, Changes({}, frozenset(), records[0].gate if records else "", ()), output)
            ages.put_in_order(recognition.by_age(output))
        elif not dry_run:
            rollback.undo(folder, records, known)
            ages.put_in_order(recognition.by_age(folder) if records else ())
    restored = sorted(name for name, original in originals.items() if present.get(name) != original)
    return Undo(place.path, len(records), tuple(restored), tuple(sorted(present.keys() - originals.keys())))


def clean(path: Path, *, dry_run: bool = False, known: Cache | None = None) -> Clean:
    """Delete the backups, unless a change was interrupted or they may be the only sound copy."""
    place = locate(path)
    with nullcontext() if dry_run else disk.locked(place.folder):
        records = place.journals()
        if rollback.is_interrupted(records):
            raise CkptfixError(
                f"a change to {place.path} was interrupted and its backups are needed; repair or undo it first"
            )
        if records and (loss := _damage_since_change(place, records, {} if known is None else known)):
            raise CkptfixError(f"the backups of {place.path} may be the only sound copy ({loss}); undo first")
        homes = [record.home for record in records] if place.is_lone else journal.homes(place.folder)
        size = sum(file.lstat().st_size for home in homes for file in disk.listing(home).values())
        if not dry_run:
            rollback.delete_backups(place.folder, homes)
    return Clean(place.path, len(records), size)


def _damage_since_change(place: Place, records: Sequence[Journal], known: Cache) -> str | None:
    """Describe a file that a change wrote and that is now gone or can't be read. Return None if there is none."""
    last_fingerprints = {entry.name: entry.after for record in records for entry in record.entries}
    written = {name: fingerprint for name, fingerprint in last_fingerprints.items() if fingerprint}
    if gone := next((name for name in written if not disk.exists(place.folder / name)), None):
        return f"{gone} is gone"
    changed = next(
        (name for name in written if not fingerprints.matches(place.folder / name, written[name], known)), None
    )
    if changed:
        with suppress(UnsupportedError):
            findings = inspect_place(place, Target(libraries.read())).findings
            if any(finding.code == backups_remain.CODE for finding in findings):
                return f"{changed} has changed, and {findings[0].message}"
    return None
