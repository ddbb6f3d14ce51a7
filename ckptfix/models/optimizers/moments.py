"""The moments in one parameter's state, whichever optimizer wrote it, and the step that they stand for."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfix.core.checkpoint import State
from ckptfix.core.dtypes import UINT8
from ckptfix.core.tensor import Tensor
from ckptfix.formats import values

_BITSANDBYTES = "__bnb_optimizer_quant_state__"
_KEYS = {1: ("exp_avg", "state1", "momentum_buffer"), 2: ("exp_avg_sq", "state2", "variance")}


def flattened(state: State) -> State:
    """Return the state with the entries that bitsandbytes nests under one key moved to the top level."""
    if _BITSANDBYTES not in state:
        return state
    nested = state[_BITSANDBYTES]
    return {k: v for k, v in state.items() if k != _BITSANDBYTES} | (nested if isinstance(nested, dict) else {})


def moment(state: State, order: int) -> Tensor | None:
    """Return the first or second moment, if the state has it. In most optimizers it has its parameter's shape."""
    flat = flattened(state)
    for key in _KEYS[order]:
        if isinstance(tensor := flat.get(key), Tensor):
            return tensor
    return None


def shape(state: State) -> tuple[int, ...] | None:
    """Return the shape of the state's parameter, or None if the state doesn't tell.

    Adafactor keeps only the means of the rows and of the columns, so there the shape is put together from those.
    """
    if "projector" in state:  # GaLore and its relatives keep the moments of a smaller matrix.
        return None
    first, second = moment(state, 1), moment(state, 2)
    if first and second and first.shape != second.shape:  # AdEMAMix stacks a fast and a slow first moment.
        return second.shape if first.shape == (2, *second.shape) else None
    if whole := first or second:
        return whole.shape
    for key in ("square_avg", "sum", "ax", "prev"):  # Adadelta and RMSprop, Adagrad, ASGD and Rprop use these.
        if isinstance(tensor := state.get(key), Tensor):
            return tensor.shape
    rows, columns = (state.get(key) for key in ("exp_avg_sq_row", "exp_avg_sq_col"))
    if isinstance(rows, Tensor) and isinstance(columns, Tensor):
        return rows.shape + columns.shape[-1:]
    rows, columns = (state.get(key) for key in ("row_var", "col_var"))
    if isinstance(rows, Tensor) and isinstance(columns, Tensor):
        return rows.shape[:-1] + columns.shape[-1:]
    return None


def rescaling(state: State, factor: float) -> Iterator[tuple[Tensor, float]]:
    """Yield each of Adam's tensors with what to multiply it by, for gradients that become `factor` times as large."""
    flat = flattened(state)
    for order in _KEYS:
        if (tensor := moment(state, order)) and isinstance(scales := flat.get(f"absmax{order}", tensor), Tensor):
            yield scales, factor**order
    if isinstance(largest := flat.get("max_exp_avg_sq"), Tensor):
        yield largest, factor**2


def moment_values(state: State, order: int) -> NDArray[Any] | None:
    """Return the first or second moment as floats, dequantizing 8-bit state, or None if that is not possible."""
    tensor = moment(state, order)
    if tensor is None or tensor.dtype != UINT8:
        return values.to_array(tensor) if tensor and tensor.dtype.is_float else None
    # 8-bit state indexes a table of 256 values, and is scaled in blocks whose size is a power of two.
    table, scales = (flattened(state).get(f"{key}{order}") for key in ("qmap", "absmax"))
    if not (isinstance(table, Tensor) and table.shape == (256,) and isinstance(scales, Tensor) and scales.numel):
        return None
    if len(scales.shape) != 1:  # AdEMAMix scales each of its two first moments by itself.
        return None
    block = 1 << (-(-tensor.numel // scales.numel) - 1).bit_length()
    scale = np.repeat(values.to_array(scales), max(block, 256))[: tensor.numel].reshape(tensor.shape)
    return np.asarray(values.to_array(table)[values.to_array(tensor)] * scale)


def adam_rate(settings: State) -> float:
    """Return the effective learning rate. Prodigy scales its learning rate, and its eps, by its estimate `d`."""
    return _setting(settings.get("lr"), 0) * _setting(settings.get("d"), 1)


def adam_lag(state: State, settings: State) -> float:
    """Return by how many steps the gradients in the first moment are older than the last one, on average."""
    beta1, steps = _betas(settings)[0], _steps(state)
    return float(beta1 / (1 - beta1) - steps * beta1**steps / (1 - beta1**steps))


def adam_step(first: NDArray[Any], second: NDArray[Any], state: State, settings: State) -> NDArray[np.float64]:
    """Return the step that these moments gave, in units of the learning rate."""
    (beta1, beta2), steps = _betas(settings), _steps(state)
    eps = _setting(settings.get("eps"), 0) * _setting(settings.get("d"), 1) or 1e-30
    root = np.sqrt(np.abs(second, dtype=np.float64) / (1 - beta2**steps))
    return np.asarray(first / ((root + eps) * (1 - beta1**steps)))


def _betas(settings: State) -> list[float]:
    if isinstance(betas := settings.get("betas"), tuple | list) and len(betas) > 1:
        return [min(_setting(beta, 0), 0.999999) for beta in betas[:2]]
    return [0.0, 0.0]


def _steps(state: State) -> float:
    return max(_setting(state.get("step"), 1e9), 1)


def _setting(value: object, default: float) -> float:
    """Return the value as a number, or `default` if it is not a number, is negative or is absurdly large."""
    number = values.number(value)
    return number if number is not None and 0 <= number < 1e18 else default
