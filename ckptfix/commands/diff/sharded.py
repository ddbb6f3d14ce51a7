"""A sharded checkpoint in the terms of the plain one that it stands for, so that the two can be compared."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckptfix.core.checkpoint import Checkpoint, Name, Optimizer
from ckptfix.core.errors import CkptfixError
from ckptfix.core.tensor import Tensor
from ckptfix.formats import values
from ckptfix.models.lora import reading
from ckptfix.models.lora.layers import Lora
from ckptfix.models.lora.reading import SavedFile
from ckptfix.models.lora.writing import PEFT_CONFIG
from ckptfix.saves import model_files, peft_files
from ckptfix.saves.folder import Folder
from ckptfix.trainers.sharded import sharded_state, unsharded


def as_plain(checkpoint: Checkpoint) -> tuple[Checkpoint, dict[str, Tensor]]:
    """And the frozen weights beside an adapter, which a plain checkpoint leaves out."""
    sharding, weights = checkpoint.sharding, checkpoint.weights
    assert sharding
    is_single = {weight.name and weight.name.component for weight in weights} == {"model"}
    placed = list(unsharded.placed(checkpoint, sharding, "model", weights)) if is_single else []
    names: dict[Name, Name] = {}
    frozen = {}
    if placed and all(weight.file == unsharded.ADAPTER for weight in placed):
        keys = {weight.name: weight.key for weight in placed}
        names = {name: peft_files.name_of(key) for name, key in keys.items() if name}
        frozen = {weight.key: weight.tensor for weight in weights if weight.name not in keys}
        weights = tuple(replace(w, key=keys[w.name], name=names[w.name]) for w in weights if w.name and w.name in names)
    optimizers = {
        unsharded.optimizer_file(sharding, file): _renamed(own, names) for file, own in checkpoint.optimizers.items()
    }
    return replace(checkpoint, weights=weights, optimizers=optimizers), frozen


def _renamed(optimizer: Optimizer, names: Mapping[Name, Name]) -> Optimizer:
    groups = tuple(replace(own, names=tuple(names.get(n, n) for n in own.names)) for own in optimizer.groups)
    return replace(optimizer, groups=groups, state={names.get(n, n): own for n, own in optimizer.state.items()})


def lora(folder: Folder, plain: Checkpoint, alpha: float | None) -> tuple[Lora | None, list[SavedFile]]:
    if not plain.weights or any(weight.name != peft_files.name_of(weight.key) for weight in plain.weights):
        return None, []
    config = folder.again().use_json(PEFT_CONFIG) or {}
    files = [
        SavedFile(unsharded.ADAPTER, {w.key: w.tensor for w in plain.weights}, config, PEFT_CONFIG if config else "")
    ]
    with suppress(CkptfixError):
        if (read := reading.read(files, alpha)).layers:
            return read, files
    return None, files


def is_copy(plain: Checkpoint, name: str, value: Any) -> bool:
    """Whether a file beside the shards is empty, or has only their weights, perhaps in 16 bits."""
    if not (plain.sharding and re.fullmatch(f"{sharded_state.COPIES}|{model_files.BY_ACCELERATE}", name)):
        return False
    if not (isinstance(value, Mapping) and all(isinstance(own, Tensor) for own in value.values())):
        return False
    held = {sharded_state.plain_key(weight.key): weight.tensor for weight in plain.weights}
    pairs = ((held.get(sharded_state.plain_key(str(key))), own) for key, own in value.items() if own.numel)
    return all(one and _is_rounding(one, other) for one, other in pairs)


def _is_rounding(master: Tensor, copy: Tensor) -> bool:
    if master.dtype == copy.dtype or master.shape != copy.shape or {master.dtype, copy.dtype} - {*sharded_state.FLOATS}:
        return values.identical(master, copy)
    return all(sharded_state.are_rounded(*pair).all() for pair in values.paired(master, copy))
