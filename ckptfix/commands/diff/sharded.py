"""Present a sharded checkpoint as the plain one that it stands for, so that the two can be compared."""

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
    """Return the checkpoint with a plain one's names, and the frozen weights beside an adapter.

    The frozen weights are returned apart because a plain checkpoint leaves them out.
    """
    sharding, weights = checkpoint.sharding, checkpoint.weights
    assert sharding
    is_single_model = {weight.name and weight.name.component for weight in weights} == {"model"}
    placed = list(unsharded.placed(checkpoint, sharding, "model", weights)) if is_single_model else []
    names: dict[Name, Name] = {}
    frozen = {}
    if placed and all(weight.file == unsharded.ADAPTER for weight in placed):
        keys = {weight.name: weight.key for weight in placed}
        names = {name: peft_files.name_of(key) for name, key in keys.items() if name}
        frozen = {weight.key: weight.tensor for weight in weights if weight.name not in keys}
        weights = tuple(
            replace(weight, key=keys[weight.name], name=names[weight.name])
            for weight in weights
            if weight.name and weight.name in names
        )
    optimizers = {
        unsharded.optimizer_file(sharding, file): _renamed(optimizer, names)
        for file, optimizer in checkpoint.optimizers.items()
    }
    return replace(checkpoint, weights=weights, optimizers=optimizers), frozen


def _renamed(optimizer: Optimizer, names: Mapping[Name, Name]) -> Optimizer:
    groups = tuple(
        replace(group, names=tuple(names.get(name, name) for name in group.names)) for group in optimizer.groups
    )
    return replace(
        optimizer, groups=groups, state={names.get(name, name): state for name, state in optimizer.state.items()}
    )


def lora(folder: Folder, plain: Checkpoint, alpha: float | None) -> tuple[Lora | None, list[SavedFile]]:
    """Return the LoRA in these weights, or None if they can't be read as one, and the files that it was read from."""
    if not plain.weights or any(weight.name != peft_files.name_of(weight.key) for weight in plain.weights):
        return None, []
    config = folder.again().use_json(PEFT_CONFIG) or {}
    files = [
        SavedFile(
            unsharded.ADAPTER,
            {weight.key: weight.tensor for weight in plain.weights},
            config,
            PEFT_CONFIG if config else "",
        )
    ]
    with suppress(CkptfixError):
        if (parsed := reading.read(files, alpha)).layers:
            return parsed, files
    return None, files


def is_copy(plain: Checkpoint, name: str, value: Any) -> bool:
    """Return whether a file beside the shards is empty, or holds only their weights, perhaps in 16 bits."""
    if not (plain.sharding and re.fullmatch(f"{sharded_state.COPIES}|{model_files.BY_ACCELERATE}", name)):
        return False
    if not (isinstance(value, Mapping) and all(isinstance(tensor, Tensor) for tensor in value.values())):
        return False
    masters = {sharded_state.plain_key(weight.key): weight.tensor for weight in plain.weights}
    pairs = ((masters.get(sharded_state.plain_key(str(key))), tensor) for key, tensor in value.items() if tensor.numel)
    return all(master and _is_rounding(master, copy) for master, copy in pairs)


def _is_rounding(master: Tensor, copy: Tensor) -> bool:
    """Return whether `copy` is identical to `master`, or is the same values rounded to another float type."""
    if master.dtype == copy.dtype or master.shape != copy.shape or {master.dtype, copy.dtype} - {*sharded_state.FLOATS}:
        return values.identical(master, copy)
    return all(sharded_state.are_rounded(*pair).all() for pair in values.paired(master, copy))
