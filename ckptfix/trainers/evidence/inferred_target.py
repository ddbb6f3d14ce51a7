"""Add to the user's target what the script's source, the hook's record and the tracker's logs tell."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ckptfix import targets
from ckptfix.core.checkpoint import Certainty
from ckptfix.core.target import Base, Command, Launch, Precision, Resume, Target
from ckptfix.formats import jsonfile, values
from ckptfix.saves import peft_files, siblings
from ckptfix.saves.tracker_logs import Start
from ckptfix.store import record
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.targets.scripts import model_class, passed_on, script_text

# Other defaults, such as an output folder's, say nothing of what is built.
_DEFAULTED = re.compile(r"rank|lora_alpha|optimizer|learning_rate|text_encoder_lr|adam_\w+|lr_(scheduler|warmup_steps)")


def with_script(target: Target, folder: Path) -> Target:
    """Add the defaults in the script's source to its command, and name the transformer if anything tells its class."""
    command = target.command
    text = script_text.read(command) if command else None
    if command and text and not target.setup:
        has_config = any(flag in ("config", "config_file", "config_path", "cfg") for flag in command.flags)
        defaults = {flag: value for flag, value in text.defaults.items() if _DEFAULTED.fullmatch(flag)}
        if "lora_rank" in text.defaults:  # In such a script, `rank` is the process's rank.
            defaults["rank"] = text.defaults["lora_rank"]
        numbers = {flag: value for flag, value in defaults.items() if _is_usable(flag, value) and not has_config}
        flags = {flag: value for flag, value in {**numbers, **command.flags}.items() if flag not in text.fixed}
        command = replace(command, flags=flags)
    saved = record.read(folder)
    claims = (
        [target.base.transformer] if target.base and target.base.transformer else [],
        [model.kind for model in saved.setup.models if model_class.TRANSFORMER.fullmatch(model.kind)] if saved else [],
        [built] if command and text and (built := model_class.of(command, text)) else [],
    )
    transformer = next((classes[0] for classes in claims if len(set(classes)) == 1), None)
    if text and transformer and not model_class.is_from_diffusers(transformer, text):
        # A copy of a class keeps its name, and needn't keep its order.
        transformer = f"{text.modules[transformer]}.{transformer}"
    return replace(target, command=command, script_text=text, transformer=transformer)


def _is_usable(flag: str, value: str) -> bool:
    """Return whether a flag's default can be taken at face value.

    Scripts use a default of 0 or -1 for a rank or an alpha that they work out later.
    """
    if flag in ("optimizer", "lr_scheduler"):
        return True
    number = _number(value)
    return number is not None and (number > 0 or (number == 0 and flag not in ("rank", "lora_alpha")))


def _number(text: str | None) -> float | None:
    try:
        return values.number(float(text or ""))
    except ValueError:
        return None


def with_start(target: Target, start: Start) -> Target:
    """Add the alpha that the run was trained with. Without a command, add its base and precision too."""
    passed = passed_on.keywords_of(passed_on.LORA, target.command).get("lora_alpha")
    alpha = _number(start.flags.get(passed.name if passed else "lora_alpha"))
    if target.lora_alpha is None and alpha and 0 < alpha < 1e18 and _has_plain_scale(target, start):
        target = replace(target, lora_alpha=alpha)
    if target.command:
        return target
    if target.precision is None and start.flags.get("mixed_precision") == Precision.FP16.value:
        target = replace(target, precision=Precision.FP16)
    if target.base is None and (base := _local_base(start)):
        target = replace(target, base=base, transformer=target.transformer or base.transformer)
    return target


def alpha_of_lost_config(resume: Resume) -> float | None:
    """Return the alpha in the PEFT config of the save before, if this save has lost its own and nothing else tells."""
    checkpoint, adapter = resume.checkpoint, resume.checkpoint.adapter
    if adapter is None or adapter.alphas or resume.target.lora_alpha or peft_files.CONFIG in checkpoint.listing:
        return None
    previous = siblings.previous(checkpoint, even_if_repaired=True)
    config = jsonfile.read_or_empty(previous.path / peft_files.CONFIG) if previous else {}
    if not (previous and config and siblings.is_of_same_run(previous, checkpoint)):
        return None
    is_plain = peft_files.is_uniform(adapter, config) and not config.get("use_rslora")
    is_of_this_adapter = all(list(ranks) == [config.get("r")] for ranks in adapter.ranks.values())
    return values.number(config.get("lora_alpha")) if is_plain and is_of_this_adapter else None


def _has_plain_scale(target: Target, start: Start) -> bool:
    """Return whether nothing suggests that the LoRA's scale is other than the logged alpha over the rank."""
    text, settings = target.script_text, {"use_rslora", "alpha_pattern"}
    is_in_source = text and ("lora_alpha" in text.fixed or settings & (text.names - text.flags))
    is_live = target.setup and any(model.lora.get(key) for model in target.setup.models for key in settings)
    return not (is_in_source or is_live or any("rslora" in flag or flag in settings for flag in start.flags))


def logged_base(start: Start) -> str | None:
    """Return the base as it can be named from here. A relative path was relative to where the run was started."""
    location = start.flags.get("pretrained_model_name_or_path")
    output = Path(start.flags.get("output_dir") or "").parts
    run = start.file.parents[3]
    if location and output and run.parts[-len(output) :] == output and len(run.parts) > len(output):
        beside = run.parents[len(output) - 1] / location
        if beside.is_dir() and beside.resolve() != Path(location).resolve():
            return str(beside)
    return location


def _local_base(start: Start) -> Base | None:
    """Return the logged base model if it is a local folder, and otherwise None.

    A Hub id is left out, because the network is used only for an id that the user typed.
    """
    location = logged_base(start)
    if not (location and Path(location).is_dir()):
        return None
    options = targets.TargetOptions(base=location, base_variant=start.flags.get("variant"))
    return targets.resolve(options).base


def logged_targets(target: Target, start: Start) -> Iterator[Target]:
    """Yield a target for each stock script that logs under this tracker's name."""
    base = (start.flags.get("pretrained_model_name_or_path") or "").lower()
    for script in stock.ALL:
        # People copy a script for other models with the same layer names, and keep the tracker's name.
        if script.transformer and not (target.transformer or re.split(r"[^a-z]", script.family.lower())[0] in base):
            continue
        for file in (file for file in script.files if start.tracker in stock.trackers(file)):
            yield replace(target, command=Command(file, start.flags, Launch(), (file,), 0))


def confirms(logged: Resume, alone: Resume) -> bool:
    """Return whether the files are what the logged stock script writes.

    An edited copy of the script logs under the same tracker name. `logged` is the folder as read for that script, and
    `alone` is the folder as read without it.
    """
    chosen, script = logged.loader.choice, logged.target.command and logged.target.command.script
    has_its_order = all(saved.certainty is not Certainty.UNKNOWN for saved in logged.checkpoint.optimizers.values())
    has_another_order = not alone.loader.script.is_generic and any(
        saved.certainty is Certainty.UNCHECKED for saved in alone.checkpoint.optimizers.values()
    )
    is_stock = script in chosen.script.files and not (chosen.is_custom or chosen.is_unusual)
    fits = script in {
        file
        for other in (alone.loader.script, *alone.loader.choice.alike, *alone.loader.choice.rivals)
        for file in other.files
    }
    has_objects = bool(alone.checkpoint.custom_objects)
    return (
        is_stock
        and (fits or alone.loader.script.is_generic)
        and has_its_order
        and not (has_another_order or has_objects)
    )
