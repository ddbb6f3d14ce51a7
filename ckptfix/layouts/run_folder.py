"""A folder of checkpoints, and what `--resume_from_checkpoint latest` makes of it."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ckptfix.errors import CkptfixError
from ckptfix.immutable import immutable
from ckptfix.layouts import trainer_state
from ckptfix.layouts.accelerate_state import OPTIMIZER, STATE_FILES
from ckptfix.wording import listed

_OWN_NAME = re.compile(r"(|.*(?:step|epoch|ckpt|checkpoint|iter|state|save).*?)([0-9]{1,18})([^0-9]*)", re.IGNORECASE)
_PART_OF_SAVE = re.compile(
    rf"{STATE_FILES}|{trainer_state.RANDOM_STATES}|(optimizer|scheduler)\.pt|train(er)?_state\.json"
)


@immutable
class Listing:
    checkpoints: tuple[Path, ...]  # Oldest first.
    picks: tuple[Path, ...]  # What `latest` takes. Of several, the directory's order decides.
    unparsable: tuple[Path, ...]  # With any, `latest` crashes.
    is_automatic: bool  # accelerate named them, `checkpoint_N`, and counts saves and not steps.


def number(path: Path) -> int | None:
    match = re.match(r"checkpoint[-_]([0-9]{1,18})(-|$)", path.name)
    return int(match[1]) if match else None


def position(path: Path) -> int | None:
    """Also in the names that other scripts choose, such as `step_500`."""
    match = _OWN_NAME.fullmatch(path.name)
    return number(path) if number(path) is not None or match is None else int(match[2])


def read(run: Path) -> Listing:
    """The diffusers scripts list all that starts with `checkpoint`, files too, and sort by what follows a hyphen."""
    entries = sorted(entry for entry in run.iterdir() if entry.name.startswith("checkpoint"))
    numbered = {entry: own for entry in entries if (own := number(entry)) is not None}
    checkpoints = tuple(sorted((entry for entry in numbered if entry.is_dir()), key=numbered.__getitem__))
    if not checkpoints and (series := _own_series(run, _with_optimizer(run))):
        return Listing(series, series[-1:], (), is_automatic=False)
    if trainer_state.is_in_run(run):  # transformers' Trainer sees only folders that have just the number.
        checkpoints = tuple(entry for entry in checkpoints if re.fullmatch(r"checkpoint-[0-9]+", entry.name))
        return Listing(checkpoints, checkpoints[-1:], (), is_automatic=False)
    is_automatic = bool(checkpoints) and all(entry.name.startswith("checkpoint_") for entry in checkpoints)
    taken = {entry: own for entry, own in numbered.items() if is_automatic or entry.name.startswith("checkpoint-")}
    picks = tuple(entry for entry, own in taken.items() if own == max(taken.values()))
    unparsable = () if is_automatic else tuple(entry for entry in entries if entry not in taken)
    return Listing(checkpoints, picks, unparsable, is_automatic)


def to_resume(run: Path) -> tuple[Path, ...]:
    """Oldest first, and none only if there is nothing to resume. accelerate's own names lie one folder down."""
    homes = [home for home in (run, run / "checkpoints") if home.is_dir()]
    if found := next(filter(None, (read(home).checkpoints for home in homes)), ()):
        return found
    others = tuple(entry for home in homes for entry in _saves(home))
    if others and set(series := _own_series(others[0].parent, others)) >= set(others):
        return series
    if len(others) > 1:
        raise UnorderedError(f"{run} holds {listed(own.name for own in others)}, and their names don't tell the newest")
    return others


class UnorderedError(CkptfixError):
    """A folder has checkpoints, such as `best` and `last`, that are in no series."""


def kohya_states(run: Path) -> list[Path]:
    """Whatever they hold."""
    return sorted(entry for entry in run.glob("[!.]*-state") if entry.is_dir())


def _saves(run: Path) -> list[Path]:
    """Whole or in part. Weights alone are none, since a pipeline's components have those."""

    def holds_state(entry: Path) -> bool:
        try:
            return any(_PART_OF_SAVE.fullmatch(file.name) for file in entry.iterdir())
        except OSError:  # A file, or a folder that may not be entered.
            return False

    return sorted({*kohya_states(run), *filter(holds_state, run.glob("[!.]*"))})


def _with_optimizer(run: Path) -> list[Path]:
    """`os.path` is silent about folders that may not be entered, such as `lost+found`."""
    entries = (entry for entry in run.iterdir() if not entry.name.startswith("."))
    return sorted(entry for entry in entries if os.path.isfile(entry / OPTIMIZER))  # noqa: PTH113


def _own_series(run: Path, saves: Iterable[Path]) -> tuple[Path, ...]:
    """Those that are named like these saves, if those differ only in a number."""

    def pattern(path: Path) -> tuple[str, str] | None:
        match = _OWN_NAME.fullmatch(path.name)
        # kohya numbers its states from the last resume, so the highest may well not be the newest.
        return (match[1], match[3]) if match and not path.name.endswith("-state") else None

    patterns = set(filter(None, map(pattern, saves))) if number(run) is None else set()
    series = [entry for entry in run.iterdir() if {pattern(entry)} == patterns and entry.is_dir()]
    return tuple(sorted(series, key=lambda entry: position(entry) or 0))


def is_run(path: Path) -> bool:
    """`checkpoint-500/checkpoint-500` is no run, but one checkpoint that was unpacked a level too deep."""
    if not path.is_dir() or (path / OPTIMIZER).exists():
        return False
    return [entry.name for entry in read(path).checkpoints] not in ([], [path.resolve().name])
