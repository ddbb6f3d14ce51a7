"""Read the `*-state` folders of kohya's network scripts.

They hold accelerate's usual files, with the network as the only model, and a JSON file with the step.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ckptfix.core.behavior import Behavior, HowToResume
from ckptfix.core.checkpoint import Adapter, Certainty, Checkpoint, Name, Optimizer, OptimizerKind, Weight
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import (
    Choice,
    Loader,
    Reception,
    Resume,
    Target,
    WantedAdapter,
    WantedOptimizer,
    WantedProgress,
    WantedWeight,
)
from ckptfix.core.tensor import Tensor
from ckptfix.formats import values
from ckptfix.formats.detect import state_dict
from ckptfix.models import kohya_keys
from ckptfix.models.kohya_keys import COMPONENT
from ckptfix.models.lora import adapter, leaks
from ckptfix.models.optimizers import unordered
from ckptfix.models.optimizers.decide import Candidate, SlotOrder, identify
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import model_files, script_flags, step_counts
from ckptfix.saves.folder import Folder
from ckptfix.targets import choice
from ckptfix.trainers.interface import Trainer

NAME, STATE, STEP = "kohya", "train_state.json", "current_step"
SCRIPT = replace(
    choice.generic(NAME),
    file="kohya's train_network.py",
    family=NAME,
    options=frozenset(),
    defaults={"learning_rate": 2e-6, "adam_weight_decay": 1e-2},
    spellings={"rank": "network_dim", "lora_alpha": "network_alpha"},
)
_MODELS = r"(pytorch_)?model(_\d+)?\.(safetensors|bin)"
_KINDS = {
    "adamw": OptimizerKind.ADAMW,
    **dict.fromkeys(("adamw8bit", "pagedadamw8bit"), OptimizerKind.ADAMW_8BIT),
}


def read(folder: Folder, target: Target) -> Resume | None:
    """Read a kohya state folder, or return None if the folder is of another kind."""
    loads_safetensors = target.libraries.at_least("accelerate", 0, 25)
    usable = ["model.safetensors", "pytorch_model.bin"] if loads_safetensors else ["pytorch_model.bin"]
    present = sorted(folder.names(_MODELS), key=lambda name: (name not in usable, name))
    # Until 2024 the frozen models were saved too, ahead of the network.
    network = next((name for name in present if _holds_network(folder, name)), None)
    train_state = folder.use_json(STATE) if STATE in folder.files else None
    has_kohya_state = STATE in folder.files and (
        folder.path.name.endswith("-state") or {STEP, "current_epoch"} == {*(train_state or ())}
    )
    if not (network or has_kohya_state or target.layout):
        return None
    file = network or (present or usable)[0]
    tensors = folder.use(file, model_files.tensors_of) or {}
    weights = tuple(Weight(file, key, tensor, kohya_keys.name(key)) for key, tensor in tensors.items())
    named = {weight.name: weight.tensor for weight in weights if weight.name}
    trained = {name: tensor for name, tensor in named.items() if name.part != "alpha" and tensor.dtype.is_float}
    described = _describe_adapter(named)
    kind = f"kohya {'LoRA' if described else 'network'}"
    checkpoint = state.read(
        folder, kind, weights, lambda saved: saved.named(_identity(saved, trained, folder.reads_values))
    )
    checkpoint = replace(checkpoint, adapter=described, settings={} if train_state is None else {STATE: train_state})
    checkpoint = replace(checkpoint, step=_step(checkpoint))
    chosen, place = Choice(SCRIPT, is_custom=True), file if file in usable else usable[0]
    loader = Loader(
        choice=chosen,
        gate=state.OPTIMIZER,
        behavior=Behavior(how_to_resume=HowToResume(flag="--resume", script="train_network.py")),
        weights={w.name: WantedWeight(place, leaks.stripped(w.key)) for w in weights if w.name},
        trained=frozenset(trained),
        reception={weight: Reception.IGNORED for weight in weights if weight.key != leaks.stripped(weight.key)},
        is_strict=True,
        required=frozenset([file]),
        adapters=_adapters(described, target),
        optimizers=(_wanted_optimizer(checkpoint, trained, target),) if trained else (),
        precision=script_flags.precision(checkpoint, target),
        progress=WantedProgress(STATE, STEP, {}),
        scaler_file=state.SCALER,
        random_state_file=state.RANDOM_STATE,
        assumptions=(
            f"It is resumed by {SCRIPT.file} or a sibling, with --resume and the original flags.",
            *script_flags.precision_assumption(checkpoint, target),
        ),
        sources=dict(_sources(target)),
        may_be_stock=not _has_unread_settings(target),
    )
    # kohya's layers have names of their own, which can't be compared with a base's.
    base = target.base and replace(target.base, shapes={})
    return Resume(checkpoint, replace(target, base=base), loader, folder.reads_values)


def _sources(target: Target) -> Iterator[tuple[Fact, Source]]:
    """Yield each fact that is known about the target, with its source.

    Only kohya and its forks write these keys, and they all build and load a network in the same way.
    """
    yield from ((fact, Source.FILES) for fact in Fact if fact not in (Fact.OPTIMIZER, Fact.SCHEDULE))
    if target.command and not _has_unread_settings(target):
        yield from ((Fact.OPTIMIZER, Source.USER), (Fact.SCHEDULE, Source.USER))


def _has_unread_settings(target: Target) -> bool:
    """Return whether the command passes settings that ckptfix doesn't parse, such as a config file."""
    unread = {"config_file", "optimizer_args", "lr_scheduler_type", "network_args"}
    return target.command is not None and not unread.isdisjoint(target.command.flags)


def _holds_network(folder: Folder, name: str) -> bool:
    """Return whether the file holds a state dict in which every key is a kohya network's."""
    keys = state_dict(folder.peek(name).content)
    return bool(keys) and all(map(kohya_keys.KEY.fullmatch, keys or ()))


def _describe_adapter(tensors: Mapping[Name, Tensor]) -> Adapter | None:
    """Describe the LoRA adapter in these tensors, or return None if they hold none."""
    described = adapter.describe(tensors, {})
    alphas = {values.number(tensor) for name, tensor in tensors.items() if name.part == "alpha"}
    alpha = alphas.pop() if len(alphas) == 1 else None
    return replace(described, alphas={COMPONENT: alpha} if alpha and alpha > 0 else {}) if described.ranks else None


def _adapters(saved: Adapter | None, target: Target) -> dict[str, WantedAdapter]:
    """Return the LoRA adapter that the script will build, by component.

    The command's alpha wins: kohya loads the saved `alpha`, but has already computed the scale from the flag.
    """
    if saved is None:
        return {}
    rank = max(saved.ranks[COMPONENT])
    alpha = saved.alphas.get(COMPONENT, rank)
    if command := target.command:
        rank = int(command.number("network_dim", rank))
        alpha = command.number("network_alpha", alpha) or rank
    return {COMPONENT: WantedAdapter(rank, alpha, False, saved.modules[COMPONENT])}


def _identity(saved: state.SavedOptimizer, trained: Mapping[Name, Tensor], use_numbers: bool) -> SlotOrder:
    """Work out which weight each slot of the saved optimizer belongs to."""
    slots = saved.slots
    if not trained or saved.kind is OptimizerKind.OTHER:
        reason = "ckptfix doesn't know this kind of optimizer" if trained else "the weights can't be read"
        return SlotOrder(Certainty.UNCHECKED, reason)
    order, has_pairs = kohya_keys.order(trained), unordered.has_pairs(slots)
    # More groups than components mean LoRA+ or a learning rate for each block, and both have another order.
    is_usual = len(saved.groups) <= len(set(map(kohya_keys.owner, trained))) and len(slots) == len(trained)
    if order and is_usual and (has_pairs or not any(slot.state for slot in slots)):
        identity = identify(slots, trained, [Candidate(order)], use_numbers=use_numbers)
        # An order that differs systematically is a fork's own, and is not accepted here.
        if identity.certainty.has_names and not unordered.is_systematic(identity.order, order):
            return identity
    reason = "ckptfix doesn't know the order of this network, or of these groups"
    return unordered.check(slots, trained, reason, use_numbers=use_numbers and has_pairs)


def _wanted_optimizer(checkpoint: Checkpoint, trained: Mapping[Name, Tensor], target: Target) -> WantedOptimizer:
    """Return the optimizer that the script will build."""
    saved, flags = checkpoint.optimizers.get(state.OPTIMIZER), target.command.flags if target.command else {}
    stated = (flags.get("optimizer_type") or ("adamw8bit" if "use_8bit_adam" in flags else "")).lower()
    kind = saved.kind if saved and (saved.state or not stated) else _KINDS.get(stated or "adamw", OptimizerKind.OTHER)
    groups = _groups(checkpoint, saved, kohya_keys.order(trained) or tuple(trained))
    if kind is OptimizerKind.OTHER and not (saved and saved.kind is kind):
        groups = ()
    # A schedule-free optimizer has no scheduler.
    is_schedule_free = (
        saved and "initial_lr" not in saved.groups[0].settings and "train_mode" in saved.groups[0].settings
    )
    settings = script_flags.group_settings(SCRIPT, target.command, kind)
    return WantedOptimizer(
        state.OPTIMIZER, None if is_schedule_free else state.SCHEDULER, kind, groups, (settings,) * len(groups)
    )


def _groups(checkpoint: Checkpoint, saved: Optimizer | None, order: tuple[Name, ...]) -> tuple[tuple[Name, ...], ...]:
    """Return the parameter groups that the script's optimizer will have, or none if they can't be told.

    Flags and releases group parameters in many ways, so the saved run's groups are kept.
    """
    if saved and saved.certainty.has_names:
        return tuple(tuple(filter(set(group.names).__contains__, order)) for group in saved.groups)
    if saved and saved.certainty is Certainty.UNCHECKED:
        return tuple(group.names for group in saved.groups)
    number = script_flags.saved_groups(checkpoint)
    # Try the text encoders in one group, then each in its own group, then everything in one group.
    for length in (2, 4, 0):
        groups: dict[str, list[Name]] = {}
        for name in sorted(order, key=kohya_keys.owner):
            groups.setdefault(kohya_keys.owner(name)[:length], []).append(name)
        if number in (None, len(groups)):
            return tuple(map(tuple, groups.values()))
    return ()


def _step(checkpoint: Checkpoint) -> int | None:
    """Return the checkpoint's step, as decided from all of its counters.

    kohya counts from its last resume, both in the JSON file and in the folder's name.
    """
    recorded = step_counts.count_in(checkpoint.settings.get(STATE, {}), STEP)
    taken, position = step_counts.optimizer_steps(checkpoint), step_counts.scheduler_steps(checkpoint)
    match = re.search(r"-step([0-9]{1,18})-state$", checkpoint.path.name or checkpoint.path.resolve().name)
    named = int(match[1]) if match and int(match[1]) >= (taken or 0) else None
    # The scheduler advances once for each process. An optimizer that is behind may have been started again.
    steps = (steps for steps in (recorded, named, taken) if steps and steps >= (taken or 0))
    scheduled = next((candidate for candidate in steps if position and position % candidate == 0), position)
    return step_counts.decide(recorded, named, taken, scheduled, is_fp16=state.SCALER in checkpoint.listing)


TRAINER = Trainer("kohya's states", (SCRIPT,), read, can_set=True)
