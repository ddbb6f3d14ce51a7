"""Combine fixes into one set of changes, in which each file is written once."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ckptfix.core import bulk
from ckptfix.core.checkpoint import Checkpoint, Index, Name, Optimizer, State, Weight
from ckptfix.core.edits import (
    AddWeights,
    AmendJson,
    ArrangeOptimizer,
    DropWeights,
    Edit,
    MakePlain,
    PlaceWeights,
    PutFile,
    PutJson,
    PutMetadata,
    PutText,
    Reindex,
    RemoveFile,
    ReplaceTensors,
)
from ckptfix.core.errors import CkptfixError
from ckptfix.core.findings import Finding
from ckptfix.core.target import Resume
from ckptfix.core.tensor import LARGE, Storage, Tensor, tensors_in
from ckptfix.formats import plain, safe_loading, safetensors, torchzip
from ckptfix.formats.detect import other_entries, state_dict
from ckptfix.formats.inert import StateDict
from ckptfix.formats.safetensors import Safetensors
from ckptfix.formats.torchzip import TorchZip
from ckptfix.store import writing
from ckptfix.store.changes import Changes, NewFile

# The estimate of a file's size allows this many extra bytes for the file, and for each tensor in it.
_BYTES_PER_FILE = 1 << 16
_BYTES_PER_TENSOR = 512
_REMOVED = object()


@dataclass(frozen=True)
class _TorchFile(NewFile):
    """A new file of `torch.save`. It keeps its value, since it may turn out to be a part of another file."""

    value: Any


def changes_for(resume: Resume, findings: Sequence[Finding]) -> Changes:
    """Return the files to write and to remove in order to apply the fixes of these findings."""
    checkpoint = resume.checkpoint
    edits = [edit for finding in findings if finding.fix for edit in finding.fix.edits]
    removed = frozenset(edit.file for edit in edits if isinstance(edit, RemoveFile))
    replaced = {
        old: replace(new, attributes=old.attributes) if old.attributes else new
        for edit in edits
        if isinstance(edit, ReplaceTensors)
        for old, new in edit.tensors.items()
    }
    writes = dict(_weight_files(resume, edits, replaced, removed))
    for file, value in _state_files(checkpoint, edits, replaced, removed | writes.keys()).items():
        writes[file] = _torch_file(checkpoint, file, value)
    settings = dict(checkpoint.settings)
    for edit in edits:
        if isinstance(edit, AmendJson):
            amended = {**settings.get(edit.file, {}), **edit.entries}
            settings[edit.file] = {key: value for key, value in amended.items() if key not in edit.dropped}
            whole = {edit.section: settings[edit.file]} if edit.section else settings[edit.file]
            writes[edit.file] = _json_file(checkpoint, edit.file, whole)
        elif isinstance(edit, PutJson):
            writes[edit.file] = _json_file(checkpoint, edit.file, edit.value)
        elif isinstance(edit, PutText):
            writes[edit.file] = _text_file(checkpoint, edit.file, edit.text)
    if checkpoint.sharding and (shards := checkpoint.sharding.files & {*writes, *removed}):
        engine = checkpoint.sharding.engine.value
        raise CkptfixError(
            f"{min(shards)} is {engine}'s, and ckptfix doesn't change those; run `ckptfix consolidate` first"
        )
    reasons = tuple(dict.fromkeys(finding.code for finding in findings))
    return _gathered(checkpoint, Changes(writes, removed - writes.keys(), resume.loader.gate, reasons))


def _gathered(checkpoint: Checkpoint, changes: Changes) -> Changes:
    """Turn the changes of parts that lie inside a file into one new version of that file."""
    values: dict[str, Any] = {}
    for name, address in checkpoint.addresses.items():
        new = changes.writes.get(name)
        if new is None and name not in changes.removals:
            continue
        source = changes.writes.get(address.file)
        whole = source.value if isinstance(source, _TorchFile) else _saved_value(checkpoint, address.file)
        part = new.value if isinstance(new, _TorchFile) else _REMOVED
        values[address.file] = _with_part(values.get(address.file, whole), address.path, part)
    writes = {name: new for name, new in changes.writes.items() if name not in checkpoint.addresses}
    writes |= {file: _torch_file(checkpoint, file, value) for file, value in values.items()}
    return replace(changes, writes=writes, removals=changes.removals.difference(checkpoint.addresses))


def _with_part(whole: Any, path: Sequence[str | int], part: Any) -> Any:
    """Return a copy of nested dicts and lists that has `part` at this path. Absent dicts on the way are made."""
    if not path:
        return part
    key, result = path[0], copy(whole)
    if part is _REMOVED and len(path) == 1:
        del result[key]
    else:
        result[key] = _with_part(whole.get(key, {}) if isinstance(whole, dict) else whole[key], path[1:], part)
    return result


def unaliased(changes: Changes, aliases: Mapping[str, str], files: Mapping[str, Path]) -> Changes:
    """Return the changes, adjusted for misnamed files that were read under the name that they should have.

    A misnamed file that the changes touch at all gets its proper name.
    """
    writes, removals = dict(changes.writes), set(changes.removals)
    for meant, actual in aliases.items():
        if actual in removals and meant not in removals and meant not in writes:
            writes[meant] = NewFile(writing.copy_of(files[actual]), files[actual].stat().st_size, actual)
        if meant in writes or meant in removals:
            removals = removals - {meant} | {actual}
    writes = {name: replace(new, like=aliases.get(new.like, new.like)) for name, new in writes.items()}
    return replace(changes, writes=writes, removals=frozenset(removals))


def _state_files(
    checkpoint: Checkpoint, edits: Sequence[Edit], replaced: Mapping[Tensor, Tensor], handled_files: frozenset[str]
) -> dict[str, Any]:
    """Return the new value of each `torch.save` file that changes.

    `handled_files` are those that are already being rewritten or removed.
    """
    values: dict[str, Any] = {}
    arrangements = {edit.file: edit.groups for edit in edits if isinstance(edit, ArrangeOptimizer)}
    for file, optimizer in checkpoint.optimizers.items():
        if file in arrangements:
            values[file] = _arranged_optimizer(optimizer, arrangements[file], replaced, _saved_value(checkpoint, file))
        elif not replaced.keys().isdisjoint(tensors_in(optimizer.state)):
            values[file] = _replace_tensors(replaced, plain.converted(_saved_value(checkpoint, file)))
    values |= {edit.file: edit.value for edit in edits if isinstance(edit, PutFile)}
    for edit in edits:
        if isinstance(edit, MakePlain) and (edit.file in values or edit.file not in handled_files):
            value = values.get(edit.file, _saved_value(checkpoint, edit.file))
            values[edit.file] = plain.converted(value, keeps_arrays=edit.keeps_arrays, makes_lists=edit.makes_lists)
    return values


def _saved_value(checkpoint: Checkpoint, file: str) -> Any:
    content = checkpoint.files[file].content if file in checkpoint.files else None
    return content.value if isinstance(content, TorchZip) else None


def _planned_weights(
    checkpoint: Checkpoint, edits: Sequence[Edit], replaced: Mapping[Tensor, Tensor]
) -> dict[Weight, Weight]:
    """Map each weight that is kept or added to the weight that it will be after the edits."""
    places = {old: place for edit in edits if isinstance(edit, PlaceWeights) for old, place in edit.places.items()}
    dropped = {weight for edit in edits if isinstance(edit, DropWeights) for weight in edit.weights}
    added = [weight for edit in edits if isinstance(edit, AddWeights) for weight in edit.weights]
    return {
        old: Weight(place.file, place.key, replaced.get(old.tensor, old.tensor), old.name)
        for old in [*(weight for weight in checkpoint.weights if weight not in dropped), *added]
        for place in [places.get(old, old)]
    }


def _weight_files(
    resume: Resume, edits: Sequence[Edit], replaced: Mapping[Tensor, Tensor], removed: frozenset[str]
) -> Iterator[tuple[str, NewFile]]:
    """Yield the name and new content of each weights file and shard index that changes."""
    checkpoint = resume.checkpoint
    new_by_old, saved = _planned_weights(checkpoint, edits, replaced), set(checkpoint.weights)
    changed = {weight.file for weight in saved ^ set(new_by_old.values())} | removed
    changed |= {edit.file for edit in edits if isinstance(edit, PutMetadata)}
    weights = list(new_by_old.items())
    if any(isinstance(edit, ArrangeOptimizer) for edit in edits):  # The order of keys is evidence of the optimizer's.
        position: dict[Name | None, int] = {name: index for index, name in enumerate(resume.loader.weights)}
        weights.sort(key=lambda pair: position.get(pair[0].name, len(position)))
    for file in sorted(changed):
        if planned := {old: new for old, new in weights if new.file == file}:
            yield file, _weight_file(checkpoint, file, planned, edits)
    for file, index in checkpoint.indexes.items():
        sharded = [weight for weight in new_by_old.values() if weight.file in index.shards]
        if sharded and (Reindex(file) in edits or changed.intersection(index.shards)):
            yield file, _json_file(checkpoint, file, _updated_index(checkpoint, index, sharded))


def _weight_file(checkpoint: Checkpoint, file: str, planned: Mapping[Weight, Weight], edits: Sequence[Edit]) -> NewFile:
    """Return the new content of one weights file. `planned` maps each weight that goes in it from old to new."""
    old_keys = {weight.key for weight in checkpoint.weights if weight.file == file}
    source = checkpoint.files.get(file if old_keys else next(iter(planned)).file)
    content = source.content if source else None
    saved = state_dict(content) or {}
    gone = old_keys.union(*(edit.obsolete_keys for edit in edits if isinstance(edit, PlaceWeights)))
    tensors = {key: tensor for key, tensor in saved.items() if old_keys and key not in gone}
    # Keys collapse here only where they name one parameter, and `keys-conflict` refuses those that differ.
    tensors |= {weight.key: weight.tensor for weight in planned.values()}
    takes_its_place = bool(saved) and (bool(old_keys) or len(planned) >= len(saved))
    if source and takes_its_place and (others := other_entries(content)):
        if file.endswith(".safetensors"):
            raise CkptfixError(f"{source.name} holds {min(others)}, which is no plain tensor and can't go in {file}")
        return _torch_file(checkpoint, file, tensors | {_respelled(key, planned): item for key, item in others.items()})
    if not file.endswith(".safetensors"):
        return _torch_file(checkpoint, file, tensors)
    metadata = content.metadata if isinstance(content, Safetensors) else {"format": "pt"}
    for edit in edits:
        if isinstance(edit, PutMetadata) and edit.file == file:
            metadata = {**(metadata or {}), **edit.entries}
    size = _estimated_size(tensor.nbytes for tensor in tensors.values())
    like = source.name if source and content else _template_file(checkpoint, file)
    return NewFile(partial(safetensors.write, content=Safetensors(tensors, metadata)), size, like)


def _respelled(key: str, planned: Mapping[Weight, Weight]) -> str:
    """Return the new key of an entry that is not a tensor. It is renamed like the tensors of its nearest module."""
    words = key.split(".")
    for depth in range(len(words) - 1, -1, -1):
        prefix = "".join(f"{word}." for word in words[:depth])
        for old, new in planned.items():
            tail = old.key.removeprefix(prefix)
            if old.key.startswith(prefix) and new.key.endswith(tail):
                return new.key.removesuffix(tail) + key.removeprefix(prefix)
    return key


def _updated_index(checkpoint: Checkpoint, index: Index, weights: Sequence[Weight]) -> State:
    """Return a shard index with its weight map and total size brought up to date."""
    metadata = index.saved["metadata"] if isinstance(index.saved.get("metadata"), dict) else {}
    shards = [checkpoint.files[file] for file in index.shards if file in checkpoint.files]
    file_by_key = {key: shard.name for shard in shards for key in other_entries(shard.content)}
    file_by_key |= {weight.key: weight.file for weight in weights}
    return {
        **index.saved,
        "metadata": {**metadata, "total_size": sum(weight.tensor.nbytes for weight in weights)},
        "weight_map": {key: PurePosixPath(file).name for key, file in file_by_key.items()},
    }


def _arranged_optimizer(
    optimizer: Optimizer, groups: tuple[tuple[Name, ...], ...], replaced: Mapping[Tensor, Tensor], saved: Any
) -> dict[str, Any]:
    """Return the optimizer's state dict, with its parameters in the given groups and order."""
    settings = {name: group.settings for group in optimizer.groups for name in group.names}
    slots = {name: slot for slot, name in enumerate(name for names in groups for name in names)}
    labels = {name: label for group in optimizer.groups for name, label in zip(group.names, group.labels, strict=False)}

    def group(index: int, names: tuple[Name, ...]) -> dict[str, Any]:
        kept = settings[names[0]] if names else optimizer.groups[min(index, len(optimizer.groups) - 1)].settings
        recorded = {"param_names": [labels[name] for name in names]} if labels.keys() >= slots.keys() else {}
        return {**kept, "params": [slots[name] for name in names], **recorded}

    state = {slot: optimizer.state[name] for name, slot in slots.items() if name in optimizer.state}
    saved_state = plain.converted(saved)["state"] if saved else {}
    non_parameter_state = {key: item for key, item in saved_state.items() if Name("", "", key) in optimizer.state}
    return {
        **optimizer.extra,
        "state": _replace_tensors(replaced, state | non_parameter_state),
        "param_groups": [group(index, names) for index, names in enumerate(groups)],
    }


def _replace_tensors(replaced: Mapping[Tensor, Tensor], value: Any, ancestors: tuple[int, ...] = ()) -> Any:
    """Return a copy of a nested value with the tensors replaced.

    `ancestors` holds the ids of the containers around the value, since a container may hold itself.
    """
    if isinstance(value, Tensor):
        return replaced.get(value, value)
    if not isinstance(value, dict | list | tuple) or id(value) in ancestors:
        return value
    ancestors = (*ancestors, id(value))
    if not isinstance(value, dict):
        return type(value)(_replace_tensors(replaced, item, ancestors) for item in value)
    result = type(value)((key, _replace_tensors(replaced, item, ancestors)) for key, item in value.items())
    if isinstance(value, StateDict) and isinstance(result, StateDict):
        result.state = value.state
    return result


def _estimated_size(sizes: Iterable[int]) -> int:
    return _BYTES_PER_FILE + sum(size + _BYTES_PER_TENSOR + bulk.BLOCK * (size >= LARGE) for size in sizes)


def _template_file(checkpoint: Checkpoint, file: str) -> str:
    """Return the file whose permissions a new file takes: its old version, or else the first by name that was read."""
    return file if file in checkpoint.listing else min(checkpoint.files.keys() & checkpoint.listing)


def _torch_file(checkpoint: Checkpoint, file: str, value: Any) -> NewFile:
    # Each storage is written once and whole, however it is viewed.
    parts = [part for part in safe_loading.parts(value) if isinstance(part, Tensor | Storage)]
    storages = {part.storage if isinstance(part, Tensor) else part for part in parts}
    size = _estimated_size(storage.source.size for storage in storages)
    return _TorchFile(partial(torchzip.write, value=value), size, _template_file(checkpoint, file), value)


def _json_file(checkpoint: Checkpoint, file: str, value: State) -> NewFile:
    return _text_file(checkpoint, file, f"{json.dumps(value, indent=2, sort_keys=True)}\n")


def _text_file(checkpoint: Checkpoint, file: str, text: str) -> NewFile:
    data = text.encode(errors="surrogateescape")

    def write(stream: IO[bytes]) -> None:
        stream.write(data)

    return NewFile(write, len(data), _template_file(checkpoint, file))
