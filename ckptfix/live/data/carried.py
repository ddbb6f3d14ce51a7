"""Find the variables that a script carries from one step to the next, trains with, and starts afresh at a resume."""

import ast
import math
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from ckptfix.live.data import after_save
from ckptfix.live.data.loops import Loop
from ckptfix.live.process import frames
from ckptfix.targets.scripts.script_edits import name_of

_PLAIN = (int, float, bool, str)
# The arguments of these decide the gradients, a scheduler's next rate, or the weights themselves.
_TRAINING_CALLS = ("backward", "step", "clip_grad_norm_", "clip_grad_value_", "copy_", "load_state_dict")
_GROWING_CALLS = ("append", "extend")
_STARTING_CALL = re.compile(r"(^|_)(zeros|ones|full|empty|init|initial|reset)(_|$)")  # As of an RNN's hidden state.
_MODEL = re.compile(r"model|net\b|transformer|param|optim|grad")
# A run that ends by one of these depends on its history. One that ends at a signal or a time limit doesn't.
_ENDING_BY_HISTORY = re.compile(
    r"best|patience|stopp|early|bad|improv|plateau|stal[el]|lowest|highest|val_|metric|score|\.(n|count)\b|next\("
)
_WATCHING = re.compile(r"log|print|monitor|track|stat|meter|histor|writer|norm|\.(append|extend|update)$")


class _Write(NamedTuple):
    name: str
    node: ast.AST
    value: ast.AST
    reads_itself: bool  # It adds to the variable, or appends to it.


class _Carried(NamedTuple):
    name: str
    first_value: object
    is_reset_each_epoch: bool


def lost(loop: Loop, *, is_over: bool) -> list[str]:
    """Return those that have left their first value by now. Whole numbers are left to `counters`."""
    if not (running := frames.now_in(loop.code)):
        return []
    frame, statement = running
    values = frames.variables(frame)
    return [
        each.name
        for each in _carried(statement.scope, loop.line)
        if not (is_over and each.is_reset_each_epoch) and _has_changed(values.get(each.name), each.first_value)
    ]


def switched(loop: Loop) -> list[str]:
    """Return the plain settings that the script trains with, sets only at certain steps or epochs, and has changed."""
    if not (running := frames.now_in(loop.code)):
        return []
    frame, statement = running
    values = frames.variables(frame)
    settings = _switched(statement.scope, loop.line).items()
    return [name for name, first in settings if type(values.get(name)) in _PLAIN and values[name] != first]


@lru_cache(maxsize=8)
def _switched(scope: ast.AST, line: int) -> dict[str, object]:
    """Return the first value of each variable that the loops around this line set only under a test such as `==`."""
    around, writes = loops_around(scope, line), list(_writes(scope))
    parts = set(ast.walk(around[0])) if around else set()
    tests = (node for node in parts if isinstance(node, ast.If) and _is_for_one_moment(node.test))
    now_and_then = {part for test in tests for statement in test.body for part in ast.walk(statement)}
    found: dict[str, object] = {}
    for name in sorted(_trained_with(around[0])) if around else ():
        own = [write for write in writes if write.name == name]
        inside = [write for write in own if write.node in parts]
        match [write.value for write in own if write.node not in parts]:
            case [ast.Constant(first)] if inside and all(write.node in now_and_then for write in inside):
                found[name] = first
    return found


def _is_for_one_moment(test: ast.expr) -> bool:
    return isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq | ast.In)


def loops_around(scope: ast.AST, line: int) -> list[ast.For | ast.While]:
    """Return the loops that hold this line, the outermost first."""
    loops = (node for node in ast.walk(scope) if isinstance(node, ast.For | ast.While))
    return [node for node in loops if node.lineno <= line <= (node.end_lineno or 0)]


def _has_changed(value: Any, first_value: object) -> bool:
    if value is None or type(value) is float:
        return value != first_value
    return bool(value) if type(value) is list else type(value) not in (int, bool)


@lru_cache(maxsize=8)
def _carried(scope: ast.AST, line: int) -> list[_Carried]:
    """Return the variables that a loop around this line reads before it writes, and that start afresh before it."""
    around, writes, found = loops_around(scope, line), list(_writes(scope)), []
    for name in sorted(_trained_with(around[0])) if around else ():
        for loop in around:
            parts = set(ast.walk(loop))
            inside = [write for write in writes if write.name == name and write.node in parts]
            outside = [write.value for write in writes if write.name == name and write.node not in parts]
            if inside and outside and all(map(_is_fresh, outside)) and _is_read_first(loop, inside):
                first_value = outside[-1].value if isinstance(outside[-1], ast.Constant) else None
                found.append(_Carried(name, first_value, loop is not around[0]))
                break
    return found


def _writes(scope: ast.AST) -> Iterator[_Write]:
    for node in ast.walk(scope):
        match node:
            case ast.Assign(targets, ast.Tuple(values)) if isinstance(targets[0], ast.Tuple):
                for target, value in zip(targets[0].elts, values, strict=False):
                    yield from (_Write(name, node, value, False) for name in _stored(target))
            case ast.Assign(targets, value):
                yield from (_Write(name, node, value, False) for target in targets for name in _stored(target))
            case ast.For(target, value):
                yield from (_Write(name, node, value, False) for name in _stored(target))
            case ast.AugAssign(ast.Name(name), _, value):
                yield _Write(name, node, value, True)
            case ast.Call(ast.Attribute(ast.Name(name), method), [value]) if method in _GROWING_CALLS:
                yield _Write(name, node, value, True)


def _trained_with(loop: ast.AST) -> set[str]:
    return {name for source in sources_of_training(loop) for name in _read(source)}


def sources_of_training(loop: ast.AST, also: Collection[ast.AST] = ()) -> set[ast.AST]:
    """Return the expressions whose values decide the gradients, a step, a learning rate, a draw, or those `also`."""
    nodes, writes = list(ast.walk(loop)), list(_writes(loop))
    given = {source for node in nodes for source in given_to_training(node)} | _gradient_filters(loop)
    given |= {*also, *_tests_around(loop, {*filter(_changes_rate, nodes), *also})}
    tests = _tests_around(loop, set(filter(_changes_course, nodes)))
    # Most of those tests are on a loop's counter, and what the loop runs over doesn't steer by that.
    uncounted = [write for write in writes if not isinstance(write.node, ast.For)]
    exits = _tests_around(loop, set(filter(_ends_training, nodes)))
    for test in exits | {node.test for node in nodes if isinstance(node, ast.While)}:
        if any(_ENDING_BY_HISTORY.search(ast.unparse(origin)) for origin in _with_origins({test}, uncounted, loop)):
            tests.add(test)
    return _with_origins(given, writes, loop) | _with_origins(tests, uncounted, loop)


def _ends_training(node: ast.AST) -> bool:
    """Return whether this statement leaves a loop, or tells all ranks to."""
    match node:
        case ast.Expr(ast.Call(function)):
            return name_of(function) in ("set_trigger", "exit", "quit")
    return isinstance(node, ast.Break | ast.Return | ast.Raise)


def origins_outside(skipped: ast.AST | None, sources: Collection[ast.AST], scope: ast.AST) -> set[ast.AST]:
    """Return these expressions, and those that their variables are computed from outside the `skipped` statement."""
    inside = set(ast.walk(skipped)) if skipped else set()
    writes = [write for write in _writes(scope) if write.node not in inside]
    return _with_origins(set(sources), writes, scope)


def _with_origins(sources: set[ast.AST], writes: list[_Write], loop: ast.AST) -> set[ast.AST]:
    """Return these expressions, and all that decide the values of their variables."""
    found, new = set[ast.AST](), sources
    while new:
        found |= new
        names = {name for source in new for name in _read(source)}
        used = [write for write in writes if write.name in names]
        new = ({write.value for write in used} | _tests_around(loop, {write.node for write in used})) - found
    return found


def _gradient_filters(loop: ast.AST) -> set[ast.AST]:
    """Return the calls that are given a model between the backward pass and the step, other than to log."""
    calls = [(node, name_of(node.func) or "") for node in ast.walk(loop) if isinstance(node, ast.Call)]
    first = min((call.lineno for call, name in calls if name == "backward"), default=math.inf)
    last = min((call.lineno for call, name in calls if name == "step" and call.lineno > first), default=0)
    between = (call for call, _ in calls if first < call.lineno < last and not _WATCHING.search(ast.unparse(call.func)))
    return {call for call in between if any(_MODEL.search(ast.unparse(argument)) for argument in call.args)}


def _changes_course(node: ast.AST) -> bool:
    """Return whether this statement leaves a batch out, takes or drops a step, or may draw random numbers."""
    match node:
        case ast.Continue() | ast.Expr(ast.Call(ast.Attribute(attr="zero_grad" | "step" | "backward"))):
            return True
    return isinstance(node, ast.Expr | ast.Assign | ast.With) and after_save.may_draw(ast.unparse(node))


def _tests_around(loop: ast.AST, statements: set[ast.AST]) -> set[ast.AST]:
    """Return the tests that decide whether one of these statements runs."""
    branches = (node for node in ast.walk(loop) if isinstance(node, ast.If))
    return {branch.test for branch in branches if not statements.isdisjoint((*branch.body, *branch.orelse))}


def given_to_training(node: ast.AST) -> Iterator[ast.AST]:
    """Yield what this call or assignment gives to a backward pass, a step, a learning rate or the weights."""
    match node:
        case ast.Call(ast.Attribute(attr=name) | ast.Name(name), arguments, keywords) if name in _TRAINING_CALLS:
            yield from (*arguments, *(keyword.value for keyword in keywords))
        case ast.Assign(value=rate) | ast.AugAssign(value=rate) if sets_rate(node):
            yield rate


def sets_rate(node: ast.AST) -> bool:
    """Return whether this assigns a parameter group's learning rate."""
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AugAssign) else []
    return any(isinstance(target, ast.Subscript) and ast.unparse(target.slice) == "'lr'" for target in targets)


def _changes_rate(node: ast.AST) -> bool:
    """Return whether this sets a learning rate, or is a loop that sets that of each parameter group."""
    return sets_rate(node) or (isinstance(node, ast.For) and all(map(sets_rate, node.body)))


def _is_read_first(loop: ast.AST, writes: list[_Write]) -> bool:
    first = min(writes, key=lambda write: _start(write.node))
    reads = (node for node in ast.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    is_read_before = any(node.id == first.name and _start(node) < _start(first.node) for node in reads)
    return first.reads_itself or is_read_before or first.name in _read(first.value)


def _start(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _is_fresh(value: ast.AST) -> bool:
    """Return whether an expression gives a first value, which owes nothing to a checkpoint."""
    match value:
        case ast.List(items) | ast.Tuple(items):
            return all(map(_is_fresh, items))
        case ast.Call(ast.Attribute(inner, "to" | "cuda")):
            return _is_fresh(inner)
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            return bool(_STARTING_CALL.search(name))
    return isinstance(value, ast.Constant)


def _stored(target: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(target) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _read(value: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
