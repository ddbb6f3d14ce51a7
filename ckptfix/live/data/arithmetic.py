"""Work out a plain expression of a running script from its variables, without running any of its code."""

import ast
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ckptfix.live.process import frames

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mod: operator.mod,
    ast.FloorDiv: operator.floordiv,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class _UnknownError(Exception):
    """The value of an expression can't be told without running the script's code."""


def holds(test: ast.expr, names: dict[str, Any]) -> bool | None:
    """Return whether a test is true, or None if that is not known."""
    match test:
        case ast.BoolOp(kind, parts):
            found, deciding = {holds(part, names) for part in parts}, isinstance(kind, ast.Or)
            return deciding if deciding in found else None if None in found else not deciding
        case ast.UnaryOp(ast.Not(), inner):
            return None if (inner_holds := holds(inner, names)) is None else not inner_holds
    with suppress(_UnknownError, ArithmeticError, TypeError):
        return bool(_value(test, names))
    return None


def value_or_none(node: ast.expr, names: dict[str, Any]) -> Any:
    """Return the value of an expression, or None if that is not known."""
    with suppress(_UnknownError, ArithmeticError, TypeError):
        return _value(node, names)
    return None


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(constant):
            return constant
        case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]) if type(kind) in _OPERATORS:
            return _OPERATORS[type(kind)](_value(left, names), _value(right, names))
        case ast.Name() | ast.Attribute():
            value = frames.value_of(node, names)
            # `value_of` also gives None for an attribute that only the script's code can compute.
            is_stored = not isinstance(node, ast.Attribute) or ast.unparse(node.value) in ("args", "self.args")
            if type(value) in (bool, int, float, str) or (value is None and is_stored):
                return value
    raise _UnknownError
