"""Score how well a slot's moments fit a LoRA layer's weights. The fit is the sum of two scores, each at most 1.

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
MISFIT = -2.0  # This is the score of a state with other shapes. Any other score is at least -1.
_MAX_ELEMENTS = 1 << 24  # Rank 512 on the widest layer of Flux has fewer elements than this.
_KEPT_BYTES = 20 << 20  # So much of what was read is kept. The rest is read again when it is needed.

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Slot:
    """The optimizer's state for one parameter, with the settings of its parameter group."""

    state: State
    settings: State


class _Pair(NamedTuple):
    """The first RANKS rows of something shaped like A, and beside them as many columns of its B, transposed."""

    shapes: Shapes
    both: NDArray[Any]
    width: int  # This many columns of `both` belong to A.

    @classmethod
    def of(cls, shapes: Shapes, a: NDArray[Any], b: NDArray[Any]) -> "_Pair | None":
        """Return the two arrays as a pair, or None if any value is not finite."""
        both = np.concatenate((a, b), axis=1, dtype="f8")
        return cls(shapes, both, a.shape[1]) if np.isfinite(both).all() else None

    @property
    def a(self) -> NDArray[Any]:
        return self.both[:, : self.width]

    @property
    def b(self) -> NDArray[Any]:
        return self.both[:, self.width :]


class _Quantized(NamedTuple):
    """An array rounded to 16-bit integers, which is ample for a score. Those of many layers are in memory at once."""

    steps: NDArray[np.int16]
    step: float

    @classmethod
    def of(cls, array: NDArray[Any]) -> "_Quantized":
        step = float(np.abs(array).max()) / 32767 or 1.0
        return cls(np.rint(array * (1 / step)).astype("i2"), step)

    def values(self, unit: float = 1.0) -> NDArray[np.float32]:
        """Return the array as floats, in multiples of `unit`."""
        return self.steps * np.float32(self.step / unit)


class Layer(NamedTuple):
    """The first ranks of an A and its B, or of their moments, in quantized form."""

    shapes: Shapes
    a: _Quantized
    b: _Quantized

    @classmethod
    def of(cls, pair: _Pair) -> "Layer":
        return cls(pair.shapes, _Quantized.of(pair.a), _Quantized.of(pair.b))


class Motion(NamedTuple):
    """What the optimizer's states say of how a layer is moving."""

    first: Layer  # These are the first moments of A and B.
    uphill: _Quantized  # This is the opposite of the way that the optimizer moves B.
    rewind: tuple[NDArray[Any], NDArray[Any]]  # Taking the last step back adds these to the two sides of the balance.


class Fits:
    """Scores of how well states fit LoRA layers, computed on demand and in bounded memory.

    A layer is identified by the name of its A. Its state is identified by the slot of A's state, which B's follows.
    """

    def __init__(self, weights: Mapping[Name, Tensor], slots: Sequence[Slot]) -> None:
        self._weights, self._slots = weights, slots
        self._layers: dict[Name, Layer | None] = {}
        self._motions: dict[int, Motion | None] = {}
        self._scores: dict[tuple[Name, int], float | None] = {}
        self._room = _KEPT_BYTES

    def score(self, layer: Name, slot: int) -> float | None:
        """Return how well the state at this slot fits the layer.

        Return None if there is nothing to compare, such as no state or a B that is still zero.
        """
        if (layer, slot) not in self._scores:
            weights, motion = self.layer(layer), self.motion(slot)
            self._scores[layer, slot] = _fit(weights, motion) if weights and motion else None
        return self._scores[layer, slot]

    def rank(self, layer: Name) -> int:
        """Return on how many ranks the layer is scored."""
        return min((*self._weights[layer].shape[:1], RANKS))

    def shapes_of_layer(self, layer: Name) -> Shapes:
        """Return the shapes of the layer's A and B, or nothing if it has no B."""
        b = self._weights.get(layer.sibling(B))
        return (self._weights[layer].shape, b.shape) if b else ()

    def shapes_of_slot(self, slot: int) -> Shapes:
        """Return the shapes of the first moments in this slot and the next, or nothing if one is missing."""
        shapes = tuple(first.shape for held in self._slots[slot : slot + 2] if (first := moment(held.state, 1)))
        return shapes if len(shapes) == 2 else ()

    def layer(self, layer: Name) -> Layer | None:
        """Return the first ranks of the layer's weights, or None if they can't be scored."""
        if layer in self._layers:
            return self._layers[layer]
        pair = _pair_of_floats(self._weights[layer], self._weights.get(layer.sibling(B)))
        weights = Layer.of(pair) if pair and pair.b.any() else None
        if weights is None or self._make_room(weights.a, weights.b):
            self._layers[layer] = weights
        return weights

    def motion(self, slot: int) -> Motion | None:
        """Return what the states in this slot and the next describe, or None if they can't be scored."""
        if slot in self._motions:
            return self._motions[slot]
        motion = _motion(*self._slots[slot : slot + 2]) if slot + 1 < len(self._slots) else None
        if motion is None or self._make_room(motion.first.a, motion.first.b, motion.uphill):
            self._motions[slot] = motion
        return motion

    def _make_room(self, *arrays: _Quantized) -> bool:
        """Count these arrays as kept, and return whether there was room for them."""
        self._room -= sum(array.steps.nbytes for array in arrays)
        return self._room >= 0


def _fit(weights: Layer, motion: Motion) -> float:
    """Return the sum of the balance and direction scores, or MISFIT if the shapes differ."""
    if weights.shapes != motion.first.shapes:
        return MISFIT
    first = motion.first
    a, b, first_a, first_b, uphill = (
        quantized.steps.astype("f8") for quantized in (weights.a, weights.b, first.a, first.b, motion.uphill)
    )
    a_side = first_a @ a.T * (first.a.step * weights.a.step) + motion.rewind[0]
    b_side = b @ first_b.T * (first.b.step * weights.b.step) + motion.rewind[1]
    balance = 2 * np.vdot(a_side, b_side) / (np.vdot(a_side, a_side) + np.vdot(b_side, b_side) or 1)
    direction = -np.vdot(b, uphill) / (math.sqrt(np.vdot(b, b) * np.vdot(uphill, uphill)) or 1)
    return float(balance + max(direction, 0))


def _pair_of_floats(a: Tensor, b: Tensor | None) -> _Pair | None:
    """Return the first ranks of A and B, or None unless they are finite floats whose shapes make a pair."""
    if not (b and a.dtype.is_float and b.dtype.is_float and _are_paired(a, b)):
        return None
    return _Pair.of((a.shape, b.shape), values.first_rows(a, RANKS), values.first_columns(b, RANKS))


def _are_paired(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors have the shapes of a LoRA's A and B, and are not too large.

    This goes by shape, so that nothing as large as an embedding that is trained beside the LoRA is ever read whole.
    """
    if not (a.numel and b.numel) or min(len(a.shape), len(b.shape)) < 2:
        return False
    return b.numel == b.shape[0] * a.shape[0] and max(a.numel, b.numel) <= _MAX_ELEMENTS


def _moments(slot_a: Slot, slot_b: Slot, order: int) -> _Pair | None:
    """Return the first or second moments of A and B as a pair, or None if they can't be read as one."""
    a, b = moment(slot_a.state, order), moment(slot_b.state, order)
    if not (a and b):
        return None
    if a.dtype.is_float and b.dtype.is_float:
        return _pair_of_floats(a, b)
    if not _are_paired(a, b):
        return None
    rows, columns = moment_values(slot_a.state, order), moment_values(slot_b.state, order)  # The state is 8-bit.
    if rows is None or columns is None:
        return None
    rows, columns = rows.reshape(len(rows), -1), columns.reshape(len(columns), -1).T
    return _Pair.of((a.shape, b.shape), rows[:RANKS], columns[:RANKS])


def has_coupled_decay(settings: State) -> bool:
    """Return whether the weight decay is added to the gradients, whose moments then obey neither law."""
    is_coupled = "dampening" in settings or False in (settings.get("decoupled_weight_decay"), settings.get("decouple"))
    return is_coupled and bool(values.number(settings.get("weight_decay")))


def may_have_coupled_decay(settings: State) -> bool:
    """Return whether there is weight decay and the settings don't say if it is added to the gradients.

    Before torch 2.7, the files of Adam and AdamW looked the same.
    """
    is_unmarked = "amsgrad" in settings and "decoupled_weight_decay" not in settings
    return is_unmarked and bool(values.number(settings.get("weight_decay")))


def _motion(slot_a: Slot, slot_b: Slot) -> Motion | None:
    """Return the motion that the states of A and B describe, or None if they can't be scored."""
    if has_coupled_decay(slot_a.settings) or has_coupled_decay(slot_b.settings):
        return None
    first = _moments(slot_a, slot_b, 1)
    if first is None or not first.b.any():
        return None
    second = _moments(slot_a, slot_b, 2)
    if second is None or second.shapes != first.shapes:
        nothing = np.zeros((len(first.both), len(first.both)))
        return Motion(Layer.of(first), _Quantized.of(first.b), (nothing, nothing))
    both = adam_step(first.both, second.both, slot_b.state, slot_b.settings).clip(-3, 3)  # Only underflow gives more.
    step, rate = _Pair(first.shapes, both, first.width), adam_rate(slot_b.settings)
    return Motion(Layer.of(first), _Quantized.of(step.b), (rate * (first.a @ step.a.T), rate * (step.b @ first.b.T)))
