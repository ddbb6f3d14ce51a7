"""Find the flag that decides whether a script compiles or wraps the model that it then loads a checkpoint into."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from ckptfix.core.target import Command
from ckptfix.targets.scripts import before_load, flag_values
from ckptfix.targets.scripts.flag_values import Flag, Flags
from ckptfix.targets.scripts.script_edits import name_of

# Each wrapper puts a prefix in front of the model's keys.
_WRAPPERS = {"_orig_mod.": r"torch\.compile", "module.": r"(\w+\.)*((Distributed)?DataParallel|DDP)"}


def switches(command: Command | None) -> Iterator[tuple[str, Flag]]:
    """Yield each prefix that one flag alone decides on. `is_on` says whether the loaded model's keys now have it."""
    flags = flag_values.of(command)
    texts = [node.value for node in flags.nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    if any(re.match(r"[\^.]?(_orig_mod|module)\b", text) for text in texts):
        return  # The script may rename the keys itself.
    for prefix, wrapper in _WRAPPERS.items():
        calls = [call for call in flags.calls(r"\w+") if re.fullmatch(wrapper, ast.unparse(call.func))]
        scopes = (node for node in flags.nodes if isinstance(node, ast.Module | ast.FunctionDef))
        for block in (scope.body for scope in scopes) if len(calls) == 1 else ():
            for at, statement in enumerate(block):
                variable, flag = _wrapped_by(statement, calls[0], flags)
                if flag and _is_loaded_in(block[at + 1 :], variable, command):
                    yield prefix, flag


def _wrapped_by(statement: ast.stmt, wrap: ast.Call, flags: Flags) -> tuple[str, Flag | None]:
    """Return the variable and the flag of a statement such as `if args.compile: model = torch.compile(model)`."""
    variable = ast.unparse(wrap.args[0]) if wrap.args else ""
    match statement:
        case ast.If(test, body, []):
            assigned = [(line.targets[0], line.value) for line in body if isinstance(line, ast.Assign)]
        case ast.Assign([target], ast.IfExp(test, value, other)) if ast.unparse(other) == variable:
            assigned = [(target, value)]
        case _:
            return variable, None
    if not any(value is wrap and ast.unparse(target) == variable for target, value in assigned):
        return variable, None
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not) and (flag := flags.read_by(test.operand)):
        return variable, replace(flag, is_on=not flag.is_on)
    return variable, flags.read_by(test)


def _is_loaded_in(block: list[ast.stmt], variable: str, command: Command | None) -> bool:
    """Return whether these statements load the checkpoint's keys, as they are, into this variable's model."""
    flags = flag_values.of(command)
    later = {node for statement in block for node in ast.walk(statement)}
    if flags.calls("load_state"):
        has_hook = flags.calls("register_(save|load)_state_pre_hook") or before_load.shares_accelerator(command)
        preparing = [call for call in flags.calls("prepare(_model)?") if variable in map(ast.unparse, call.args)]
        return not has_hook and bool(preparing) and later.issuperset(preparing)
    loads = [call for call in flags.calls("load_state_dict") if ast.unparse(call.func).startswith(f"{variable}.")]
    is_direct = all(
        ast.unparse(call.func) == f"{variable}.load_state_dict"
        and call.args
        and isinstance(call.args[0], ast.Subscript)
        and name_of(call.args[0].value)
        for call in loads
    )
    return bool(loads) and is_direct and later.issuperset(loads)
