"""Check whether an optimizer can belong to weights whose order is not known.

This assigns no state to a weight, so nothing is reordered.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ckptfix.core.checkpoint import Certainty, Name
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count
from ckptfix.models.lora.keys import A, B
from ckptfix.models.optimizers.decide import SlotOrder
from ckptfix.models.optimizers.fit import MISFIT, RANKS, Fits, Slot
from ckptfix.models.optimizers.fit_table import Table, sharp_table
from ckptfix.models.optimizers.moments import shape
from ckptfix.models.optimizers.thresholds import FITS

SAMPLE = 16  # Each layer is tried against every slot, so trying all would take quadratic time.
FEWEST_LAYERS = 4
CLOSE_FIT, CLEAR_LEAD = 0.9, 0.3


def unmatched(slots: Sequence[Slot], tensors: Iterable[Tensor]) -> int:
    """Return how many states are left over after each has been paired with a different tensor of its shape."""
    shapes = Counter(state_shape for slot in slots if (state_shape := shape(slot.state)) is not None)
    return (shapes - Counter(tensor.shape for tensor in tensors)).total()


def has_pairs(slots: Sequence[Slot]) -> bool:
    """Return whether most states come as an A and then its B.

    LoRA+ keeps them apart, and then their numbers tell nothing.
    """
    shapes = [state_shape for slot in slots if len(state_shape := shape(slot.state) or ()) > 1]
    return 4 * sum(a[0] == b[1] and a[0] <= b[0] for a, b in zip(shapes[::2], shapes[1::2], strict=False)) > len(shapes)


def is_systematic(found: Sequence[Name], expected: Sequence[Name]) -> bool:
    """Return whether layers have moved alike in many blocks, as they would in a model that is built another way."""

    def kind(name: Name) -> str:
        return re.sub(r"(?<=[._])[0-9]+(?=[._])", "", str(name))

    moved = Counter(kind(place) for owner, place in zip(found, expected, strict=True) if kind(owner) != kind(place))
    places = Counter(map(kind, expected))
    return any(2 * number >= places[layer_kind] for layer_kind, number in moved.items())


def check(slots: Sequence[Slot], weights: Mapping[Name, Tensor], reason: str, *, use_numbers: bool) -> SlotOrder:
    """Return UNKNOWN if the optimizer can't belong to these weights in any order, and otherwise UNCHECKED.

    `reason` says why the order is not known.
    """
    if left := unmatched(slots, weights.values()):
        return SlotOrder(Certainty.UNKNOWN, f"no weight has the shape of {count(left, 'state')} in it")
    if use_numbers and fits_no_layer(slots, weights):
        return SlotOrder(Certainty.UNKNOWN, "its moments fit the weights in no order")
    return SlotOrder(Certainty.UNCHECKED, reason)


def _in_pairs(slots: Sequence[Slot], weights: Mapping[Name, Tensor]) -> list[Slot]:
    """Return each A's state followed by its B's, or nothing if the shapes don't tell which those are.

    However a script groups its parameters, it lists the As and the Bs in the same order of layers.
    """
    a_shapes, b_shapes = ({tensor.shape for name, tensor in weights.items() if name.part == part} for part in (A, B))
    downs, ups = ([slot for slot in slots if shape(slot.state) in shapes] for shapes in (a_shapes, b_shapes))
    if a_shapes & b_shapes or len(downs) != len(ups):
        return []
    return [slot for pair in zip(downs, ups, strict=True) for slot in pair]


def fits_no_layer(slots: Sequence[Slot], weights: Mapping[Name, Tensor]) -> bool:
    """Return whether too few of the sampled layers have a state that clearly fits them, in any slot.

    Among many states, some fit a layer by chance. The layer's own state fits closely, or far better than all the
    others, by its fit or by its sharp score.
    """
    pairs = _in_pairs(slots, weights)
    # At lower ranks, a layer's own state often fits no better than another does by chance.
    layers = [name for name, tensor in weights.items() if name.part == A and tensor.shape[:1] >= (RANKS,)]
    fit, sharp = sharp_table(Fits(weights, pairs), layers[:: len(layers) // SAMPLE + 1], range(0, len(pairs), 2))
    has_own_state = []
    for scores, sharp_scores in zip(fit, sharp, strict=True):
        best, lead = _best_and_lead(scores)
        _, sharp_lead = _best_and_lead(sharp_scores)
        if best > MISFIT:
            has_own_state.append(best >= CLOSE_FIT or (best >= FITS and max(lead, sharp_lead) >= CLEAR_LEAD))
    # A run's own states stand out for 70% of the layers or more. Among few layers, chance plays a larger part.
    least_share = 0.4 if len(has_own_state) >= 2 * FEWEST_LAYERS else 0.25
    return len(has_own_state) >= FEWEST_LAYERS and sum(has_own_state) < least_share * len(has_own_state)


def _best_and_lead(scores: Table) -> tuple[float, float]:
    """Return the best score, and how far it is ahead of the next."""
    best, second, *_ = sorted([MISFIT, MISFIT, *scores[~np.isnan(scores)].tolist()], reverse=True)
    return best, best - second
