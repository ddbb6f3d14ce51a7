"""Tell from a script's source that it only writes a subfolder of its checkpoints, as for a merged model."""

import ast
import re

from ckptfix.core.target import Command
from ckptfix.targets.scripts import flag_values

_WRITING = r"save\w*|makedirs|mkdir|print|info|upload_folder"


def only_writes(command: Command | None, subfolder: str) -> bool:
    """Return whether the script has no load hook, and names this subfolder only to save into it.

    The name may also be that of a part of the base model, as in `subfolder="unet"`.
    """
    flags = flag_values.of(command)
    resumed = {ast.unparse(call.args[0]) for call in flags.calls("load_state") if call.args}
    if not resumed or flags.calls("register_load_state_pre_hook"):
        return False
    in_writes = {part for call in flags.calls(_WRITING) for part in ast.walk(call)}
    of_base = {
        keyword.value
        for call in flags.calls("from_pretrained|load_config")
        for keyword in call.keywords
        if keyword.arg == "subfolder" and resumed.isdisjoint(map(ast.unparse, call.args))
    }
    names = [node for node in flags.nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    used_otherwise = {name.id for name in names if name not in in_writes}
    for node in flags.nodes:
        match node:
            case ast.Assign([ast.Name(variable)], value) if variable not in used_otherwise:
                in_writes.update(ast.walk(value))
    texts = (node for node in flags.nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    mentions = {node for node in texts if re.search(rf"(^|/){re.escape(subfolder)}(/|$)", str(node.value))} - of_base
    return bool(mentions) and mentions <= in_writes
