"""Change a folder in place: stage the new files, review them, write the journal, and swap them in."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from ckptfix.core.errors import CkptfixError
from ckptfix.store import disk, fingerprints, journal, rollback, writing
from ckptfix.store.changes import Changes, Review
from ckptfix.store.journal import Entry, Journal


def commit(
    folder: Path,
    changes: Changes,
    review: Review,
    stamps: Mapping[str, tuple[int, int]],
    listing: Callable[[], Mapping[str, Path]],
) -> None:
    """Apply the changes to the folder and keep the originals as backups. On any error, roll back.

    The caller holds the lock. `stamps` were taken of the `listing` before its files were read. If they differ now, this
    raises, since the changes are valid only for what was read.
    """
    size = sum(new_file.size for new_file in changes.writes.values())
    disk.require_space(folder, size)
    number = max((int(home.name) for home in journal.homes(folder)), default=0) + 1
    home = folder / disk.HOME / f"{number:04}"
    names = sorted({*changes.writes, *changes.removals})
    for name in [*names, changes.gate]:
        disk.check_inside(folder, (folder / name).parent)
    try:
        staged = {name: home / "new" / name for name in changes.writes}
        for parent in sorted({home, *(path.parent for path in staged.values())}):
            disk.make_folder(parent)
        disk.require_renames(home)
        writing.create_all(
            [(staged[name], new_file, folder / new_file.like) for name, new_file in changes.writes.items()]
        )
        for path in staged.values() if changes.modified_at else ():
            os.utime(path, ns=(path.stat().st_atime_ns, changes.modified_at or 0))
        review({name: path for name, path in listing().items() if name not in changes.removals} | staged)
        entries = tuple(
            Entry(name, fingerprints.of(folder / name), fingerprints.of(home / "new" / name)) for name in names
        )
        for parent in sorted({path.parent for path in staged.values()}):
            disk.sync_folder(parent)
        record = Journal(home, False, changes.gate, entries, changes.reasons)
        record.reserve()
        if disk.stamps(listing()) != stamps:
            raise CkptfixError(f"{folder} changed while it was being read. Is the training run still writing to it?")
        record.saved(is_done=False).reserve()  # Saving used up a draft of the journal, and an undo needs it again.
        _swap(record, staged)
        record.saved(is_done=True)
    except BaseException:
        with suppress(OSError):  # If this fails too, the journal lets the next repair or undo finish it.
            rollback.undo_interrupted(folder)
        raise


def _swap(record: Journal, staged: Mapping[str, Path]) -> None:
    """Move the originals to the backups and the staged files in. The gate leaves first and comes back last."""
    folder, gate = record.folder, record.folder / record.gate
    is_gate_changed = any(entry.name == record.gate for entry in record.entries)
    if disk.exists(gate):
        disk.move(gate, record.backup(record.gate) if is_gate_changed else record.held_gate)
    for entry in record.entries:
        disk.check_still_locked(folder)
        if entry.name != record.gate:
            if entry.before:
                disk.move(folder / entry.name, record.backup(entry.name))
            if entry.after:
                disk.move(staged[entry.name], folder / entry.name)
    incoming = staged.get(record.gate, record.held_gate)
    if disk.exists(incoming):
        disk.move(incoming, gate)
