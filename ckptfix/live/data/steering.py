"""Find the state by which a script steers its own training, such as a loss-aware sampler's history or an adaptive clip.

The source tells which values are built up from step to step and reach the training. Only a resume can tell whether the
script restores them, so a digest of each is recorded.
"""

import ast
import inspect
import itertools
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptfix.live.data import carried, digests, generators, loop_body, weight_copies
from ckptfix.live.data.loops import Loop
from ckptfix.live.process import frames, tensors
from ckptfix.targets.scripts.script_edits import name_of

_CHANGING = ("append", "appendleft", "extend", "add", "update", "pop", "popleft", "insert")
_NOT_TRAINING = ("__init__", "__post_init__", "load_state_dict", "__setstate__")
_ITEMS = 64


class Steering(NamedTuple):
    """Digests of the values that a script trains with, by their expressions."""

    built_up: dict[str, str]  # These change as it trains.
    fixed: dict[str, str]  # It makes these tensors and modules once, or once an epoch, and may make others at a resume.


def of(loop: Loop, saved: Collection[Any] = (), *, is_over: bool) -> Steering:
    """Return what the loop trains with, without the objects that are `saved` and what is inside those.

    Once an epoch `is_over`, what the script sets at the top of the next is left out too.
    """
    if not (running := frames.now_in(loop.code)):
        return Steering({}, {})
    frame, statement = running
    names = frames.variables(frame)
    used, changed, marks = _in_loop(statement.scope, loop.line, loop.is_for, is_over)
    receiver = loop.code.co_varnames[0] if loop.code.co_argcount else "self"
    methods = list(_methods(type(names.get(receiver))))
    for method in methods if loop.code in methods else ():
        used = {receiver + rest: _parsed(receiver + rest) for rest in _used_by(method)} | dict(used)
        changed = changed | {receiver + rest for rest in _built_up_by(method)}
    built_up, fixed = {}, {}
    for path, node in used.items():
        value = frames.value_of(node, names)
        owner = frames.value_of(node.value, names) if isinstance(node, ast.Attribute) else value
        if (path == receiver and loop.code in methods) or any(each is value or each is owner for each in saved):
            continue
        # The loop's own counters are restored, or else they keep the data as it is.
        is_changed = path in changed and (type(value) is not int or path in marks)
        if is_changed or path.rpartition(".")[0] in changed or type(value) is itertools.count:
            built_up[path] = value
        elif _holds_tensors(value) and not path.startswith(f"{receiver}."):
            fixed[path] = value
        built_up |= {f"{path}.{name}": count for name, count in _counts_in_layers(value)}
        for rest in {rest for method in _methods(type(value)) for rest in _built_up_by(method)}:
            if path + rest in used or _is_read(type(value), rest):
                built_up[path + rest] = frames.value_of(_parsed(path + rest), names)
    for path, node in _updated_in(statement.scope, loop.line).items():
        helper = frames.value_of(node, names)
        if path != receiver and all(helper is not each for each in saved):
            fixed |= _copies_of_weights(path, helper)
    fixed |= dict(weight_copies.of(statement.scope, loop.line, names, saved))
    for path in () if is_over else _set_each_epoch(statement.scope, loop.line, loop.is_for) & used.keys():
        value = frames.value_of(used[path], names)
        if (
            type(value) in (int, float, list, tuple, np.ndarray)
            and path not in loop.body.deciding | loop.body.beside_counter | changed
        ):
            fixed[path] = value
    return Steering(_digests(built_up), _digests(fixed))


@lru_cache(maxsize=8)
def _set_each_epoch(scope: ast.AST, line: int, is_for: bool) -> set[str]:
    """Return what is assigned at the top of an epoch. A resume in the middle of one assigns it again."""
    around = carried.loops_around(scope, line) if is_for else []
    nodes = (node for loop in around[:1] for node in ast.walk(loop) if isinstance(node, ast.Assign))
    return {name for node in nodes if node.lineno < around[-1].lineno for name in _made_anew(node)}


@lru_cache(maxsize=8)
def _updated_in(scope: ast.AST, line: int) -> dict[str, ast.expr]:
    """Return the objects whose methods the loop around this line calls for their effect."""
    statements = (node for loop in carried.loops_around(scope, line)[:1] for node in ast.walk(loop))
    calls = (node.value for node in statements if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))
    return {ast.unparse(call.func.value): call.func.value for call in calls if isinstance(call.func, ast.Attribute)}


def _copies_of_weights(path: str, helper: Any) -> dict[str, Any]:
    """Return the tensors of an average, or those that an object of the user's own writes into the weights."""
    attributes = generators.attributes(helper)
    if issubclass(type(helper), torch.nn.Module):
        return {path: helper} if "n_averaged" in attributes["_buffers"] else {}
    used = {".shadow_params", *(rest for method in _methods(type(helper)) for rest in _used_by(method))}
    return {path + rest: attributes[rest[1:]] for rest in used if _holds_tensors(attributes.get(rest[1:]))}


def _holds_tensors(value: Any) -> bool:
    first = next(iter(value), None) if type(value) is list else value
    return issubclass(type(first), torch.Tensor | torch.nn.Module)


def _counts_in_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the numbers that the user's own layers of a model build up, and AdaLoRA's. No state dict holds those."""
    layers = torch.nn.Module.named_modules(model) if issubclass(type(model), torch.nn.Module) else ()
    for name, layer in layers:
        if scores := generators.attributes(vars(layer).get("rankallocator")).get("exp_avg_ipt"):
            yield f"{name}.rankallocator", scores
        for rest in {rest for method in _methods(type(layer)) for rest in _built_up_by(method)} if name else ():
            if isinstance(count := vars(layer).get(rest[1:]), int | float) and _is_read(type(layer), rest):
                yield name + rest, count


@lru_cache(maxsize=8)
def _in_loop(
    scope: ast.AST, line: int, is_for: bool, is_over: bool
) -> tuple[Mapping[str, ast.expr], set[str], set[str]]:
    """Return the expressions that the loop around this line trains with, and those that it builds up.

    The third set has those of the latter that mark a moment, such as the step of the last validation.
    """
    if not (around := carried.loops_around(scope, line)):
        return {}, set(), set()
    nodes, step = list(ast.walk(around[0])), around[-1 if is_for else 0]
    at_top = [node for node in nodes if getattr(node, "lineno", line) < step.lineno]
    made = {name for node in set(nodes).difference(at_top) for name in _made_anew(node)} - _kept_by_test(nodes)
    # A script may add up the parts of a step's loss, and no loss outlives its backward pass.
    passes = (node for node in nodes if isinstance(node, ast.Call) and name_of(node.func) == "backward")
    made |= {loss.id for call in passes for loss in call.args if isinstance(loss, ast.Name)}
    if is_over:
        made |= _built_up(at_top) | {name for node in at_top for name in _made_anew(node)}
    used = _trained_with(around[0])
    kept = {path: node for path, node in used.items() if made.isdisjoint(loop_body.variables_in([node]))}
    return kept, _built_up(nodes), _kept_by_test(nodes)


def _trained_with(code: ast.AST) -> dict[str, ast.expr]:
    parts = (part for source in carried.sources_of_training(code) for part in ast.walk(source))
    return {ast.unparse(part): part for part in parts if isinstance(part, ast.Name | ast.Attribute | ast.Subscript)}


def _methods(kind: type) -> Iterator[CodeType]:
    """Yield the user's own methods of a class that may run during training."""
    for owner in (owner for owner in kind.__mro__ if generators.is_own(str(owner.__module__))):
        methods = (method for name, method in vars(owner).items() if name not in _NOT_TRAINING)
        yield from (inspect.unwrap(method).__code__ for method in methods if inspect.isfunction(method))


@lru_cache(maxsize=256)
def _used_by(method: CodeType) -> set[str]:
    """Return the attributes that a method trains with."""
    used = _trained_with(source) if (source := frames.definition_of(method)) else {}
    return _attributes_among(used, method)


@lru_cache(maxsize=256)
def _built_up_by(method: CodeType) -> set[str]:
    """Return the attributes that a method builds up."""
    source = frames.definition_of(method)
    return _attributes_among(_built_up(list(ast.walk(source)) if source else []), method)


def _is_read(kind: type, attribute: str) -> bool:
    """Return whether the files of a class read an attribute such as `.calls` at all, other than to add to it."""
    name = re.split(r"[.[]", attribute)[1]
    return any(name in _attributes_read_in(frames.source_of(method)) for method in _methods(kind))


@lru_cache(maxsize=16)
def _attributes_read_in(file: ast.Module | None) -> set[str]:
    nodes = ast.walk(file) if file else ()
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)}


def _attributes_among(paths: Iterable[str], method: CodeType) -> set[str]:
    """Return the expressions that start at the method's own object, each without that name, such as `.best`."""
    receiver = method.co_varnames[0] if method.co_argcount else ""
    return {path.removeprefix(receiver) for path in paths if path.startswith(f"{receiver}.")}


def _parsed(path: str) -> ast.expr:
    return ast.parse(path, mode="eval").body


def _built_up(nodes: Sequence[ast.AST]) -> set[str]:
    """Return the expressions whose new value depends on their old one. A cache's doesn't."""
    changed, caches = _kept_by_test(nodes), set[str]()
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


def _kept_by_test(nodes: Sequence[ast.AST]) -> set[str]:
    """Return what is set only when it is beaten, as in `if loss < best: best = loss`."""
    found: set[str] = set()
    for branch in (node for node in nodes if isinstance(node, ast.If) and re.search("[<>]", ast.unparse(node.test))):
        assigned = {name for statement in (*branch.body, *branch.orelse) for name in _made_anew(statement)}
        found |= assigned & loop_body.variables_in([branch.test])
    stores = Counter(name for node in nodes for name in _made_anew(node))
    return {name for name in found if stores[name] == 1}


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


def of_tensors(values: Sequence[torch.Tensor]) -> str:
    """Return a digest of some numbers from some of these tensors. This syncs their device."""
    return digests.of_batch([_sample(value) for value in values[:: len(values) // _ITEMS + 1]])


def _digests(values: Mapping[str, Any]) -> dict[str, str]:
    samples = ((path, _sample(value)) for path, value in sorted(values.items()))
    return {path: digests.of_batch(sample) for path, sample in samples if sample is not None}


def _sample(value: Any) -> Any:
    """Return some numbers of plain state or of a module, or None for anything else. This syncs a tensor's device."""
    kind = type(value)
    if kind is itertools.count:
        return int(digests.of_text(repr(value)), 16)
    if kind in (list, tuple, deque):
        return [len(value), *(_sample(item) if _holds_tensors(item) else item for item in list(value)[1 - _ITEMS :])]
    if held := weight_copies.tensors_of(value):
        return [_sample(tensor) for tensor in held[:: len(held) // _ITEMS + 1]]
    if issubclass(kind, torch.Tensor):
        is_readable = tensors.is_plain(value) and value.is_contiguous() and not value.is_meta
        return value.detach().view(-1)[:: value.numel() // _ITEMS + 1].cpu() if is_readable else None
    return value if issubclass(kind, int | float | dict | np.ndarray) else None
