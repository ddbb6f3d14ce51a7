"""Signs that one model or one optimizer, of a run that has several, is from another save.

Optimizers may take turns, and a model may be frozen, so a file that has not changed is no sign in itself. It is one if
the shapes leave no doubt which optimizer trains which model, and only one of the two has moved.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ckptfix.checkpoint import Checkpoint, Weight
from ckptfix.formats import values
from ckptfix.formats.dtypes import FLOAT32
from ckptfix.identity import lineage, moments
from ckptfix.identity.fit import Slot
from ckptfix.layouts import accelerate_state
from ckptfix.layouts.siblings import Sibling
from ckptfix.rules import state_fixes
from ckptfix.rules.optimizer_evidence import Shape

Sign = tuple[str, str]  # A file, and what shows that it is from another save.
Slots = Mapping[str, Sequence[Slot]]  # By the optimizer's file.


def signs(checkpoint: Checkpoint, previous: Sibling) -> Iterator[Sign]:
    if len(checkpoint.optimizers) < 2 and len({weight.file for weight in checkpoint.weights}) < 2:
        return
    now = {file: state_fixes.slots(saved) for file, saved in checkpoint.optimizers.items()}
    then = {file: saved.slots for file in now if (saved := previous.read(file, accelerate_state.optimizer))}
    if now.keys() == then.keys():
        yield from _exchanged_optimizers(previous, now, then)
        yield from _copied_models(checkpoint, previous, now, then)
        yield from _copied_optimizers(checkpoint, previous, now)


def least_visible_rate(weights: Sequence[Weight]) -> float:
    """Return the learning rate below which these weights may stay the same, since their updates round to nothing."""
    return 1e-6 if all(weight.tensor.dtype == FLOAT32 for weight in weights if weight.tensor.dtype.is_float) else 1e-3


def _shapes(slots: Sequence[Slot]) -> Counter[Shape]:
    return Counter(shape for slot in slots if (shape := moments.shape(slot.state)) is not None)


def _exchanged_optimizers(previous: Sibling, now: Slots, then: Slots) -> Iterator[Sign]:
    for file, slots in now.items():
        held, earlier = _shapes(slots), _shapes(then[file])
        for other in then:
            if earlier - held and held and held == _shapes(then[other]):
                yield file, f"{file} has the states that {other} has in {previous.path.name}"


def _copied_models(checkpoint: Checkpoint, previous: Sibling, now: Slots, then: Slots) -> Iterator[Sign]:
    for file in sorted({weight.file for weight in checkpoint.weights}):
        weights = [weight for weight in checkpoint.weights if weight.file == file]
        inside = Counter(weight.tensor.shape for weight in weights)
        outside = Counter(weight.tensor.shape for weight in checkpoint.weights) - inside
        for optimizer, slots in now.items():
            if not (_shapes(slots) - outside and len(slots) == len(then[optimizer])):
                continue
            if not previous.has_copy(checkpoint, file):
                break
            least = least_visible_rate(weights)
            moved = [new for new, old in zip(slots, then[optimizer], strict=True) if _has_moved(new, old, least)]
            if (unexplained := _shapes(moved) - outside) and unexplained <= inside:
                yield file, f"{file} is that of {previous.path.name}, although {optimizer} went on training it"


def _has_moved(new: Slot, old: Slot, least_rate: float) -> bool:
    rates = (values.number(slot.settings.get("lr")) or 0 for slot in (new, old))
    return min(rates) >= least_rate and lineage.has_turned([new], [old])


def _copied_optimizers(checkpoint: Checkpoint, previous: Sibling, now: Slots) -> Iterator[Sign]:
    held = {file: _shapes(slots) for file, slots in now.items()}
    if len(held) < 2 or not all(held.values()):  # One that keeps no state may be training anything.
        return
    for file, shapes in held.items():
        if not previous.has_copy(checkpoint, file):
            continue
        shared = {shape for other in held if other != file for shape in held[other]}
        weights = [weight for weight in checkpoint.weights if weight.tensor.shape in shapes.keys() - shared]
        earlier = {name: previous.tensors_in(name) for name in {weight.file for weight in weights}}
        not_held = Counter(weight.tensor.shape for weight in weights) - shapes
        changed = (w for w in weights if (old := earlier[w.file].get(w.key)) and lineage.has_changed(w.tensor, old))
        if Counter(weight.tensor.shape for weight in changed) - not_held:
            yield file, f"{file} is that of {previous.path.name}, although the weights that it trains have changed"
