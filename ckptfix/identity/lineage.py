"""Whether an optimizer's states are still in the slots that they had in an earlier checkpoint of the same run."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ckptfix.formats import values
from ckptfix.formats.dtypes import FLOAT32
from ckptfix.formats.tensor import Tensor, tensors_in
from ckptfix.identity.fit import Slot

_SAMPLE = 256  # Numbers of each second moment.
_MOST_SUSPECTS = 8


def shapes(slot: Slot) -> tuple[tuple[int, ...], ...]:
    """Return the shapes of all that a slot holds, whatever the optimizer."""
    in_order = [slot.state[key] for key in sorted(slot.state, key=str)]
    return tuple(tensor.shape for tensor in tensors_in(in_order) if tensor.numel > 1)


def have_moved(now: Sequence[Slot], then: Sequence[Slot]) -> bool:
    """Return whether the same states are now in other slots. An optimizer of another run gives False."""
    if len(now) != len(then):
        return False
    shapes_now, shapes_then = list(map(shapes, now)), list(map(shapes, then))
    if shapes_now != shapes_then:
        moved = [slot for slot in range(len(now)) if shapes_now[slot] != shapes_then[slot]]
        return Counter(shapes_now) == Counter(shapes_then) and 2 * len(moved) <= max(len(now), 4)
    return _have_traded_moments(now, then)


def _have_traded_moments(now: Sequence[Slot], then: Sequence[Slot]) -> bool:
    """Adam's second moment can't shrink by more than beta2 in a step, so an earlier one is a floor for a later one."""
    moments, floors = {}, {}
    for slot, (new, old) in enumerate(zip(now, then, strict=True)):
        decay, moment, earlier = _decay(new, old), _second_moment(new), _second_moment(old)
        if decay >= 0.5 and moment is not None and earlier is not None:
            moments[slot], floors[slot] = moment, 0.99 * decay * earlier

    def descends(slot: int, origin: int) -> bool:
        return moments[slot].shape == floors[origin].shape and bool((moments[slot] >= floors[origin]).all())

    suspects = [slot for slot in moments if not descends(slot, slot)]
    if not suspects or 2 * len(suspects) > max(len(moments), 4):
        return False
    return all(
        any(descends(slot, other) and descends(other, slot) for other in moments) for slot in suspects[:_MOST_SUSPECTS]
    )


def _decay(new: Slot, old: Slot) -> float:
    """Return the share of the earlier second moment that must be left. It is 0 if this is not torch's Adam."""
    betas = new.settings.get("betas")
    beta2 = values.number(betas[1]) if isinstance(betas, tuple | list) and len(betas) == 2 else None
    steps, earlier = values.number(new.state.get("step")), values.number(old.state.get("step"))
    if "amsgrad" not in new.settings or beta2 is None or steps is None or earlier is None:
        return 0.0
    return float(beta2 ** (steps - earlier)) if 0 < beta2 < 1 and steps > earlier else 0.0


def _second_moment(slot: Slot) -> NDArray[Any] | None:
    tensor = slot.state.get("exp_avg_sq")
    if not (isinstance(tensor, Tensor) and tensor.dtype == FLOAT32 and tensor.numel >= 8):
        return None
    length = min(tensor.numel, _SAMPLE, tensor.storage.source.size // FLOAT32.size - tensor.offset)
    return values.to_array(Tensor(FLOAT32, (length,), tensor.storage, tensor.offset, (1,)))
