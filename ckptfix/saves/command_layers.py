"""Find the layers that a command's LoRA would adapt, and those that the saved one has."""

from collections.abc import Collection

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.target import Choice, Target
from ckptfix.models.lora import leaks, peft_keys
from ckptfix.models.lora.targeting import ANY_START, Layers
from ckptfix.saves import lora_adapters
from ckptfix.targets.scripts import flag_values, passed_on
from ckptfix.targets.scripts.flag_values import Flag


def chosen(choice: Choice, target: Target) -> tuple[Flag | None, Collection[str]]:
    """Return the flag that chooses the layers, if any, and the `target_modules`, if they are known."""
    flag: Flag | None
    if choice.is_custom and "target_modules" in flag_values.changed_in_place(flag_values.of(target.command).nodes):
        return None, ()
    if flag := passed_on.keywords_of(passed_on.LORA, target.command).get("target_modules"):
        if flag.value.startswith(ANY_START):  # Any other pattern depends on what the model is wrapped in.
            return flag, (flag.value,)
        targets = tuple(word.strip() for word in flag.value.split(","))
    elif of_script := lora_adapters.layers_of_command(choice, target):
        flag, targets = Flag(f"--{of_script.flag}", "", True, True) if of_script.flag else None, of_script.default
    else:
        return None, ()
    return flag, targets if all(name.replace(".", "_").isidentifier() for name in targets) else ()


def are_known(checkpoint: Checkpoint, choice: Choice, target: Target) -> bool:
    """Return whether the source of a script of the user's own shows the layers of the one adapter that it resumes."""
    has_one = checkpoint.adapter is not None and len(checkpoint.adapter.ranks) == 1
    return has_one and not lora_adapters.may_load_config(target) and bool(chosen(choice, target)[1])


def in_weights(checkpoint: Checkpoint) -> Layers:
    """Return the adapted layers in a whole model's weights, with the other layers that PEFT has wrapped."""
    keys = [leaks.stripped(weight.key) for weight in checkpoint.weights]
    adapted = list(dict.fromkeys(key.partition(".lora_")[0] for key in keys if ".lora_" in key))
    start, prefix, _ = adapted[0].partition(peft_keys.PREFIX) if adapted else ("", "", "")
    matrices = (key for key, weight in zip(keys, checkpoint.weights, strict=True) if len(weight.tensor.shape) > 1)
    plain = [key.removesuffix(".weight") for key in matrices if prefix and key.startswith(start + prefix)]
    others = [layer for layer in plain if ".lora_" not in layer and not layer.endswith(".base_layer")]
    is_whole = any(".base_layer." in key for key in keys) and len(others) > 1
    return Layers(adapted, None, [*adapted, *others] if is_whole else ())
