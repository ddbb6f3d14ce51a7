"""Tell from a script's source whether it chooses by itself which parameters are trained."""

import ast
from collections.abc import Iterator

from ckptfix.core.target import Command
from ckptfix.targets.scripts import flag_values
from ckptfix.targets.scripts.script_edits import name_of


def may_freeze(command: Command | None) -> bool:
    """Return whether the script may keep a parameter from being trained."""
    return bool(flag_values.of(command).calls(r"\w*freeze\w*")) or any(value != "True" for value in _settings(command))


def may_unfreeze(command: Command | None) -> bool:
    """Return whether the script may train a parameter that PEFT has frozen."""
    return any(value != "False" for value in _settings(command))


def bare_parameters(command: Command | None) -> dict[str, bool]:
    """Map each variable with a parameter outside any module, such as a temperature, to whether the script fills it."""
    flags = flag_values.of(command)
    assignments = [node for node in flags.nodes if isinstance(node, ast.Assign)]
    made = (
        node for node in assignments if isinstance(node.value, ast.Call) and name_of(node.value.func) == "Parameter"
    )
    names = [node.targets[0].id for node in made if isinstance(node.targets[0], ast.Name)]
    written = [*(call.func for call in flags.calls("copy_|fill_")), *(node.targets[0] for node in assignments)]
    filled = {ast.unparse(node).partition(".")[0] for node in written if isinstance(node, ast.Attribute)}
    return {name: name in filled for name in names}


def _settings(command: Command | None) -> Iterator[str]:
    """Yield the source of each value that the script gives to `requires_grad`."""
    for node in flag_values.of(command).nodes:
        match node:
            case ast.Assign([ast.Attribute(attr="requires_grad")], value):
                yield ast.unparse(value)
            case ast.Call(ast.Attribute(attr="requires_grad_"), arguments, keywords):
                yield next(map(ast.unparse, [*arguments, *(keyword.value for keyword in keywords)]), "True")
