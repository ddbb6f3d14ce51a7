"""The four diffusers scripts that train a LoRA on a UNet, and which of them will load a checkpoint."""

from dataclasses import dataclass, replace

from ckptfix.target import Script, Target

SD, SDXL = "SD", "SDXL"
UNET_MODULES = ("to_q", "to_k", "to_v", "to_out.0")
CLIP_MODULES = ("k_proj", "v_proj", "q_proj", "out_proj")

_DEFAULTS = {"rank": 4, "learning_rate": 1e-4, "adam_weight_decay": 1e-2, "train_batch_size": 16}
SCRIPTS = (
    Script(
        "dreambooth-lora",
        "train_dreambooth_lora.py",
        SD,
        frozenset({"train_text_encoder"}),
        _DEFAULTS | {"learning_rate": 5e-4, "train_batch_size": 4},
    ),
    Script("text-to-image-lora", "train_text_to_image_lora.py", SD, frozenset(), _DEFAULTS),
    Script(
        "dreambooth-lora-sdxl",
        "train_dreambooth_lora_sdxl.py",
        SDXL,
        frozenset({"train_text_encoder", "use_dora", "optimizer"}),
        _DEFAULTS
        | {"adam_weight_decay": 1e-4, "train_batch_size": 4}
        | {"text_encoder_lr": 5e-6, "adam_weight_decay_text_encoder": 1e-3},
        group_per_component=True,
    ),
    Script(
        "text-to-image-lora-sdxl",
        "train_text_to_image_lora_sdxl.py",
        SDXL,
        frozenset({"train_text_encoder"}),
        _DEFAULTS,
    ),
)
_EVERY_OPTION = frozenset({"train_text_encoder", "use_dora", "optimizer"})


@dataclass(frozen=True)
class Clues:
    """What a folder tells of the script that wrote it."""

    family: str
    options: frozenset[str]  # Those that the run must have used.
    has_stock_adapter: bool
    components: int
    groups: int | None
    predates_peft: bool


@dataclass(frozen=True)
class Choice:
    script: Script
    alike: tuple[Script, ...] = ()  # These fit too, and load the same files the same way.
    rivals: tuple[Script, ...] = ()
    is_custom: bool = False


def choose(clues: Clues, target: Target) -> Choice:
    command = target.command
    named = next((script for script in SCRIPTS if command and script.file == command.script), None)
    stated = next((script for script in SCRIPTS if script.layout == target.layout), None)
    family = [script for script in SCRIPTS if script.family == clues.family]
    stated = stated or (named if named in family else None)  # Files are never rearranged to suit the wrong model.
    fitting = [stated] if stated else [script for script in family if _fits(script, clues)]
    script, *others = fitting or family[:1]
    rivals = tuple(other for other in others if _groups(other, clues) != _groups(script, clues))
    if not fitting:
        script = replace(script, group_per_component=(clues.groups or 1) > 1)
    if (command and not named) or not fitting:
        file = command.script if command else "the script that wrote it"
        return Choice(
            replace(script, file=file, options=_EVERY_OPTION), rivals=rivals and (script, *rivals), is_custom=True
        )
    return Choice(script, () if rivals else tuple(others), rivals and (script, *rivals))


def fits_any(clues: Clues) -> bool:
    return any(script.family == clues.family and _fits(script, clues) for script in SCRIPTS)


def _groups(script: Script, clues: Clues) -> int:
    return clues.components if script.group_per_component else 1


def _fits(script: Script, clues: Clues) -> bool:
    # DreamBooth SDXL had a single group up to 0.23.1, as its text-to-image sibling still has.
    has_groups = clues.groups in (None, _groups(script, clues)) or (clues.groups == 1 and clues.predates_peft)
    return clues.has_stock_adapter and clues.options <= script.options and has_groups
