"""Find the copies of the weights that a script keeps beside its model, such as an EMA, in whatever form."""

import ast
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

import torch

from ckptfix.live.data import carried, generators, liveness, loop_body
from ckptfix.targets.scripts.averaging import is_average


def of(scope: ast.AST, line: int, names: dict[str, Any], saved: Collection[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the expression and the value of each copy that outlives the loops around this line.

    If objects are `saved`, those are left out, and a copy must have a matrix of the same shape as one of theirs.
    """
    models = [each for each in saved if issubclass(type(each), torch.nn.Module)]
    shapes = {weight.shape for model in models for weight in torch.nn.Module.parameters(model) if weight.dim() > 1}
    for name in _outliving(scope, line):
        value = names.get(name)
        is_holder = generators.is_own(str(type(value).__module__)) and not issubclass(type(value), torch.nn.Module)
        held = {f"{name}.{key}": part for key, part in generators.attributes(value).items()} if is_holder else {}
        for path, part in ({name: value} | held).items() if all(value is not each for each in saved) else ():
            found = {tensor.shape for tensor in tensors_of(part)}
            if found & shapes if saved else found:
                yield path, part


def tensors_of(value: Any) -> list[torch.Tensor]:
    """Return a module's parameters, or the items of a list or a dict of tensors."""
    if issubclass(type(value), torch.nn.Module):
        return list(torch.nn.Module.parameters(value))
    items = dict.values(value) if issubclass(type(value), dict) else value if type(value) is list else ()
    return list(items) if all(issubclass(type(item), torch.Tensor) for item in items) else []


@lru_cache(maxsize=8)
def _outliving(scope: ast.AST, line: int) -> list[str]:
    """Return the variables from before the loops that those use, and that are read afterwards or named as averages."""
    if not (around := carried.loops_around(scope, line)):
        return []
    later = loop_body.variables_in(liveness.following(scope, around[0]))
    used = liveness.read_before_set(around[:1])
    return sorted(name for name in used if name.isidentifier() and (name in later or is_average(name)))
