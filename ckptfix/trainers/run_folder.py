"""List a run's checkpoints, and work out which one `--resume_from_checkpoint latest` picks."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ckptfix.core.wording import listed
from ckptfix.saves import other_saves, run_names, save_order
from ckptfix.saves.accelerate_state import OPTIMIZER, STATE_FILES
from ckptfix.saves.run_names import NUMBERED_NAME, Listing, as_diffusers_lists, number, position
from ckptfix.saves.save_order import UnorderedError as UnorderedError
from ckptfix.trainers import recognition, registry
from ckptfix.trainers.transformers import trainer_state

_PART_OF_SAVE = re.compile(
    rf"{STATE_FILES}|{trainer_state.RANDOM_STATES}|(optimizer|scheduler)\.pt|train(er)?_state\.json"
)


def read(run: Path) -> Listing:
    """List the checkpoints in a run's folder as its trainer would."""
    checkpoints = run_names.numbered(run)
    if not checkpoints and (series := _numbered_series(run, _with_optimizer(run))):
        return Listing(series, series[-1:], (), is_automatic=False)
    for trainer in registry.ALL:
        if trainer.saves and (listing := trainer.saves(run)):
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

    The `checkpoints` subfolder is searched too, because accelerate puts its automatically named saves there.
    """
    folders = [folder for folder in (run, run / "checkpoints") if folder.is_dir()]
    for folder in folders:
        if (listing := read(folder)).checkpoints:
            return in_order(listing)
    others = tuple(entry for folder in folders for entry in _saves(folder) if not recognition.holds_several(entry))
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


def newer_stray(checkpoints: Sequence[Path]) -> Path | None:
    """Return a save outside the series that is further on, such as `checkpoint-900.zip` or `last`."""
    run, highest = checkpoints[-1].parent, max(position(entry) or 0 for entry in checkpoints)
    for entry in sorted(run.glob("checkpoint*")):
        match = re.match(r"checkpoint[-_]([0-9]{1,18})", entry.name)
        if match and int(match[1]) > highest and not entry.is_dir() and entry.suffix not in (".json", ".log", ".txt"):
            return entry
    strays = [entry for entry in _saves(run) if entry.resolve() not in {known.resolve() for known in checkpoints}]
    furthest = max(save_order.optimizer_steps(entry) or 0 for entry in checkpoints) if strays else 0
    return next((entry for entry in strays if (save_order.optimizer_steps(entry) or 0) > furthest), None)


def renumbered_saves(run: Path) -> list[Path]:
    """Return the folders whose names a trainer gives anew at each start, whatever they hold."""
    return sorted(entry for entry in run.glob("[!.]*") if recognition.has_reused_name(entry) and entry.is_dir())


def _saves(run: Path) -> list[Path]:
    """Return the folders that hold all or part of a save.

    Weights alone don't count, because a pipeline's components have those too.
    """

    def holds_state(entry: Path) -> bool:
        try:
            return any(_PART_OF_SAVE.fullmatch(file.name) for file in entry.iterdir())
        except OSError:  # A file, or a folder that may not be entered.
            return False

    return sorted({*renumbered_saves(run), *filter(holds_state, run.glob("[!.]*"))})


def _with_optimizer(run: Path) -> list[Path]:
    """Return the subfolders that hold accelerate's optimizer file.

    This uses `os.path`, which doesn't raise for a folder that may not be entered, such as `lost+found`.
    """
    entries = (entry for entry in run.iterdir() if not entry.name.startswith("."))
    return sorted(entry for entry in entries if os.path.isfile(entry / OPTIMIZER))  # noqa: PTH113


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
    if not path.is_dir() or (path / OPTIMIZER).exists():
        return False
    return [entry.name for entry in read(path).checkpoints] not in ([], [path.resolve().name])
