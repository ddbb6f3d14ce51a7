"""Count the parameter groups of a script's one optimizer, where its source spells them out."""

import ast

from ckptfix.core.target import Command
from ckptfix.targets.scripts import flag_values, passed_on, prepared
from ckptfix.targets.scripts.script_edits import name_of

_CHOSEN_CLASS = r"(opt|optim|optimizer)_(cls|class)"  # diffusers' examples keep the class in such a variable.
_MAY_REGROUP = {"add_param_group", "create_loraplus_optimizer", "DummyOptim"}


def count(command: Command | None) -> int | None:
    """Return the number of groups if the optimizer gets a list of dicts that is written out, and otherwise None."""
    flags = flag_values.of(command)
    built = flags.calls(f"{prepared.OPTIMIZER}|{_CHOSEN_CLASS}")
    if len(built) != 1 or not built[0].args or any(name_of(node) in _MAY_REGROUP for node in flags.nodes):
        return None
    # With another maker in one branch, the variable has two values.
    assignments = [node for node in flags.nodes if isinstance(node, ast.Assign)]
    variables = [ast.unparse(node.targets[0]) for node in assignments if node.value is built[0]]
    values = [node.value for node in assignments if [ast.unparse(node.targets[0])] == variables]
    if [value for value in values if "prepare" not in ast.unparse(value).partition("(")[0]] != built:
        return None
    match passed_on.assigned_to(built[0].args[0], flags):
        case ast.List(groups) if groups and all(isinstance(group, ast.Dict) for group in groups):
            return len(groups)
    return None
