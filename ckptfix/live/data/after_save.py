"""Read what a script is about to do between this save and its next batch. A resume from the save leaves that out."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from ckptfix.live.data import frames, loop_body
from ckptfix.live.data.loops import Loop

_EVALUATING = re.compile(
    r"(?i)\b(?!eval\()\w*(valid|eval|sampl|preview|generate)\w*\(|no_grad\(\):\s+for \w+ in \w*(val|test)"
)
_UPDATING = re.compile(
    r"(?i)\b[\w.]*(sched|\bema|_ema)[\w.]*\.(step|update\w*)\(|\b\w*(update_ema|ema_update)\w*\("
    r"|\['(lr|weight_decay|momentum|betas)'\] [*/]?= |\.update_parameters\(|\.lerp_\("
)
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


class _Statement(NamedTuple):
    text: str
    uses_loader: bool


@dataclass(frozen=True)
class Ahead:
    """What the source shows of the rest of this step, and of this epoch if it is over."""

    may_draw: bool = False  # It validates, or draws random numbers.
    update: str = ""  # This code changes an optimizer's setting, or an average of the weights.


def read(loop: Loop, *, is_over: bool) -> Ahead:
    """Return what lies ahead of the call that is saving right now. Nothing does if that is not inside a loop."""
    code: list[_Statement] = []
    in_step: list[_Statement] = []
    for frame in frames.of_script():
        statement, names = frames.statement_of(frame), frames.variables(frame)
        for owner, rest in _rests(statement.scope, statement.node) if statement else ():
            code += _to_run(rest, names)
            if not isinstance(owner, ast.For | ast.While):
                continue
            is_over_batches = frame.f_code is loop.code and (owner.lineno == loop.line or not loop.is_for)
            in_step = list(code) if is_over_batches else in_step
            if not (is_over_batches and is_over and loop.is_for and loop.is_plain):
                return _judged(code)
    return _judged(in_step)


def _judged(code: Sequence[_Statement]) -> Ahead:
    may_draw = any(
        step.uses_loader or _EVALUATING.search(step.text) or loop_body.DRAWING.search(step.text) for step in code
    )
    updates = (line.strip() for step in code for line in step.text.splitlines() if _UPDATING.search(line))
    return Ahead(may_draw, next(updates, "").partition("(")[0].partition(" ")[0])


def _rests(owner: ast.AST, node: ast.stmt) -> Iterator[tuple[ast.AST, Sequence[ast.stmt]]]:
    """For each block around a statement, the innermost first, yield its owner and the statements that follow in it."""
    for block in (getattr(owner, name, ()) for name in ("body", "orelse", "finalbody")):
        for index, part in enumerate(block):
            if part.lineno <= node.lineno <= (part.end_lineno or 0) and node in ast.walk(part):
                yield from () if part is node else _rests(part, node)
                yield owner, block[index + 1 :]


def _to_run(block: Sequence[ast.stmt], names: dict[str, Any]) -> Iterator[_Statement]:
    """Yield the statements that may run, less the branches that these variables rule out."""
    for part in block:
        if isinstance(part, ast.If):
            holds = _holds(part.test, names)
            leaves = isinstance(part.body[-1], ast.Break | ast.Return | ast.Raise)  # A longer run doesn't take that.
            yield from () if holds is False or leaves else _to_run(part.body, names)
            yield from () if holds else _to_run(part.orelse, names)
        else:
            yield _Statement(ast.unparse(part), _uses_loader(part, names))
            for stored in (node for node in ast.walk(part) if isinstance(getattr(node, "ctx", None), ast.Store)):
                names[ast.unparse(stored).partition(".")[0]] = object()  # Its value is no longer known.


def _uses_loader(part: ast.stmt, names: dict[str, Any]) -> bool:
    """Return whether a statement may begin a pass over a data loader. Each pass draws a seed, shuffled or not."""
    used: list[ast.expr] = []
    for node in ast.walk(part):
        if isinstance(node, ast.For | ast.comprehension):
            used.append(node.iter)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) != "len":
            used += [node.func, *node.args, *(keyword.value for keyword in node.keywords)]
    values = [frames.value_of(node, names) for node in used]
    for function in [value for value in values if type(value) is FunctionType]:
        values += [function.__globals__.get(name) for name in function.__code__.co_names]
        values += [names.get(name) for name in function.__code__.co_freevars]
    return any(DataLoader in type(value).__mro__ or _is_prepared_loader(value) for value in values)


def _is_prepared_loader(value: object) -> bool:
    return type(value).__module__ == "accelerate.data_loader"


def _holds(test: ast.expr, names: dict[str, Any]) -> bool | None:
    """Return whether a test is true, or None if that is not known."""
    match test:
        case ast.BoolOp(kind, parts):
            found, deciding = {_holds(part, names) for part in parts}, isinstance(kind, ast.Or)
            return deciding if deciding in found else None if None in found else not deciding
        case ast.UnaryOp(ast.Not(), inner):
            return None if (holds := _holds(inner, names)) is None else not holds
    with suppress(_UnknownError, ArithmeticError, TypeError):
        return bool(_value(test, names))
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
