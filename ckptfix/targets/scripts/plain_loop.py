"""Tell from a script's source whether it saves and loads by its own code, and with no library's trainer."""

import ast
import re

from ckptfix.core.target import Command
from ckptfix.targets.scripts import flag_values, prepared
from ckptfix.targets.scripts.flag_values import Flags
from ckptfix.targets.scripts.script_edits import name_of

_OF_TRAINERS = r"save_state|load_state|\w*Trainer|\w*TrainingArguments"
_FOLDER_TO_RESUME = re.compile(r"(?i)resum|ckpt|checkpoint")


def saves_by_hand(command: Command | None) -> bool:
    """Return whether the script has its own loop, which saves by hand."""
    flags = flag_values.of(command)
    if flags.calls(_OF_TRAINERS) or not flags.calls("backward"):
        return False
    # An accelerator may be handed to another module, which calls `save_state`.
    saves_weights = flags.calls("save_pretrained|save_lora_weights|save_file") and not flags.calls("Accelerator")
    return bool(saves_weights or optimizer_calls(flags, is_saving=True))


def optimizer_calls(flags: Flags, *, is_saving: bool) -> list[ast.Call]:
    """Return the calls that take an optimizer's state dict if `is_saving`, and otherwise those that load one."""
    if flags.calls(_OF_TRAINERS):
        return []
    calls = flags.calls("state_dict" if is_saving else "load_state_dict")
    built = flags.calls(prepared.OPTIMIZER)
    names = {name_of(node.targets[0]) for node in flags.nodes if isinstance(node, ast.Assign) and node.value in built}
    owners = ((call, name_of(call.func.value) or "") for call in calls if isinstance(call.func, ast.Attribute))
    return [call for call, owner in owners if "opt" in owner or owner in names]


def loads_its_state(command: Command | None) -> bool:
    """Return whether a `torch.load` in the script is of its checkpoint, and not only of data or a base model."""
    flags = flag_values.of(command)
    loads = [call for call in flags.calls("load") if ast.unparse(call.func) == "torch.load"]
    restored = {part for call in optimizer_calls(flags, is_saving=False) for part in ast.walk(call)}
    assignments = (node for node in flags.nodes if isinstance(node, ast.Assign) and node.value in loads)
    is_restored = any(name_of(node.targets[0]) in set(map(name_of, restored)) - {None} for node in assignments)
    return is_restored or any(call in restored or _FOLDER_TO_RESUME.search(ast.unparse(call)) for call in loads)


def entries_that_differ(command: Command | None) -> set[str]:
    """Return the keys that the script saves beside several state dicts, with other expressions such as `epoch + 1`."""
    values: dict[str, set[str]] = {}
    for node in flag_values.of(command).nodes:
        if isinstance(node, ast.Dict) and "state_dict" in map(name_of, ast.walk(node)):
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant):
                    values.setdefault(str(key.value), set()).add(ast.unparse(value))
    return {key for key, expressions in values.items() if len(expressions) > 1}


def configs_loaded(command: Command | None) -> set[str]:
    """Return the config files at the top of a save that the script may read with `from_pretrained`."""
    flags = flag_values.of(command)
    if not flags.nodes:
        return {"config.json", "adapter_config.json"}
    calls = (call for call in flags.calls("from_pretrained") if any(map(_may_be_save, call.args)))
    return {"adapter_config.json" if "Peft" in ast.unparse(call.func) else "config.json" for call in calls}


def _may_be_save(path: ast.expr) -> bool:
    return isinstance(path, ast.Name) or bool(_FOLDER_TO_RESUME.search(ast.unparse(path)))
