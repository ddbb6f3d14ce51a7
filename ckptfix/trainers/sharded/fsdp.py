"""Read FSDP checkpoints: the shards of torch.distributed.checkpoint, or the single file that rank 0 gathered."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from ckptfix.core.checkpoint import Optimizer, Weight
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.sharding import Caller, Engine, Fault, Sharding
from ckptfix.core.target import Resume, Target
from ckptfix.core.tensor import Tensor
from ckptfix.formats import dcp, dcp_index, values
from ckptfix.rules import rule
from ckptfix.saves import accelerate_state as state
from ckptfix.saves.folder import Folder
from ckptfix.targets import choice
from ckptfix.trainers.interface import Trainer
from ckptfix.trainers.sharded import lost_engine, sharded_state
from ckptfix.trainers.sharded.sharded_state import Notes
from ckptfix.trainers.transformers import trainer_state

T = TypeVar("T")
Tree = dict[Any, Any]
SCRIPT = choice.generic("fsdp")
EXTRA = "extra_state.pt"
_MODEL, _OPTIMIZER = "pytorch_model_fsdp", "optimizer"
_SHARD = r"__(\d{1,6})_\d+\.distcp"
_IN_STORE = r"((?:[^/.][^/]*/)?)(?:[^/]*\.distcp|\.metadata(?:\.tmp)?)"
_GATHERED = rf"{_MODEL}(?:_(\d{{1,3}}))?\.bin"
_OWN_IMPORTS = (
    r"torch\.distributed\.checkpoint\.(metadata\.\w+|filesystem\._StorageInfo|planner\.[A-Z]\w+)"
    r"|torch\.distributed\.(_shard\.sharded_tensor\.)?metadata\.(TensorProperties|MEM_FORMAT_ENCODING)"
    r"|torch\.serialization\._get_layout|pathlib(\._local)?\.(Pure)?(Posix|Windows)Path"
)


@dataclass
class _Saved:
    """The models, optimizers and faults that have been found in FSDP's files so far."""

    notes: Notes = field(default_factory=Notes)
    # There is one tuple for each model. It is empty for a model that can't be read.
    weights: list[tuple[Weight, ...]] = field(default_factory=list)
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    extra: Tree = field(default_factory=dict)
    ranks: set[int] = field(default_factory=set)
    strict: set[str] = field(default_factory=set)

    def add_optimizer(self, file: str, value: Any, index: int) -> None:
        try:
            owners = self.weights[index] if index < len(self.weights) else ()
            self.optimizers[file] = sharded_state.optimizer_of(value, owners)
        except DamagedFileError as error:
            self.notes.faults.append(Fault(file, str(error)))

    def add_model(self, file: str, value: Tree | None) -> None:
        flat = dict(_flattened(value or {}))
        tensors = {key: item for key, item in flat.items() if isinstance(item, Tensor)}
        if value is not None and not tensors:
            self.notes.faults.append(Fault(file, "holds no weights"))
        self.extra |= {key: item for key, item in flat.items() if key not in tensors}
        self.weights.append(sharded_state.weights_of(file, len(self.weights), tensors))


def read(folder: Folder, target: Target) -> Resume | None:
    """Read an FSDP checkpoint, or return None if the folder is of another kind."""
    if by_rank := folder.names(rf"{_MODEL}(_\d+)?_rank\d+\.bin"):
        raise UnsupportedError(f"{folder.path / by_rank[0]} is one rank's own state dict, which ckptfix can't judge")
    stored = {name: match[1] for name in folder.files if (match := re.fullmatch(_IN_STORE, name))}
    shard_folders, gathered = set(stored.values()), folder.names(_GATHERED)
    is_lost = lost_engine.of(folder, target) is Engine.FSDP
    is_accelerates = (
        is_lost
        or bool(gathered)
        or any(re.fullmatch(rf"({_MODEL}|{_OPTIMIZER})_\d+/", shard_folder) for shard_folder in shard_folders)
    )
    if not (is_accelerates or any(name.endswith(".distcp") for name in stored)):
        return None
    saved, files = _Saved(), set(stored)
    if (gathered or is_lost) and not any(shard_folder.startswith(_MODEL) for shard_folder in shard_folders):
        files, gate = {*gathered, *folder.names(state.OPTIMIZERS)}, f"{_MODEL}.bin"
        _read_gathered(folder, saved)
    elif is_accelerates:
        gate = f"{_MODEL}_0/{dcp_index.NAME}"
        _read_accelerate_shards(folder, saved, shard_folders)
    else:
        gate = f"{min(shard_folders)}{dcp_index.NAME}"
        _read_script_shards(folder, saved, shard_folders)
    trainer = sharded_state.caller_of(folder, has_accelerates_names=is_accelerates)
    # A rank that holds no piece writes an empty shard, and a gathered file tells nothing of the ranks.
    numbered = (re.fullmatch(r"(?:random_states|rng_state)_(\d{1,6})\.\w+", name) for name in folder.files)
    ranks = saved.ranks or {int(match[1]) for match in numbered if match}
    # The Trainer numbers its RNG state files only if there are several processes.
    if ranks and not saved.ranks and trainer is Caller.TRANSFORMERS:
        ranks.add((trainer_state.saved_processes(folder) or 2) - 1)
    sharding = Sharding(
        Engine.FSDP,
        trainer if is_accelerates else Caller.SCRIPT,
        max(ranks) + 1 if ranks else None,
        frozenset(files),
        tuple(saved.notes.faults),
        tuple(saved.notes.steps),
        saved.notes.imports,
        strict=frozenset(saved.strict),
        inner={EXTRA: saved.extra} if saved.extra else {},
    )
    weights = tuple(weight for model_weights in saved.weights for weight in model_weights) if all(saved.weights) else ()
    return sharded_state.resume(
        folder, target, SCRIPT, sharding, kind="FSDP", gate=gate, weights=weights, optimizers=saved.optimizers
    )


def _how_many(names: Any, pattern: str) -> int:
    """Return the highest number that the pattern finds in these names plus one, which is at least 1."""
    return max((int(match[1] or 0) for name in names if (match := re.fullmatch(pattern, name))), default=0) + 1


def _read_gathered(folder: Folder, saved: _Saved) -> None:
    """Read into `saved` the whole state dicts that rank 0 gathered."""
    for index in range(_how_many(folder.files, _GATHERED)):
        file = state.numbered(_MODEL, index)
        saved.add_model(file, saved.notes.saved_value(folder, file, ""))
    for index in range(_how_many(folder.files, r"(?:optimizer|scheduler)(?:_(\d{1,3}))?\.bin")):
        file = state.numbered(_OPTIMIZER, index)
        if (value := saved.notes.saved_value(folder, file, "")) is not None:
            saved.add_optimizer(file, value, index)


def _read_accelerate_shards(folder: Folder, saved: _Saved, shard_folders: set[str]) -> None:
    """Read into `saved` the folders of shards that accelerate writes, one for each model and optimizer."""

    def part(shard_folder: str, key: str) -> Tree | None:
        tree = _read_shard_folder(folder, saved, shard_folder)
        if tree is not None and not isinstance(tree.get(key), dict):
            saved.notes.faults.append(Fault(shard_folder + dcp_index.NAME, f"lists no `{key}`: it is another folder's"))
            return None
        return tree and tree[key]

    optimizers = _how_many(shard_folders, rf"{_OPTIMIZER}_(\d{{1,3}})/")
    for index in range(max(_how_many(shard_folders, rf"{_MODEL}_(\d{{1,3}})/"), optimizers)):
        saved.add_model(f"{_MODEL}_{index}/{dcp_index.NAME}", part(f"{_MODEL}_{index}/", "model"))
    for index in range(optimizers):
        if (value := part(f"{_OPTIMIZER}_{index}/", "optimizer")) is not None:
            saved.add_optimizer(f"{_OPTIMIZER}_{index}/{dcp_index.NAME}", value, index)


def _read_script_shards(folder: Folder, saved: _Saved, shard_folders: set[str]) -> None:
    """Read into `saved` the shards of a script that calls `save` itself, and so chooses its own keys.

    Such a save is understood only if it has one model and at most one optimizer.
    """
    trees = {shard_folder: _read_shard_folder(folder, saved, shard_folder) for shard_folder in sorted(shard_folders)}
    found: dict[bool, list[tuple[str, Tree]]] = {True: [], False: []}
    for shard_folder, tree in trees.items():
        for path, value in _parts(tree or {}, ()):
            is_optimizer = isinstance(value, dict) and "param_groups" in value
            if is_optimizer or (_is_model(value) and (not path or re.search("model|module|weights|net", path[-1]))):
                found[is_optimizer].append((shard_folder + dcp_index.NAME, value))
            else:
                saved.extra[".".join((*filter(None, [shard_folder[:-1]]), *path))] = value
    if saved.notes.faults and not found[False]:
        return
    if len(found[False]) != 1 or len(found[True]) > 1 or any("optim" in key for key in saved.extra):
        raise UnsupportedError(f"{folder.path} holds shards in which ckptfix can't tell one model and its optimizer")
    saved.add_model(*found[False][0])
    for file, value in found[True]:
        saved.add_optimizer(file, value, 0)
    if not (found[True] or saved.notes.faults):
        saved.notes.faults.append(Fault(found[False][0][0], "lists weights, and no optimizer"))


def _is_model(value: Any) -> bool:
    """Return whether the value looks like a model's state dict."""
    tensors = [item for item in value.values() if isinstance(item, Tensor)] if isinstance(value, dict) else []
    return any(tensor.dtype.is_float and tensor.shape for tensor in tensors) and 2 * len(tensors) > len(value)


def _parts(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and the value of each part of a nested state, such as a model, an optimizer or a counter."""
    has_parts = isinstance(value, dict) and any(isinstance(item, dict) for item in value.values())
    if (has_parts or (not path and not _is_model(value))) and "param_groups" not in value:
        for key, item in value.items():
            yield from _parts(item, (*path, str(key)))
    else:
        yield path, value


def _flattened(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of a nested dict with its dotted key."""
    for key, value in tree.items():
        yield from _flattened(value, f"{prefix}{key}.") if type(value) is dict else [(f"{prefix}{key}", value)]


def _read_shard_folder(folder: Folder, saved: _Saved, shard_folder: str) -> Tree | None:
    """Return the state that was saved in one folder of shards, or None if any of it is lost."""

    def attempt(name: str, read_file: Callable[[Any], T]) -> T | None:
        file, match = shard_folder + name, re.fullmatch(_SHARD, name)
        rank = int(match[1]) if match else None
        saved.ranks |= set() if rank is None else {rank}
        try:
            if file in folder.files:
                return read_file(folder.plain_file(file))
            saved.notes.faults.append(Fault(file, rank=rank))
        except DamagedFileError as error:
            saved.notes.faults.append(Fault(file, str(error), error.remedy, rank))
        except UnknownFormatError as error:
            raise UnsupportedError(f"{folder.path / file} {error}") from error
        return None

    if shard_folder + dcp_index.NAME not in folder.files and folder.names(rf"{re.escape(shard_folder)}__\d+\.metadata"):
        raise UnsupportedError(f"{folder.path / shard_folder} has an index for each rank, which ckptfix can't judge")
    index = attempt(dcp_index.NAME, dcp_index.read)
    if index is None:
        return None
    saved.notes.note_imports(shard_folder + dcp_index.NAME, index.globals, _OWN_IMPORTS)
    listed, shards = dcp.by_file(index.entries), {}
    for name in sorted(listed, key=lambda shard_name: (len(shard_name), shard_name)):
        if shard := attempt(name, partial(dcp.read_shard, pieces=listed[name], reads_values=folder.reads_values)):
            shards[name] = shard
            saved.notes.note_imports(shard_folder + name, shard.globals, "")
    if len(shards) < len(listed):
        return None
    # Before torch 2.4, the parameter groups were saved as a single value.
    if any("param_groups" in entry.path[:-1] for entry in index.entries):
        saved.strict.add(shard_folder + dcp_index.NAME)
    # Note the highest optimizer step in each shard, which reveals shards from different saves.
    steps: dict[str, int] = {}
    for entry in index.entries:
        for piece in entry.pieces if entry.path[-1] == "step" and "state" in entry.path else ():
            if (step := values.number(shards[piece.file].values[piece])) is not None and 0 <= step < 2**53:
                steps[shard_folder + piece.file] = max(int(step), steps.get(shard_folder + piece.file, 0))
    saved.notes.steps.append(steps)
    return attempt(dcp_index.NAME, lambda _: _nested(dcp.assembled(index.entries, shards)))


def _nested(flat: Mapping[tuple[str | int, ...], Any]) -> Tree:
    """Turn values that are keyed by their paths into nested dicts and lists. A number in a path is a list index."""
    if any(not path for path in flat):
        raise DamagedFileError("lists a value inside another")
    inner: dict[str | int, dict[tuple[str | int, ...], Any]] = {}
    for path, value in flat.items():
        inner.setdefault(path[0], {})[path[1:]] = value
    tree: Tree = {}
    for key, children in inner.items():
        value = children[()] if children.keys() == {()} else _nested(children)
        is_list = () not in children and all(type(place) is int for place in value)
        tree[key] = [value[place] for place in sorted(value)] if is_list else value
    return tree


TRAINER = Trainer("FSDP's shards", (SCRIPT,), read, rules=rule.in_package("ckptfix.trainers.sharded.rules"))
