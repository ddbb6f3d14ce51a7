"""Find what a dataset changes for each sample that it serves. Samples that a resume passes over miss that change."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from ckptfix.live.data import generators, loop_body

_AUGMENTATION = re.compile(r"^Random.|Jitter|Augment")


def changed_by(loader: Any) -> str:
    """Return the name of such an attribute, as the source of `__getitem__` shows it, or an empty string."""
    if loader.num_workers and not loader.persistent_workers:  # Each epoch's workers get a new copy of the dataset.
        return ""
    getters = (getattr(type(part), "__getitem__", None) for part in generators.own_parts_of(loader))
    augments = any(_AUGMENTATION.search(type(part).__name__) for part in generators.parts_of(loader))
    names = (_changed_in(getter.__code__, augments) for getter in getters if inspect.isfunction(getter))
    return next(filter(None, names), "")


@lru_cache(maxsize=32)
def _changed_in(code: CodeType, has_random_transform: bool) -> str:
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError):
        return ""
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    variables = [ast.unparse(node.targets[0]) for node in assignments]
    aliases = {
        name: node.value for name, node in zip(variables, assignments, strict=True) if variables.count(name) == 1
    }
    cached = _cached_draws(assignments, has_random_transform)
    held = (_holder(changed, aliases) for changed in (*_changes(nodes), *cached))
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
        code = ast.unparse(node.value)
        draws = loop_body.DRAWING.search(code) or (has_random_transform and re.search(r"(transform|aug)\w*\(", code))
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
