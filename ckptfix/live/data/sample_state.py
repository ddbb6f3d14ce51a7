"""Find what a dataset changes for each sample that it serves. Samples that a resume passes over miss that change."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from ckptfix.live.data import generators, loop_body
from ckptfix.live.process import frames

_AUGMENTATION = re.compile(r"^Random.|Jitter|Augment")
_CACHED: Any = type(lru_cache(len))


def changed_by(loader: Any) -> str:
    """Return the name of such an attribute, as the source of `__getitem__` shows it, or an empty string."""
    if loader.num_workers and not loader.persistent_workers:  # Each epoch's workers get a new copy of the dataset.
        return ""
    augments = _has_random_transform(loader)
    found = [(part, _changed_in(getter.__code__, augments)) for part, getter in _getters(loader)]
    found += [(part, name) for part, getter in _getters(loader) for name in _cached_functions(part, getter, augments)]
    found.append((loader.dataset, _changed_by_collating(loader)))
    return next((name for part, name in found if name and not _gives_copies(part, name)), "")


def is_augmented(loader: Any) -> bool:
    """Return whether the dataset's transforms or its source show that it draws random numbers for a sample."""
    sources = (frames.definition_of(getter.__code__) for _, getter in _getters(loader))
    return _has_random_transform(loader) or any(_draws(source, has_random_transform=False) for source in sources)


def _getters(loader: Any) -> list[tuple[Any, FunctionType]]:
    """Return each dataset of the user's own in this loader, with its `__getitem__`."""
    getters = ((part, getattr(type(part), "__getitem__", None)) for part in generators.own_parts_of(loader))
    return [(part, getter) for part, getter in getters if inspect.isfunction(getter)]


def _has_random_transform(loader: Any) -> bool:
    return any(_AUGMENTATION.search(type(part).__name__) for part in generators.parts_of(loader))


def _draws(code: ast.AST | None, has_random_transform: bool) -> bool:
    text = ast.unparse(code) if code else ""
    return bool(loop_body.DRAWING.search(text) or (has_random_transform and re.search(r"(transform|aug)\w*\(", text)))


def _cached_functions(dataset: Any, getter: FunctionType, has_random_transform: bool) -> Iterator[str]:
    """Yield a name for the cache of each function under `lru_cache` that `__getitem__` calls, and that draws."""
    for name in getter.__code__.co_names:
        function = inspect.getattr_static(dataset, name, getter.__globals__.get(name))
        wrapped = function.__wrapped__ if type(function) is _CACHED else None
        if inspect.isfunction(wrapped) and _draws(frames.definition_of(wrapped.__code__), has_random_transform):
            yield f"{name}.cache"


def _gives_copies(owner: Any, name: str) -> bool:
    """Return whether this attribute is a table of the `datasets` library, which builds each sample anew."""
    return str(type(generators.attributes(owner).get(name.partition(".")[2])).__module__).startswith("datasets.")


def _changed_by_collating(loader: Any) -> str:
    """Return a name if the collate function changes samples at random, and those are the dataset's own objects."""
    collate, getter = loader.collate_fn, getattr(type(loader.dataset), "__getitem__", None)
    is_own = inspect.isfunction(collate) and generators.is_own(str(collate.__module__))
    source = frames.definition_of(collate.__code__) if is_own else None
    if source is None or not source.args.args:
        return ""
    loops = (node for node in ast.walk(source) if isinstance(node, ast.For))
    over_samples = [loop for loop in loops if ast.unparse(loop.iter) == source.args.args[0].arg]
    if not any(
        ast.unparse(item.value) == ast.unparse(loop.target)
        for loop in over_samples
        for item in _set_at_random(list(ast.walk(loop)))
    ):
        return ""
    if type(loader.dataset) is list:
        return "dataset"
    giving = frames.definition_of(getter.__code__) if inspect.isfunction(getter) else None
    returned = (
        node.value for node in (ast.walk(giving) if giving else ()) if isinstance(node, ast.Return) and node.value
    )
    return next((f"dataset.{name}" for value in returned if (name := _holder(value, {}))), "")


def _set_at_random(nodes: list[ast.AST]) -> Iterator[ast.Subscript]:
    """Yield each item that is assigned under a random test, as in `if random() < 0.1: sample["caption"] = ""`."""
    branches = (node for node in nodes if isinstance(node, ast.If) and loop_body.DRAWING.search(ast.unparse(node.test)))
    targets = (line.targets[0] for branch in branches for line in branch.body if isinstance(line, ast.Assign))
    return (target for target in targets if isinstance(target, ast.Subscript))


@lru_cache(maxsize=32)
def _changed_in(code: CodeType, has_random_transform: bool) -> str:
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError):
        return ""
    for node in nodes:
        if isinstance(node, ast.Name) and (node.id,) == code.co_varnames[:1]:  # It may have another name for itself.
            node.id = "self"
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    variables = [ast.unparse(node.targets[0]) for node in assignments]
    aliases = {
        name: node.value for name, node in zip(variables, assignments, strict=True) if variables.count(name) == 1
    }
    cached = _cached_draws(assignments, has_random_transform)
    held = (_holder(changed, aliases) for changed in (*_changes(nodes), *cached, *_set_at_random(nodes)))
    return next((f"dataset.{name}" for name in held if name), "")


def _changes(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    """Yield what is shuffled in place, advanced with `next`, or added to by its index."""
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(attr="shuffle") | ast.Name("shuffle" | "next"), [changed, *_]):
                yield changed
            case ast.AugAssign(ast.Subscript(ast.Attribute() as changed)):
                yield changed


def _cached_draws(assignments: list[ast.Assign], has_random_transform: bool) -> Iterator[ast.expr]:
    """Yield each item that is set to a sample which has been augmented at random."""
    drawn: set[str] = set()
    for node in sorted(assignments, key=lambda node: node.lineno):
        draws = _draws(node.value, has_random_transform)
        if draws or drawn & {part.id for part in ast.walk(node.value) if isinstance(part, ast.Name)}:
            drawn.update(target.id for target in node.targets if isinstance(target, ast.Name))
            yield from (target for target in node.targets if isinstance(target, ast.Subscript))


def _holder(node: ast.expr, aliases: dict[str, ast.expr]) -> str | None:
    """Return the attribute of `self` that an expression is a part of. A slice or a call gives a copy."""
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
        case ast.Subscript(_, ast.Slice()):
            return None
        case ast.Subscript(whole) | ast.Attribute(whole):
            return _holder(whole, aliases)
        case ast.Name(name) if name in aliases:
            return _holder(aliases[name], {other: value for other, value in aliases.items() if other != name})
    return None
