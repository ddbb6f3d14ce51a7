"""Find the script's loop that is asking a data loader for a batch, and whether its form is one that can go on."""

import ast
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from types import CodeType, FrameType, GeneratorType
from typing import Any

from torch.utils.data import DataLoader

from ckptfix.live.data import arithmetic, called, digests, loop_body
from ckptfix.live.data.loop_body import Body
from ckptfix.live.process import frames
from ckptfix.live.process.frames import Statement

EPOCH = "<epoch>"  # The variable of the loop over epochs has this name among the values.
LAST_EPOCH = "<last epoch>"  # The end of that loop's `range` has this one.
DRAWN = "<drawn>"  # This is in front of the names of the digests of what each epoch draws.
_PASSING_ON = ("tqdm", "track", "enumerate", "iter")  # These give each batch as it comes.
_UNKNOWN_FORM = "the script takes its batches in a way that ckptfix can't follow"


class UnknownLoopError(Exception):
    """The script's loop has a form in which the hook can't be sure of the position."""


@dataclass(frozen=True)
class EpochCount:
    value: int
    does_steer: bool  # More than logs depends on it, if only the run's length.
    is_from_zero: bool  # The loop is over a `range` or a `count` whose start is fixed.
    is_of_range: bool  # It is a `for` loop, which may end by its count.
    code: CodeType
    line: int  # The pass over the loader is at this line.
    step_lines: tuple[int, ...]  # At these it calls a `step` once an epoch, as of a scheduler.
    draws: Mapping[str, int]  # This has a digest of each variable that it draws at random before the pass.
    end: int | None  # This is where its `range` ends, if that can be told.
    ends_by: frozenset[str]  # The end of its `range` is computed from these variables.

    def misses_step(self, *, is_over: bool) -> bool:
        """Return whether a resume from a save made right now would leave out such a call, or make it twice."""
        if not is_over:
            return any(line < self.line for line in self.step_lines)
        frame = frames.running(self.code)
        return frame is not None and any(self.line <= frame.f_lineno < line for line in self.step_lines)


@dataclass(frozen=True)
class Loop:
    """A training loop, which is either `for batch in ...` or a loop with a call of `next` in it."""

    code: CodeType
    module: str
    site: str
    line: int  # It asks for its batch at this line.
    is_for: bool
    is_plain: bool  # It ends with the pass: no generator of the script's repeats the loader for it.
    counter: str | None  # `enumerate` sets this variable.
    indices: tuple[str, ...]  # These are the variables of the `for` loops around a `next`, the outermost first.
    body: Body
    epoch: EpochCount | None

    def finished_indices(self) -> list[str]:
        """Return the variables of the loops around `next` that the script has come out of, as of an accumulation."""
        frame = frames.running(self.code)
        statement = frame and frames.statement_of(frame)
        around = _for_variables(statement.loops) if statement else ()
        return [index for index in self.indices if index not in around]

    def untrained_index(self) -> str | None:
        """Return the variable of the loop around `next` whose round has begun, and has yet to ask for its batch."""
        frame = frames.running(self.code)
        open_indices = (index for index in reversed(self.indices) if index not in self.finished_indices())
        return next(open_indices, None) if frame and frame.f_lineno < self.line else None

    def values(self) -> dict[str, int] | None:
        """Return the loop's whole-number variables as they are now, or None if its function has returned."""
        if (frame := frames.running(self.code)) is None:
            return None
        body, counter = self.body, [self.counter] if self.counter else []
        names = [*counter, *self.indices, *body.counted, *body.deciding, *body.beside_counter]
        values = _integers(names, frames.variables(frame))
        if self.epoch and self.epoch.end is not None:
            values[LAST_EPOCH] = self.epoch.end
        if self.epoch:
            values |= {EPOCH: self.epoch.value} | {DRAWN + name: digest for name, digest in self.epoch.draws.items()}
        return values


def find(iterator_type: type) -> Loop:
    """Return the loop that is asking for a batch right now, or raise `UnknownLoopError`.

    `iterator_type` is the class of the iterators that data loaders give to the script.
    """
    stack = [(frame, frames.statement_of(frame)) for frame in frames.of_script()]
    requests: list[str] = []
    for depth, (frame, statement) in enumerate(stack):
        if statement is None:
            raise UnknownLoopError("the source of the script's loop can't be read")
        if "skip_first_batches" in frame.f_code.co_names:
            raise UnknownLoopError("the script may skip batches itself, with skip_first_batches")
        sources, is_counted = _sources(statement.node, statement.scope)
        names = frames.variables(frame)
        if not ((sources or depth) and all(_gives_batches(source, names, iterator_type) for source in sources)):
            break
        requests.append(f"{frame.f_code.co_name}: {_header(statement.node)}")
        is_for = isinstance(statement.node, ast.For)
        if frames.is_generator(frame):
            if is_counted or not _only_passes_on(statement.node):
                break
        elif is_for or statement.loops:
            is_plain = not any(frames.is_generator(inner) and found and found.loops for inner, found in stack[:depth])
            if (is_counted and not (is_for and _counter(statement.node))) or _may_run_out(stack[: depth + 1]):
                break
            epoch, epoch_depth = _epoch(stack if is_for else stack[:depth])
            # One function may both train and evaluate, so the call that the loop over epochs makes is a part too.
            requests += [_header(outer.node) for _, outer in stack[depth + 1 : epoch_depth + 1] if outer]
            counter = _counter(statement.node) if is_counted else None
            return _described(frame, statement, digests.of_text("\n".join(requests)), is_plain, counter, epoch)
    raise UnknownLoopError(_UNKNOWN_FORM)


def _described(
    frame: FrameType, statement: Statement, site: str, is_plain: bool, counter: str | None, epoch: EpochCount | None
) -> Loop:
    node = statement.node
    is_for = isinstance(node, ast.For)
    loop = node if isinstance(node, ast.For) else statement.loops[0]
    body = loop_body.read(loop, counter)
    in_functions = called.deciding(loop, frames.variables(frame)) - loop_body.changed_in(loop)
    body = replace(body, deciding=body.deciding | in_functions)
    return Loop(
        code=frame.f_code,
        module=str(frame.f_globals.get("__name__")),
        site=site,
        line=frame.f_lineno,
        is_for=is_for,
        is_plain=is_plain,
        counter=counter,
        indices=() if is_for else _for_variables(statement.loops),
        body=body if is_for else replace(body, counted=body.counted | loop_body.counted_attributes(statement.scope)),
        epoch=epoch,
    )


def _for_variables(around: Iterable[ast.stmt]) -> tuple[str, ...]:
    return tuple(ast.unparse(loop.target) for loop in around if isinstance(loop, ast.For))


@lru_cache(maxsize=64)
def _sources(node: ast.stmt, scope: ast.AST) -> tuple[tuple[ast.expr, ...], bool]:
    """Return the expressions that a statement takes its batches from, and whether `enumerate` counts them."""
    if isinstance(node, ast.For):
        source, wrappers = _unwrapped(node.iter)
        assigned = [
            part.value
            for part in ast.walk(scope)
            if isinstance(part, ast.Assign) and list(map(ast.unparse, part.targets)) == [ast.unparse(source)]
        ]
        if len(assigned) == 1 and "enumerate" in _unwrapped(assigned[0])[1]:  # As in `bar = tqdm(enumerate(loader))`.
            source, more = _unwrapped(assigned[0])
            wrappers += more
        return (source,), "enumerate" in wrappers
    found = []
    for part in ast.walk(node):
        match part:
            case ast.YieldFrom(source) | ast.Call(ast.Name("next"), [source, *_]):
                found.append(source)
    return tuple(found), False


def _unwrapped(node: ast.expr) -> tuple[ast.expr, list[str]]:
    """Return what is inside calls such as `tqdm` and `enumerate`, and the names of those calls."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [inner, *_]) if name in _PASSING_ON:
            source, wrappers = _unwrapped(inner)
            return source, [name, *wrappers]
    return node, []


def _gives_batches(node: ast.expr, names: dict[str, Any], iterator_type: type) -> bool:
    """Return whether an expression is a data loader, or Python code, which shows in the stack.

    Built-in iterators don't show there, and `islice`, `cycle` and `zip` each change what going on would mean.
    """
    if isinstance(node, ast.Call):
        function = frames.value_of(node.func, names)
        return inspect.isfunction(function) or function is DataLoader
    value = frames.value_of(node, names)
    while any(kind.__module__ == "tqdm.std" for kind in type(value).__mro__):
        value = value.iterable
    return isinstance(value, DataLoader | GeneratorType | iterator_type)


def _only_passes_on(node: ast.stmt) -> bool:
    """Return whether a generator's statement hands on every batch, and no count with it. It may log on the side."""
    parts = list(ast.walk(node))
    yields = [part for part in parts if isinstance(part, ast.Yield)]
    if not any(isinstance(part, ast.If | ast.AugAssign | ast.Continue | ast.Break) for part in parts):
        return True
    if not isinstance(node, ast.For) or any(isinstance(part, ast.Continue | ast.Break | ast.Return) for part in parts):
        return False
    return len(yields) == 1 and f"yield {ast.unparse(node.target)}" in map(ast.unparse, node.body)


def _may_run_out(stack: list[tuple[FrameType, Statement | None]]) -> bool:
    """Return whether the script calls `next` on one pass over the loader, and counts on its having every batch."""
    return not any(
        frames.is_generator(frame) or isinstance(statement.node, ast.For) or _catches_end(statement.scope)
        for frame, statement in stack
        if statement
    )


@lru_cache(maxsize=16)
def _catches_end(scope: ast.AST) -> bool:
    handlers = (node for node in ast.walk(scope) if isinstance(node, ast.ExceptHandler))
    return any(handler.type is None or "StopIteration" in ast.unparse(handler.type) for handler in handlers)


def _header(node: ast.stmt) -> str:
    """Return a statement as text, without a loop's body and progress bar, which may be edited between two starts."""
    if isinstance(node, ast.For):
        return f"for {ast.unparse(node.target)} in {ast.unparse(_unwrapped(node.iter)[0])}"
    return ast.unparse(node)


def _counter(node: ast.stmt) -> str | None:
    match node:
        case ast.For(target=ast.Tuple([ast.Name(name), _])):
            return name
    return None


def _epoch(stack: Iterable[tuple[FrameType, Statement | None]]) -> tuple[EpochCount | None, int]:
    """Return the count of the nearest loop around the pass, and the depth of its frame."""
    once_a_call: set[str] = set()  # The functions further in add to these attributes, outside their loops.
    for depth, (frame, statement) in enumerate(stack):
        for loop in reversed(statement.loops if statement else ()):
            names = _counts_of(loop, once_a_call)
            if values := _integers(sorted(names), frames.variables(frame)):
                name, value = next(iter(values.items()))
                line, does_steer = frame.f_lineno, name in loop_body.steering(loop) or loop_body.ends_by_count(loop)
                steps = loop_body.step_lines(loop, line)
                draws = {name: _digest(name, frame) for name in loop_body.drawn_before(loop, line)}
                end, ends_by = _end_of(loop, frame)
                is_from_zero, is_for = _is_from_zero(loop), isinstance(loop, ast.For)
                count = EpochCount(
                    value, does_steer, is_from_zero, is_for, frame.f_code, line, steps, draws, end, ends_by
                )
                return count, depth
        if statement and isinstance(statement.scope, ast.FunctionDef):
            once_a_call.update(name.rpartition(".")[2] for name in loop_body.counted_by(statement.scope))
    return None, 0


def _counts_of(loop: ast.For | ast.While, once_a_call: set[str]) -> frozenset[str]:
    """Return the variables that may count a loop's rounds."""
    if isinstance(loop, ast.For):
        return loop_body.variables_in([loop.target])
    tested = loop_body.variables_in([loop.test])
    return loop_body.counted_by(loop) or frozenset(name for name in tested if name.rpartition(".")[2] in once_a_call)


def _end_of(loop: ast.stmt, frame: FrameType) -> tuple[int | None, frozenset[str]]:
    """Return the end of a loop's `range` if it is plain arithmetic, and the variables that it is computed from."""
    match loop:
        case ast.For(iter=ast.Call(ast.Name("range" | "trange"), [end] | [_, end])):
            value = arithmetic.value_or_none(end, frames.variables(frame))
            return value if type(value) is int else None, frozenset(loop_body.variables_in([end]))
    return None, frozenset()


def _digest(name: str, frame: FrameType) -> int:
    value = frames.value_of(_expression(name), frames.variables(frame))
    return int(digests.of_text(value) if isinstance(value, str) else digests.of_batch(value), 16)


def _is_from_zero(loop: ast.stmt) -> bool:
    match loop:
        case ast.For(iter=ast.Call(ast.Name("range" | "trange"), [_] | [ast.Constant(), _])):
            return True
        case ast.For(iter=ast.Call(ast.Name("count") | ast.Attribute(attr="count"), [] | [ast.Constant()], [])):
            return True
    return False


def _integers(names: Iterable[str], variables: dict[str, Any]) -> dict[str, int]:
    values = {name: frames.value_of(_expression(name), variables) for name in names}
    return {name: value for name, value in values.items() if type(value) is int}


@lru_cache(maxsize=256)
def _expression(name: str) -> ast.expr:
    return ast.parse(name, mode="eval").body
