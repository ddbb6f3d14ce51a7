"""Tell which class wrote an optimizer's file. No file names it, but each class has its own settings and state."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ckptfix.core.checkpoint import Name, Optimizer, OptimizerKind, State
from ckptfix.core.proof import UnverifiableError
from ckptfix.core.tensor import Tensor
from ckptfix.models.optimizers import class_signs, moments

_BITSANDBYTES_ADAM = "bitsandbytes.optim.AdamW8bit"
# Schedulers, scripts and LoRA-FA add these to a group, so they say nothing against a class.
_BOOKKEEPING = {
    *("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr", "weight_decay"),
    *("name", "names", "scaling_factor", "scaling_factors", "d_denom", "d_hat"),
}


class StandIn(torch.optim.Optimizer):
    """An optimizer that holds the state of one that ckptfix can't build. Its step changes nothing."""

    def __init__(self, params: Any) -> None:
        super().__init__(params, {})

    def step(self, closure: Any = None) -> Any:
        return None


@dataclass(frozen=True)
class Recognised:
    """The optimizer class that fits a file, and any reason to doubt it."""

    kind: Any
    foreign_setting: str | None = None  # The class lacks this saved setting, so the run's may only resemble it.
    is_ambiguous: bool = False  # Before torch 2.6, Adam with L2 decay and AdamW wrote the same file.


def recognise(saved: Optimizer, wanted: OptimizerKind) -> Recognised:
    """Return the class that wrote the saved optimizer, which is `StandIn` if no known class fits.

    `wanted` is the target's kind, which matters only if the file has no state to go by.
    """
    settings = saved.groups[0].settings
    states = [moments.flattened(state) for state in saved.state.values()]
    if quantized := next((state for state in states if "state1" in state), None):
        path = _of_bitsandbytes(settings, quantized)
    elif not states and wanted is OptimizerKind.ADAMW_8BIT:
        path = _BITSANDBYTES_ADAM
    else:
        path = class_signs.path_of(settings, {key for state in states for key in state})
    if path is None:
        return Recognised(StandIn)
    kind = _imported(path)
    defaults = kind([torch.nn.Parameter(torch.zeros(2, 2))]).defaults
    if unknown := sorted(map(str, settings.keys() - defaults.keys() - _BOOKKEEPING)):
        return Recognised(kind, foreign_setting=unknown[0])
    has_decay = any(group.settings.get("weight_decay") for group in saved.groups)
    is_ambiguous = kind is torch.optim.AdamW and has_decay and "decoupled_weight_decay" not in settings
    return Recognised(kind, is_ambiguous=is_ambiguous)


def _of_bitsandbytes(settings: State, state: State) -> str | None:
    """Return the import path of the bitsandbytes class that can step this state, or None.

    Each class steps by the dtype of the state that it loaded, so the 8-bit one serves for 32-bit and paged too.
    """
    first, second = state["state1"], state.get("state2")
    if "unorm_vec" in state:  # LAMB and LARS have a limit that is not saved.
        return None
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return _BITSANDBYTES_ADAM if first.shape == second.shape else "bitsandbytes.optim.AdEMAMix8bit"
    # Its SGD, RMSprop and Adagrad keep one moment as Lion does, but have no second beta.
    betas = settings.get("betas")
    return "bitsandbytes.optim.Lion8bit" if isinstance(betas, tuple | list) and betas[-1] else None


def _imported(path: str) -> Any:
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise UnverifiableError(f"its optimizer needs {name} of the {path.split('.')[0]} package: {error}") from error


def parameter_shape(state: State) -> tuple[int, ...] | None:
    """Return the shape of the parameter that this state belongs to, or None if the state doesn't tell."""
    flat = moments.flattened(state)
    for key in ("state2", "square_avg", "sum", "ax", "prev"):
        if isinstance(tensor := flat.get(key), Tensor):
            return tensor.shape
    return moments.shape(state)


def names_fit(saved: Optimizer, weights: Mapping[Name, Tensor]) -> bool:
    """Return whether each state has the shape of the weight that it was named after."""
    named = (name for name in saved.state if name in weights)
    return all(parameter_shape(saved.state[name]) in (None, weights[name].shape) for name in named)
