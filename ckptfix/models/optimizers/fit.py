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
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.tensor import Tensor
from ckptfix.formats import values
from ckptfix.models.lora.keys import B
from ckptfix.models.optimizers.moments import adam_lag, adam_rate, adam_step, moment, moment_values
from ckptfix.models.optimizers.sketch import Sketch, sketch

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


class Layer(NamedTuple):
    """The first RANKS rows of an A and as many columns of its B, transposed, or the same of their moments."""

    shapes: Shapes
    a: NDArray[np.float32]
    b: NDArray[np.float32]


class Step(NamedTuple):
    """The optimizer's last step on a layer. It is most of the work of reading a state, and small enough to keep."""

    heading: Sketch  # This is the way that it moved B.
    rewind: NDArray[np.float32]  # Taking it back adds these two matrices to the two sides of the balance.
    lag: float = 0.0  # The gradients in the first moments are so many steps older than the last, on average.


class Motion(NamedTuple):
    """What the optimizer's states say of how a layer is moving.

    `first` and the step's `rewind` are scaled alike, so that the squares of small moments don't underflow. No score
    changes.
    """

    first: Layer  # These are the first moments of A and B.
    step: Step


class Fits:
    """Scores of how well states fit LoRA layers, computed on demand and in bounded memory.

    A layer is identified by the name of its A. Its state is identified by the slot of A's state, which B's follows.
    """

    def __init__(self, weights: Mapping[Name, Tensor], slots: Sequence[Slot]) -> None:
        self._weights, self._slots = weights, slots
        self._layers: dict[Name, Layer | None] = {}
        self._motions: dict[int, Motion | None] = {}
        self._sketches: dict[Name, Sketch] = {}
        self._steps: dict[int, Step] = {}
        self._scores: dict[tuple[Name, int], float | None] = {}
        self._room = _KEPT_BYTES

    def score(self, layer: Name, slot: int) -> float | None:
        """Return how well the state at this slot fits the layer.

        Return None if there is nothing to compare, such as no state or a B that is still zero.
        """
        if (layer, slot) not in self._scores:
            weights, motion = self.layer(layer), self.motion(slot)
            self._scores[layer, slot] = _fit(weights, self._sketches[layer], motion) if weights and motion else None
        return self._scores[layer, slot]

    def remember(self, layer: Name, slot: int, score: float) -> None:
        """Keep a score that a table gave, so that the layer and the state need not be read again for it."""
        if score > MISFIT:
            self._scores[layer, slot] = score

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
        weights = pair if pair and pair.b.any() else None
        if weights and layer not in self._sketches:
            self._sketches[layer] = sketch(weights.b)
        if weights is None or self._make_room(weights):
            self._layers[layer] = weights
        return weights

    def motion(self, slot: int) -> Motion | None:
        """Return what the states in this slot and the next describe, or None if they can't be scored."""
        if slot in self._motions:
            return self._motions[slot]
        pair = self._slots[slot : slot + 2]
        motion = _motion(pair[0], pair[1], self._steps.get(slot)) if len(pair) == 2 else None
        if motion:
            self._steps[slot] = motion.step
        if motion is None or self._make_room(motion.first):
            self._motions[slot] = motion
        return motion

    def sketch(self, layer: Name) -> Sketch | None:
        """Return the sketch of the layer's B, or None if it can't be scored. A layer is never read again for this."""
        return self._sketches[layer] if layer in self._sketches or self.layer(layer) else None

    def heading(self, slot: int) -> Sketch | None:
        """Return the sketch of B's last step, or None if it can't be scored. A state is never read again for this."""
        return self._steps[slot].heading if slot in self._steps or self.motion(slot) else None

    def _make_room(self, layer: Layer) -> bool:
        """Count these values as kept, and return whether there was room for them."""
        self._room -= layer.a.nbytes + layer.b.nbytes
        return self._room >= 0


@np.errstate(all="ignore")
def _fit(weights: Layer, b_sketch: Sketch, motion: Motion) -> float | None:
    """Return the sum of the balance and direction scores, MISFIT if the shapes differ, or None if values overflow."""
    if weights.shapes != motion.first.shapes:
        return MISFIT
    a_side = (motion.first.a @ weights.a.T + motion.step.rewind[0]).astype("f8")
    b_side = (weights.b @ motion.first.b.T + motion.step.rewind[1]).astype("f8")
    balance = 2 * np.vdot(a_side, b_side) / (np.vdot(a_side, a_side) + np.vdot(b_side, b_side) or 1)
    fit = float(balance + max(np.vdot(b_sketch, motion.step.heading), 0))
    return fit if math.isfinite(fit) else None


def _if_finite(layer: Layer) -> Layer | None:
    return layer if np.isfinite(layer.a).all() and np.isfinite(layer.b).all() else None


def _pair_of_floats(a: Tensor, b: Tensor | None) -> Layer | None:
    """Return the first ranks of A and B, or None unless they are finite floats whose shapes make a pair."""
    if not (b and a.dtype.is_float and b.dtype.is_float and _are_paired(a, b)):
        return None
    return _if_finite(Layer((a.shape, b.shape), values.first_rows(a, RANKS), values.first_columns(b, RANKS)))


def _are_paired(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors have the shapes of a LoRA's A and B, and are not too large.

    This goes by shape, so that nothing as large as an embedding that is trained beside the LoRA is ever read whole.
    """
    if not (a.numel and b.numel) or min(len(a.shape), len(b.shape)) < 2:
        return False
    return b.numel == b.shape[0] * a.shape[0] and max(a.numel, b.numel) <= _MAX_ELEMENTS


def _moments(slot_a: Slot, slot_b: Slot, order: int) -> Layer | None:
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
    return _if_finite(Layer((a.shape, b.shape), rows[:RANKS].astype("f4"), columns[:RANKS].astype("f4", order="C")))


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


@np.errstate(all="ignore")  # Absurdly large values overflow, and then give no score.
def _motion(slot_a: Slot, slot_b: Slot, step: Step | None) -> Motion | None:
    """Return the motion that the states of A and B describe, or None if they can't be scored.

    If their `step` is known, the second moments are not read.
    """
    if has_coupled_decay(slot_a.settings) or has_coupled_decay(slot_b.settings):
        return None
    first = _moments(slot_a, slot_b, 1)
    if first is None or not first.b.any():
        return None
    unit = np.abs(first.b).max()
    scaled = Layer(first.shapes, first.a / unit, first.b / unit)
    return Motion(scaled, step or _last_step(slot_a, slot_b, first, scaled))


def _last_step(slot_a: Slot, slot_b: Slot, first: Layer, scaled: Layer) -> Step:
    second = _moments(slot_a, slot_b, 2)
    if second is None or second.shapes != first.shapes:
        return Step(-sketch(scaled.b), np.zeros((2, len(first.a), len(first.a)), "f4"))
    step_a, step_b = (
        adam_step(*moments, slot_b.state, slot_b.settings).astype("f4").clip(-3, 3)  # Only underflow gives more.
        for moments in ((first.a, second.a), (first.b, second.b))
    )
    rewind = adam_rate(slot_b.settings) * np.stack((scaled.a @ step_a.T, step_b @ scaled.b.T))
    return Step(-sketch(step_b), rewind, adam_lag(slot_b.state, slot_b.settings))
