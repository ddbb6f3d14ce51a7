"""Compare the flags that build a PEFT adapter with the `adapter_config.json` that was saved."""

from collections.abc import Iterator
from dataclasses import dataclass

from ckptfix.core.checkpoint import State
from ckptfix.core.target import Resume
from ckptfix.models import decoders
from ckptfix.saves import peft_files
from ckptfix.targets import TypedTarget
from ckptfix.targets.scripts import passed_on
from ckptfix.targets.scripts.flag_values import Flag
from ckptfix.trainers.transformers import trainer_state as files

_LONGEST_KEPT = 19  # PEFT shortens a longer list of target modules.


@dataclass(frozen=True)
class Change:
    """A flag whose value differs from the saved adapter's config."""

    flag: str
    saved: object
    is_silent: bool

    @property
    def advice(self) -> str:
        """The flag as it should be. Scripts differ in how a switch is turned on or off."""
        if isinstance(self.saved, bool):
            return f"{self.flag} turned {'on' if self.saved else 'off'}"
        return f"{self.flag} {self.saved}"


def changes(resume: Resume) -> tuple[str, list[Change]]:
    """Return a config's file, and the flags that differ from it. Of several adapters, the flags must fit one."""
    checkpoint, text = resume.checkpoint, resume.target.script_text
    builds_from_config = text is not None and not text.names.isdisjoint({"PeftModel", "AutoPeftModelForCausalLM"})
    configs = {} if builds_from_config or resume.target.setup else checkpoint.adapter_configs
    configs = configs or dict([peft_files.config_of(checkpoint)])
    found = [
        (
            file,
            [*_of_usual_flags(resume, config)] or ([] if builds_from_config else [*_of_passed_flags(resume, config)]),
        )
        for file, config in configs.items()
    ]
    return min(found, key=lambda item: len(item[1]))


def _of_usual_flags(resume: Resume, config: State) -> Iterator[Change]:
    """Yield the flags with the usual names that differ from the config.

    The rank and alpha of a LoRA whose layers are all alike are left to `command-differs` and `alpha-differs`.
    """
    adapter, target = resume.checkpoint.adapter, resume.target
    if not (adapter and peft_files.is_uniform(adapter, config)) and config.get("peft_type") != "ADALORA":
        flags = {"lora_r": config.get("r"), "lora_alpha": config.get("lora_alpha", config.get("alpha"))}
        if files.stated(target, "rank") != "0":  # That is a launcher's.
            flags["rank"] = config.get("r")
        for flag, saved in flags.items():
            if files.differs(saved, files.stated(target, flag)):
                yield Change(flag, saved, flag == "lora_alpha")
    for flag in ("use_rslora", "use_dora"):
        if flag in config and files.stated_switch(target, flag) not in (None, bool(config[flag])):
            yield Change(flag, bool(config[flag]), True)


def _of_passed_flags(resume: Resume, config: State) -> Iterator[Change]:
    """Yield the flags, under any name, that the script passes on to its PEFT config and that differ from this one."""
    method = str(config.get("peft_type", "")).replace("_", "")
    is_lora = method == "LORA"
    # The hook compares a LoRA with the process itself.
    is_compared = isinstance(resume.target, TypedTarget) or (resume.target.setup and not is_lora)
    if not (is_compared and method.isalnum()):
        return
    passed = passed_on.keywords_of(f"(?i:{method})Config", resume.target.command)
    for key in ("r", "lora_alpha", "alpha", "use_rslora", "use_dora"):
        saved, given = str(config[key]).lower() if key in config else None, passed.get(key)
        if given and not _is_compared_elsewhere(resume, given) and files.differs(saved, given.value):
            yield Change(given.spelling, not config[key] if given.is_inverse else config[key], key != "r")
    layers, given = config.get("target_modules"), passed.get("target_modules")
    if is_lora and given and isinstance(layers, list) and _adapts_other_layers(resume, layers, given.value.split(",")):
        yield Change(given.spelling, (" " if given.is_list else ",").join(sorted(map(str, layers))), False)


def _is_compared_elsewhere(resume: Resume, flag: Flag) -> bool:
    """Return whether `command-differs` or `alpha-differs` already compares this flag.

    Those rules know the usual names, and their defaults in argparse. Outside the Trainer, they also know the flags that
    go straight to `LoraConfig`.
    """
    loader = resume.loader
    if loader.adapters and not loader.behavior.runs_loop and flag.spelling[2:] in loader.script.spellings.values():
        return True
    name, text = flag.name, resume.target.script_text
    has_known_default = name != "lora_r" and text is not None and name in text.defaults
    is_usual = name in ("rank", "lora_r", "lora_rank", "lora_alpha")
    return bool(resume.checkpoint.adapter) and is_usual and (flag.is_typed or has_known_default)


def _adapts_other_layers(resume: Resume, saved: list[object], given: list[str]) -> bool:
    """Return whether the given target modules select other layers than the saved ones.

    Two lists may name the same layers in different words, so the saved weights decide.
    """
    is_plain = all(name.replace(".", "_").isidentifier() for name in given)  # A pattern, or `all-linear`, is not.
    if not is_plain or len(given) > _LONGEST_KEPT or set(given) == set(map(str, saved)):
        return False
    keys = [weight.key for weight in resume.checkpoint.weights]
    layers = [key.partition(".lora_")[0] for key in keys if ".lora_" in key]
    matches = [{layer for layer in layers if layer.endswith(f".{name}")} for name in given]
    new = (name for name, found in zip(given, matches, strict=True) if not found and name not in saved)
    adapted = [weight.name for weight in resume.checkpoint.weights if weight.name and ".lora_" in weight.key]
    has_new = any(not decoders.is_of_other_models(name, adapted) for name in new)  # One list may serve several models.
    return has_new or bool(set(layers).difference(*matches))
