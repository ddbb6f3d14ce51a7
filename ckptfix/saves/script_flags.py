"""Work out what the diffusers scripts build from their flags, and what is assumed where there is no command."""

from collections.abc import Iterator, Mapping

from ckptfix.core.checkpoint import Certainty, Checkpoint, Name, Optimizer, OptimizerKind, State
from ckptfix.core.dtypes import BFLOAT16
from ckptfix.core.errors import CkptfixError
from ckptfix.core.target import Choice, Command, Precision, Script, Target, WantedOptimizer
from ckptfix.core.wording import listed
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import command_layers, lora_adapters, lora_files
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.targets.scripts import flag_values, lora_layers

_ADAM_DEFAULTS = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}
_KINDS = {"prodigy": OptimizerKind.PRODIGY, "adafactor": OptimizerKind.ADAFACTOR, "sgd": OptimizerKind.SGD}
_OPTIONS = {OptimizerKind.PRODIGY: stock.OPTIMIZER, OptimizerKind.ADAFACTOR: "use_adafactor"}
_ADAFACTOR = {
    "eps": (1e-30, 1e-3),
    "clip_threshold": 1.0,
    "decay_rate": -0.8,
    "beta1": None,
    "scale_parameter": False,
    "relative_step": False,
    "warmup_init": False,
}


def optimizer_options(optimizer: Optimizer | None) -> frozenset[str]:
    """Return the options that a script needs in order to build this kind of optimizer."""
    if optimizer is None or optimizer.kind in (OptimizerKind.ADAMW, OptimizerKind.ADAMW_8BIT):
        return frozenset()
    return frozenset({_OPTIONS.get(optimizer.kind, "another optimizer")})


def saved_groups(checkpoint: Checkpoint) -> int | None:
    """Return the number of parameter groups that the saved optimizer or else the scheduler shows, if any."""
    optimizer = checkpoint.optimizers.get(state.OPTIMIZER)
    rates = checkpoint.schedulers.get(state.SCHEDULER, {}).get("base_lrs")
    return len(optimizer.groups) if optimizer else len(rates) if isinstance(rates, list) else None


def wanted_optimizer(
    checkpoint: Checkpoint,
    order: tuple[Name, ...],
    choice: Choice,
    target: Target,
    file: str = state.OPTIMIZER,
    scheduler_file: str | None = state.SCHEDULER,
) -> WantedOptimizer:
    """Return the optimizer that the script would build for the weights that were saved.

    If the command would train other weights, it is the command that must change.
    """
    saved = checkpoint.optimizers.get(file)
    kind = optimizer_kind(choice, target.command, saved)
    keeps_groups = choice.rivals or choice.script.is_generic or (choice.is_custom and not target.layout)
    groups: tuple[tuple[Name, ...], ...] = (order,) if order else ()
    has_unnamed_groups = saved and keeps_groups and not saved.certainty.has_names and len(saved.names) == len(order)
    if saved and (saved.certainty is Certainty.UNCHECKED or has_unnamed_groups):
        groups = tuple(group.names for group in saved.groups)
    elif saved and set(order) <= set(saved.names) and keeps_groups:
        groups = tuple(tuple(filter(set(group.names).__contains__, order)) for group in saved.groups)
    elif choice.script.group_per_component:
        components = dict.fromkeys(name.component for name in order)
        groups = tuple(tuple(name for name in order if name.component == component) for component in components)
    settings = tuple(group_settings(choice.script, target.command, kind, index > 0) for index in range(len(groups)))
    return WantedOptimizer(file, scheduler_file, kind, groups, settings)


def optimizer_kind(choice: Choice, command: Command | None, saved: Optimizer | None) -> OptimizerKind:
    """Return the kind of optimizer that the flags choose. Where they may not tell, the saved kind counts."""
    flags, options = command.flags if command else {}, choice.script.options
    chosen = _KINDS.get((flags.get("optimizer") or "").lower()) if stock.OPTIMIZER in options else None
    if chosen and (choice.is_custom or chosen is OptimizerKind.PRODIGY):
        return chosen
    if "use_8bit_adam" in flags:
        return OptimizerKind.ADAMW_8BIT
    if "use_adafactor" in flags:
        return OptimizerKind.ADAFACTOR
    # A custom script may choose its optimizer without a flag.
    is_unstated = command is None or (
        choice.is_custom and (flags.get("optimizer") or "").lower() not in ("adam", "adamw")
    )
    return saved.kind if saved and is_unstated else OptimizerKind.ADAMW


def group_settings(script: Script, command: Command | None, kind: OptimizerKind, is_text_group: bool = False) -> State:
    """Return the settings that the script would give a parameter group.

    They must be complete, since a loaded group replaces the script's own. The learning rate is included only if a
    command tells it.
    """
    defaults: Mapping[str, float] = {**_ADAM_DEFAULTS, "momentum": 0.0, **script.defaults}

    def number(flag: str) -> float:
        value = command.number(flag, defaults[flag]) if command else defaults[flag]
        if value < 0 or (value >= 1 and "beta" in flag):
            raise CkptfixError(f"the training command's --{flag} is {value:g}, which no optimizer accepts")
        return value

    has_text_encoder_flags = is_text_group and "text_encoder_lr" in defaults
    settings: dict[str, object] = {
        "weight_decay": number("adam_weight_decay_text_encoder" if has_text_encoder_flags else "adam_weight_decay")
    }
    if command and (not script.is_generic or "learning_rate" in command.flags):
        rate = number("learning_rate")
        if "scale_lr" in command.flags:
            batch = number("train_batch_size") * command.number("gradient_accumulation_steps", 1)
            rate *= batch * (command.launch.processes or 1)
        has_text_encoder_rate = has_text_encoder_flags and kind is not OptimizerKind.PRODIGY
        settings["lr"] = (has_text_encoder_rate and number("text_encoder_lr")) or rate
    adam = {"betas": (number("adam_beta1"), number("adam_beta2")), "eps": number("adam_epsilon"), **settings}
    match kind:
        case OptimizerKind.PRODIGY:
            return adam | _prodigy(command)
        case OptimizerKind.ADAMW_8BIT:
            return adam | {"alpha": 0.0, "t_alpha": None, "t_beta3": None}
        case OptimizerKind.ADAFACTOR:
            return settings | _ADAFACTOR
        case OptimizerKind.SGD:
            return settings | {"weight_decay": 0.0, "momentum": number("momentum"), "dampening": 0, "nesterov": False}
        case _:
            return adam | {"amsgrad": False}


def _prodigy(command: Command | None) -> dict[str, object]:
    flags = command.flags if command else {}
    # The scripts declare these with `type=bool`, for which any text but the empty one is true.
    switches = {
        name: flags.get(f"prodigy_{name}") != "" for name in ("decouple", "use_bias_correction", "safeguard_warmup")
    }
    beta3 = command.number("prodigy_beta3", 0) if command and "prodigy_beta3" in flags else None
    estimate = {"d": 1e-6, "d0": 1e-6, "d_max": 1e-6, "d_numerator": 0.0, "d_coef": 1.0, "k": 0}
    return {"beta3": beta3, **estimate, **switches, "growth_rate": float("inf"), "fsdp_in_use": False, "slice_p": 1}


def precision(checkpoint: Checkpoint, target: Target) -> Precision:
    """Return the target's precision, or else the one that the checkpoint suggests."""
    return target.precision or _guessed_precision(checkpoint)[0]


def _guessed_precision(checkpoint: Checkpoint) -> tuple[Precision, str]:
    """Return the precision that the checkpoint suggests, and a sentence that states this assumption."""
    scaler = checkpoint.scalers.get(state.SCALER)
    is_spare = scaler == state.UNUSED_SCALER and not any(saved.state for saved in checkpoint.optimizers.values())
    if any(tensor.dtype == BFLOAT16 for tensor in checkpoint.tensors.values()):
        return Precision.BF16, "The run is bf16, as its weights are (else give --mixed-precision)."
    if is_spare:
        reason = f"; its {state.SCALER} is an unused spare"
    elif state.SCALER in checkpoint.listing:
        return Precision.FP16, f"The run is fp16, as there is a {state.SCALER} (else give --mixed-precision)."
    else:
        reason = f", as there is no {state.SCALER}"
    return Precision.NO, f"The run is not fp16{reason} (else give --mixed-precision fp16)."


def assumptions(checkpoint: Checkpoint, choice: Choice, target: Target, loads: str) -> Iterator[str]:
    """Yield a sentence for each assumption about the script and its precision.

    `loads` says how a script that ckptfix doesn't know is taken to load.
    """
    if choice.is_custom:
        yield f"It is resumed by {choice.script.file}, which loads {loads}."
        if target.command:
            unread = listed([*unread_of_adapter(checkpoint, choice, target), "optimizer", "other settings"], 6)
            lacks_alpha = lora_files.lacks_alpha(checkpoint) and target.lora_alpha is None
            but = ", apart from the alpha, which no file records (give --lora-alpha)" if lacks_alpha else ""
            yield f"Its {unread} are as before, which only `verify` and `run` can check{but}."
    elif target.command is None:
        fitting = choice.rivals or (choice.script, *(() if target.layout else choice.alike))
        siblings = ["a sibling"] if any(script.twins for script in fitting) else []
        scripts = listed([*(script.file for script in fitting), *siblings], conjunction="or")
        yield f"It is resumed by {scripts} with the original flags (to check yours, add -- COMMAND)."
    yield from precision_assumption(checkpoint, target)


def unread_of_adapter(checkpoint: Checkpoint, choice: Choice, target: Target) -> Iterator[str]:
    """Yield each setting of a LoRA that is not compared, since the script's source or the files don't tell it."""
    flags, saved = target.command.flags if target.command else {}, checkpoint.adapter
    if saved is None:
        yield "model"
        return
    names = target.script_text.names if target.script_text else {"alpha_pattern"}
    is_unsure = lora_adapters.may_build_otherwise(target)
    is_unsure |= len(saved.ranks) > 1 and not lora_adapters.has_one_rank_for_all(saved, target)
    if is_unsure or "rank" not in flags or len(frozenset[int]().union(*saved.ranks.values())) > 1:
        yield "rank"
    may_rescale = "alpha_pattern" in names or (stock.RSLORA in names and stock.RSLORA not in flags)
    if is_unsure or may_rescale or "lora_alpha" not in flags or not (saved.alphas or target.lora_alpha):
        yield "alpha"
    is_narrowed = lora_layers.is_narrowed(flag_values.of(target.command).nodes)
    if is_narrowed or not command_layers.are_known(checkpoint, choice, target):
        yield "adapted layers"
    elif not (target.base and target.base.shapes) and not command_layers.in_weights(checkpoint).in_base:
        yield "layers outside the saved blocks"


def precision_assumption(checkpoint: Checkpoint, target: Target) -> list[str]:
    """Return the sentence that states the guessed precision, or nothing if the target has a precision."""
    return [] if target.precision else [_guessed_precision(checkpoint)[1]]
