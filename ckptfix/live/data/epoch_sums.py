"""Find a sum over an epoch's batches by which a script picks its best checkpoint.

If the epoch went on in its middle, that sum would lack the first batches. Its low mean would pass for the best.
"""

import ast
import re
from collections.abc import Collection, Iterator
from typing import TypeGuard

from ckptfix.live.data import carried, loop_body
from ckptfix.live.data.loops import Loop
from ckptfix.live.process import frames
from ckptfix.targets.scripts.script_edits import name_of

_KEEPING = re.compile(r"save\w*|deepcopy|state_dict")


def deciding_best(loop: Loop) -> str | None:
    """Return the variable of such a sum if it is at zero, and the script doesn't divide it by a count of its own."""
    if not (loop.is_for and (running := frames.now_in(loop.code))):
        return None
    frame, statement = running
    over_batches, names = carried.loops_around(statement.scope, loop.line)[-1], frames.variables(frame)
    sums = {ast.unparse(node.target) for node in ast.walk(over_batches) if isinstance(node, ast.AugAssign)}
    results = [node for node in ast.walk(statement.scope) if isinstance(node, ast.Return)]
    deciding = [*_tests_for_best(statement.scope), *(results if _does_caller_compare(loop) else ())]
    sources = carried.origins_outside(over_batches, deciding, statement.scope)
    divisors = (node.right for source in sources for node in ast.walk(source) if _is_division(node))
    if not sums.isdisjoint(loop_body.variables_in(divisors)):
        return None
    empty = (name for name in sums & loop_body.variables_in(sources) if type(names.get(name)) in (int, float))
    return min((name for name in empty if names[name] == 0), default=None)


def _does_caller_compare(loop: Loop) -> bool:
    """Return whether the loop's function was called for a result that decides which checkpoint is the best."""
    callers = frames.of_script(frames.running(loop.code))[1:2]
    statement = frames.statement_of(callers[0]) if callers else None
    if statement is None or not isinstance(statement.node, ast.Assign):
        return False
    tests = list(_tests_for_best(statement.scope))
    return statement.node.value in carried.origins_outside(None, tests, statement.scope)


def _tests_for_best(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the tests such as `loss < best` under which a function saves or keeps its weights."""
    for branch in (node for node in ast.walk(scope) if isinstance(node, ast.If)):
        test = ast.unparse(branch.test)
        if re.search("[<>]", test) and re.search("(?i)best|min|lowest", test) and _keeps_weights(branch.body):
            yield branch.test


def _keeps_weights(statements: Collection[ast.stmt]) -> bool:
    calls = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(_KEEPING.fullmatch(name_of(call.func) or "") for call in calls)


def _is_division(node: ast.AST) -> TypeGuard[ast.BinOp]:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)
