"""Which weight owns each slot of a Trainer's optimizer, and the optimizer that the target's Trainer would make."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ckptfix.checkpoint import Certainty, Checkpoint, Name, Optimizer, OptimizerKind, State
from ckptfix.identity import decoders, moments, unordered
from ckptfix.identity.decide import Candidate, Identity, identify
from ckptfix.identity.fit import Fits, Slot
from ckptfix.layouts import script_flags
from ckptfix.layouts import trainer_state as files
from ckptfix.layouts.accelerate_state import SavedOptimizer
from ckptfix.layouts.trainer_weights import Saved
from ckptfix.lora.keys import PARTS, A
from ckptfix.target import Libraries, Script, Target, WantedOptimizer
from ckptfix.wording import count

Groups = tuple[tuple[Name, ...], ...]
_ERAS = [Libraries({"transformers": release}) for release in ("4.53", "4.49", "4.0")]
_ARGUMENTS = ("learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon")


def with_names(optimizer: SavedOptimizer, saved: Saved, *, use_numbers: bool, is_whole: bool) -> Optimizer:
    """Unless it `is_whole`, other files may hold more of what was trained."""
    return optimizer.named(_identity(optimizer, saved, use_numbers, is_whole))


def _identity(optimizer: SavedOptimizer, saved: Saved, use_numbers: bool, is_whole: bool) -> Identity:
    slots, tensors = optimizer.slots, saved.tensors
    if not tensors:
        return Identity(Certainty.UNCHECKED, "the weights can't be read")
    if optimizer.kind is OptimizerKind.OTHER:
        return Identity(Certainty.UNCHECKED, "ckptfix doesn't know this kind of optimizer")
    if saved.is_adapter and saved.adapter is None:
        return Identity(Certainty.UNCHECKED, "ckptfix doesn't know this kind of adapter")
    if has_fused_experts((slot.state for slot in slots), saved):
        return Identity(Certainty.UNCHECKED, "it is for fused experts, and the weights file has them one by one")
    order, sizes = decoders.order(tensors, saved.model_type), [len(group["params"]) for group in optimizer.groups]
    eras = [decoders.grouped(order, tensors, saved.model_type, era) for era in _ERAS] if order else []
    if fitting := [Candidate(sum(groups, ())) for groups in eras if list(map(len, groups)) == sizes]:
        identity = identify(slots, tensors, fitting, use_numbers=use_numbers)
        if not (saved.is_adapter and _may_be_other_model(identity, fitting[0].order, slots, saved)):
            return identity
        if use_numbers and _have_left_their_blocks(fitting[0].order, slots, saved):
            return identity
    reason = (
        "the script chose its own parameters or groups" if order and not fitting else "its model's order is not known"
    )
    if saved.adapter and unordered.has_pairs(slots) and len(slots) < (due := sum(n.part in PARTS for n in tensors)):
        return Identity(Certainty.UNKNOWN, f"it has {count(len(slots), 'slot')} for {count(due, 'weight')}")
    every = {weight.name: weight.tensor for weight in saved.weights if weight.name}
    if not is_whole and unordered.unmatched(slots, every.values()):
        return Identity(Certainty.UNCHECKED, "it also trains weights that are in other files")
    # A slot without state is normal for a frozen weight, which a script of its own may hand over by the hundred.
    return unordered.check(slots, every, reason, use_numbers=use_numbers and unordered.has_pairs(slots))


def has_fused_experts(states: Iterable[State], saved: Saved) -> bool:
    is_split = not saved.is_adapter and any(".experts.0." in weight.key for weight in saved.weights)
    return (
        is_split
        and all(len(tensor.shape) != 3 for tensor in saved.tensors.values())
        and any(len(moments.shape(state) or ()) == 3 for state in states)
    )


def _may_be_other_model(identity: Identity, expected: tuple[Name, ...], slots: Sequence[Slot], saved: Saved) -> bool:
    """Another model may have these layers in another order, but then in every block."""
    if identity.certainty.has_names:
        return unordered.is_systematic(identity.order, expected)
    blocks: dict[str, list[int]] = {}
    for slot, name in enumerate(expected):
        blocks.setdefault(_block(name), []).append(slot)
    found: dict[tuple[object, ...], set[tuple[object, ...]]] = {}
    for own in (own for own in blocks.values() if all(slots[n].state for n in own)):
        shapes = tuple(saved.tensors[expected[n]].shape for n in own)
        found.setdefault(shapes, set()).add(tuple(moments.shape(slots[n].state) for n in own))
    return all(len(orders) == 1 for orders in found.values())


def _have_left_their_blocks(expected: tuple[Name, ...], slots: Sequence[Slot], saved: Saved) -> bool:
    fits, downs = Fits(saved.tensors, slots), {slot: name for slot, name in enumerate(expected) if name.part == A}
    sample = list(downs.values())[:: len(downs) // unordered.SAMPLE + 1]
    best = {layer: max(downs, key=lambda slot: fits.score(layer, slot) or 0.0) for layer in sample}
    strays = [_block(downs[slot]) != _block(layer) for layer, slot in best.items() if fits.score(layer, slot)]
    return 2 * sum(strays) > len(strays)


def _block(name: Name) -> str:
    return "".join(re.findall(r"^.*?\.\d+\.", name.module))


def wanted(checkpoint: Checkpoint, saved: Saved, script: Script, target: Target) -> WantedOptimizer:
    own, arguments = checkpoint.optimizers.get(files.OPTIMIZER), checkpoint.settings.get(files.ARGUMENTS, {})
    optim = files.stated(target, "optim")
    if own and (own.state or not optim):
        kind = own.kind
    else:
        kind = files.optimizer_kind(str(optim or arguments.get("optim") or "adamw_torch"))
    order = decoders.order(saved.tensors, saved.model_type) or saved.trainable
    groups: Groups = decoders.grouped(order, saved.tensors, saved.model_type, target.libraries)
    rates = checkpoint.schedulers.get(files.SCHEDULER, {}).get("base_lrs")
    if own and own.certainty is Certainty.UNCHECKED:
        groups = tuple(group.names for group in own.groups)
    elif own is None and isinstance(rates, list) and len(rates) != len(groups):  # The script made its own.
        groups = (tuple(order),) if len(rates) == 1 else ()
    elif own is None and (kind is OptimizerKind.OTHER or (saved.is_adapter and saved.adapter is None)):
        groups = ()
    numbers = {key: value for key in _ARGUMENTS if (value := files.number(checkpoint, target, key)) is not None}
    settings = script_flags.group_settings(
        replace(script, defaults={**script.defaults, **numbers}), target.command, kind
    )
    decay = float(files.number(checkpoint, target, "weight_decay") or 0)
    return WantedOptimizer(
        files.OPTIMIZER,
        files.SCHEDULER,
        kind,
        groups,
        tuple({**settings, "weight_decay": 0.0 if index else decay} for index in range(len(groups))),
        f"from {'the command and ' * bool(target.command)}{files.ARGUMENTS}"
        if arguments and not target.setup
        else None,
    )
