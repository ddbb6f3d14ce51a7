"""Compare the files that hold neither weights nor an optimizer that is understood. No file is passed over."""

import filecmp
import hashlib
from collections.abc import Iterator
from typing import Any

from ckptfix.commands.diff import sharded, state, trees
from ckptfix.commands.diff.report import Difference, in_form, in_numbers, only_in
from ckptfix.commands.diff.side import Side
from ckptfix.commands.diff.trees import Gap
from ckptfix.core.tensor import Tensor
from ckptfix.saves import ema_files
from ckptfix.saves.accelerate_state import SCALER, UNUSED_SCALER
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.trainers.transformers import trainer_state

_PROVENANCE_KEYS = ("_diffusers_version", "_name_or_path", "transformers_version", "peft_version")


def compare(first: Side, second: Side) -> Iterator[Difference]:
    """Yield the differences in the files that the comparisons of weights and training state don't cover."""
    damaged, unmatched, redundant, other_bytes, other_text = (list[Gap]() for _ in range(5))
    for name_a, name_b in _paired_names(first, second):
        if name_a and name_b and _are_same_bytes(first, name_a, second, name_b):
            continue
        value_a, damage_a = first.content(name_a) if name_a else (None, None)
        value_b, damage_b = second.content(name_b) if name_b else (None, None)
        if damage_a or damage_b:
            causes = ((name_a, "A", damage_a), (name_b, "B", damage_b))
            damaged += [Gap(file, f"in {label} it {cause}") for file, label, cause in causes if cause]
        elif not (name_a and name_b):
            side, value = (first, value_a) if name_a else (second, value_b)
            has_new_numbers = (name_a or name_b).endswith(TENSOR_SUFFIXES) and not _adds_nothing(
                side, name_a or name_b, value
            )
            (unmatched if has_new_numbers else redundant).append(only_in(name_a or name_b, bool(name_a)))
        elif value_a is None or value_b is None:
            is_text = name_a.endswith((".md", ".log")) or "tfevents" in name_a
            (other_text if is_text else other_bytes).append(Gap(name_a, "other bytes"))
        else:
            value_a, value_b = _comparable(first, name_a, value_a), _comparable(second, name_b, value_b)
            gaps = trees.between(value_a, value_b)
            yield from in_numbers("contents-differ", f"other values for {{}} in {name_a}", gaps, "item")
            yield from in_form(
                "dtypes-differ", f"other types for {{}} in {name_a}", trees.retyped(value_a, value_b), "tensor"
            )
    yield from in_numbers("file-damaged", "{} can't be compared", damaged, "file")
    yield from in_numbers("contents-differ", "other contents in {}", other_bytes, "file")
    yield from in_numbers("state-unmatched", "{} with numbers on one side only", unmatched, "file")
    yield from in_form("files-differ", "{} on one side only, with no new tensors", redundant, "file")
    yield from in_form("notes-differ", "other text in {}", other_text, "file")


def _paired_names(first: Side, second: Side) -> list[tuple[str, str]]:
    """Return each file's name on both sides, with "" for a side that lacks the file."""
    if first.folder.is_lone and second.folder.is_lone:
        return [(min(first.rest, default=""), min(second.rest, default=""))] if first.rest | second.rest else []
    names = sorted(first.rest | second.rest)
    return [(name if name in first.rest else "", name if name in second.rest else "") for name in names]


def _are_same_bytes(first: Side, name_a: str, second: Side, name_b: str) -> bool:
    paths = first.folder.files[name_a], second.folder.files[name_b]
    if not all(path.is_file() for path in paths):
        return all(path.is_symlink() for path in paths) and paths[0].readlink() == paths[1].readlink()
    filecmp.clear_cache()
    return filecmp.cmp(*paths, shallow=False)


def _comparable(side: Side, name: str, value: Any) -> Any:
    """Return a file's value without the details that should not count as differences, such as library versions."""
    if isinstance(value, dict) and "numpy_random_seed" in value:
        return {"step": 0, **value}  # accelerate's count of accumulated batches, which older releases didn't save.
    if not name.endswith(".json"):
        return value
    average = side.checkpoint and side.checkpoint.average
    value = ema_files.without_settings(value) if average and average.file == name else value
    if isinstance(layers := value.get("target_modules"), list):  # PEFT writes a set, in any order.
        value = {**value, "target_modules": sorted(layers, key=str)}
    return {key: item for key, item in value.items() if key not in _PROVENANCE_KEYS}


def _adds_nothing(side: Side, name: str, value: Any) -> bool:
    """Return whether a file is a scaler as `repair` makes them, or repeats what other files of its side hold."""
    if value is None:
        return False
    if side.checkpoint and sharded.is_copy(side.checkpoint, name, value):
        return True
    if name == trainer_state.RANDOM_STATE and trainer_state.FIRST_RANDOM_STATE in side.folder.files:
        return _are_same_bytes(side, name, side, trainer_state.FIRST_RANDOM_STATE)
    if name == SCALER:
        return any(not trees.between(value, UNUSED_SCALER | {"_growth_tracker": steps}) for steps in (0, 1))
    if side.checkpoint and state.is_scheduler(value):
        return any(not trees.between(value, scheduler) for scheduler in state.schedulers(side.checkpoint).values())
    leaves = list(trees.leaves(value).values())
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        return False
    layers = side.lora.layers.values() if side.lora else ()
    known_tensors = [
        *(weight.tensor for weight in side.weights.values()),
        *(tensor for layer in layers for tensor in layer.tensors),
    ]
    return set(map(_fingerprint, leaves)) <= set(map(_fingerprint, known_tensors))


def _fingerprint(tensor: Tensor) -> tuple[object, bytes]:
    digest = hashlib.sha256()
    for chunk in tensor.chunks():
        digest.update(chunk)
    return tensor.dtype, digest.digest()
