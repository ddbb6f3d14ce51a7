"""Find the plain values that reach a script's training from its earlier steps, such as an augmentation's strength.

The source tells which values can reach the training. It doesn't matter how the script changes them: one that has left
its first value by a save has not been restored if the resume has that value again, or another than the next step had.
"""

import ast
import inspect
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from ckptfix.live.data import carried, digests, generators, liveness, loop_body
from ckptfix.live.data.loops import Loop
from ckptfix.live.process import frames

_PLAIN = (bool, int, float, str, np.number, np.bool_)
_CALLED_BY_LIBRARIES = {"__call__", "forward", "__getitem__", "__iter__"}
_ROUNDS = 4  # The search follows this many calls from one of the user's functions to the next.
_LONGEST_LIST = 64


class Input(NamedTuple):
    digest: str
    is_steady: bool  # At a save, it is expected to have the value that the next step begins with.


def of(loop: Loop, *, is_over: bool = False) -> dict[str, Input]:
    """Return those values by their expressions. `is_over` says that the script is between two epochs."""
    return dict(_searched(loop, is_over=is_over).inputs(_changed_at_each_step(loop), is_over=is_over))


def advanced(loop: Loop) -> dict[str, Any]:
    """Return what the functions behind the training give to `next`, by its expression."""
    return dict(_searched(loop, is_over=False).advanced())


def _searched(loop: Loop, *, is_over: bool) -> "_Search":
    search = _Search()
    for frame, statement in _loop_frames(loop):
        line = loop.line if frame.f_code is loop.code else frame.f_lineno
        search.add_loop(frame, statement.scope, line, is_over=is_over)
    for _ in range(_ROUNDS):
        search.follow_calls()
    return search


def first_of_changed(first: Mapping[str, Input], now: Mapping[str, Input]) -> dict[str, str]:
    """Return the digest of the first value of each input that has another now."""
    return {path: first[path].digest for path in first.keys() & now.keys() if first[path].digest != now[path].digest}


def _changed_at_each_step(loop: Loop) -> frozenset[str]:
    running = frames.now_in(loop.code)
    around = carried.loops_around(running[1].scope, loop.line) if running else []
    return loop_body.changed_in(around[-1 if loop.is_for else 0]) if around else frozenset()


def _loop_frames(loop: Loop) -> Iterator[tuple[FrameType, frames.Statement]]:
    """Yield the frame of the training loop, and the script's frames that have called it from a loop of their own."""
    frame = frames.running(loop.code)  # There is none if the script saves after its function for an epoch.
    for each in frames.of_script(frame):
        if (statement := frames.statement_of(each)) and (each is frame or statement.loops):
            yield each, statement


class _Search:
    """The values that the training reads, and the objects in which it reads more."""

    def __init__(self) -> None:
        self._variables: dict[str, Any] = {}
        self._of_loops: set[str] = set()  # These variables are the loops' own, and not those of a called function.
        self._objects: dict[int, tuple[str, Any]] = {}
        self._read: set[str] = set()  # These are names of attributes, as are the next two.
        self._assigned: set[str] = set()
        self._counted: set[str] = set()
        self._advanced: set[str] = set()  # The called functions give these to `next`.
        self._followed: set[CodeType] = set()

    def add_loop(self, frame: FrameType, scope: ast.AST, line: int, *, is_over: bool) -> None:
        names, around = frames.variables(frame), carried.loops_around(scope, line)
        calls = (node for loop in around[:1] for node in ast.walk(loop) if isinstance(node, ast.Call))
        training = tuple(call for call in calls if _trains(frames.value_of(call.func, names)))
        expressions = _inputs_of_loop(scope, line, training, is_over)
        self._of_loops.update(expressions.keys() - _made_when_needed(scope))
        self._add(expressions, names, frame.f_code)

    def follow_calls(self) -> None:
        """Add what is read by the user's functions that have been found, and by the methods that are called."""
        for function in [function for _, value in self._objects.values() for function in self._functions_of(value)]:
            if function.__code__ not in self._followed and (source := frames.definition_of(function.__code__)):
                self._followed.add(function.__code__)
                calls = (node for node in ast.walk(source) if isinstance(node, ast.Call) and node.args)
                asked = (ast.unparse(call.args[0]) for call in calls if ast.unparse(call.func) == "next")
                self._advanced.update(path.rpartition(".")[2] for path in asked)
                own = dict.fromkeys(function.__code__.co_varnames)
                names = function.__globals__ | own | dict(generators.closure_of(function))
                self._add(_inputs_of_function(source), names, function.__code__)

    def _functions_of(self, value: Any) -> Iterator[FunctionType]:
        classes = (kind for kind in type(value).__mro__ if generators.is_own(str(kind.__module__)))
        called = self._read | _CALLED_BY_LIBRARIES
        methods = (method for kind in classes for name, method in vars(kind).items() if name in called)
        for each in (value, *methods):
            function = each.fget if type(each) is property else each
            function = inspect.unwrap(function) if type(function) is FunctionType else None
            if type(function) is FunctionType and generators.is_own(str(function.__module__)):
                yield function

    def _add(self, expressions: Mapping[str, ast.expr], names: dict[str, Any], code: CodeType) -> None:
        assigned, counted = _assignments_in(frames.source_of(code))
        self._assigned |= assigned
        self._counted |= counted
        for path, node in expressions.items():
            value = frames.value_of(node, names)
            if isinstance(node, ast.Attribute):
                self._read.add(node.attr)
            elif value is not None or path in self._of_loops:
                self._variables.setdefault(path, value)
            if id(value) not in self._objects and not _is_plain(value):
                self._objects = {id(part): (name, part) for name, part in generators.parts(path, value)} | self._objects

    def inputs(self, in_step: Collection[str], *, is_over: bool) -> Iterator[tuple[str, Input]]:
        for path, value in self._variables.items():
            if _is_plain(value) or path in self._of_loops:
                is_by_epoch = path in self._of_loops and path not in in_step
                yield path, Input(_digest(value), is_by_epoch or not self._is_count(path, value))
        for path, owner in self._objects.values():
            module = str(type(owner).__module__)
            is_of_library = callable(owner) and not generators.is_own(module)  # Its source is not read.
            for name, value in generators.attributes(owner).items() if not module.startswith("accelerate.") else ():
                if name in self._assigned and (is_of_library or name in self._read) and _is_plain(value):
                    # A method that is called at the top of an epoch may reset it, as a meter's does.
                    is_steady = not self._is_count(name, value) and (is_of_library or not is_over)
                    yield f"{path}.{name}", Input(_digest(value), is_steady)

    def advanced(self) -> Iterator[tuple[str, Any]]:
        yield from ((path, value) for path, value in self._variables.items() if path in self._advanced)
        for path, owner in self._objects.values():
            if generators.is_own(str(type(owner).__module__)) and not hasattr(type(owner), "load_state_dict"):
                attributes = generators.attributes(owner)
                yield from ((f"{path}.{name}", attributes[name]) for name in sorted(self._advanced & attributes.keys()))

    def _is_count(self, name: str, value: Any) -> bool:
        """Return whether this is a count or a switch, which may come round to its first value by itself."""
        return isinstance(value, int) and name in self._counted


@lru_cache(maxsize=16)
def _inputs_of_loop(scope: ast.AST, line: int, training: tuple[ast.Call, ...], is_over: bool) -> dict[str, ast.expr]:
    """Return what the loops around this line train with, or load into the model at their end, from earlier rounds."""
    if not (around := carried.loops_around(scope, line)):
        return {}
    at_end = (node for statement in liveness.following(scope, around[0]) for node in ast.walk(statement))
    loaded = (source for node in at_end for source in carried.given_to_training(node))
    sources = carried.sources_of_training(around[0], also={*training, *loaded})
    rounds = around[:1] if is_over else around
    live = set[str]().union(*(liveness.read_before_set([loop, *liveness.following(scope, loop)]) for loop in rounds))
    return {path: node for path, node in _variables_among(sources).items() if path in live}


@lru_cache(maxsize=256)
def _inputs_of_function(function: ast.FunctionDef) -> dict[str, ast.expr]:
    """Return what a function trains with, or works out its result from, and has not set itself."""
    results = {node for node in ast.walk(function) if isinstance(node, ast.Return | ast.Yield) and node.value}
    live = liveness.read_before_set(function.body)
    found = _variables_among(carried.sources_of_training(function, also=results))
    return {path: node for path, node in found.items() if path in live}


def _variables_among(sources: set[ast.AST]) -> dict[str, ast.expr]:
    parts = (part for source in sources for part in ast.walk(source) if isinstance(part, ast.expr))
    return dict(sorted({ast.unparse(part): part for part in parts if loop_body.is_variable(part)}.items()))


@lru_cache(maxsize=16)
def _assignments_in(module: ast.Module | None) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names of the attributes that a file assigns outside `__init__`, and of all that it builds up."""
    nodes = set(ast.walk(module)) if module else set()
    for function in [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "__init__"]:
        nodes -= set(ast.walk(function))
    assigned = (node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    counted: list[ast.expr] = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    assignments = (node for node in nodes if isinstance(node, ast.Assign))
    counted += [
        node.targets[0] for node in assignments if ast.unparse(node.targets[0]) in loop_body.variables_in([node.value])
    ]
    return frozenset(assigned), frozenset(ast.unparse(target).rpartition(".")[2] for target in counted)


@lru_cache(maxsize=16)
def _made_when_needed(scope: ast.AST) -> frozenset[str]:
    """Return the variables under a test such as `if pipeline is None`, which a resume makes when it needs them."""
    tests = (ast.unparse(node.test) for node in ast.walk(scope) if isinstance(node, ast.If))
    return frozenset(test.removesuffix(" is None") for test in tests if test.endswith(" is None"))


def _trains(function: Any) -> bool:
    """Return whether this is a function that makes a backward pass, or sets a learning rate."""
    if type(function) is not FunctionType:
        return False
    code = inspect.unwrap(function).__code__
    source = frames.definition_of(code) if "param_groups" in code.co_names else None
    return "backward" in code.co_names or any(map(carried.sets_rate, ast.walk(source) if source else ()))


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _LONGEST_LIST and all(issubclass(type(item), _PLAIN) for item in value)
    return issubclass(type(value), _PLAIN)


def _digest(value: Any) -> str:
    """Return a digest of a plain value. Of any other, it only tells whether there is one."""
    return digests.of_text(repr(value) if value is None or _is_plain(value) else "")
