"""Signs that a file of the script's own, or a registered object, is a copy of another save's."""

import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePath

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.target import Resume
from ckptfix.formats.torchzip import TorchZip
from ckptfix.saves import accelerate_state, siblings
from ckptfix.saves.siblings import Sibling
from ckptfix.targets.scripts import by_hand

# Larger JSON files, in bytes, are not read. A script keeps its step in a small one, and a tokenizer is slow to parse.
LARGEST_JSON = 100_000
_COUNTERS = ("step", "global_step", "completed_steps", "optimization_step", "epoch", "iteration")
_MAY_STOP_COUNTING = re.compile(r"best|warm|patience|early", re.IGNORECASE)  # Such a file's count stops on purpose.


def is_average(name: str) -> bool:
    """Return whether a file's name suggests an average of the weights, an EMA or SWA."""
    return bool(re.search(r"(?<![a-z])(ema|swa)(?![a-z])", name.lower()))


def of_save_before(resume: Resume) -> Iterator[tuple[str, str]]:
    """Yield the name and a message for each file that the script loads and that is a stale copy.

    Such a file is identical to the one in the previous save, although it must have changed since.
    """
    checkpoint, previous = resume.checkpoint, siblings.previous(resume.checkpoint)
    if previous is None or all(previous.has_copy(checkpoint, weight.file) for weight in checkpoint.weights[:1]):
        return
    before_that, command = siblings.before(checkpoint, previous), resume.target.command
    loaded = [name for name in accelerate_state.unread(checkpoint) if by_hand.loads(command, PurePath(name).name)]
    for name in (*loaded, *checkpoint.custom_objects):
        if not previous.has_original(checkpoint, name):
            continue
        if is_average(name):  # An average that has not begun yet stays the same.
            had_to_change = (
                before_that and (before_that.path / name).is_file() and not before_that.has_copy(checkpoint, name)
            )
        else:
            had_to_change = _had_to_advance(checkpoint, name, previous, before_that)
        if had_to_change:
            yield name, f"{name}, which the script loads, is that of {previous.path.name}"


def _had_to_advance(checkpoint: Checkpoint, name: str, previous: Sibling, before_that: Sibling | None) -> bool:
    """Return whether a file counts steps or epochs at a pace that should have changed it since the previous save."""
    counts = _counts(previous, name)
    if before_that is None:
        return previous.number > 1 and previous.number in counts.values()
    earlier, gap = _counts(before_that, name), previous.number - before_that.number
    has_gone_as_far = (siblings.number_in_name(checkpoint.path) or 0) - previous.number >= gap
    rises = [count - earlier[key] for key, count in counts.items() if key in earlier]
    return any(rise == gap or (rise >= 2 and has_gone_as_far) for rise in rises)


def _counts(save: Sibling, name: str) -> dict[str, int]:
    """Return the step and epoch counters in one file of a save, unless they may stop on purpose."""
    path = save.path / name
    if path.suffix == ".json":
        saved = parsed_json(path) if path.is_file() and path.stat().st_size <= LARGEST_JSON else None
    else:
        saved = content.value if isinstance(content := siblings.content_of(save.path, name), TorchZip) else None
    if not isinstance(saved, dict) or _MAY_STOP_COUNTING.search(name):
        return {}
    is_ema = "optimization_step" in saved  # Its settings speak of a warm-up, and its count goes on all the same.
    if (
        name.startswith("custom_checkpoint")
        and not is_ema
        and any(_MAY_STOP_COUNTING.search(str(key)) for key in saved)
    ):
        return {}
    return {key: value for key, value in saved.items() if key in _COUNTERS and type(value) is int}


def parsed_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
