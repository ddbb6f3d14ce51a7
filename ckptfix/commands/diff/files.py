"""The files that hold neither weights nor an optimizer that is understood. Nothing is passed over."""

import filecmp
import hashlib
from collections.abc import Iterator
from typing import Any

from ckptfix.commands.diff import sharded, state, trees
from ckptfix.commands.diff.report import Difference, in_form, in_numbers, only_in
from ckptfix.commands.diff.side import Side
from ckptfix.commands.diff.trees import Gap
from ckptfix.core.tensor import Tensor
from ckptfix.saves import averages
from ckptfix.saves.accelerate_state import SCALER, UNUSED_SCALER
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.trainers.transformers import trainer_state

_PROVENANCE = ("_diffusers_version", "_name_or_path", "transformers_version", "peft_version")


def compare(first: Side, second: Side) -> Iterator[Difference]:
    damaged, lone, spare, unlike, texts = (list[Gap]() for _ in range(5))
    for name, theirs in _matched(first, second):
        if name and theirs and _are_same_bytes(first, name, second, theirs):
            continue
        one, damage = first.content(name) if name else (None, None)
        other, their_damage = second.content(theirs) if theirs else (None, None)
        if damage or their_damage:
            causes = ((name, "A", damage), (theirs, "B", their_damage))
            damaged += [Gap(file, f"in {label} it {cause}") for file, label, cause in causes if cause]
        elif not (name and theirs):
            side, value = (first, one) if name else (second, other)
            counts = (name or theirs).endswith(TENSOR_SUFFIXES) and not _adds_nothing(side, name or theirs, value)
            (lone if counts else spare).append(only_in(name or theirs, bool(name)))
        elif one is None or other is None:
            is_text = name.endswith((".md", ".log")) or "tfevents" in name
            (texts if is_text else unlike).append(Gap(name, "other bytes"))
        else:
            one, other = _essential(first, name, one), _essential(second, theirs, other)
            gaps = trees.between(one, other)
            yield from in_numbers("contents-differ", f"other values for {{}} in {name}", gaps, "item")
            yield from in_form("dtypes-differ", f"other types for {{}} in {name}", trees.retyped(one, other), "tensor")
    yield from in_numbers("file-damaged", "{} can't be compared", damaged, "file")
    yield from in_numbers("contents-differ", "other contents in {}", unlike, "file")
    yield from in_numbers("state-unmatched", "{} with numbers on one side only", lone, "file")
    yield from in_form("files-differ", "{} on one side only, with no new tensors", spare, "file")
    yield from in_form("notes-differ", "other text in {}", texts, "file")


def _matched(first: Side, second: Side) -> list[tuple[str, str]]:
    """Each file's name on both sides, or "" where it lacks the file."""
    if first.folder.is_lone and second.folder.is_lone:
        return [(min(first.rest, default=""), min(second.rest, default=""))] if first.rest | second.rest else []
    names = sorted(first.rest | second.rest)
    return [(name if name in first.rest else "", name if name in second.rest else "") for name in names]


def _are_same_bytes(first: Side, name: str, second: Side, theirs: str) -> bool:
    paths = first.folder.files[name], second.folder.files[theirs]
    if not all(path.is_file() for path in paths):
        return all(path.is_symlink() for path in paths) and paths[0].readlink() == paths[1].readlink()
    filecmp.clear_cache()
    return filecmp.cmp(*paths, shallow=False)


def _essential(side: Side, name: str, value: Any) -> Any:
    if isinstance(value, dict) and "numpy_random_seed" in value:
        return {"step": 0, **value}  # accelerate's count of accumulated batches, which older releases didn't save.
    if not name.endswith(".json"):
        return value
    average = side.checkpoint and side.checkpoint.average
    value = averages.without_settings(value) if average and average.file == name else value
    if isinstance(layers := value.get("target_modules"), list):  # PEFT writes a set, in any order.
        value = {**value, "target_modules": sorted(layers, key=str)}
    return {key: item for key, item in value.items() if key not in _PROVENANCE}


def _adds_nothing(side: Side, name: str, value: Any) -> bool:
    """It is a scaler as `repair` makes them, or repeats what other files of its side hold."""
    if value is None:
        return False
    if side.checkpoint and sharded.is_copy(side.checkpoint, name, value):
        return True
    if name == trainer_state.RANDOM_STATE and trainer_state.FIRST_RANDOM_STATE in side.folder.files:
        return _are_same_bytes(side, name, side, trainer_state.FIRST_RANDOM_STATE)
    if name == SCALER:
        return any(not trees.between(value, UNUSED_SCALER | {"_growth_tracker": steps}) for steps in (0, 1))
    if side.checkpoint and state.is_scheduler(value):
        return any(not trees.between(value, own) for own in state.schedulers(side.checkpoint).values())
    leaves = list(trees.leaves(value).values())
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        return False
    layers = side.lora.layers.values() if side.lora else ()
    held = [*(w.tensor for w in side.weights.values()), *(t for layer in layers for t in layer.tensors)]
    return set(map(_fingerprint, leaves)) <= set(map(_fingerprint, held))


def _fingerprint(tensor: Tensor) -> tuple[object, bytes]:
    digest = hashlib.sha256()
    for chunk in tensor.chunks():
        digest.update(chunk)
    return tensor.dtype, digest.digest()
