"""What the diffusers LoRA scripts build from their flags: the adapter and the optimizer."""

from collections.abc import Mapping

from ckptfix.checkpoint import OptimizerKind, State
from ckptfix.target import Command, Script, WantedAdapter

_ADAM_DEFAULTS = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}


def adapter(script: Script, command: Command, modules: tuple[str, ...]) -> WantedAdapter:
    rank = int(command.number("rank", script.defaults["rank"]))
    alpha = command.number("lora_alpha", rank)  # None of the scripts has this flag, but edited copies do.
    return WantedAdapter(rank, alpha, "use_dora" in command.flags and "use_dora" in script.options, modules)


def optimizer_kind(script: Script, command: Command) -> OptimizerKind:
    chosen = (command.flags.get("optimizer") or "").lower() if "optimizer" in script.options else ""
    if chosen == "prodigy":
        return OptimizerKind.PRODIGY
    return OptimizerKind.ADAMW_8BIT if "use_8bit_adam" in command.flags else OptimizerKind.ADAMW


def group_settings(script: Script, command: Command | None, kind: OptimizerKind, is_text_group: bool) -> State:
    """All that a group needs, since a loaded group replaces the script's own. Only a command tells the rate."""
    defaults: Mapping[str, float] = {**_ADAM_DEFAULTS, **script.defaults}

    def number(flag: str) -> float:
        return command.number(flag, defaults[flag]) if command else defaults[flag]

    has_own_flags = is_text_group and "text_encoder_lr" in defaults
    settings: dict[str, object] = {
        "betas": (number("adam_beta1"), number("adam_beta2")),
        "eps": number("adam_epsilon"),
        "weight_decay": number("adam_weight_decay_text_encoder" if has_own_flags else "adam_weight_decay"),
    }
    if command:
        rate = number("learning_rate")
        if "scale_lr" in command.flags:
            batch = number("train_batch_size") * command.number("gradient_accumulation_steps", 1)
            rate *= batch * (command.launch.processes or 1)
        has_own_rate = has_own_flags and kind is not OptimizerKind.PRODIGY
        settings["lr"] = (has_own_rate and number("text_encoder_lr")) or rate
    match kind:
        case OptimizerKind.PRODIGY:
            return settings | _prodigy(command)
        case OptimizerKind.ADAMW_8BIT:
            return settings | {"alpha": 0.0, "t_alpha": None, "t_beta3": None}
        case _:
            return settings | {"amsgrad": False}


def _prodigy(command: Command | None) -> dict[str, object]:
    flags = command.flags if command else {}
    # The scripts declare these with `type=bool`, for which any text but the empty one is true.
    switches = {
        name: flags.get(f"prodigy_{name}") != "" for name in ("decouple", "use_bias_correction", "safeguard_warmup")
    }
    beta3 = command.number("prodigy_beta3", 0) if command and "prodigy_beta3" in flags else None
    estimate = {"d": 1e-6, "d0": 1e-6, "d_max": 1e-6, "d_numerator": 0.0, "d_coef": 1.0, "k": 0}
    return {"beta3": beta3, **estimate, **switches, "growth_rate": float("inf"), "fsdp_in_use": False, "slice_p": 1}
