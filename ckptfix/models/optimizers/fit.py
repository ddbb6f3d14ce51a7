"""How well a slot's moments fit a LoRA layer's weights. The fit is the sum of two scores, each at most 1.

Balance. A pair's gradients obey `G_A @ A.T == B.T @ G_B`. First moments are averages of recent gradients, so they
nearly do, once the weights move little in the time that the average spans. The last gradient was taken before the last
step, so that step is taken back first, which matters while B is no bigger than a few steps.

Direction. `B` starts at zero, so early on it points the way that Adam is moving it. Later a layer's own state may as
well point against it, so only agreement counts.

So a layer's own state scores about 1 or more at any step, and another layer's about 0.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.tensor import Tensor
from ckptfix.formats import values
from ckptfix.models.lora.keys import B
from ckptfix.models.optimizers.moments import adam_rate, adam_step, moment, moment_values

RANKS = 4  # Both laws hold for any subset of the ranks, so memory need not grow with the rank.
_LARGEST = 1 << 24  # Elements. Rank 512 on the widest layer of Flux has fewer.


@dataclass(frozen=True)
class Slot:
    state: State
    settings: State  # Those of its group.


class _Pair(NamedTuple):
    """The first RANKS rows of something shaped like A, and beside them as many columns of its B, transposed."""

    shapes: tuple[tuple[int, ...], ...]
    both: NDArray[Any]
    width: int  # That of A's part.

    @classmethod
    def of(cls, shapes: tuple[tuple[int, ...], ...], a: NDArray[Any], b: NDArray[Any]) -> "_Pair | None":
        both = np.concatenate((a, b), axis=1, dtype="f8")
        return cls(shapes, both, a.shape[1]) if np.isfinite(both).all() else None

    @property
    def a(self) -> NDArray[Any]:
        return self.both[:, : self.width]

    @property
    def b(self) -> NDArray[Any]:
        return self.both[:, self.width :]


class _Kept(NamedTuple):
    """An array in 16 bits, which is ample for a score. Every layer's are held at once."""

    steps: NDArray[np.int16]
    step: float

    @classmethod
    def of(cls, array: NDArray[Any]) -> "_Kept":
        step = float(np.abs(array).max()) / 32767 or 1.0
        return cls(np.rint(array * (1 / step)).astype("i2"), step)


class _Layer(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    a: _Kept
    b: _Kept

    @classmethod
    def of(cls, pair: _Pair) -> "_Layer":
        return cls(pair.shapes, _Kept.of(pair.a), _Kept.of(pair.b))


class _Motion(NamedTuple):
    first: _Layer
    uphill: _Kept  # The opposite of the way that the optimizer moves B.
    rewind: tuple[NDArray[Any], NDArray[Any]]  # What taking the last step back adds to each side of the balance.


class Fits:
    """A layer goes by the name of its A, and its state by the slot of A's, which B's follows."""

    def __init__(self, weights: Mapping[Name, Tensor], slots: Sequence[Slot]) -> None:
        self._weights, self._slots = weights, slots
        self._layers: dict[Name, _Layer | None] = {}
        self._motions: dict[int, _Motion | None] = {}
        self._last: dict[Name, tuple[int, float | None]] = {}

    def score(self, layer: Name, slot: int) -> float | None:
        """None where there is nothing to compare: no state, or a B that is still zero."""
        last = self._last.get(layer)
        if last is None or last[0] != slot:
            last = self._last[layer] = slot, self._score(layer, slot)
        return last[1]

    def _score(self, layer: Name, slot: int) -> float | None:
        if layer not in self._layers:
            pair = _of_floats(self._weights[layer], self._weights.get(layer.sibling(B)))
            self._layers[layer] = _Layer.of(pair) if pair and pair.b.any() else None
        if slot not in self._motions:
            self._motions[slot] = _motion(*self._slots[slot : slot + 2]) if slot + 1 < len(self._slots) else None
        weights, motion = self._layers[layer], self._motions[slot]
        return _fit(weights, motion) if weights and motion else None


def _fit(weights: _Layer, motion: _Motion) -> float:
    if weights.shapes != motion.first.shapes:
        return -2.0
    first = motion.first
    a, b, first_a, first_b, uphill = (
        kept.steps.astype("f8") for kept in (weights.a, weights.b, first.a, first.b, motion.uphill)
    )
    x = first_a @ a.T * (first.a.step * weights.a.step) + motion.rewind[0]
    y = b @ first_b.T * (first.b.step * weights.b.step) + motion.rewind[1]
    balance = 2 * np.vdot(x, y) / (np.vdot(x, x) + np.vdot(y, y) or 1)
    direction = -np.vdot(b, uphill) / (math.sqrt(np.vdot(b, b) * np.vdot(uphill, uphill)) or 1)
    return float(balance + max(direction, 0))


def _of_floats(a: Tensor, b: Tensor | None) -> _Pair | None:
    if not (b and a.dtype.is_float and b.dtype.is_float and _are_paired(a, b)):
        return None
    return _Pair.of((a.shape, b.shape), values.first_rows(a, RANKS), values.first_columns(b, RANKS))


def _are_paired(a: Tensor, b: Tensor) -> bool:
    """By shape, so that nothing as large as an embedding that is trained beside the LoRA is ever read whole."""
    if not (a.numel and b.numel) or min(len(a.shape), len(b.shape)) < 2:
        return False
    return b.numel == b.shape[0] * a.shape[0] and max(a.numel, b.numel) <= _LARGEST


def _moments(of_a: Slot, of_b: Slot, order: int) -> _Pair | None:
    a, b = moment(of_a.state, order), moment(of_b.state, order)
    if not (a and b):
        return None
    if a.dtype.is_float and b.dtype.is_float:
        return _of_floats(a, b)
    if not _are_paired(a, b):
        return None
    rows, columns = moment_values(of_a.state, order), moment_values(of_b.state, order)  # 8-bit state.
    if rows is None or columns is None:
        return None
    rows, columns = rows.reshape(len(rows), -1), columns.reshape(len(columns), -1).T
    return _Pair.of((a.shape, b.shape), rows[:RANKS], columns[:RANKS])


def has_coupled_decay(settings: State) -> bool:
    """Return whether the weight decay is added to the gradients, whose moments then obey neither law."""
    is_coupled = "dampening" in settings or False in (settings.get("decoupled_weight_decay"), settings.get("decouple"))
    return is_coupled and bool(values.number(settings.get("weight_decay")))


def may_have_coupled_decay(settings: State) -> bool:
    """Before torch 2.7, the files of Adam and AdamW looked the same."""
    is_unmarked = "amsgrad" in settings and "decoupled_weight_decay" not in settings
    return is_unmarked and bool(values.number(settings.get("weight_decay")))


def _motion(of_a: Slot, of_b: Slot) -> _Motion | None:
    if has_coupled_decay(of_a.settings) or has_coupled_decay(of_b.settings):
        return None
    first = _moments(of_a, of_b, 1)
    if first is None or not first.b.any():
        return None
    second = _moments(of_a, of_b, 2)
    if second is None or second.shapes != first.shapes:
        return _Motion(_Layer.of(first), _Kept.of(first.b), (np.zeros(()), np.zeros(())))
    both = adam_step(first.both, second.both, of_b.state, of_b.settings).clip(-3, 3)  # Only underflow gives more.
    step, rate = _Pair(first.shapes, both, first.width), adam_rate(of_b.settings)
    return _Motion(_Layer.of(first), _Kept.of(step.b), (rate * (first.a @ step.a.T), rate * (step.b @ first.b.T)))
