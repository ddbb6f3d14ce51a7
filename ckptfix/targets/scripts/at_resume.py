"""Find which of a script's calls are sure to run when it resumes, and the folder that it resumes from."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile

from ckptfix.targets.scripts import before_load
from ckptfix.targets.scripts.branches import Branches
from ckptfix.targets.scripts.flag_values import Flag, Flags
from ckptfix.targets.scripts.script_edits import name_of

_MAIN_PROCESS_TESTS = ("is_main_process", "is_local_main_process", "is_world_process_zero", "should_save")


def bare_path(path: ast.expr) -> str:
    """Return the source of an expression, without a `str` or `Path` around it."""
    match path:
        case ast.Call(ast.Name("str" | "Path"), [inner]):
            return bare_path(inner)
    return ast.unparse(path)


def resuming_calls(flags: Flags) -> list[tuple[ast.Call, ast.expr]]:
    """Return each call that resumes, `load_state` or else the Trainer's `train`, with the folder that it is given."""
    if loads := flags.calls("load_state"):
        return [(call, call.args[0]) for call in loads] if all(len(call.args) == 1 for call in loads) else []
    given = ((call, keyword) for call in flags.calls("train") for keyword in call.keywords)
    return [(call, keyword.value) for call, keyword in given if keyword.arg == "resume_from_checkpoint"]


def run_with_load(flags: Flags, calls: Iterable[ast.Call]) -> tuple[str, list[ast.Call]]:
    """Return the variable with the folder to resume from, and the calls that always run while it has that value."""
    match resuming_calls(flags):
        case [(load, folder)]:
            variable = bare_path(folder)
        case _:
            return "", []
    branches = Branches(flags.nodes, [load])
    stores = [n for n in flags.nodes if isinstance(getattr(n, "ctx", None), ast.Store) and ast.unparse(n) == variable]
    is_set = (variable, f"{variable} is not None")
    certain = []
    for call in calls:
        first, last = sorted((call.lineno, load.lineno))
        is_reassigned = any(first <= getattr(store, "lineno", 0) <= last for store in stores)
        ways = branches.ways_to(call)
        is_always_run = any(all(holds(test, flags) or ast.unparse(test) in is_set for test in way) for way in ways)
        is_same_variable = flags.read_by(folder) or branches.function_of(call) is branches.function_of(load)
        if is_always_run and is_same_variable and not is_reassigned:
            certain.append(call)
    return variable, certain


def run_in_hooks(flags: Flags, calls: Collection[ast.Call]) -> Iterator[tuple[str, list[ast.Call]]]:
    """For each load hook that is always registered, yield its folder's parameter and the calls that it always makes."""
    registered = set(flags.calls("register_load_state_pre_hook")) & set(before_load.executed(flags, {}))
    names = {name_of(hook) for call in registered for hook in call.args}
    for hook in (node for node in flags.nodes if isinstance(node, ast.FunctionDef) and node.name in names):
        plain = takewhile(lambda statement: isinstance(statement, ast.Expr | ast.Assign), hook.body)
        reached = {part for statement in plain for part in ast.walk(statement)}
        if len(hook.args.args) == 2 and not any(isinstance(part, ast.IfExp | ast.BoolOp) for part in reached):
            yield hook.args.args[1].arg, [call for call in calls if call in reached]


def holds(test: ast.expr, flags: Flags) -> bool:
    """Return whether a condition is known to be true in the main process of a resumed run."""
    if flag := flag_behind(test, flags):
        return flag.is_on
    if re.fullmatch(r"\w+\.global_step( > 0| != 0)?", ast.unparse(test)):  # A Trainer's callback asks so.
        return True
    return name_of(test) in (*_MAIN_PROCESS_TESTS, "resume_from_checkpoint") or "__name__" in ast.unparse(test)


def flag_behind(test: ast.expr, flags: Flags) -> Flag | None:
    """Return the flag that decides a test: the flag itself, or the one under which a variable is not None."""
    match test:
        case ast.Compare(left, [ast.IsNot()], [ast.Constant(None)]) if not flags.read_by(left):
            variable = ast.unparse(left)
        case ast.Name() | ast.Attribute() if not flags.read_by(test):
            variable = ast.unparse(test)
        case _:
            return flags.read_by(test)
    assignments = [
        node for node in flags.nodes if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == variable
    ]
    match [node for node in assignments if ast.unparse(node.value) != "None"]:
        case [ast.Assign(value=ast.IfExp(condition, ast.Call(), ast.Constant(None)))]:
            return flags.read_by(condition)
        case [ast.Assign(value=ast.Call()) as built]:
            guards = [node.test for node in flags.nodes if isinstance(node, ast.If) and built in node.body]
            return flags.read_by(guards[0]) if guards else None
    return None
