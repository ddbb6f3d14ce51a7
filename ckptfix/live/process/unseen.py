"""Name the parts of a save that no optimizer trains, and that the script was not seen to have loaded."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from ckptfix.core.checkpoint import Address
from ckptfix.core.tensor import Tensor, tensors_in
from ckptfix.core.wording import listed
from ckptfix.formats.detect import state_dict
from ckptfix.live.process import naming, tensors
from ckptfix.live.process.saved_tensors import Index, ReadFile, head_of
from ckptfix.saves import siblings
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.targets.scripts.averaging import is_average
from ckptfix.trainers.one_file import parts as in_file

_OWN_STATE = re.compile(r"(?i)(?<![a-z])(ema|swa)(?![a-z])|sched|warm|averag|shadow")
_OWN_CLASS = "EMA|Ema|SWA|Sched|Warm|Noam|Averag|LR"
_SCALER = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)  # The first came with torch 2.3.


def parts(of_save: Sequence[ReadFile], heads: Collection[str]) -> list[str]:
    """Return a clause for each. `heads` has the `head_of` each tensor that a `load_state_dict` has set."""
    with_averages = [*of_save, *_unread_averages(of_save)]
    return [
        *_models_not_seen(with_averages),
        *_buffers_not_seen(of_save, heads),
        *_scalers_not_seen(of_save),
        *_objects_not_seen(with_averages),
    ]


def _models_in(files: Sequence[ReadFile]) -> dict[str, Mapping[str, Any]]:
    """Return the state dicts in these files by their names. A file may be nothing but one."""
    found: dict[str, Mapping[str, Any]] = {}
    for file in files:
        parts = in_file.of(file.content)
        found |= {Address(file.path.name, place).name: parts.at(place) for place in parts.models}
        if not parts.models and (bare := state_dict(file.content)):
            found[file.path.name] = bare
    return found


def _unread_averages(of_save: Sequence[ReadFile]) -> list[ReadFile]:
    """Return the files of an EMA that lie in the folder of a save, and that the script was not seen to read."""
    if any(in_file.of(file.content).is_whole_state for file in of_save):
        return []  # Then the folder is the run's.
    read = {file.path for file in of_save}
    paths = {path for file in of_save for path in file.path.parent.iterdir() if path.suffix in TENSOR_SUFFIXES} - read
    wanted = (path for path in sorted(paths) if is_average(path.name) and not any(map(str.isdecimal, path.name)))
    return [ReadFile(path, content, 0) for path in wanted if (content := siblings.content_of(path.parent, path.name))]


def _models_not_seen(files: Sequence[ReadFile]) -> Iterator[str]:
    """Name each saved model that no live module holds. An EMA may be kept in a list, so that is no proof of a fault."""
    models = {
        name: {tensor for key, tensor in model.items() if key.endswith("weight")}
        for name, model in _models_in(files).items()
    }
    unseen = set(tensors_in([list(weights) for weights in models.values()]))
    saved = Index(list(unseen))
    for module in naming.instances(torch.nn.Module) if unseen else ():
        state = (*vars(module).get("_parameters", {}).values(), *vars(module).get("_buffers", {}).values())
        for live in state:
            if live is not None and tensors.is_plain(live):
                unseen.difference_update(saved.equal_to(live))
    for name, weights in models.items():
        if not unseen.isdisjoint(weights):
            yield f"{name}, some of whose weights are in no module of the script: check that it loads them"


def _buffers_not_seen(files: Sequence[ReadFile], heads: Collection[str]) -> Iterator[str]:
    """Name the saved buffers that no live one equals, or did just after a load. A forward pass may change them."""
    live = [item for module in naming.instances(torch.nn.Module) for item in vars(module).get("_buffers", {}).items()]
    names = {name for name, _ in live}
    saved = {
        tensor: key
        for model in _models_in(files).values()
        for key, tensor in model.items()
        if key.rpartition(".")[2] in names and isinstance(tensor, Tensor) and tensor.dtype.is_float
    }
    index = Index(list(saved))
    for _, buffer in live:
        if saved and buffer is not None and tensors.is_plain(buffer) and buffer.is_floating_point():
            for tensor in index.beginning_as(buffer, {*heads, head_of(buffer)}):
                saved.pop(tensor, None)
    if saved:
        yield f"the buffer {listed(saved.values(), 1)}, which no `load_state_dict` has set: check that it is loaded"


def _objects_not_seen(files: Sequence[ReadFile]) -> Iterator[str]:
    """Name each EMA or scheduler that is saved in a form of its own, unless some object has all of its values."""
    for file in files:
        known = in_file.with_bare(file.content)
        if known.is_lightning or not isinstance(file.value, dict):
            continue
        taken = {keys[:1] for keys in (*known.models, *known.optimizers, *known.schedulers, *known.scalers)}
        entries = [((), file.value)] if "shadow_params" in file.value else [((k,), v) for k, v in file.value.items()]
        for keys, state in entries:
            name = Address(file.path.name, keys).name
            is_state = isinstance(state, dict | list) and state and (not keys or _OWN_STATE.search(str(keys[0])))
            if is_state and taken.isdisjoint([(), keys]) and not _is_in_some_object(state):
                yield f"{name}, which no object of the script holds: check that it loads it"


def _is_in_some_object(state: Any) -> bool:
    """Return whether an object has these entries as its attributes. A count may have advanced once since."""
    if not isinstance(state, dict):
        return False
    for _, attributes in naming.of_class_named(_OWN_CLASS):
        if attributes.keys() >= state.keys() and all(
            tensors.equals(attributes[key], value)
            or (type(value) is int and tensors.equals(attributes[key], value + 1))
            for key, value in state.items()
        ):
            return True
    return False


def _scalers_not_seen(files: Sequence[ReadFile]) -> Iterator[str]:
    """Name each saved scaler that no live one equals. Steps that it skipped since would explain that too."""
    saved = {name: state for file in files for name, state in file.having("scale", "growth_factor").items()}
    live = [scaler.state_dict() for scaler in naming.instances(_SCALER)] if saved else []
    for name, state in saved.items():
        if not any(tensors.equals(each, state) for each in live):
            yield f"{name}, which no scaler of the script equals: check that it loads it"
