"""Read what a script is about to do between this save and its next batch. A resume from the save leaves that out."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from ckptfix.live.data import arithmetic, liveness, loop_body
from ckptfix.live.data.loops import Loop
from ckptfix.live.process import frames

_EVALUATING = re.compile(
    r"(?i)\b(?!eval\()\w*(valid|eval|sampl|preview|generate)\w*\(|no_grad\(\):\s+for \w+ in \w*(val|test)"
)
_UPDATING = re.compile(
    r"(?i)\b[\w.]*(sched|\bema|_ema)[\w.]*\.(step|update\w*)\(|\b\w*(update_ema|ema_update)\w*\("
    r"|\['(lr|weight_decay|momentum|betas)'\] [*/]?= |\.update_parameters\(|\.(lerp|clamp|copy|mul|add|sub|div)_\("
    r"|^\w*(ds|data)\w*\.\w+ = "
)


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
        for owner, rest in liveness.rests(statement.scope, statement.node) if statement else ():
            code += _to_run(rest, names)
            if not isinstance(owner, ast.For | ast.While):
                continue
            is_over_batches = frame.f_code is loop.code and (owner.lineno == loop.line or not loop.is_for)
            in_step = list(code) if is_over_batches else in_step
            if not (is_over_batches and is_over and loop.is_for and loop.is_plain):
                return _judged(code)
    return _judged(in_step)


def ends_epoch(loop: Loop) -> bool:
    """Return whether the script is about to leave its pass because it has had as many batches as an epoch may have."""
    frame = frames.running(loop.code)
    statement = frame and frames.statement_of(frame)
    if not (frame and statement and loop.is_for and any(around.lineno == loop.line for around in statement.loops)):
        return False
    names = frames.variables(frame)
    for owner, rest in liveness.rests(statement.scope, statement.node):
        for branch in (part for part in rest if isinstance(part, ast.If)):
            if isinstance(branch.body[-1], ast.Break | ast.Return) and _is_cap_reached(branch.test, loop, names):
                return True
        if isinstance(owner, ast.For) and owner.lineno == loop.line:
            break
    return False


def _is_cap_reached(test: ast.expr, loop: Loop, names: dict[str, Any]) -> bool:
    """Return whether a test holds that recurs in each epoch. One for the end of the run fails in a longer run."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
        return any(_is_cap_reached(part, loop, names) for part in test.values)
    recurs = loop.counter in loop_body.variables_in([test]) or " % " in ast.unparse(test)
    return recurs and arithmetic.holds(test, names) is True


def may_draw(code: str) -> bool:
    """Return whether this source validates, or draws random numbers."""
    return bool(_EVALUATING.search(code) or loop_body.DRAWING.search(code))


def _judged(code: Sequence[_Statement]) -> Ahead:
    draws = any(step.uses_loader or may_draw(step.text) for step in code)
    updates = (line.strip() for step in code for line in step.text.splitlines() if _UPDATING.search(line))
    return Ahead(draws, next(updates, "").partition("(")[0].partition(" ")[0])


def _to_run(block: Sequence[ast.stmt], names: dict[str, Any]) -> Iterator[_Statement]:
    """Yield the statements that may run, less the branches that these variables rule out."""
    for part in block:
        if isinstance(part, ast.If):
            holds = arithmetic.holds(part.test, names)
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
