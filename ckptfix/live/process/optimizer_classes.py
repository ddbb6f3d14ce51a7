"""Tell which class wrote an optimizer's file. No file names it, but each class has its own settings and state."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ckptfix.core.checkpoint import Name, Optimizer, OptimizerKind, State
from ckptfix.core.proof import UnverifiableError
from ckptfix.core.tensor import Tensor
from ckptfix.models.optimizers import moments

_ADAM_STATE = "step exp_avg exp_avg_sq"
# Each class has the settings that tell it from those below it, and then all the keys that its state may hold.
_SIGNS = {
    "torch.optim.AdamW": ("amsgrad", f"{_ADAM_STATE} max_exp_avg_sq"),
    "torch.optim.SGD": ("dampening nesterov", "momentum_buffer"),
    "torch.optim.RMSprop": ("alpha centered momentum", "step square_avg momentum_buffer grad_avg"),
    "torch.optim.Adagrad": ("lr_decay", "step sum"),
    "torch.optim.Adadelta": ("rho eps", "step square_avg acc_delta"),
    "torch.optim.ASGD": ("lambd t0", "step eta mu ax"),
    "torch.optim.Rprop": ("etas step_sizes", "step prev step_size"),
    "torch.optim.Muon": ("ns_coefficients ns_steps", "momentum_buffer"),
    "torch.optim.Adafactor": ("beta2_decay", "step row_var col_var variance"),
    "torch.optim.LBFGS": (
        "max_iter history_size",
        "func_evals n_iter d t old_dirs old_stps ro H_diag prev_flat_grad prev_loss al",
    ),
    "torch.optim.NAdam": ("betas momentum_decay", f"{_ADAM_STATE} mu_product"),
    "torch.optim.RAdam": ("betas decoupled_weight_decay", _ADAM_STATE),
    "torch.optim.Adamax": ("betas eps weight_decay foreach", "step exp_avg exp_inf"),
    "torch.optim.SparseAdam": ("betas eps maximize", _ADAM_STATE),
    "transformers.Adafactor": ("relative_step", f"{_ADAM_STATE} exp_avg_sq_row exp_avg_sq_col RMS"),
    "prodigyopt.Prodigy": ("d0 d_numerator", f"{_ADAM_STATE} s p0"),
    "peft.optimizers.lorafa.LoraFAOptimizer": ("names correct_bias", f"{_ADAM_STATE} exp_avg_B exp_avg_sq_B"),
}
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
        path = _by_signs(settings, {key for state in states for key in state})
    if path is None:
        return Recognised(StandIn)
    kind = _imported(path)
    defaults = kind([torch.nn.Parameter(torch.zeros(2, 2))]).defaults
    if unknown := sorted(map(str, settings.keys() - defaults.keys() - _BOOKKEEPING)):
        return Recognised(kind, foreign_setting=unknown[0])
    has_decay = any(group.settings.get("weight_decay") for group in saved.groups)
    is_ambiguous = kind is torch.optim.AdamW and has_decay and "decoupled_weight_decay" not in settings
    return Recognised(kind, is_ambiguous=is_ambiguous)


def _by_signs(settings: State, state_keys: set[str]) -> str | None:
    """Return the import path of the first class that fits these settings and state keys, or None."""
    for path, (signs, kept) in _SIGNS.items():
        if settings.keys() >= set(signs.split()) and state_keys <= set(kept.split()):
            is_coupled = path == "torch.optim.AdamW" and settings.get("decoupled_weight_decay") is False
            return "torch.optim.Adam" if is_coupled else path
    return None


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
