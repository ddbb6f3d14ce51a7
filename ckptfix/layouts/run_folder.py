"""A folder of checkpoints, and what `--resume_from_checkpoint latest` makes of it."""

import re
from dataclasses import dataclass
from pathlib import Path

from ckptfix.layouts import trainer_state
from ckptfix.layouts.accelerate_state import OPTIMIZER


@dataclass(frozen=True)
class Listing:
    checkpoints: tuple[Path, ...]  # Oldest first.
    picks: tuple[Path, ...]  # What `latest` takes. Of several, the directory's order decides.
    unparsable: tuple[Path, ...]  # With any, `latest` crashes.
    is_automatic: bool  # accelerate named them, `checkpoint_N`, and counts saves and not steps.


def number(path: Path) -> int | None:
    match = re.match(r"checkpoint[-_]([0-9]{1,18})(-|$)", path.name)
    return int(match[1]) if match else None


def read(run: Path) -> Listing:
    """The diffusers scripts list all that starts with `checkpoint`, files too, and sort by what follows a hyphen."""
    entries = sorted(entry for entry in run.iterdir() if entry.name.startswith("checkpoint"))
    numbered = {entry: own for entry in entries if (own := number(entry)) is not None}
    checkpoints = tuple(sorted((entry for entry in numbered if entry.is_dir()), key=numbered.__getitem__))
    if trainer_state.is_in_run(run):  # transformers' Trainer sees only folders that have just the number.
        checkpoints = tuple(entry for entry in checkpoints if re.fullmatch(r"checkpoint-[0-9]+", entry.name))
        return Listing(checkpoints, checkpoints[-1:], (), is_automatic=False)
    is_automatic = bool(checkpoints) and all(entry.name.startswith("checkpoint_") for entry in checkpoints)
    listed = {entry: own for entry, own in numbered.items() if is_automatic or entry.name.startswith("checkpoint-")}
    picks = tuple(entry for entry, own in listed.items() if own == max(listed.values()))
    unparsable = () if is_automatic else tuple(entry for entry in entries if entry not in listed)
    return Listing(checkpoints, picks, unparsable, is_automatic)


def is_run(path: Path) -> bool:
    """`checkpoint-500/checkpoint-500` is no run, but one checkpoint that was unpacked a level too deep."""
    if not path.is_dir() or (path / OPTIMIZER).exists():
        return False
    return [entry.name for entry in read(path).checkpoints] not in ([], [path.resolve().name])
