"""Undo changes, finished or not. Each step depends only on where the files are now, so it can be run again."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ckptfix.core.errors import CkptfixError
from ckptfix.store import disk, fingerprints, journal
from ckptfix.store.fingerprints import Cache
from ckptfix.store.journal import Entry, Journal


def is_interrupted(records: Sequence[Journal]) -> bool:
    return any(not record.is_done for record in records)


def undo_interrupted(folder: Path) -> None:
    """Take back a change that was interrupted, and clear away files that were staged and never used."""
    undo(folder, [record for record in journal.read_all(folder) if not record.is_done])


def originals(
    folder: Path, records: Sequence[Journal], present_files: Mapping[str, Path], known: Cache
) -> dict[str, Path]:
    """Return where each file from before these changes is now. Raise unless all can be undone without loss."""
    files = dict(present_files)
    for record in reversed(records):
        if disk.exists(record.held_gate):
            if record.gate in files:
                raise _changed_since(folder / record.gate, record)
            files[record.gate] = record.held_gate
        for entry in record.entries:
            present, backup = files.get(entry.name), record.backup(entry.name)
            if entry.before and not disk.exists(backup):
                if not (present and fingerprints.matches(present, entry.before, known)):
                    raise CkptfixError(f"the backup {backup} is missing, so nothing was restored")
                continue  # The original was never moved out, or is back already.
            if present and not any(
                fingerprints.matches(present, fingerprint, known) for fingerprint in (entry.after, entry.before)
            ):
                raise _changed_since(folder / entry.name, record)
            files.pop(entry.name, None)
            if entry.before:
                if not fingerprints.matches(backup, entry.before, known):
                    raise CkptfixError(f"the backup {backup} has changed since it was made, so nothing was restored")
                files[entry.name] = backup
    return files


def delete_backups(folder: Path, homes: Sequence[Path]) -> None:
    for home in homes:  # The oldest goes first, so that the changes left after a crash can still be undone.
        to_delete = home.with_name(f"{home.name}.deleting")
        disk.move(home, to_delete)
    for to_delete in disk.entries(folder / disk.HOME, "[0-9]*.deleting"):
        shutil.rmtree(to_delete)
    with suppress(OSError):
        (folder / disk.HOME).rmdir()


def _changed_since(path: Path, record: Journal) -> CkptfixError:
    return CkptfixError(
        f"{path} has changed since the repair, and restoring would overwrite it. "
        f"Move it away first, or take the originals from {record.home / 'old'}"
    )


def undo(folder: Path, records: Sequence[Journal], known: Cache | None = None) -> None:
    """Undo these changes, newest first, and clear away leftovers. Nothing moves unless all can be undone."""
    disk.check_still_locked(folder)
    names = {name for record in records for name in (record.gate, *(entry.name for entry in record.entries))}
    originals(folder, records, {name: folder / name for name in names if disk.exists(folder / name)}, known or {})
    for record in reversed(records):
        _restore(record.saved(is_done=False) if record.is_done else record)
        journal.discard(record.home)
    for home in journal.leftovers(folder):
        journal.discard(home)
    with suppress(OSError):
        (folder / disk.HOME).rmdir()


def _restore(record: Journal) -> None:
    """Put back the originals of one change. The gate leaves first and comes back last."""
    gate = record.folder / record.gate
    gate_entry = next((entry for entry in record.entries if entry.name == record.gate), None)
    if gate_entry:
        _delete_new_file(record, gate_entry)
    elif disk.exists(gate):
        disk.move(gate, record.held_gate)
    for entry in record.entries:
        disk.check_still_locked(record.folder)
        if entry is not gate_entry:
            _delete_new_file(record, entry)
            _put_back(record.backup(entry.name), record.folder / entry.name)
    _put_back(record.backup(record.gate) if gate_entry else record.held_gate, gate)
    for entry in record.entries:
        if not entry.before and (home := (record.folder / entry.name).parent) != record.folder:
            with suppress(OSError):  # The folder stays if it holds something else.
                home.rmdir()


def _delete_new_file(record: Journal, entry: Entry) -> None:
    """Delete the entry's file from the folder, unless it is the original."""
    path = record.folder / entry.name
    is_original = entry.before and not disk.exists(record.backup(entry.name))
    if not is_original and disk.exists(path):
        disk.delete(path)


def _put_back(backup: Path, path: Path) -> None:
    if disk.exists(backup):
        disk.move(backup, path)
