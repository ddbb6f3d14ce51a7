"""The optimizer that a kohya or musubi network script builds from its flags."""

import ast
import re
from collections.abc import Mapping
from dataclasses import replace

from ckptfix.core.checkpoint import Certainty, Checkpoint, Name, Optimizer, OptimizerKind, State
from ckptfix.core.target import Command, Script, WantedOptimizer
from ckptfix.core.tensor import Tensor
from ckptfix.models import kohya_keys
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import script_flags
from ckptfix.targets.scripts import kohya_flags

KINDS = {
    **dict.fromkeys(("adamw", "torch.optim.adamw"), OptimizerKind.ADAMW),
    **dict.fromkeys(("adamw8bit", "pagedadamw8bit", "bitsandbytes.optim.adamw8bit"), OptimizerKind.ADAMW_8BIT),
    **dict.fromkeys(("prodigy", "prodigyopt.prodigy"), OptimizerKind.PRODIGY),
    "adafactor": OptimizerKind.ADAFACTOR,
}
_ADAMS = (OptimizerKind.ADAMW, OptimizerKind.ADAMW_8BIT)
_ADAM_ARGUMENTS = {"weight_decay", "betas", "eps"}
_REGROUPING = re.compile(r"loraplus_|block_lr|_lr_weight")  # These network arguments give layers other rates.


def stated_kind(command: Command | None) -> OptimizerKind | None:
    """Return the kind of optimizer that the command names, or None if it names none."""
    flags = command.flags if command else {}
    if "use_8bit_adam" in flags or "use_lion_optimizer" in flags:
        return OptimizerKind.ADAMW_8BIT if "use_8bit_adam" in flags else OptimizerKind.OTHER
    name = flags.get("optimizer_type")
    return KINDS.get(name.lower(), OptimizerKind.OTHER) if name else None


def is_stated_in_full(command: Command) -> bool:
    """Return whether ckptfix understands every flag that goes into the optimizer and the scheduler."""
    is_regrouped = _REGROUPING.search(command.flags.get("network_args") or "")
    return not is_regrouped and "lr_scheduler_type" not in command.flags and _arguments(command) is not None


def wanted(
    checkpoint: Checkpoint, trained: Mapping[Name, Tensor], script: Script, command: Command | None
) -> WantedOptimizer:
    """Return the optimizer that the script will build. The saved one's kind stands unless it has no state."""
    saved, stated = checkpoint.optimizers.get(state.OPTIMIZER), stated_kind(command)
    kind = saved.kind if saved and (saved.state or not stated) else stated or OptimizerKind.ADAMW
    groups = _groups(checkpoint, saved, kohya_keys.order(trained) or tuple(trained))
    if kind not in _ADAMS and not (saved and saved.kind is kind):  # Its defaults here are not those of diffusers.
        groups = ()
    # A schedule-free optimizer has no scheduler.
    is_schedule_free = (
        saved and "initial_lr" not in saved.groups[0].settings and "train_mode" in saved.groups[0].settings
    )
    settings = tuple(_settings(script, command, kind, group) for group in groups)
    return WantedOptimizer(state.OPTIMIZER, None if is_schedule_free else state.SCHEDULER, kind, groups, settings)


def _settings(script: Script, command: Command | None, kind: OptimizerKind, group: tuple[Name, ...]) -> State:
    """Return a group's settings. The UNet and each text encoder may have a learning rate of their own."""
    if command is None:
        return script_flags.group_settings(script, None, kind)
    owner = kohya_keys.owner(group[0]) if group else "unet"
    rates = (command.flags.get("unet_lr" if owner == "unet" else "text_encoder_lr") or "").split()
    rate = rates[min(int(owner[2:] or 1), len(rates)) - 1] if rates and owner != "unet" else "".join(rates)
    is_relative = kohya_flags.pairs(command, "optimizer_args").get("relative_step") != "False"
    has_own_rate = rate and not (kind is OptimizerKind.ADAFACTOR and is_relative)  # kohya ignores it there.
    flags = {**command.flags, "learning_rate": rate} if has_own_rate else command.flags
    return {**script_flags.group_settings(script, replace(command, flags=flags), kind), **(_arguments(command) or {})}


def _arguments(command: Command) -> State | None:
    """Return the settings in `--optimizer_args`, or None unless they are all Adam's, and plain numbers."""
    try:
        given = {key: ast.literal_eval(text) for key, text in kohya_flags.pairs(command, "optimizer_args").items()}
    except (ValueError, SyntaxError, RecursionError):
        return None
    betas = given.get("betas", (0, 0))
    numbers = [*(betas if isinstance(betas, tuple | list) and len(betas) == 2 else [None])]
    numbers += [value for key, value in given.items() if key != "betas"]
    return given if given.keys() <= _ADAM_ARGUMENTS and all(type(value) in (int, float) for value in numbers) else None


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
