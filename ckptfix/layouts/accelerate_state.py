"""The files that `Accelerator.save_state` writes beside the weights, whatever the script."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ckptfix.checkpoint import Certainty, Group, Name, Optimizer, OptimizerKind, State
from ckptfix.formats import values
from ckptfix.formats.errors import DamagedFileError
from ckptfix.formats.tensor import Tensor
from ckptfix.identity import moments
from ckptfix.identity.decide import Identity
from ckptfix.identity.fit import Slot
from ckptfix.layouts.folder import Folder

OPTIMIZER, SCHEDULER, SCALER, RANDOM_STATE = "optimizer.bin", "scheduler.bin", "scaler.pt", "random_states_0.pkl"
CUSTOM = r"custom_checkpoint_\d+\.pkl"
STATE_FILES = rf"(optimizer|scheduler)(_\d+)?\.bin|scaler\.pt|random_states_\d+\.pkl|{CUSTOM}"
UNUSED_SCALER = {
    "scale": 65536.0,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
    "_growth_tracker": 0,
}


@dataclass(frozen=True)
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
        if identity.certainty is Certainty.UNKNOWN:
            order = [Name("optimizer", "slot", str(slot)) for slot in range(len(self.slots))]
        names = iter(order)
        groups = tuple(
            Group(
                {key: value for key, value in group.items() if key not in ("params", "param_names")},
                tuple(next(names) for _ in group["params"]),
            )
            for group in self.groups
        )
        state = {name: slot.state for name, slot in zip(order, self.slots, strict=True) if slot.state}
        return Optimizer(self._kind(), groups, state, identity.certainty, identity.evidence, self.extra)

    def _kind(self) -> OptimizerKind:
        settings = self.groups[0]
        state = moments.flattened(next((slot.state for slot in self.slots if slot.state), {}))
        if "d0" in settings:
            return OptimizerKind.PRODIGY
        if "state2" in state or (not state and "betas" in settings and "amsgrad" not in settings):
            return OptimizerKind.ADAMW_8BIT
        return OptimizerKind.ADAMW if "amsgrad" in settings else OptimizerKind.OTHER


def read_optimizers(folder: Folder) -> dict[str, SavedOptimizer]:
    return folder.use_all(r"optimizer(_\d+)?\.bin", _optimizer)


def read_schedulers(folder: Folder) -> dict[str, State]:
    return folder.use_all(r"scheduler(_\d+)?\.bin", _holding("a scheduler", last_epoch=int))


def read_scalers(folder: Folder) -> dict[str, State]:
    factors = {"scale": float, "growth_factor": float, "backoff_factor": float}
    return folder.use_all(
        r"scaler\.pt", _holding("a gradient scaler", **factors, growth_interval=int, _growth_tracker=int)
    )


def read_random_states(folder: Folder) -> dict[str, State]:
    holding = _holding("random states", random_state=tuple, numpy_random_seed=tuple, torch_manual_seed=object)
    return folder.use_all(r"random_states_\d+\.pkl", holding)


def read_custom_objects(folder: Folder) -> dict[str, Any]:
    return folder.use_all(CUSTOM, lambda value: value)


def _holding(what: str, **types: type) -> Callable[[Any], State]:
    def check(value: Any) -> State:
        for key, kind in types.items():
            accepted = (int, float) if kind is float else kind
            if not (isinstance(value, dict) and key in value and isinstance(value[key], accepted)):
                raise DamagedFileError(f"doesn't hold {what}: it has no valid `{key}`")
        return dict(value)

    return check


def _optimizer(value: Any) -> SavedOptimizer:
    value = _holding("an optimizer", state=dict, param_groups=list)(value)
    groups = [_holding("an optimizer", params=list)(group) for group in value["param_groups"]]
    indices = [index for group in groups for index in group["params"]]
    if not groups or not all(isinstance(index, int) for index in indices) or len(set(indices)) < len(indices):
        raise DamagedFileError("has parameter groups that are malformed")
    if not value["state"].keys() <= set(indices) or not all(isinstance(s, dict) for s in value["state"].values()):
        raise DamagedFileError("holds state that belongs to none of its parameter groups")
    extra = {key: item for key, item in value.items() if key not in ("state", "param_groups")}
    slots = tuple(Slot(value["state"].get(index, {}), group) for group in groups for index in group["params"])
    for slot in slots:
        if "amsgrad" in slot.settings:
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
