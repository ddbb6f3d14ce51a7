"""Signs that a file of the script's own, or a registered object, is a copy of another save's."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import filterfalse, product
from pathlib import Path

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.target import Resume
from ckptfix.core.tensor import tensors_in
from ckptfix.formats.detect import state_dict, value_of
from ckptfix.formats.torchzip import TorchZip
from ckptfix.saves import accelerate_state, file_times, siblings, step_counts
from ckptfix.saves.accelerate_state import SCHEDULER
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.saves.siblings import Sibling
from ckptfix.store import record
from ckptfix.targets.scripts import averaging, by_hand
from ckptfix.targets.scripts.averaging import is_average

# Larger JSON files, in bytes, are not read. A script keeps its step in a small one, and a tokenizer is slow to parse.
LARGEST_JSON = 100_000
_RUN_COUNTERS = ("global_step", "completed_steps")  # The others may start again with each epoch.
_COUNTERS = ("step", *_RUN_COUNTERS, "optimization_step", "epoch", "iteration")
_MAY_STOP_COUNTING = re.compile(r"best|warm|patience|early", re.IGNORECASE)  # Such a file's count stops on purpose.
_REPORT = re.compile(r"eval|valid|metric|result|log|stats|history", re.IGNORECASE)


def side_files(checkpoint: Checkpoint) -> list[str]:
    """Return the files that only a script's own code can load. A text file may hold its step."""
    texts = (name for name in checkpoint.listing - checkpoint.files.keys() if name.endswith(".txt"))
    return sorted({*accelerate_state.unread(checkpoint), *texts})


def _own_files(resume: Resume) -> list[str]:
    """Return the side files, and the files of a plain loop's EMA."""
    files = {weight.file for weight in resume.checkpoint.weights} if resume.loader.behavior.is_by_hand else set()
    return [*side_files(resume.checkpoint), *sorted(filter(is_average, files & resume.checkpoint.listing))]


def signs(resume: Resume) -> Iterator[tuple[str, str]]:
    """Yield the name and a message for each stale file that the script loads."""
    checkpoint, command = resume.checkpoint, resume.target.command
    loaded = [name for name in _own_files(resume) if by_hand.may_load(command, name)]
    averages, previous = [*filter(is_average, loaded), *_prepared_emas(resume)], siblings.previous(checkpoint)
    for name, origin in _copies(checkpoint, [*dict.fromkeys([*loaded, *averages]), *checkpoint.custom_objects]):
        may_rest = name in averages and previous and previous.has_copy(checkpoint, name) and averaging.may_rest(command)
        if not may_rest:
            yield name, f"{name}, which the script loads, is that of {origin.path.name}"
    for name, key, step in _other_steps(checkpoint, loaded):
        agreeing = [save for save in siblings.nearest(checkpoint) if _counts(save, name).get(key) == save.number]
        if agreeing and not _may_count_otherwise(resume, name, agreeing[0]):
            yield name, f"{name}, which the script loads, says step {step}, and the rest is at {checkpoint.step}"
        elif checkpoint.step is None and _is_left_from_save_before(resume, name):
            yield name, f"{name}, which the script loads, says step {step}, and is older than the rest of the save"


def _is_left_from_save_before(resume: Resume, name: str) -> bool:
    """Return whether a file is older than the optimizer's by more than it takes to write the whole save."""
    folder = resume.checkpoint.path
    with suppress(OSError):
        size = sum((folder / file).stat().st_size for file in resume.checkpoint.listing)
        lag = (folder / resume.loader.gate).stat().st_mtime - (folder / name).stat().st_mtime
        return lag > file_times.SAME_TIME_SECONDS + size / file_times.SLOWEST_WRITE
    return False


def _may_count_otherwise(resume: Resume, name: str, other: Sibling) -> bool:
    """Return whether the script may have written a count that agreed with the step in another save, and now doesn't.

    A count of batches does that once the gradient accumulation has changed.
    """
    path, text = resume.checkpoint.path, resume.target.script_text
    accumulates = text is not None and any("accum" in word.lower() for word in text.names)
    return file_times.was_written_in_turn(path, other.path, name) or (
        accumulates and not file_times.was_copied_in(path, other.path, name)
    )


def doubts(resume: Resume) -> Iterator[tuple[str, str]]:
    """Yield each file that looks stale, with a sentence, where nothing tells whether that matters."""
    checkpoint, previous = resume.checkpoint, siblings.previous(resume.checkpoint)
    stale = dict(_copies(checkpoint, [] if resume.target.script_text else _own_files(resume)))
    for name, origin in stale.items():
        yield name, f"{name} is that of {origin.path.name}; ckptfix can't tell whether the script loads it"
    loaded = [name for name in side_files(checkpoint) if by_hand.may_load(resume.target.command, name)]
    others = (*_further_models(checkpoint), *checkpoint.custom_objects, *files_of_average(checkpoint))
    maybe_loaded = loaded if resume.target.script_text else sorted({*side_files(checkpoint)} - stale.keys())
    for name in dict.fromkeys((*others, *filterfalse(_MAY_STOP_COUNTING.search, maybe_loaded))):
        may_change = _has_changed_before(checkpoint, name) or _is_copy_of_model(checkpoint, name)
        if previous and may_change and previous.has_original(checkpoint, name):
            same = f"{name} is the same as in {previous.path.name}"
            yield name, f"{same}, which is right only if it has not changed since"
    for name in checkpoint.optimizers if previous and len(checkpoint.optimizers) > 1 else ():
        if previous and checkpoint.optimizers[name].state and previous.has_original(checkpoint, name):
            yield (
                name,
                f"{name} is the same as in {previous.path.name}, which is right only if it has not stepped since",
            )
    for name, _, step in _other_steps(checkpoint, loaded):
        yield name, f"{name} says step {step}, which is right only if it counts otherwise than the optimizer"
    taken = step_counts.optimizer_steps(checkpoint)
    for name in checkpoint.custom_objects if taken and taken == checkpoint.step else ():
        counts = _counts(Sibling(checkpoint.path, taken or 0), name)
        behind = (counts[key] for key in ("step", *_RUN_COUNTERS) if 0 < counts.get(key, 0) < (taken or 0) - 1)
        if "epoch" not in counts and (step := next(behind, 0)):
            yield name, f"{name} says step {step}, which is right only if it counts otherwise than the optimizer"


def _is_copy_of_model(checkpoint: Checkpoint, name: str) -> bool:
    """Return whether a registered object has a matrix of each shape that the models have, as an average does."""
    shapes = {tensor.shape for tensor in checkpoint.model_tensors.values() if len(tensor.shape) > 1}
    return bool(shapes) and shapes <= {tensor.shape for tensor in tensors_in(checkpoint.custom_objects.get(name))}


def _other_steps(checkpoint: Checkpoint, names: Sequence[str]) -> Iterator[tuple[str, str, int]]:
    """Yield each file, key and count of the run's steps that contradict the optimizer, and any step in the name."""
    taken = step_counts.optimizer_steps(checkpoint)
    for name in names if taken and checkpoint.step in (None, taken) else ():
        counts = _counts(Sibling(checkpoint.path, taken or 0), name)
        for key, step in counts.items():
            if checkpoint.step is None:  # A folder such as `last` is saved over, so a file in it can only be behind.
                is_of_run = key in _RUN_COUNTERS or (key == "step" and "epoch" not in counts)
                is_other = is_of_run and 0 < step < (taken or 0) - 1
            else:
                is_other = key in _RUN_COUNTERS and abs(step - checkpoint.step) > 1
            if is_other:
                yield name, key, step


def files_of_average(checkpoint: Checkpoint) -> list[str]:
    """Return the files that hold the weights of the checkpoint's EMA."""
    component = checkpoint.average and checkpoint.average.component
    return sorted({weight.file for weight in checkpoint.weights if weight.name and weight.name.component == component})


def _further_models(checkpoint: Checkpoint) -> list[str]:
    """Return accelerate's files of the second and later models."""
    files = {weight.file for weight in checkpoint.weights}
    return sorted(file for file in files if re.fullmatch(r"(pytorch_)?model_\d+\.\w+", file))


def _prepared_emas(resume: Resume) -> list[str]:
    """Return the file of a second model that is a copy of the first, if the script gives accelerate an EMA."""
    checkpoint, text = resume.checkpoint, resume.target.script_text
    if not (text and any(map(is_average, text.prepared | text.prepared_as))):
        return []
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for weight in checkpoint.weights:
        shapes.setdefault(weight.file, []).append(weight.tensor.shape)
    is_pair = len(shapes) == 2 and len({tuple(sorted(found)) for found in shapes.values()}) == 1
    return _further_models(checkpoint) if is_pair and len(checkpoint.optimizers) == 1 else []


def _copies(checkpoint: Checkpoint, names: Sequence[str]) -> Iterator[tuple[str, Sibling]]:
    """Yield each of these files that is another save's although it must differ from that, and the other save."""
    for origin, name in product(siblings.nearest(checkpoint) if names else (), names):
        if _must_differ(checkpoint, name, origin) and origin.has_original(checkpoint, name):
            trained = [weight.file for weight in checkpoint.weights if not is_average(weight.file)]
            has_trained = not all(origin.has_copy(checkpoint, file) for file in trained[:1])
            if has_trained:
                yield name, origin


def _must_differ(checkpoint: Checkpoint, name: str, origin: Sibling) -> bool:
    if is_average(name) or name in _further_models(checkpoint):  # An average that has not begun yet stays the same.
        return _has_changed_before(checkpoint, name)
    previous, counts = siblings.previous(checkpoint), _counts(origin, name)
    if origin == previous:
        return _had_to_advance(checkpoint, name, origin, siblings.before(checkpoint, origin))
    if previous and origin.number < previous.number:  # A count doesn't go back.
        later = _counts(previous, name)
        if any(later.get(key, 0) > count for key, count in counts.items()):
            return True
        if _has_gone_back(checkpoint, name, previous, origin):
            return True
    return origin.number > 1 and origin.number in counts.values()


def _has_gone_back(checkpoint: Checkpoint, name: str, previous: Sibling, origin: Sibling) -> bool:
    """Return whether a file has weights that had changed by the previous save, and was not written with this one."""
    has_changed = (previous.path / name).is_file() and not previous.has_copy(checkpoint, name)
    if not (has_changed and name.endswith(TENSOR_SUFFIXES)):
        return False
    content = siblings.content_of(checkpoint.path, name)
    has_weights = any(tensor.dtype.is_float and len(tensor.shape) > 1 for tensor in tensors_in(value_of(content)))
    has_weights |= any(key.endswith(".weight") for key in state_dict(content) or ())
    return has_weights and not file_times.was_written_in_turn(checkpoint.path, origin.path, name)


def _has_changed_before(checkpoint: Checkpoint, name: str) -> bool:
    """Return whether one of the saves before this one has this file with other contents."""
    number = siblings.number_in_name(checkpoint.path) or 0
    files = [
        checkpoint.path / name,
        *(save.path / name for save in siblings.nearest(checkpoint) if save.number < number),
    ]
    with suppress(OSError):  # Only samples are compared, since a frozen model may be large and is always the same.
        return len({record.fingerprint(file) for file in files if file.is_file()}) > 1
    return False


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
    if path.suffix not in TENSOR_SUFFIXES:
        saved = _entries_of_text(path)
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
    # A scheduler that is saved by hand goes on, unless it is a warm-up that another takes over from.
    is_schedule = "_last_lr" in saved and saved.keys().isdisjoint({"total_iters", "lr_lambdas"})
    is_only_schedule = is_schedule and not name.startswith("custom_") and not (save.path / SCHEDULER).exists()
    counters = (*_COUNTERS, "last_epoch") if is_only_schedule else _COUNTERS
    return {key: value for key, value in saved.items() if key in counters and type(value) is int}


def _entries_of_text(path: Path) -> object:
    """Return what a small text file holds: JSON, a bare count, or the whole numbers on lines such as `epoch: 3`."""
    if not path.is_file() or path.stat().st_size > LARGEST_JSON:
        return None
    saved = parsed_json(path)
    if type(saved) is int and names_a_count(path.name):
        return {"step": saved}
    lines = re.findall(r"(?m)^(\w+) *[:=] *([0-9]{1,18}) *\r?$", path.read_text(errors="replace"))
    return saved if isinstance(saved, dict) else {key: int(number) for key, number in lines}


def holds_progress(save: Sibling | None, name: str) -> bool:
    """Return whether a file of this save has the run's step or epoch, and is not named like a report."""
    return save is not None and bool(_counts(save, name)) and not _REPORT.search(name)


def names_a_count(name: str) -> bool:
    return bool(re.search("step|epoch|iter", name.lower()))


def parsed_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
