"""Find the variables by which a function that the training loop calls may pass over a batch."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

from ckptfix.live.data import frames, loop_body


def deciding(loop: ast.stmt, names: dict[str, Any]) -> frozenset[str]:
    """Return those variables as the loop would write them, such as `trainer.to_skip` for a method's `self.to_skip`."""
    found: set[str] = set()
    for call in (node for node in ast.walk(loop) if isinstance(node, ast.Call)):
        function = frames.value_of(call.func, names)
        if inspect.isfunction(function) and (variables := _of_function(inspect.unwrap(function).__code__)):
            arguments = dict(_arguments(call, inspect.unwrap(function).__code__, names))
            found.update(_as_in_loop(variable, arguments) for variable in variables)
    return frozenset(found)


@lru_cache(maxsize=64)
def _of_function(code: CodeType) -> frozenset[str]:
    definition = frames.definition_of(code) if "backward" in code.co_names else None
    return loop_body.deciding_in_function(definition) if definition else frozenset()


def _arguments(call: ast.Call, code: CodeType, names: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each parameter of the called function with the expression that it is given."""
    given = list(call.args)
    if isinstance(call.func, ast.Attribute) and not inspect.ismodule(frames.value_of(call.func.value, names)):
        given.insert(0, call.func.value)
    yield from zip(code.co_varnames[: code.co_argcount], map(ast.unparse, given), strict=False)
    yield from ((keyword.arg, ast.unparse(keyword.value)) for keyword in call.keywords if keyword.arg)


def _as_in_loop(variable: str, arguments: Mapping[str, str]) -> str:
    root = variable.partition(".")[0].partition("[")[0]
    return arguments.get(root, root) + variable.removeprefix(root)
