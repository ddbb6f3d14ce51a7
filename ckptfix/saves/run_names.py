"""Interpret the names of the saves in a run's folder."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ckptfix.saves.save_order import UnorderedError as UnorderedError

NUMBERED_NAME = re.compile(
    r"(|.*(?:step|epoch|ckpt|checkpoint|iter|state|save|(?<![a-z])round|update|snapshot|milestone).*?)([0-9]{1,18})([^0-9]*)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Listing:
    """The checkpoints in a run's folder, and what a script's `latest` makes of their names."""

    checkpoints: tuple[Path, ...]  # These are sorted by name. `run_folder.in_order` sorts them by progress.
    picks: tuple[Path, ...]  # `latest` takes one of these. If there are several, the directory's order decides.
    unparsable: tuple[Path, ...]  # Any of these makes `latest` crash.
    is_automatic: bool  # accelerate named them, `checkpoint_N`, and counts saves and not steps.
    # Without a `latest` of the trainer's, the checkpoints are in their true order, and the pick is the furthest.
    has_latest: bool = True
    doubt: str | None = None  # This says why that may not be the one to go on from.
    if_unparsable: str = "crash on"  # This says what `latest` does when it meets such a name.
    # The trainer writes a file for generating with beside each of these checkpoints. No resume reads it.
    exports: Mapping[Path, Path] = field(default_factory=dict)


def number(path: Path) -> int | None:
    """Return the number in a name such as `checkpoint-500` or `checkpoint_3`, or None for any other name."""
    match = re.match(r"checkpoint[-_]([0-9]{1,18})(-|$)", path.name)
    return int(match[1]) if match else None


def position(path: Path) -> int | None:
    """Return the number in a checkpoint's name, also in the names that other scripts choose, such as `step_500`."""
    match = None if path.name.endswith("-state") else NUMBERED_NAME.fullmatch(path.name)  # kohya's are no steps.
    return number(path) if number(path) is not None or match is None else int(match[2])


def as_diffusers_lists(entries: Iterable[Path]) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    """Return what the diffusers scripts' `latest` takes, and the names that crash it.

    They list all that starts with `checkpoint`, files too, and sort it by what follows the first hyphen.
    """
    seen = sorted(entry for entry in entries if entry.name.startswith("checkpoint"))
    hyphenated = (entry for entry in seen if entry.name.startswith("checkpoint-"))
    numbered = {entry: step for entry in hyphenated if (step := number(entry)) is not None}
    return highest(numbered), tuple(entry for entry in seen if entry not in numbered)


def highest(numbered: Mapping[Path, int]) -> tuple[Path, ...]:
    """Return the entries that have the highest number."""
    highest_number = max(numbered.values(), default=None)
    return tuple(entry for entry, entry_number in numbered.items() if entry_number == highest_number)


def numbered(run: Path) -> tuple[Path, ...]:
    """Return the folders that are named like checkpoints, lowest first.

    A copy such as `checkpoint-9-backup` comes before the script's own save of that step.
    """
    folders = sorted(entry for entry in run.iterdir() if number(entry) is not None and entry.is_dir())
    return tuple(sorted(folders, key=lambda entry: (number(entry), -len(entry.name))))
