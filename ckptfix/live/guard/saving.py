"""Keep a checkpoint that a save would overwrite, and record what the saved files leave out."""

import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptfix.core.position import Position
from ckptfix.core.process import Record, Setup
from ckptfix.live.guard import deletions, messages
from ckptfix.live.guard.latest import CHOICE
from ckptfix.live.process import describing
from ckptfix.live.process.objects import Process
from ckptfix.saves import siblings
from ckptfix.saves.accelerate_state import RANDOM_STATE
from ckptfix.store import activity, aside, disk, record
from ckptfix.targets import secrets
from ckptfix.trainers import recognition


def make_room(folder: Path, since: float, last: str = RANDOM_STATE) -> None:
    """Set aside a checkpoint that a save would overwrite, if it was skipped, refused or is another step's.

    Any other is marked as overwritten.

    `since` is the time at which this run began, and `last` is the file that a save writes last.
    """
    was_refused = deletions.take_refused(folder)
    if (CHOICE.skipped.pop(folder.resolve(), False) or was_refused) and folder.is_dir():
        kept = _set_aside(folder)
        folder.mkdir(exist_ok=True)
        for name, file in disk.listing(kept).items():
            if file.is_file() and file.stat().st_mtime > since:  # The script has begun its save with its own files.
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, folder / name)
    elif recognition.has_reused_name(folder) and (folder / last).is_file():
        kept = aside.put(folder)
        messages.say(
            f"the trainer numbers its saves anew at each start, so the earlier {folder.name} is kept in {kept}"
        )
    _note_overwriting(folder, last)


def is_counted_anew(folder: Path, loaded: Path) -> bool:
    """Return whether a save has a lower number in its name than the save beside it that the run has resumed from."""
    if loaded.resolve().parent != folder.resolve().parent:
        return False
    is_named_alike = re.sub("[0-9]+", "", folder.name) == re.sub("[0-9]+", "", loaded.name)
    return is_named_alike and (siblings.number_in_name(folder) or 0) < (siblings.number_in_name(loaded) or 0)


def set_aside_if_skipped(folder: Path) -> None:
    """Move a skipped or refused checkpoint away, for a save that needs its name to be free."""
    was_passed_over = folder.resolve() in CHOICE.skipped or deletions.take_refused(folder)
    if was_passed_over and folder.is_dir() and not activity.is_being_written(folder):
        CHOICE.skipped.pop(folder.resolve(), None)
        _set_aside(folder)


def _set_aside(folder: Path) -> Path:
    """Move a checkpoint that was skipped, before a save takes its name, and return where it now is."""
    kept = aside.put(folder)
    messages.say(f"the {folder.name} that was skipped is kept in {kept}")
    return kept


def _note_overwriting(folder: Path, last: str) -> None:
    """Record that a finished save is about to be overwritten.

    If the new save stops half-way, the folder holds a mix that would load.
    """
    if (folder / last).is_file():
        old = record.read(folder) or Record(Setup((), ()), "", None, {}, 1, {})
        if not (old.is_overwritten and record.is_unchanged(old, last, disk.listing(folder))):
            is_current = old.files == (files := _fingerprints(folder))
            _write(
                folder,
                replace(old if is_current else Record(Setup((), ()), "", None, {}, 1, files), is_overwritten=True),
            )


def note_save(folder: Path, accelerator: Any, get_process: Callable[[], Process], position: Position | None) -> None:
    """Write the record of the process that saved `folder`. A failure is only reported."""
    try:
        process = get_process()
        target = describing.target(accelerator, process)
        assert target.setup
        assert target.command
        base = target.base.location if target.base else _base_of(process)
        versions, processes = target.libraries.versions, accelerator.num_processes
        note = Record(target.setup, target.command.script, base, versions, processes, _fingerprints(folder))
        record.write(folder, replace(note, position=position))
    except Exception as error:  # The checkpoint is whole without it.
        messages.say(f"the record of {folder} could not be written: {secrets.summary(error)}")


def _base_of(process: Process) -> str | None:
    names = (getattr(getattr(model, "config", None), "_name_or_path", None) for model in process.models)
    name = next((name for name in names if name and isinstance(name, str)), None)
    return name and re.sub(r"[/\\](unet|transformer|vae|text_encoder(_\d)?)[/\\]?$", "", name)  # A pipeline's part.


def _fingerprints(folder: Path) -> dict[str, str]:
    """Return the files' fingerprints by name, without the RNG states that other ranks may still be writing."""
    files = disk.listing(folder).items()
    kept = {
        name: path
        for name, path in files
        if name == RANDOM_STATE or not name.startswith(("random_states", "rng_state_"))
    }
    return {name: record.fingerprint(path) for name, path in kept.items() if path.is_file()}


def _write(folder: Path, note: Record) -> None:
    try:
        record.write(folder, note)
    except OSError as error:  # The checkpoint is whole without it.
        messages.say(f"the record of {folder} could not be written: {error}")
