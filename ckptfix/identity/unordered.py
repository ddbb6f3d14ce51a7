"""Whether an optimizer can belong to weights whose order is not known. It names no owner, so nothing is reordered."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ckptfix.checkpoint import Certainty, Name
from ckptfix.formats.tensor import Tensor
from ckptfix.identity.decide import FEWEST_LAYERS, FITS, Identity
from ckptfix.identity.fit import Fits, Slot
from ckptfix.identity.moments import shape
from ckptfix.lora.keys import A
from ckptfix.wording import count

SAMPLE = 16  # Each layer is tried against every slot, so trying all would take quadratic time.


def unmatched(slots: Sequence[Slot], tensors: Iterable[Tensor]) -> int:
    """How many states are left when each has taken a tensor of its shape."""
    shapes = Counter(own for slot in slots if (own := shape(slot.state)) is not None)
    return (shapes - Counter(tensor.shape for tensor in tensors)).total()


def has_pairs(slots: Sequence[Slot]) -> bool:
    """Whether most states come as an A and then its B. LoRA+ keeps them apart, and then their numbers tell nothing."""
    shapes = [own for slot in slots if len(own := shape(slot.state) or ()) > 1]
    return 4 * sum(a[0] == b[1] and a[0] <= b[0] for a, b in zip(shapes[::2], shapes[1::2], strict=False)) > len(shapes)


def is_systematic(found: Sequence[Name], expected: Sequence[Name]) -> bool:
    """Whether layers have changed places alike in many blocks, as they would in a model that is built another way."""

    def kind(name: Name) -> str:
        return re.sub(r"(?<=[._])[0-9]+(?=[._])", "", str(name))

    moved = Counter(kind(place) for owner, place in zip(found, expected, strict=True) if kind(owner) != kind(place))
    places = Counter(map(kind, expected))
    return any(2 * number >= places[own] for own, number in moved.items())


def check(slots: Sequence[Slot], weights: Mapping[Name, Tensor], reason: str, *, use_numbers: bool) -> Identity:
    """`reason` says why the order is not known."""
    if left := unmatched(slots, weights.values()):
        return Identity(Certainty.UNKNOWN, f"no weight has the shape of {count(left, 'state')} in it")
    if use_numbers:
        fits, layers = Fits(weights, slots), [name for name in weights if name.part == A]
        best = [
            max(scores)
            for layer in layers[:: len(layers) // SAMPLE + 1]
            if (scores := [score for slot in range(len(slots)) if (score := fits.score(layer, slot)) is not None])
        ]
        if len(best) >= FEWEST_LAYERS and -2 < np.median(best) < FITS:  # -2 is for slots that don't come in pairs.
            return Identity(Certainty.UNKNOWN, "its moments fit the weights in no order")
    return Identity(Certainty.UNCHECKED, reason)
