"""Tell which optimizer wrote a state dict.

Many optimizers borrow another's settings, so a kind must fit every group and every state.
"""

from collections.abc import Sequence

from ckptfix.core.checkpoint import OptimizerKind, State
from ckptfix.formats import values
from ckptfix.formats.inert import Call
from ckptfix.models.optimizers import moments

_COMMON_SETTINGS = {"params", "param_names", "lr", "initial_lr", "weight_decay"}
_OLD_ADAM_SETTINGS = _COMMON_SETTINGS | {"betas", "eps", "amsgrad"}
_OLD_SGD_SETTINGS = _COMMON_SETTINGS | {"momentum", "dampening", "nesterov", "maximize", "foreach"}
_BITSANDBYTES_SETTINGS = _COMMON_SETTINGS | {"betas", "eps", "alpha", "t_alpha", "t_beta3"}
_ADAM_STATE = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
_BITSANDBYTES_STATE = {"step", "gnorm_vec"} | {
    f"{key}{order}" for key in ("state", "qmap", "absmax", "max", "new_max") for order in (1, 2)
}
_ADAFACTOR_STATE = {
    *("step", "RMS", "exp_avg", "exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col"),  # transformers uses these.
    *("row_var", "col_var", "variance"),  # torch uses these.
}


def kind_of(groups: Sequence[State], states: Sequence[State]) -> OptimizerKind:
    """Return the kind of optimizer that has these parameter groups and states, or OTHER if no one kind fits."""
    flat = [moments.flattened(state) for state in states if state]
    if any(isinstance(item, Call) for state in flat for item in state.values()):
        return OptimizerKind.OTHER  # It keeps sparse tensors, tensor subclasses or objects.
    keys = {key for state in flat for key in state}
    kinds = {_kind_of_group(settings, keys) for settings in groups}
    kind = kinds.pop() if len(kinds) == 1 else OptimizerKind.OTHER
    if kind is OptimizerKind.ADAMW and not is_torchs_adam(groups[0]) and not all(map(_has_both_moments, flat)):
        return OptimizerKind.OTHER  # NovoGrad, for one, has a single second moment for a whole tensor.
    return kind


def is_torchs_adam(settings: State) -> bool:
    """Return whether these settings are those of `torch.optim.Adam` or `AdamW`, and not of a relative."""
    return "amsgrad" in settings and ("capturable" in settings or settings.keys() - {"maximize"} <= _OLD_ADAM_SETTINGS)


def _has_both_moments(state: State) -> bool:
    first, second = moments.moment(state, 1), moments.moment(state, 2)
    return bool(first and second and first.shape == second.shape)


def _kind_of_group(settings: State, state_keys: set[str]) -> OptimizerKind:
    if "train_mode" in settings:  # A schedule-free optimizer.
        return OptimizerKind.OTHER
    if {"d0", "d_numerator"} <= settings.keys():
        return OptimizerKind.PRODIGY
    if _is_bitsandbytes_adam(settings, state_keys):
        return OptimizerKind.ADAMW_8BIT
    if settings.keys() & {"relative_step", "beta2_decay"} and state_keys <= _ADAFACTOR_STATE:
        return OptimizerKind.ADAFACTOR
    is_torchs = "differentiable" in settings or settings.keys() <= _OLD_SGD_SETTINGS
    if {"dampening", "nesterov"} <= settings.keys() and is_torchs and state_keys <= {"momentum_buffer"}:
        return OptimizerKind.SGD
    return OptimizerKind.ADAMW if "amsgrad" in settings and state_keys <= _ADAM_STATE else OptimizerKind.OTHER


def _is_bitsandbytes_adam(settings: State, state_keys: set[str]) -> bool:
    """Return whether these settings and state keys are those of bitsandbytes' Adam, and not of a relative.

    AdEMAMix has a third beta, and Lion has no eps and no second moment.
    """
    betas = settings.get("betas")
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        return False
    if state_keys:
        return "state2" in state_keys and state_keys <= _BITSANDBYTES_STATE
    return settings.keys() <= _BITSANDBYTES_SETTINGS and bool(values.number(settings.get("eps")))
