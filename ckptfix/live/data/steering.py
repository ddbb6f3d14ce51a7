"""Find the state by which a script steers its own training, such as a loss-aware sampler's history or an adaptive clip.

The source tells which values are built up from step to step and reach the training. Only a resume can tell whether the
script restores them, so a digest of each is recorded.
"""

import ast
import inspect
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np
import torch

from ckptfix.live.data import carried, digests, frames, generators, loop_body
from ckptfix.live.data.loops import Loop

_CHANGING = ("append", "appendleft", "extend", "add", "update", "pop", "popleft", "insert")
_NOT_TRAINING = ("__init__", "__post_init__", "load_state_dict", "__setstate__")
_LAST_ITEMS = 64


def of(loop: Loop, saved: Collection[Any] = (), *, is_over: bool) -> dict[str, str]:
    """Return a digest of each such value by its expression, without those inside the objects that are `saved`.

    Once an epoch `is_over`, what the script sets between two epochs is left out too.
    """
    frame = frames.running(loop.code)
    statement = frame and frames.statement_of(frame)
    if not (frame and statement):
        return {}
    names, (used, built_up) = frames.variables(frame), _in_loop(statement.scope, loop.line, loop.is_for, is_over)
    values = {}
    for path, node in used.items():
        value = frames.value_of(node, names)
        owner = frames.value_of(node.value, names) if isinstance(node, ast.Attribute) else value
        if any(each is value or each is owner for each in saved):
            continue
        # The loop's own counters are restored, or else they keep the data as it is.
        if (path in built_up and type(value) is not int) or path.rpartition(".")[0] in built_up:
            values[path] = value
        if path != "self" and generators.is_own(str(type(value).__module__)):
            held = generators.attributes(value)
            held = held | held.get("_buffers", {})
            attributes = {name for code in _methods(type(value)) for name in _built_up_by(code)}
            values |= {f"{path}.{name}": held.get(name) for name in attributes}
    return {path: digest for path, value in sorted(values.items()) if (digest := _digest(value))}


@lru_cache(maxsize=8)
def _in_loop(scope: ast.AST, line: int, is_for: bool, is_over: bool) -> tuple[Mapping[str, ast.expr], set[str]]:
    """Return the expressions that the loop around this line trains with, and those that it builds up."""
    if not (around := carried.loops_around(scope, line)):
        return {}, set()
    nodes, in_step = list(ast.walk(around[0])), set(ast.walk(around[-1 if is_for else 0]))
    made = {name for node in in_step for name in _made_anew(node)}
    if is_over:
        between = [node for node in nodes if node not in in_step]
        made |= _built_up(between) | {name for node in between for name in _made_anew(node)}
    parts = (part for source in carried.sources_of_training(around[0]) for part in ast.walk(source))
    used = {ast.unparse(part): part for part in parts if isinstance(part, ast.Name | ast.Attribute | ast.Subscript)}
    kept = {path: node for path, node in used.items() if made.isdisjoint(loop_body.variables_in([node]))}
    return kept, _built_up(nodes)


def _methods(kind: type) -> Iterator[CodeType]:
    """Yield the user's own methods of a class that may run during training."""
    for owner in (owner for owner in kind.__mro__ if generators.is_own(owner.__module__)):
        methods = (method for name, method in vars(owner).items() if name not in _NOT_TRAINING)
        yield from (inspect.unwrap(method).__code__ for method in methods if inspect.isfunction(method))


@lru_cache(maxsize=256)
def _built_up_by(method: CodeType) -> list[str]:
    """Return the attributes that a method builds up."""
    source = frames.definition_of(method)
    paths = _built_up(ast.walk(source) if source else ())
    return [path.removeprefix("self.") for path in paths if path.startswith("self.")]


def _built_up(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the expressions whose new value depends on their old one. A cache's doesn't."""
    changed, caches = set[str](), set[str]()
    for node in nodes:
        match node:
            case ast.AugAssign(target) | (ast.Subscript(ctx=ast.Store()) as target):
                changed.update(_wholes(target))
            case ast.Call(ast.Attribute(target, method)) if method in _CHANGING or _is_in_place(method):
                changed.update(_wholes(target))
            case ast.Assign([target]) if not any(_made_anew(node)):
                changed.add(ast.unparse(target))
            case ast.Compare(_, [ast.In() | ast.NotIn()], [cache]):
                caches.add(ast.unparse(cache))
    return changed - caches


def _is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.startswith(("_", "requires_grad"))


def _wholes(node: ast.expr) -> Iterator[str]:
    """Yield an expression, and each container that it is an item of."""
    yield ast.unparse(node)
    if isinstance(node, ast.Subscript):
        yield from _wholes(node.value)


def _made_anew(node: ast.AST) -> Iterator[str]:
    """Yield what a statement sets without reading it."""
    match node:
        case ast.Assign([target, *_], value) | ast.For(target, value):
            read = {ast.unparse(part) for part in ast.walk(value) if isinstance(part, ast.expr)}
            stored = (part for part in ast.walk(target) if isinstance(getattr(part, "ctx", None), ast.Store))
            yield from {ast.unparse(part) for part in stored} - read


def _digest(value: Any) -> str:
    """Return a digest of plain state, or an empty string for anything else. This syncs a tensor's device."""
    kind = type(value)
    if kind in (list, deque):
        return digests.of_batch([len(value), *list(value)[1 - _LAST_ITEMS :]])
    if kind is torch.Tensor:
        return digests.of_batch(value.detach().cpu())
    is_plain = issubclass(kind, int | float | dict | np.ndarray)
    return digests.of_batch(value) if is_plain else ""
