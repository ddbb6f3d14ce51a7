"""Tell whether the run that is training is one trial of several in this process. A stop would end them all."""

import ast
import re

from ckptfix.live.process import frames
from ckptfix.targets.scripts import prepared
from ckptfix.targets.scripts.script_edits import name_of

_BUILDERS = rf"{prepared.OPTIMIZER}|(make|build|get|create)_opt\w*"


def is_in_one() -> bool:
    """Return whether the script is inside a loop that builds an optimizer in each round, itself or in a function."""
    is_built_further_in = False
    for statement in filter(None, map(frames.statement_of, frames.of_script())):
        if statement.loops and (is_built_further_in or _builds_optimizer(statement.loops[0])):
            return True
        is_built_further_in |= _builds_optimizer(statement.scope)
    return False


def _builds_optimizer(code: ast.AST) -> bool:
    """Return whether this code always does so, and not just under a test, as at the start of a second stage."""
    match code:
        case ast.Call(function) if re.fullmatch(_BUILDERS, name_of(function) or ""):
            return True
    parts = (part for part in ast.iter_child_nodes(code) if not isinstance(part, ast.If | ast.FunctionDef))
    return any(map(_builds_optimizer, parts))
