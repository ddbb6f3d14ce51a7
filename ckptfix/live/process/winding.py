"""Recognise the steps by which a script winds its scheduler forward at a resume. They train nothing."""

import ast
from typing import Any

from ckptfix.live.process import describing, frames


def is_step_of(optimizer: Any) -> bool:
    """Return whether this step has no gradients, and comes from a loop that does nothing but call steps."""
    if any(parameter.grad is not None for parameter in describing.parameters([optimizer])):
        return False
    statement = next(filter(None, map(frames.statement_of, frames.of_script())), None)
    return bool(statement and statement.loops and all(map(_is_bare_step, statement.loops[-1].body)))


def _is_bare_step(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr="step" | "zero_grad"), [], [])):
            return True
    return False
