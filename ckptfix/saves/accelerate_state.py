"""Read the files that `Accelerator.save_state` writes beside the weights, whatever the script."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ckptfix.core.checkpoint import Checkpoint, Group, Name, Optimizer, OptimizerKind, State, Weight
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.tensor import Tensor, tensors_in
from ckptfix.formats import values
from ckptfix.formats.torchzip import TorchZip
from ckptfix.models.optimizers import class_signs, optimizer_kinds
from ckptfix.models.optimizers.decide import SlotOrder
from ckptfix.models.optimizers.fit import Slot
from ckptfix.saves.folder import Folder, step_in_name

OPTIMIZER, SCHEDULER, SCALER, RANDOM_STATE = "optimizer.bin", "scheduler.bin", "scaler.pt", "random_states_0.pkl"
CUSTOM = r"custom_checkpoint_\d+\.pkl"
OPTIMIZERS, SCHEDULERS = r"optimizer(_\d+)?\.bin", r"scheduler(_\d+)?\.bin"
STATE_FILES = rf"{OPTIMIZERS}|{SCHEDULERS}|scaler\.pt|random_states_\d+\.pkl|{CUSTOM}"
UNUSED_SCALER = {
    "scale": 65536.0,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
    "_growth_tracker": 0,
}
# These keys identify each kind of state, and so reveal a file that has the name of another kind.
_IDENTIFYING_KEYS = {
    "an optimizer": {"state", "param_groups"},
    "a scheduler": {"last_epoch", "base_lrs"},
    "a gradient scaler": {"scale", "growth_factor"},
    "random states": {"random_state", "numpy_random_seed"},
}
_HOLDS_WEIGHTS = re.compile(r"(?!training_args|sampler).*\.(safetensors|bin|pth?|ckpt|pkl|np[yz])")


@dataclass(frozen=True)
class SavedOptimizer:
    """An optimizer as its file stores it, with parameters identified by position and not by name."""

    groups: tuple[State, ...]
    slots: tuple[Slot, ...]
    extra: State
    # This state is kept under a string and not a position, as by LoRA-FA. Its names are in no group.
    unowned: Mapping[Name, State] = field(default_factory=dict)

    @property
    def recorded_names(self) -> list[str]:
        """Return the parameter names in the file. torch writes them only if it was given named parameters."""
        lists = (group.get("param_names") for group in self.groups)
        return [str(name) for names in lists if isinstance(names, list) for name in names]

    def named(self, identity: SlotOrder) -> Optimizer:
        """Return the optimizer with its slots named as `identity` says, or with placeholders if it has no names."""
        order: Sequence[Name] = identity.order
        if not identity.certainty.has_names:
            order = [Name("", "", f"slot {slot}") for slot in range(len(self.slots))]
        names, labels = iter(order), iter(self.recorded_names if len(self.recorded_names) == len(order) else ())
        groups = tuple(
            Group(
                {key: value for key, value in group.items() if key not in ("params", "param_names")},
                tuple(islice(names, len(group["params"]))),
                tuple(islice(labels, len(group["params"]))),
            )
            for group in self.groups
        )
        state = {name: slot.state for name, slot in zip(order, self.slots, strict=True) if slot.state}
        state.update(self.unowned)
        kind, keys = self.kind, {key for slot in self.slots for key in slot.state}
        called = class_signs.name_of(self.groups[0], keys) if kind is OptimizerKind.OTHER and self.groups else None
        if kind is OptimizerKind.ADAMW_8BIT and not keys and "t_alpha" not in self.groups[0]:
            called = "a kind of Adam"  # Without a state, many others look like an older bitsandbytes'.
        return Optimizer(kind, groups, state, identity.certainty, identity.evidence, self.extra, identity.basis, called)

    @property
    def kind(self) -> OptimizerKind:
        return optimizer_kinds.kind_of(self.groups, [*(slot.state for slot in self.slots), *self.unowned.values()])


def renamed(optimizer: Optimizer, identity: SlotOrder) -> Optimizer:
    """Return the optimizer with the same slots, assigned to the parameters that `identity` names."""
    groups = tuple({**g.settings, "params": g.names, "param_names": list(g.labels)} for g in optimizer.groups)
    slots = tuple(Slot(optimizer.state.get(name, {}), g.settings) for g in optimizer.groups for name in g.names)
    owners = set(optimizer.names)
    unowned = {name: state for name, state in optimizer.state.items() if name not in owners}
    return SavedOptimizer(groups, slots, optimizer.extra, unowned).named(identity)


def numbered(stem: str, index: int) -> str:
    """Return accelerate's file name for the object at this index, such as `optimizer.bin` or `optimizer_1.bin`."""
    return f"{stem}_{index}.bin" if index else f"{stem}.bin"


def unread(checkpoint: Checkpoint) -> list[str]:
    """Return the files that ckptfix did not interpret, and that a script's own hook may load."""
    harmless = r"(.*/)?(\.[^/]*|[^/]*\.(md|txt|log|png|jpe?g)|(adapter_|generation_)?config\.json)|(sampler|dl_state).*"
    return sorted(name for name in checkpoint.listing - checkpoint.files.keys() if not re.fullmatch(harmless, name))


def unread_weights(checkpoint: Checkpoint) -> list[str]:
    """Return those of the unread files that may hold weights."""
    return [file for file in unread(checkpoint) if _HOLDS_WEIGHTS.fullmatch(file)]


Naming = Callable[[SavedOptimizer], Optimizer]


def read(folder: Folder, kind: str, weights: tuple[Weight, ...], naming: Naming) -> Checkpoint:
    """Return a checkpoint of these weights and the folder's state files.

    `naming` finds the weight that each slot of an optimizer belongs to.
    """
    check_rng_state = holding("random states", random_state=tuple, numpy_random_seed=tuple, torch_manual_seed=object)
    state_folder = folder if not folder.is_lone else Folder(folder.path, {}, False)
    return Checkpoint(
        path=folder.path,
        kind=kind,
        step=step_in_name(folder.path),
        listing=frozenset(folder.files),
        weights=weights,
        optimizers={file: naming(saved) for file, saved in state_folder.use_all(OPTIMIZERS, optimizer).items()},
        schedulers=state_folder.use_all(SCHEDULERS, scheduler),
        scalers=state_folder.use_all(r"scaler\.pt", scaler),
        random_states=state_folder.use_all(r"random_states_\d+\.pkl", check_rng_state),
        custom_objects=state_folder.use_all(CUSTOM, lambda value: value, as_saved=True),
        files=folder.used,
    )


def loose_tensors(folder: Folder) -> list[Tensor]:
    """Return the tensors in registered objects and in files that a hook saved. An optimizer may train them too."""
    tensors: list[Tensor] = []
    for name in folder.names(rf"{CUSTOM}|(?!scaler\.)[^/]*\.pth?"):
        with suppress(UnsupportedError):
            content = folder.peek(name).content
            tensors += tensors_in(content.value if isinstance(content, TorchZip) else None)
    return tensors


def holding(what: str, **types: type) -> Callable[[Any], State]:
    """Return a function that copies a dict, and raises unless it has each of these keys with the given type."""

    def check(value: Any) -> State:
        for key, kind in types.items():
            accepted = (int, float) if kind is float else kind
            if not (isinstance(value, dict) and key in value and isinstance(value[key], accepted)):
                raise DamagedFileError(f"doesn't hold {what}: it has no valid `{key}`")
        return dict(value)

    return check


def scaler(value: Any) -> State:
    """Return a gradient scaler's state dict. Raise if the value is damaged or of an unknown kind."""
    _check_not_another_kind("a gradient scaler", value)
    if value == {}:
        raise UnknownFormatError("is empty, as that of a gradient scaler that is turned off")
    if isinstance(value, dict) and value.keys().isdisjoint(UNUSED_SCALER):
        raise UnknownFormatError("holds a gradient scaler of a kind that ckptfix doesn't know")
    factors = {"scale": float, "growth_factor": float, "backoff_factor": float}
    return holding("a gradient scaler", **factors, growth_interval=int, _growth_tracker=int)(value)


def scheduler(value: Any) -> State:
    """Return a scheduler's state dict. Raise if the value is damaged or of an unknown kind.

    Only torch's own schedulers need a `last_epoch`. timm's, a chain, and those written by hand may have none.
    """
    _check_not_another_kind("a scheduler", value)
    if not isinstance(value, dict):
        raise UnknownFormatError("holds a scheduler of a kind that ckptfix doesn't know")
    if {"base_lrs", "_step_count"} <= value.keys() and values.number(value.get("last_epoch")) is None:
        raise DamagedFileError("doesn't hold a scheduler: it has no valid `last_epoch`")
    return dict(value)


def optimizer(value: Any) -> SavedOptimizer:
    """Return the optimizer that a state dict holds. Raise if the value is damaged or of an unknown kind."""
    _check_not_another_kind("an optimizer", value)
    unknown_form_error = UnknownFormatError("holds an optimizer whose state dict has a form that ckptfix doesn't know")
    if not _has_torchs_form(value):
        is_wrapper = isinstance(value, dict) and bool(value.keys() - _IDENTIFYING_KEYS["an optimizer"])
        if is_wrapper or (value and not isinstance(value, dict | str | int | float | Tensor)):
            raise unknown_form_error
        holding("an optimizer", state=dict, param_groups=list)(value)
        raise DamagedFileError("has parameter groups that are malformed")
    groups, states = value["param_groups"], value["state"]
    indices = {index for group in groups for index in group["params"]}
    slot_pairs = [(states.get(index, {}), group) for group in groups for index in group["params"]]
    if len(indices) < len(slot_pairs):
        raise UnknownFormatError("holds an optimizer that was given some parameters twice")
    ungrouped = {key: state for key, state in states.items() if key not in indices}
    if not all(isinstance(state, dict) for state, _ in slot_pairs) or not all(
        isinstance(key, str) for key in ungrouped
    ):
        if optimizer_kinds.is_torchs_adam(groups[0]):
            raise DamagedFileError("holds state that belongs to none of its parameter groups")
        raise unknown_form_error
    saved = SavedOptimizer(
        groups=tuple(map(dict, groups)),
        slots=tuple(Slot(state, group) for state, group in slot_pairs),
        extra={key: item for key, item in value.items() if key not in ("state", "param_groups")},
        unowned={Name("", "", key): item if isinstance(item, dict) else {key: item} for key, item in ungrouped.items()},
    )
    if optimizer_kinds.is_torchs_adam(groups[0]) and saved.kind is OptimizerKind.ADAMW:
        for slot in saved.slots:
            _check_adam(slot)
    return saved


def _has_torchs_form(value: Any) -> bool:
    match value:
        case {"state": dict(), "param_groups": [_, *_] as groups}:
            lists = [group.get("params") if isinstance(group, dict) else None for group in groups]
            return all(isinstance(ids, list | tuple) and all(isinstance(i, int | str) for i in ids) for ids in lists)
    return False


def _check_not_another_kind(what: str, value: Any) -> None:
    """Raise if a file holds what belongs in another, as after a copy to the wrong name."""
    if not isinstance(value, dict) or value.keys() >= _IDENTIFYING_KEYS[what]:
        return
    for other, keys in _IDENTIFYING_KEYS.items():
        if value.keys() >= keys:
            raise DamagedFileError(f"doesn't hold {what}, but {other}")
    if value and all(isinstance(item, Tensor) and "." in str(key) for key, item in value.items()):
        raise DamagedFileError(f"doesn't hold {what}, but weights")


def _check_adam(slot: Slot) -> None:
    """Raise if a slot lacks a setting or a state entry that Adam needs.

    torch loads whatever is there, and only the first step finds what is missing.
    """
    absent = [key for key in ("lr", "eps", "weight_decay") if values.number(slot.settings.get(key)) is None]
    absent += [] if isinstance(slot.settings.get("betas"), tuple | list) else ["betas"]
    if slot.state:
        absent += [key for key in ("exp_avg", "exp_avg_sq") if not isinstance(slot.state.get(key), Tensor)]
        absent += ["step"] if values.number(slot.state.get("step")) is None else []
        if not absent and slot.state["exp_avg"].shape != slot.state["exp_avg_sq"].shape:
            absent.append("exp_avg_sq")
    if absent:
        raise DamagedFileError(f"holds an Adam optimizer with no valid `{absent[0]}`")
