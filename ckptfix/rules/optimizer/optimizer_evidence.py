"""What the shapes of an optimizer's states say about which tensors were trained, even where its order is not known."""

from collections import Counter

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.formats import values
from ckptfix.models.optimizers import moments

Shape = tuple[int, ...]


def held_shapes(checkpoint: Checkpoint) -> Counter[Shape]:
    """Count the parameters that have had a gradient, by shape."""
    states = (state for saved in checkpoint.optimizers.values() for state in saved.state.values())
    return Counter(shape for state in states if (shape := moments.shape(state)) is not None)


def count_moved(checkpoint: Checkpoint, shape: Shape) -> int:
    """Count the parameters of this shape that an optimizer must have moved. A first step may have a rate of zero."""
    moved = 0
    for saved in checkpoint.optimizers.values():
        for group in saved.groups:
            if not any(values.number(group.settings.get(key)) for key in ("lr", "initial_lr")):
                continue
            for state in (saved.state.get(name, {}) for name in group.names):
                moment = moments.moment(state, 1)
                is_past_first_step = (values.number(state.get("step")) or 0) > 1
                if moment and moment.shape == shape and moment.dtype.is_float and is_past_first_step:
                    moved += not values.is_zero(moment)
    return moved
