"""The files that `Accelerator.save_state` writes beside the weights, whatever the script."""

import re
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from itertools import islice
from typing import Any

from ckptfix.checkpoint import Checkpoint, Group, Name, Optimizer, OptimizerKind, State, Weight
from ckptfix.errors import UnsupportedError
from ckptfix.formats import values
from ckptfix.formats.errors import DamagedFileError
from ckptfix.formats.tensor import Tensor, tensors_in
from ckptfix.formats.torchzip import TorchZip
from ckptfix.identity import moments
from ckptfix.identity.decide import Identity
from ckptfix.identity.fit import Slot
from ckptfix.immutable import immutable
from ckptfix.layouts.folder import Folder, step_in_name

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
_BITSANDBYTES_SETTINGS = {"params", "lr", "initial_lr", "betas", "eps", "weight_decay", "alpha", "t_alpha", "t_beta3"}


@immutable
class SavedOptimizer:
    """An optimizer as its file has it, by position."""

    groups: tuple[State, ...]
    slots: tuple[Slot, ...]
    extra: State

    @property
    def recorded_names(self) -> list[str]:
        """torch writes them only if it was given named parameters."""
        lists = (group.get("param_names") for group in self.groups)
        return [str(name) for names in lists if isinstance(names, list) for name in names]

    def named(self, identity: Identity) -> Optimizer:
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
        return Optimizer(self.kind, groups, state, identity.certainty, identity.evidence, self.extra)

    @property
    def kind(self) -> OptimizerKind:
        settings = self.groups[0].keys()
        state = moments.flattened(next((slot.state for slot in self.slots if slot.state), {})).keys()
        if {"d0", "d_numerator"} <= settings:
            return OptimizerKind.PRODIGY
        if "state2" in state or (not state and "betas" in settings and settings <= _BITSANDBYTES_SETTINGS):
            return OptimizerKind.ADAMW_8BIT
        if "relative_step" in settings or "beta2_decay" in settings:  # transformers' and torch's.
            return OptimizerKind.ADAFACTOR
        if {"dampening", "nesterov"} <= settings:
            return OptimizerKind.SGD
        return OptimizerKind.ADAMW if _is_adam(self.groups[0], state) else OptimizerKind.OTHER


def renamed(optimizer: Optimizer, identity: Identity) -> Optimizer:
    """The same slots, with other owners."""
    groups = tuple({**own.settings, "params": own.names, "param_names": list(own.labels)} for own in optimizer.groups)
    slots = tuple(Slot(optimizer.state.get(name, {}), own.settings) for own in optimizer.groups for name in own.names)
    return SavedOptimizer(groups, slots, optimizer.extra).named(identity)


def numbered(stem: str, index: int) -> str:
    return f"{stem}_{index}.bin" if index else f"{stem}.bin"


def unread(checkpoint: Checkpoint) -> list[str]:
    """Files that ckptfix made nothing of, and that a script's own hook may load."""
    harmless = r"(.*/)?(\.[^/]*|[^/]*\.(md|txt|log|png|jpe?g)|(adapter_|generation_)?config\.json)|(sampler|dl_state).*"
    return sorted(name for name in checkpoint.listing - checkpoint.files.keys() if not re.fullmatch(harmless, name))


Naming = Callable[[SavedOptimizer], Optimizer]


def read(folder: Folder, kind: str, weights: tuple[Weight, ...], naming: Naming) -> Checkpoint:
    """The weights have been read, and `naming` finds the owners of an optimizer's slots among them."""
    seeds = holding("random states", random_state=tuple, numpy_random_seed=tuple, torch_manual_seed=object)
    state = folder if not folder.is_lone else Folder(folder.path, {}, False)
    return Checkpoint(
        path=folder.path,
        kind=kind,
        step=step_in_name(folder.path),
        listing=frozenset(folder.files),
        weights=weights,
        optimizers={file: naming(saved) for file, saved in state.use_all(OPTIMIZERS, optimizer).items()},
        schedulers=state.use_all(SCHEDULERS, scheduler),
        scalers=state.use_all(r"scaler\.pt", scaler),
        random_states=state.use_all(r"random_states_\d+\.pkl", seeds),
        custom_objects=state.use_all(CUSTOM, lambda value: value),
        files=folder.used,
    )


def loose_tensors(folder: Folder) -> list[Tensor]:
    """Those in registered objects, and in files that a hook saved by hand. An optimizer may train them too."""
    tensors: list[Tensor] = []
    for name in folder.names(rf"{CUSTOM}|(?!scaler\.)[^/]*\.pth?"):
        with suppress(UnsupportedError):
            content = folder.peek(name).content
            tensors += tensors_in(content.value if isinstance(content, TorchZip) else None)
    return tensors


def holding(what: str, **types: type) -> Callable[[Any], State]:
    def check(value: Any) -> State:
        for key, kind in types.items():
            accepted = (int, float) if kind is float else kind
            if not (isinstance(value, dict) and key in value and isinstance(value[key], accepted)):
                raise DamagedFileError(f"doesn't hold {what}: it has no valid `{key}`")
        return dict(value)

    return check


def scaler(value: Any) -> State:
    factors = {"scale": float, "growth_factor": float, "backoff_factor": float}
    return holding("a gradient scaler", **factors, growth_interval=int, _growth_tracker=int)(value)


def scheduler(value: Any) -> State:
    """A chain of schedulers keeps no position of its own."""
    is_chain = isinstance(value, dict) and "_schedulers" in value
    return holding("a scheduler", **({"_schedulers": list} if is_chain else {"last_epoch": int}))(value)


def optimizer(value: Any) -> SavedOptimizer:
    value = holding("an optimizer", state=dict, param_groups=list)(value)
    groups = [holding("an optimizer", params=list)(group) for group in value["param_groups"]]
    indices = [index for group in groups for index in group["params"]]
    if not groups or not all(isinstance(index, int) for index in indices) or len(set(indices)) < len(indices):
        raise DamagedFileError("has parameter groups that are malformed")
    if not value["state"].keys() <= set(indices) or not all(isinstance(s, dict) for s in value["state"].values()):
        raise DamagedFileError("holds state that belongs to none of its parameter groups")
    extra = {key: item for key, item in value.items() if key not in ("state", "param_groups")}
    slots = tuple(Slot(value["state"].get(index, {}), group) for group in groups for index in group["params"])
    for slot in slots:
        if _is_adam(slot.settings, slot.state.keys()):
            _check_adam(slot)
    return SavedOptimizer(tuple(groups), slots, extra)


def _check_adam(slot: Slot) -> None:
    """torch loads whatever is there, and only the first step finds what is not."""
    absent = [key for key in ("lr", "eps", "weight_decay") if values.number(slot.settings.get(key)) is None]
    absent += [] if isinstance(slot.settings.get("betas"), tuple | list) else ["betas"]
    if slot.state:
        absent += [key for key in ("exp_avg", "exp_avg_sq") if not isinstance(slot.state.get(key), Tensor)]
        absent += ["step"] if values.number(slot.state.get("step")) is None else []
        if not absent and slot.state["exp_avg"].shape != slot.state["exp_avg_sq"].shape:
            absent.append("exp_avg_sq")
    if absent:
        raise DamagedFileError(f"holds an Adam optimizer with no valid `{absent[0]}`")


def _is_adam(settings: State, state: Set[str]) -> bool:
    """Other optimizers borrow its settings, and keep other state."""
    return "amsgrad" in settings and state <= {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
