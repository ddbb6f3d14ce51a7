"""Work out the optimizer that the target's Trainer would have, and how much of that is known."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace

from ckptfix.core.checkpoint import Certainty, Checkpoint, Name, Optimizer, OptimizerKind, State
from ckptfix.core.sources import Source
from ckptfix.core.target import Libraries, Script, Target, WantedOptimizer
from ckptfix.formats import values
from ckptfix.models import decoders
from ckptfix.saves import peft_files, script_flags
from ckptfix.targets.scripts import trained_parts
from ckptfix.trainers.transformers import trainer_order, trainer_schedule, trainer_siblings
from ckptfix.trainers.transformers import trainer_state as files
from ckptfix.trainers.transformers.trainer_weights import SavedWeights

Groups = tuple[tuple[Name, ...], ...]
FUSED = "adamw_torch_fused"
# These start from an empty state, and keep no history among their settings.
_RESTARTABLE = (OptimizerKind.ADAMW, OptimizerKind.ADAMW_8BIT, OptimizerKind.ADAFACTOR, OptimizerKind.SGD)


@dataclass(frozen=True)
class ExpectedOptimizer:
    """The optimizer that the Trainer is expected to have, with the sources of that expectation."""

    wanted: WantedOptimizer
    source: Source  # This is where its kind and settings come from.
    order_source: Source  # This is where its groups and their order come from.


def expected(
    checkpoint: Checkpoint, saved: SavedWeights, script: Script, target: Target, *, reads_values: bool
) -> ExpectedOptimizer:
    """Return the optimizer that the Trainer is expected to have.

    Without a saved optimizer that fits, the result has groups only if they are known, so that an optimizer is never
    rebuilt with guessed groups. `lost_state` may then find them in a checkpoint beside this one.
    """
    optimizer = checkpoint.optimizers.get(files.OPTIMIZER)
    # Unless the files tell which release saved them, the order can't be known to have changed.
    order = decoders.order(saved.tensors, saved.model_type, saved.libraries and target.libraries) or saved.trainable
    groups: Groups = decoders.grouped(order, saved.tensors, saved.model_type, target.libraries)
    wanted, source = _of_arguments(checkpoint, script, target, optimizer)
    arguments = checkpoint.settings.get(files.ARGUMENTS, {})
    if optimizer is None:
        is_known = wanted.kind in _RESTARTABLE and _are_groups_known(checkpoint, saved, target, reads_values)
        if not is_known:
            return ExpectedOptimizer(replace(wanted, groups=(), settings=()), Source.GUESS, Source.GUESS)
        return ExpectedOptimizer(replace(wanted, groups=groups), source, Source.FILES)

    is_stock = trainer_order.is_made_by_trainer([group.settings for group in optimizer.groups], arguments)
    if optimizer.certainty is Certainty.UNKNOWN:
        is_known = is_stock and _are_groups_known(checkpoint, saved, target, reads_values)
        return ExpectedOptimizer(replace(wanted, groups=groups if is_known else ()), source, Source.GUESS)
    if optimizer.certainty is Certainty.UNCHECKED or not is_stock:  # The script that saved it will build it again.
        settings = wanted.settings if is_stock else _of_script(optimizer, target)
        kept = replace(wanted, groups=tuple(group.names for group in optimizer.groups), settings=settings)
        return ExpectedOptimizer(kept, Source.RUN, Source.GUESS)
    # The groups of the release that saved a whole model are proved by its config. Any other order may be the script's.
    order_at_save = decoders.order(saved.tensors, saved.model_type, saved.libraries) or order
    groups_at_save = saved.libraries and decoders.grouped(
        order_at_save, saved.tensors, saved.model_type, saved.libraries
    )
    is_proved = tuple(group.names for group in optimizer.groups) in (groups, groups_at_save)
    return ExpectedOptimizer(replace(wanted, groups=groups), Source.RUN, Source.FILES if is_proved else Source.GUESS)


def default_name(libraries: Libraries) -> str:
    """Return the default of `optim`."""
    is_fused = libraries.at_least("transformers", 4, 55) and libraries.at_least("torch", 2, 8)
    return FUSED if is_fused else "adamw_torch"


def _of_arguments(
    checkpoint: Checkpoint, script: Script, target: Target, optimizer: Optimizer | None
) -> tuple[WantedOptimizer, Source]:
    """Return the settings of the Trainer's two groups, from the command and then from training_args.bin."""
    arguments, stated = checkpoint.settings.get(files.ARGUMENTS, {}), files.stated_optimizer(target)
    name = str(stated or arguments.get("optim") or default_name(target.libraries))
    kind = optimizer.kind if optimizer and (optimizer.state or not stated) else files.optimizer_kind(name)
    numbers = {key: files.number(checkpoint, target, key) for key in ("learning_rate", *files.ADAM_ARGUMENTS)}
    defaults = {**script.defaults, **{key: value for key, value in numbers.items() if value is not None}}
    settings = dict(script_flags.group_settings(replace(script, defaults=defaults), target.command, kind))
    if numbers["learning_rate"] is not None:
        settings["lr"] = numbers["learning_rate"]
    if kind is OptimizerKind.ADAMW and name == FUSED:
        settings["fused"] = True
    if kind is OptimizerKind.SGD:
        settings |= _of_sgd(str(files.stated(target, "optim_args") or arguments.get("optim_args") or ""))
    decay = float(files.number(checkpoint, target, "weight_decay") or 0)
    both = ({**settings, "weight_decay": decay}, {**settings, "weight_decay": 0.0})

    origin = None
    if arguments and not target.setup:
        origin = f"from the command and {files.ARGUMENTS}" if target.command else f"from {files.ARGUMENTS}"
    has_flags = stated is not None or files.stated(target, "learning_rate") is not None
    source = Source.RUN if "optim" in arguments else Source.USER if has_flags else Source.GUESS
    if stated and "optim" in arguments and stated != arguments["optim"]:
        source = Source.USER  # That outranks the optimizer of a checkpoint beside this one.
    return WantedOptimizer(files.OPTIMIZER, files.SCHEDULER, kind, (), both, origin), source


def _of_script(optimizer: Optimizer, target: Target) -> tuple[State, ...]:
    """Return the settings that a script's own optimizer began with. If it has one rate, the command may change that."""
    rates = [values.number(group.settings.get("initial_lr", group.settings.get("lr"))) for group in optimizer.groups]
    if target.command and len(set(rates)) == 1 and rates[0]:
        rates = [target.command.number("learning_rate", rates[0])] * len(rates)
    return tuple({**group.settings, "lr": rate} for group, rate in zip(optimizer.groups, rates, strict=True))


def _of_sgd(text: str) -> State:
    """Return the settings that `optim_args` gives SGD, as in "momentum=0.9, nesterov=true"."""
    given = dict(re.findall(r"(\w+)=([^,]*)", text.replace(" ", "")))
    settings: dict[str, object] = {"nesterov": given.get("nesterov", "").lower() in ("true", "1", "yes")}
    for key in ("momentum", "dampening"):
        with suppress(ValueError):
            settings[key] = float(given.get(key, 0))
    return settings


def _are_groups_known(checkpoint: Checkpoint, saved: SavedWeights, target: Target, reads_values: bool) -> bool:
    """Return whether the Trainer makes the optimizer itself, and the files show which parameters go in which group."""
    if saved.other_files or saved.other_adapters or not _has_trainers_rates(checkpoint, target):
        return False
    if trainer_order.script_builds_optimizer(target):
        return False
    if any(re.search(r"\b(modules_to_save|original_module)\b", name.module) for name in saved.trainable):
        return False  # These are further copies of a layer, and only one copy is trained.
    if saved.is_adapter:
        is_known = saved.adapter is not None and peft_files.trains_all_it_saves(saved.config or {})
        is_known &= not trained_parts.may_unfreeze(target.command)
    else:
        is_known = decoders.has_known_groups(saved.config or {}, saved.tensors)
        is_known &= not trained_parts.may_freeze(target.command)
    if not (is_known and reads_values):
        return is_known
    trained = [weight for weight in saved.weights if weight.name in saved.tensors]
    return not trainer_siblings.shows_frozen(checkpoint, [w for w in trained if len(w.tensor.shape) > 1])


def _has_trainers_rates(checkpoint: Checkpoint, target: Target) -> bool:
    """Return whether the run may have had the Trainer's two groups, both with the arguments' learning rate.

    The scheduler or the log may show that it did not.
    """
    rates = checkpoint.schedulers.get(files.SCHEDULER, {}).get("base_lrs")
    if not isinstance(rates, list):
        return trainer_schedule.follows_to_the_end(checkpoint) is not False
    numbers = [values.number(rate) or 0 for rate in rates]
    if len(numbers) != 2 or not math.isclose(*numbers):
        return False
    saved = values.number(checkpoint.settings.get(files.ARGUMENTS, {}).get("learning_rate"))
    asked = [rate for rate in (saved, files.number(checkpoint, target, "learning_rate")) if rate is not None]
    return not asked or any(math.isclose(numbers[0], rate) for rate in asked)
