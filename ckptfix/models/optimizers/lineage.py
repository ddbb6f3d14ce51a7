"""Check whether an optimizer's states are still in the slots that they had in an earlier checkpoint of the run."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any

from numpy.typing import NDArray

from ckptfix.core.dtypes import FLOAT32
from ckptfix.core.tensor import Tensor, tensors_in
from ckptfix.formats import values
from ckptfix.models.optimizers.fit import Slot

_SAMPLE = 256  # At most this many numbers are read from each tensor.
_MOST_SUSPECTS = 8


def shapes(slot: Slot) -> tuple[tuple[int, ...], ...]:
    """Return the shapes of all that a slot holds, whatever the optimizer."""
    in_order = [slot.state[key] for key in sorted(slot.state, key=str)]
    return tuple(tensor.shape for tensor in tensors_in(in_order) if tensor.numel > 1)


def count_moved(now: Sequence[Slot], then: Sequence[Slot]) -> int:
    """Return how many of the same states are now in other slots. An optimizer of another run gives 0."""
    if len(now) != len(then):
        return 0
    shapes_now, shapes_then = list(map(shapes, now)), list(map(shapes, then))
    if shapes_now != shapes_then:
        moved = [slot for slot in range(len(now)) if shapes_now[slot] != shapes_then[slot]]
        return len(moved) if Counter(shapes_now) == Counter(shapes_then) and 2 * len(moved) <= max(len(now), 4) else 0
    return _count_other_starts(now, then) or _count_traded(now, then)


def has_changed_direction(now: Sequence[Slot], then: Sequence[Slot]) -> bool:
    """Return whether a state differs from the earlier one by more than a factor, as it does after any step."""
    for new_slot, old_slot in islice(zip(now, then, strict=False), _MOST_SUSPECTS):
        for new, old in zip(
            map(sample, tensors_in(new_slot.state)), map(sample, tensors_in(old_slot.state)), strict=False
        ):
            if new is not None and old is not None and new.shape == old.shape:
                new, old = new.astype("f8"), old.astype("f8")
                if float(new @ old) ** 2 < 0.9999 * float(new @ new) * float(old @ old):
                    return True
    return False


def has_changed(now: Tensor, then: Tensor) -> bool:
    """Return whether the first numbers of a tensor differ from those that it had."""
    new_values, old_values = sample(now), sample(then)
    return new_values is not None and old_values is not None and new_values.tobytes() != old_values.tobytes()


def _count_other_starts(now: Sequence[Slot], then: Sequence[Slot]) -> int:
    """Return how many of Prodigy's states have the initial weights that another slot had. Those never change."""

    def start(slot: Slot) -> bytes | None:
        weights = slot.state.get("p0")
        first = sample(weights) if isinstance(weights, Tensor) else None
        return None if first is None else first.tobytes()

    starts_now, starts_then = list(map(start, now)), list(map(start, then))
    moved = sum(new != old for new, old in zip(starts_now, starts_then, strict=True))
    return moved if Counter(starts_now) == Counter(starts_then) else 0


def _count_traded(now: Sequence[Slot], then: Sequence[Slot]) -> int:
    """Return how many states have swapped slots with another of the same shape, judged by their second moments.

    In one step, Adam's second moment can't fall below beta2 times its value, so an earlier one gives a floor for a
    later one.
    """
    moments, floors = {}, {}
    for slot, (new, old) in enumerate(zip(now, then, strict=True)):
        decay, moment, earlier = _decay(new, old), _second_moment(new), _second_moment(old)
        if decay >= 0.5 and moment is not None and earlier is not None:
            moments[slot], floors[slot] = moment, 0.99 * decay * earlier

    def descends(slot: int, origin: int) -> bool:
        return moments[slot].shape == floors[origin].shape and bool((moments[slot] >= floors[origin]).all())

    suspects = [slot for slot in moments if not descends(slot, slot)]
    have_partners = all(
        any(descends(slot, other) and descends(other, slot) for other in moments) for slot in suspects[:_MOST_SUSPECTS]
    )
    return len(suspects) if have_partners else 0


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
    return sample(tensor) if isinstance(tensor, Tensor) and tensor.dtype == FLOAT32 else None


def sample(tensor: Tensor) -> NDArray[Any] | None:
    """Return the first numbers of a tensor of floats, unless it is too small to tell anything."""
    length = min(tensor.numel, _SAMPLE, tensor.storage.source.size // tensor.dtype.size - tensor.offset)
    if not tensor.dtype.is_float or length < 8:
        return None
    return values.to_array(Tensor(tensor.dtype, (length,), tensor.storage, tensor.offset, (1,)))
