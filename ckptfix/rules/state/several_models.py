"""Signs that one model or one optimizer, of a run that has several, is from another save.

Optimizers may take turns, and a model may be frozen, so a file that has not changed is no sign in itself. It is one if
the shapes leave no doubt which optimizer trains which model, and only one of the two has moved.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from ckptfix.core.checkpoint import Checkpoint, Weight
from ckptfix.core.dtypes import FLOAT32
from ckptfix.core.tensor import tensors_in
from ckptfix.formats import values
from ckptfix.models.optimizers import lineage, moments
from ckptfix.models.optimizers.fit import Slot
from ckptfix.rules.optimizer import state_fixes
from ckptfix.rules.optimizer.optimizer_evidence import Shape
from ckptfix.saves import accelerate_state, siblings
from ckptfix.saves.accelerate_state import SavedOptimizer
from ckptfix.saves.siblings import Sibling

Sign = tuple[str, str]  # A file, and what shows that it is from another save.
Slots = Mapping[str, Sequence[Slot]]  # The keys are the optimizers' files.


def signs(checkpoint: Checkpoint) -> Iterator[Sign]:
    """Yield a file and a message for each sign that a model, an optimizer or a scheduler is from another save."""
    if len(checkpoint.optimizers) < 2 and len({weight.file for weight in checkpoint.weights}) < 2:
        return
    now = {file: state_fixes.slots(saved) for file, saved in checkpoint.optimizers.items()}
    previous = siblings.previous(checkpoint)
    for other in filter(None, [previous, *siblings.following(checkpoint)[:1]]):
        saved = {file: found for file in now if (found := other.read(file, accelerate_state.optimizer))}
        then = {file: optimizer.slots for file, optimizer in saved.items()}
        if now.keys() != then.keys():
            continue
        if other is previous:
            yield from _exchanged_optimizers(other, now, then)
            yield from _copied_schedulers(checkpoint, other, saved)
        yield from _copied_models(checkpoint, other, now, then)
        yield from _copied_optimizers(checkpoint, other, now)
    if previous:
        yield from _models_that_went_back(checkpoint, previous)


def _models_that_went_back(checkpoint: Checkpoint, previous: Sibling) -> Iterator[Sign]:
    """Yield a sign for each model or optimizer that is as it was some saves ago, although it had changed in between."""
    older = [other for other in siblings.with_like_weights(checkpoint) if other.number < previous.number]
    stepped = [file for file, saved in checkpoint.optimizers.items() if saved.state]
    for file, other in product(sorted({*(weight.file for weight in checkpoint.weights), *stepped}), older):
        if not other.has_original(checkpoint, file) or previous.has_copy(checkpoint, file):
            continue
        if previous.tensors_in(file) or (
            file in stepped and previous.read(file, accelerate_state.optimizer) is not None
        ):
            yield file, f"{file} is that of {other.path.name}, although it had changed by {previous.path.name}"


def least_visible_rate(weights: Sequence[Weight]) -> float:
    """Return the learning rate below which these weights may stay the same, since their updates round to nothing."""
    return 1e-6 if all(weight.tensor.dtype == FLOAT32 for weight in weights if weight.tensor.dtype.is_float) else 1e-3


def _shapes(slots: Sequence[Slot]) -> Counter[Shape]:
    return Counter(shape for slot in slots if (shape := moments.shape(slot.state)) is not None)


def _exchanged_optimizers(previous: Sibling, now: Slots, then: Slots) -> Iterator[Sign]:
    """Yield a sign for each optimizer that has the shapes which another one had in the previous checkpoint."""
    for file, slots in now.items():
        held, earlier = _shapes(slots), _shapes(then[file])
        for other in then:
            if earlier - held and held and held == _shapes(then[other]):
                yield file, f"{file} has the states that {other} has in {previous.path.name}"


def _copied_schedulers(checkpoint: Checkpoint, previous: Sibling, then: Mapping[str, SavedOptimizer]) -> Iterator[Sign]:
    """Yield a sign for each scheduler that is the previous checkpoint's, although every optimizer has stepped.

    With fewer schedulers than optimizers, it is not known which belongs to which. But each scheduler has the learning
    rate of one of the optimizers.
    """
    if not 0 < len(checkpoint.schedulers) < len(then):
        return
    rates_then = [[group.get("lr") for group in saved.groups] for saved in then.values()]
    rates_now = [[group.settings.get("lr") for group in saved.groups] for saved in checkpoint.optimizers.values()]
    for file, scheduler in checkpoint.schedulers.items():
        rates = scheduler.get("_last_lr")
        has_lost_its_optimizer = rates in rates_then and rates not in rates_now
        is_at_their_step = scheduler.get("last_epoch") == previous.number > 0
        if previous.has_copy(checkpoint, file) and (has_lost_its_optimizer or is_at_their_step):
            have_all_stepped = not any(previous.has_copy(checkpoint, optimizer) for optimizer in then)
            if have_all_stepped:
                yield file, f"{file} is that of {previous.path.name}, although every optimizer has stepped since"


def _copied_models(checkpoint: Checkpoint, other: Sibling, now: Slots, then: Slots) -> Iterator[Sign]:
    """Yield a sign for each weights file that is the other checkpoint's, although an optimizer went on training it."""
    average = checkpoint.average and checkpoint.average.component
    held = [weight for weight in checkpoint.weights if not (weight.name and weight.name.component == average)]
    for file in sorted({weight.file for weight in held}):
        weights = [weight for weight in held if weight.file == file]
        inside = Counter(weight.tensor.shape for weight in weights)
        outside = Counter(weight.tensor.shape for weight in held) - inside
        may_train_it = [name for name in now if _shapes(now[name]) & inside and len(now[name]) == len(then[name])]
        if not (may_train_it and other.has_original(checkpoint, file)):
            continue
        least = least_visible_rate(weights)
        moved = {
            name: _shapes([new for new, old in zip(now[name], then[name], strict=True) if _has_moved(new, old, least)])
            for name in may_train_it
        }
        trainers = [name for name in moved if (unexplained := moved[name] - outside) and unexplained <= inside]
        if not trainers and _is_trained_twin(checkpoint, other, file, list(moved.values()), outside):
            trainers = may_train_it
        if trainers:
            yield file, f"{file} is that of {other.path.name}, although {trainers[0]} went on training it"


def _is_trained_twin(
    checkpoint: Checkpoint, other: Sibling, file: str, moved: Sequence[Counter[Shape]], outside: Counter[Shape]
) -> bool:
    """Return whether a model was trained, although another has the same shapes. No one sign is enough for that."""
    if not all(shapes and shapes <= outside for shapes in moved):
        return False  # An optimizer that may be this model's has not stepped.
    before_that = siblings.before(checkpoint, other)
    has_changed_before = bool(before_that and (before_that.path / file).is_file())
    has_changed_before &= not (before_that and before_that.has_copy(checkpoint, file))
    is_first = file == checkpoint.weights[0].file
    outnumber_the_others = bool(sum(moved, Counter[Shape]()) - outside)
    return has_changed_before + is_first + outnumber_the_others >= 2


def _has_moved(new: Slot, old: Slot, least_rate: float) -> bool:
    rates = (values.number(slot.settings.get("lr")) or 0 for slot in (new, old))
    samples = (lineage.sample(tensor) for tensor in tensors_in(new.state) if tensor.shape)
    has_begun = not old.state and any(numbers is not None and numbers.any() for numbers in samples)
    return min(rates) >= least_rate and (has_begun or lineage.has_changed_direction([new], [old]))


def _copied_optimizers(checkpoint: Checkpoint, other: Sibling, now: Slots) -> Iterator[Sign]:
    """Yield a sign for each optimizer that is the other checkpoint's, although the weights that it trains changed."""
    held = {file: _shapes(slots) for file, slots in now.items()}
    if len(held) < 2 or not all(held.values()):  # An optimizer that keeps no state may be training anything.
        return
    for file, shapes in held.items():
        if not other.has_original(checkpoint, file):
            continue
        shared = {shape for name in held if name != file for shape in held[name]}
        weights = [weight for weight in checkpoint.weights if weight.tensor.shape in shapes.keys() - shared]
        earlier = {name: other.tensors_in(name) for name in {weight.file for weight in weights}}
        changed = [w for w in weights if (old := earlier[w.file].get(w.key)) and lineage.has_changed(w.tensor, old)]
        moved = {weight.file for weight in changed}
        if checkpoint.weights[0].file in moved:  # A later model of the same shapes that has not moved is a teacher.
            weights = [weight for weight in weights if weight.file in moved]
        not_held = Counter(weight.tensor.shape for weight in weights) - shapes
        if Counter(weight.tensor.shape for weight in changed) - not_held:
            yield file, f"{file} is that of {other.path.name}, although the weights that it trains have changed"
