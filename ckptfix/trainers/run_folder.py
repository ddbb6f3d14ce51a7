"""List a run's checkpoints, and work out which one `--resume_from_checkpoint latest` picks."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from pathlib import Path

from ckptfix.core.wording import listed
from ckptfix.saves import other_saves, run_names, save_order
from ckptfix.saves.accelerate_state import OPTIMIZER, STATE_FILES
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.saves.run_names import NUMBERED_NAME, Listing, as_diffusers_lists, number, position
from ckptfix.saves.save_order import UnorderedError as UnorderedError
from ckptfix.trainers import own_folder, recognition, registry
from ckptfix.trainers.transformers import trainer_state

HOMES = ("checkpoints", "backup")  # accelerate and Lightning save into the first of these, and OneTrainer the second.
_PART_OF_SAVE = re.compile(
    rf"{STATE_FILES}|{trainer_state.RANDOM_STATES}|(optimizer|scheduler)\.pt|train(er)?_state\.json"
)


def read(run: Path) -> Listing:
    """List the checkpoints in a run's folder as its trainer would."""
    checkpoints = run_names.numbered(run)
    if not checkpoints and (series := _numbered_series(run, _with_optimizer(run))):
        return Listing(series, series[-1:], (), is_automatic=False)
    for trainer in registry.ALL:
        # A checkpoint's folder may hold such a file too, and that doesn't make it a run.
        is_asked = not (trainer.reads_lone_files and (checkpoints or recognition.is_checkpoint_folder(run)))
        if trainer.saves and is_asked and (listing := trainer.saves(run)):
            return listing
    entries = sorted(run.iterdir())
    if checkpoints and all(entry.name.startswith("checkpoint_") for entry in checkpoints):
        numbers = {entry: found for entry in entries if (found := number(entry)) is not None}
        return Listing(checkpoints, run_names.highest(numbers), (), is_automatic=True)
    return Listing(checkpoints, *as_diffusers_lists(entries), is_automatic=False)


def in_order(listing: Listing) -> tuple[Path, ...]:
    """Return the checkpoints, the one that has trained furthest last."""
    checkpoints = listing.checkpoints
    if listing.doubt:
        raise UnorderedError(listing.doubt)
    if not listing.has_latest:
        return checkpoints
    if any(entry.name.startswith("checkpoint-") for entry in checkpoints):
        # These names are steps, unless a script counted from 0 again and its optimizer has passed them all.
        highest = number(checkpoints[-1]) or 0
        if newest := save_order.restarted(checkpoints):
            raise save_order.RestartedError(
                f"{newest.name} was saved after {checkpoints[-1].name}, by a run with other settings. "
                f"Name the one to resume from, or move the other run's checkpoints out of {newest.parent}"
            )
        if not any((save_order.optimizer_steps(entry) or 0) > highest for entry in save_order.later(checkpoints)):
            return checkpoints
    return save_order.by_progress(checkpoints, names_tell=not listing.is_automatic)


def to_resume(run: Path) -> tuple[Path, ...]:
    """Return a run's saves, oldest first. The result is empty only if the folder holds nothing that may be a save.

    The `HOMES` in it are searched too. A folder that is resumed as a whole, as ai-toolkit's are, is its own only save.
    """
    folders = [folder for folder in (run, *(run / home for home in HOMES)) if folder.is_dir()]
    if folders and recognition.holds_several(run):
        return (run,)
    folders = [folder for folder in folders if folder == run or _is_home(folder)]
    for folder in folders:
        if (listing := read(folder)).checkpoints:
            return in_order(listing)
    others = tuple(entry for folder in folders for entry in _saves(folder))
    if others and set(series := _numbered_series(others[0].parent, others)) >= set(others):
        return save_order.by_progress(series, names_tell=True)
    if len(others) > 1:
        names = listed(entry.name for entry in others)
        raise UnorderedError(f"{run} holds {names}, and their names don't tell the newest")
    if not others and (found := next(other_saves.find(run), None)):
        raise UnorderedError(
            f"{run} holds saves that ckptfix can't choose among, such as {found.relative_to(run)}. "
            "Name the folder that holds the checkpoints, or give the script the one to resume from"
        )
    return others


def _is_home(folder: Path) -> bool:
    """Return whether a trainer saves into this folder. People also keep copies of their own in one called `backup`."""
    return folder.name != "backup" or (not (listing := read(folder)).has_latest and bool(listing.checkpoints))


def home_in(project: Path) -> Path | None:
    """Return the one subfolder in which a trainer keeps the saves of this project, if there is one."""
    homes = [project / home for home in HOMES if is_run(project / home) and _is_home(project / home)]
    homes = homes or [entry for entry in project.glob("[!.]*") if entry.is_dir() and recognition.holds_several(entry)]
    return homes[0] if len(homes) == 1 else None


def unordered_saves(folder: Path) -> list[Path]:
    """Return the saves in a folder that has no training state of its own, whatever their names, the last first."""
    if any(_PART_OF_SAVE.fullmatch(entry.name) or entry.name == "model_index.json" for entry in folder.iterdir()):
        return []
    return sorted(_with_optimizer(folder), key=lambda save: (len(save.name), save.name), reverse=True)


def runs_in(folder: Path) -> list[Path]:
    """Return the runs in a folder that holds several and no weights of its own, as `lightning_logs` does."""
    entries = sorted(folder.glob("[!.]*"))
    if any(entry.name.endswith((*TENSOR_SUFFIXES, "model_index.json")) for entry in entries):
        return []
    readable = (entry for entry in entries if entry.is_dir() and os.access(entry, os.R_OK | os.X_OK))
    runs = [entry for entry in readable if recognition.holds_several(entry) or is_run(entry) or home_in(entry)]
    return runs if len(runs) > 1 else []


def is_for_load_state(save: Path) -> bool:
    """Return whether a save is a folder with one step's files, as accelerate and the Trainer load them."""
    return save.is_dir() and not recognition.holds_several(save)


def newer_stray(checkpoints: Sequence[Path]) -> Path | None:
    """Return a save outside the series that is further on, such as `checkpoint-900.zip` or `last`."""
    if not is_for_load_state(checkpoints[-1]):
        return None
    run, highest = checkpoints[-1].parent, max(position(entry) or 0 for entry in checkpoints)
    for entry in sorted(run.glob("checkpoint*")):
        match = re.match(r"checkpoint[-_]([0-9]{1,18})", entry.name)
        if match and int(match[1]) > highest and not entry.is_dir() and entry.suffix not in (".json", ".log", ".txt"):
            return entry
    strays = outside_series(checkpoints)
    furthest = max(save_order.optimizer_steps(entry) or 0 for entry in checkpoints) if strays else 0
    return next((entry for entry in strays if (save_order.optimizer_steps(entry) or 0) > furthest), None)


def outside_series(checkpoints: Sequence[Path]) -> list[Path]:
    """Return the saves that lie beside these checkpoints under other names, such as `last` and `best`."""
    if not (checkpoints and is_for_load_state(checkpoints[-1])):
        return []
    known = {checkpoint.resolve() for checkpoint in checkpoints}
    return [entry for entry in _saves(checkpoints[-1].parent) if entry.resolve() not in known]


def renumbered_saves(run: Path) -> list[Path]:
    """Return the folders whose names a trainer gives anew at each start, whatever they hold."""
    return sorted(entry for entry in run.glob("[!.]*") if recognition.has_reused_name(entry) and entry.is_dir())


def _saves(run: Path) -> list[Path]:
    """Return the folders that hold all or part of a save.

    Weights alone don't count, because a pipeline's components have those too.
    """

    def holds_state(entry: Path) -> bool:
        try:
            return any(_PART_OF_SAVE.fullmatch(file.name) for file in entry.iterdir()) or recognition.holds_several(
                entry
            )
        except OSError:  # A file, or a folder that may not be entered.
            return False

    return sorted({*renumbered_saves(run), *filter(holds_state, filterfalse(_is_abandoned, run.glob("[!.]*")))})


def _is_abandoned(entry: Path) -> bool:
    """Return whether this is an unfinished save under the temporary name that a script renames when it is done."""
    is_temporary = re.search(r"^te?mp[-_.]|[-_.]te?mp$", entry.name)
    return bool(is_temporary) and not any((*entry.glob("random_states_*"), *entry.glob("rng_state*")))


def _with_optimizer(run: Path) -> list[Path]:
    """Return the subfolders that hold accelerate's optimizer file, or an optimizer that was saved by hand.

    This uses `os.path`, which doesn't raise for a folder that may not be entered, such as `lost+found`.
    """
    entries = (entry for entry in run.iterdir() if not (entry.name.startswith(".") or _is_abandoned(entry)))
    return sorted(entry for entry in entries if os.path.isfile(entry / OPTIMIZER) or _is_saved_by_hand(entry))  # noqa: PTH113


def _is_saved_by_hand(path: Path) -> bool:
    return own_folder.is_save(path) and not recognition.holds_several(path)


def _numbered_series(run: Path, saves: Iterable[Path]) -> tuple[Path, ...]:
    """Return the run's folders that are named like these saves, provided that the names differ only in a number."""

    def pattern(path: Path) -> tuple[str, str] | None:
        match = NUMBERED_NAME.fullmatch(path.name)
        return (match[1], match[3]) if match and not recognition.has_reused_name(path) else None

    patterns = set(filter(None, map(pattern, saves))) if number(run) is None else set()
    series = [entry for entry in run.iterdir() if {pattern(entry)} == patterns and entry.is_dir()]
    return tuple(sorted(series, key=lambda entry: position(entry) or 0))


def is_run(path: Path) -> bool:
    """Return whether the path is a folder of checkpoints.

    `checkpoint-500/checkpoint-500` is not a run, but one checkpoint that was unpacked a level too deep.
    """
    if not path.is_dir() or (path / OPTIMIZER).exists() or recognition.holds_several(path):
        return False
    return [entry.name for entry in read(path).checkpoints] not in ([], [path.resolve().name])
