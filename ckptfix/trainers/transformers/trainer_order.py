"""Work out which weight each slot of a Trainer's optimizer belongs to."""

import re
from collections.abc import Iterable, Sequence

from ckptfix.core.checkpoint import Certainty, Name, Optimizer, OptimizerKind, State, Weight
from ckptfix.core.target import Libraries, Target
from ckptfix.core.wording import count
from ckptfix.formats import values
from ckptfix.models import decoders
from ckptfix.models.lora import peft_losses
from ckptfix.models.lora.keys import A, B
from ckptfix.models.optimizers import moments, unordered
from ckptfix.models.optimizers.decide import Candidate, SlotOrder, identify
from ckptfix.models.optimizers.fit import Fits, Slot
from ckptfix.saves.accelerate_state import SavedOptimizer
from ckptfix.trainers.transformers import trainer_state as files
from ckptfix.trainers.transformers.trainer_weights import SavedWeights

# Each of these releases changed which parameters the Trainer decays.
_ERAS = [Libraries({"transformers": release}) for release in ("4.53", "4.49", "4.0")]
_OWN_OPTIMIZER = ("optimizers", "optimizer_cls_and_kwargs", "create_optimizer", "AdamW", "Adam")
_TORCH_STATE = ("sum", "square_avg", "exp_avg", "ax", "prev")


def with_names(
    optimizer: SavedOptimizer, saved: SavedWeights, arguments: State, *, use_numbers: bool, is_scripts: bool = False
) -> Optimizer:
    """Return the optimizer with its slots named, as far as they can be.

    `is_scripts` says that the script's source shows that it may build the optimizer itself.
    """
    is_stock = is_made_by_trainer(optimizer.groups, arguments) and not is_scripts
    return optimizer.named(_identity(optimizer, saved, is_stock, use_numbers))


def script_builds_optimizer(target: Target) -> bool:
    """Return whether the script's source suggests that it builds its own optimizer."""
    return target.script_text is not None and not target.script_text.names.isdisjoint(_OWN_OPTIMIZER)


def is_made_by_trainer(groups: Sequence[State], arguments: State) -> bool:
    """Return whether these groups could be the Trainer's: two that differ only in decay, as `optim` would make them."""
    if len(groups) != 2 or values.number(groups[1].get("weight_decay")):
        return False
    first, second = groups
    if values.number(first.get("initial_lr")) != values.number(second.get("initial_lr")):
        return False
    if "optim" not in arguments:
        return True
    kind = files.optimizer_kind(str(arguments["optim"]))
    if kind is OptimizerKind.ADAMW:
        return "amsgrad" in first and first.get("decoupled_weight_decay") is not False and not first["amsgrad"]
    return kind is SavedOptimizer(tuple(groups), (), {}).kind or kind is OptimizerKind.ADAMW_8BIT


def _identity(optimizer: SavedOptimizer, saved: SavedWeights, is_stock: bool, use_numbers: bool) -> SlotOrder:
    """Work out which weight each slot belongs to, trying the groups of each release of the Trainer."""
    slots, tensors = optimizer.slots, saved.tensors
    if not tensors:
        return SlotOrder(Certainty.UNCHECKED, "the weights can't be read")
    if saved.is_adapter and not peft_losses.keeps_shapes(saved.config or {}, saved.weights):
        return SlotOrder(Certainty.UNCHECKED, "this kind of adapter is not saved as it is trained")
    if has_converted_shapes((slot.state for slot in slots), saved):
        return SlotOrder(Certainty.UNCHECKED, "the weights were merged or split when they were saved")
    if optimizer.kind is OptimizerKind.OTHER:
        reason = "ckptfix doesn't know this kind of optimizer"
        return _without_order(_with_known_shapes(slots), saved, reason, is_stock=False, use_numbers=False)
    is_other_method = saved.is_adapter and saved.adapter is None
    order = None if is_other_method else decoders.order(tensors, saved.model_type, saved.libraries)
    sizes = [len(group["params"]) for group in optimizer.groups]
    eras = [decoders.grouped(order, tensors, saved.model_type, era) for era in _eras(saved)] if order else []
    if fitting := [Candidate(sum(groups, ())) for groups in eras if list(map(len, groups)) == sizes]:
        identity = identify(slots, tensors, fitting, use_numbers=use_numbers)
        if identity.certainty.has_names and identity.order == fitting[0].order:
            return identity
        if is_stock and _is_disorder(identity, fitting[0].order, slots, saved, use_numbers):
            return identity
    reason = "the script chose its own parameters, groups or order" if order else "its model's order is not known"
    return _without_order(slots, saved, reason, is_stock, use_numbers)


def _with_known_shapes(slots: Sequence[Slot]) -> list[Slot]:
    """Return a stand-in for each state of torch's other optimizers, which keep a tensor of the parameter's shape."""
    stand_ins = []
    for slot in slots:
        is_torchs = {"differentiable", "maximize"} <= slot.settings.keys()
        tensor = next((slot.state[key] for key in _TORCH_STATE if key in slot.state), None)
        if is_torchs and tensor is not None:
            stand_ins.append(Slot({"exp_avg": tensor}, slot.settings))
    return stand_ins


def _eras(saved: SavedWeights) -> list[Libraries]:
    """Return the releases whose groups the optimizer may have. Those of a release before the save are a script's."""
    if saved.libraries is None or not saved.libraries.at_least("transformers", 4, 53):
        return _ERAS
    return _ERAS[:1]


def _is_disorder(
    identity: SlotOrder, expected: tuple[Name, ...], slots: Sequence[Slot], saved: SavedWeights, use_numbers: bool
) -> bool:
    """Return whether states that are not in the expected order have no innocent explanation."""
    if not saved.is_adapter:
        return identity.certainty.has_names  # If not, they are still held to the shapes of the weights.
    if not _may_be_other_model(identity, expected, slots, saved):
        return True
    return use_numbers and unordered.has_pairs(slots) and _have_left_their_blocks(expected, slots, saved)


def _without_order(
    slots: Sequence[Slot], saved: SavedWeights, reason: str, is_stock: bool, use_numbers: bool
) -> SlotOrder:
    """Check the slots against the weights when the optimizer's order is not known."""
    has_pairs = saved.adapter is not None and unordered.has_pairs(slots)
    if has_pairs and is_stock and use_numbers:
        ups = [tensor for name, tensor in saved.tensors.items() if name.part == B]
        needed = 2 * sum(not values.is_zero(tensor) for tensor in ups)  # A layer that is frozen keeps its zeros.
        if len(slots) < needed:
            return SlotOrder(Certainty.UNKNOWN, f"it has {count(len(slots), 'slot')} for {count(needed, 'weight')}")
    named = {weight.name: weight.tensor for weight in saved.weights if weight.name}
    if (saved.other_files or saved.other_adapters) and unordered.unmatched(slots, named.values()):
        return SlotOrder(Certainty.UNCHECKED, "it also trains weights that are in other files")
    # A slot without state is normal for a frozen weight, which a script of its own may hand over by the hundred.
    return unordered.check(slots, named, reason, use_numbers=use_numbers and has_pairs)


def unmatched(optimizer: Optimizer, weights: Iterable[Weight]) -> int:
    """Return how many of the optimizer's states have no weight of their shape."""
    slots = [Slot(state, {}) for state in optimizer.state.values()]
    return unordered.unmatched(slots, (weight.tensor for weight in weights))


def has_converted_shapes(states: Iterable[State], saved: SavedWeights) -> bool:
    """Return whether the save changed the weights' shapes, so that the optimizer's can't be compared with them."""
    is_converted = bool(saved.old.keys) and saved.old.renamed is None
    return is_converted or has_fused_experts(states, saved)


def has_fused_experts(states: Iterable[State], saved: SavedWeights) -> bool:
    """Return whether the optimizer's states are those of fused experts, while the weights were saved split."""
    is_split = not saved.is_adapter and any(".experts.0." in weight.key for weight in saved.weights)
    return (
        is_split
        and all(len(tensor.shape) != 3 for tensor in saved.tensors.values())
        and any(len(moments.shape(state) or ()) == 3 for state in states)
    )


def _may_be_other_model(
    identity: SlotOrder, expected: tuple[Name, ...], slots: Sequence[Slot], saved: SavedWeights
) -> bool:
    """Return whether the unexpected order could be that of another model.

    Another model may have these layers in another order, but then it has that order in every block.
    """
    if identity.certainty.has_names:
        return unordered.is_systematic(identity.order, expected)
    blocks: dict[str, list[int]] = {}
    for slot, name in enumerate(expected):
        blocks.setdefault(_block(name), []).append(slot)
    found: dict[tuple[object, ...], set[tuple[object, ...]]] = {}
    for block_slots in (
        block_slots for block_slots in blocks.values() if all(slots[slot].state for slot in block_slots)
    ):
        shapes = tuple(saved.tensors[expected[slot]].shape for slot in block_slots)
        found.setdefault(shapes, set()).add(tuple(moments.shape(slots[slot].state) for slot in block_slots))
    return all(len(orders) == 1 for orders in found.values())


def _have_left_their_blocks(expected: tuple[Name, ...], slots: Sequence[Slot], saved: SavedWeights) -> bool:
    """Return whether most of the sampled `lora_A` matrices fit best a slot that belongs to another block."""
    fits, downs = Fits(saved.tensors, slots), {slot: name for slot, name in enumerate(expected) if name.part == A}
    sample = list(downs.values())[:: len(downs) // unordered.SAMPLE + 1]
    best = {layer: max(downs, key=lambda slot: fits.score(layer, slot) or 0.0) for layer in sample}
    strays = [_block(downs[slot]) != _block(layer) for layer, slot in best.items() if fits.score(layer, slot)]
    return 2 * sum(strays) > len(strays)


def _block(name: Name) -> str:
    """Return the module's path up to its first number, such as `model.layers.3.`, or "" if it has none."""
    return "".join(re.findall(r"^.*?\.\d+\.", name.module))
