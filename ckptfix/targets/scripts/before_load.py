"""Find what a script does before `load_state`, where its source and the command's flags leave no doubt."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ckptfix.core.target import Command
from ckptfix.targets.scripts import flag_values
from ckptfix.targets.scripts.flag_values import Flag, Flags
from ckptfix.targets.scripts.script_edits import name_of

_REGISTER = "register_for_checkpointing"


@dataclass(frozen=True)
class Registered:
    """The number of objects that a script gives to `register_for_checkpointing` before it loads."""

    least: int  # At least this many objects are registered.
    left_out_by: str | None  # If `least` is exact, this is a flag that keeps further objects from being registered.


def registered(command: Command | None) -> Registered:
    """Return how many objects the script is certain to register before it loads a checkpoint."""
    flags = flag_values.of(command)
    skipped: dict[ast.AST, str] = {}
    certain = executed(flags, skipped)
    calls = flags.calls(_REGISTER)
    objects = [item for call in calls if call in certain for item in call.args]
    least = sum(not isinstance(item, ast.Starred) for item in objects)
    is_exact = least == len(objects) and all(call in certain or call in skipped for call in calls)
    return Registered(least, next((skipped[call] for call in calls if call in skipped), None) if is_exact else None)


def executed(flags: Flags, skipped: dict[ast.AST, str]) -> set[ast.AST]:
    """Return the nodes that run before the load. Add to `skipped` what a flag keeps from running."""
    statements = _certain_statements(_block_that_loads(flags), flags, skipped)
    return {node for statement in statements for node in ast.walk(statement)}


def adds_adapter(command: Command | None) -> bool:
    """Return whether the script gives accelerate a model that it has wrapped with PEFT, and leaves the load to it."""
    flags = flag_values.of(command)
    if flags.calls(r"register_(save|load)_state_pre_hook|(merge_and_)?unload|get_base_model"):
        return False
    prepared = {name_of(argument) for call in flags.calls("prepare") for argument in call.args}
    for statement in _certain_statements(_block_that_loads(flags), flags, {}):
        match statement:
            case ast.Assign([ast.Name(model)], ast.Call(wrap)) if name_of(wrap) == "get_peft_model":
                return model in prepared and not any(call.keywords for call in flags.calls("load_state"))
    return False


def shares_accelerator(command: Command | None) -> bool:
    """Return whether other code may have the script's accelerator, and so give it hooks."""
    flags = flag_values.of(command)
    owners = {ast.unparse(call.func).rpartition(".")[0] for call in flags.calls("load_state")}
    given = (
        ast.unparse(argument).rpartition("=")[2]
        for call in flags.calls(".*")
        for argument in (*call.args, *call.keywords)
    )
    return len(flags.calls("Accelerator")) != 1 or not owners.isdisjoint(given)


def adapter_switch(command: Command | None) -> Flag | None:
    """Return the flag that alone decides whether the script adds an adapter. `is_on` says whether it now does."""
    flags = flag_values.of(command)
    # Any call with such a name may add an adapter, and so may a trainer that is given a config.
    related = {*flags.calls(r"(?i)\w*(peft|lora|adapter)\w*(?<!config)")}
    related |= {call for call in flags.calls("from_pretrained") if "Peft" in ast.unparse(call.func)}
    adding = flags.calls("get_peft_model|add_adapter")
    if not adding or any(isinstance(node, ast.keyword) and node.arg == "peft_config" for node in flags.nodes):
        return None
    scopes = (node for node in flags.nodes if isinstance(node, ast.Module | ast.FunctionDef))
    for branch in (line for scope in scopes for line in scope.body if isinstance(line, ast.If)):
        skipped: dict[ast.AST, str] = {}
        taken = {node for statement in _statements_of_branch(branch, flags, skipped) for node in ast.walk(statement)}
        flag = next(filter(None, map(flags.read_by, ast.walk(branch.test))), None)
        if flag and (related <= skipped.keys() or taken.issuperset(adding)):
            return replace(flag, is_on=taken.issuperset(adding))
    return None


def may_add_groups(command: Command | None) -> bool:
    """Return whether the script may call `add_param_group` during training, and not only while it sets up."""
    flags = flag_values.of(command)
    skipped: dict[ast.AST, str] = {}
    certain = executed(flags, skipped)
    return any(call not in certain and call not in skipped for call in flags.calls("add_param_group"))


def _block_that_loads(flags: Flags) -> Sequence[ast.stmt]:
    """Return the body of the innermost function that has every call of `load_state`, or that of the script."""
    loads = set(flags.calls("load_state"))
    scopes = [node for node in flags.nodes if isinstance(node, ast.Module | ast.FunctionDef)]
    return next((scope.body for scope in reversed(scopes) if loads and loads <= set(ast.walk(scope))), ())


def _certain_statements(block: Sequence[ast.stmt], flags: Flags, skipped: dict[ast.AST, str]) -> Iterator[ast.stmt]:
    """Yield the simple statements that run before the load. Add to `skipped` what a flag keeps from running."""
    for statement in block:
        does_load = _calls_load_state(statement)
        if isinstance(statement, ast.If) and does_load:
            if _calls_load_state(*statement.body) != _calls_load_state(*statement.orelse):
                yield from _certain_statements(
                    statement.body if _calls_load_state(*statement.body) else statement.orelse, flags, skipped
                )
        elif isinstance(statement, ast.If):
            yield from _statements_of_branch(statement, flags, skipped)
        elif isinstance(statement, ast.With):
            yield from _certain_statements(statement.body, flags, skipped)
        elif isinstance(statement, ast.Expr | ast.Assign) and not isinstance(statement.value, ast.IfExp | ast.BoolOp):
            yield statement
        if does_load:
            return


def _statements_of_branch(branch: ast.If, flags: Flags, skipped: dict[ast.AST, str]) -> Iterator[ast.stmt]:
    """Yield the statements of the side of an `if` that a flag selects, and add the other side to `skipped`."""
    test, if_on, if_off = branch.test, branch.body, branch.orelse
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, if_on, if_off = test.operand, if_off, if_on
    if flag := flags.read_by(test):
        taken, other = (if_on, if_off) if flag.is_on else (if_off, if_on)
        skipped.update((node, flag.spelling) for statement in other for node in ast.walk(statement))
        yield from _certain_statements(taken, flags, skipped)


def _calls_load_state(*statements: ast.stmt) -> bool:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return any(isinstance(node, ast.Call) and name_of(node.func) == "load_state" for node in nodes)
