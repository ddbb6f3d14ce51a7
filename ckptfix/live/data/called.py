"""Find the variables by which a function that the training loop calls may pass over a batch."""

import ast
import inspect
from collections.abc import Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

from ckptfix.live.data import loop_body
from ckptfix.live.process import frames


def deciding(loop: ast.stmt, names: dict[str, Any]) -> frozenset[str]:
    """Return those variables as the loop would write them, such as `trainer.to_skip` for a method's `self.to_skip`."""
    found: set[str] = set()
    in_tests = {part for test in loop_body.tests_of_training(loop) for part in ast.walk(test)}
    for node in ast.walk(loop):
        call = _as_call(node, names) if isinstance(node, ast.Call) or node in in_tests else None
        if call and (variables := _of_function(call[0], is_test=node in in_tests)):
            found.update(_as_in_loop(variable, call[1]) for variable in variables)
    return frozenset(found)


def _as_call(node: ast.AST, names: dict[str, Any]) -> tuple[CodeType, dict[str, str]] | None:
    """Return the function that a call or a property runs, with the expression for each of its parameters."""
    match node:
        case ast.Call(ast.Attribute(owner) as method, given, keywords):
            function = frames.value_of(method, names)
            given = given if inspect.ismodule(frames.value_of(owner, names)) else [owner, *given]
        case ast.Call(callee, given, keywords):
            function = frames.value_of(callee, names)
            if not inspect.isfunction(function):
                function, given = inspect.getattr_static(function, "__call__", None), [callee, *given]
        case ast.Attribute(owner) if type(getter := frames.value_of(node, names)) is property:
            function, given, keywords = getter.fget, [owner], []
        case _:
            return None
    if not inspect.isfunction(function):
        return None
    code = inspect.unwrap(function).__code__
    arguments = dict(zip(code.co_varnames[: code.co_argcount], map(ast.unparse, given), strict=False))
    return code, arguments | {keyword.arg: ast.unparse(keyword.value) for keyword in keywords if keyword.arg}


@lru_cache(maxsize=64)
def _of_function(code: CodeType, *, is_test: bool) -> frozenset[str]:
    """Return what decides whether a function gets to its backward pass, or what it answers to the loop's test."""
    is_asked = is_test and "-packages" not in code.co_filename
    definition = frames.definition_of(code) if is_asked or "backward" in code.co_names else None
    if definition and "backward" not in code.co_names:
        answers = (node for node in ast.walk(definition) if isinstance(node, ast.Return | ast.If))
        parts = (node.test if isinstance(node, ast.If) else node for node in answers)
        return loop_body.variables_in(parts) - loop_body.changed_in(definition)
    return loop_body.deciding_in_function(definition) if definition else frozenset()


def _as_in_loop(variable: str, arguments: Mapping[str, str]) -> str:
    root = variable.partition(".")[0].partition("[")[0]
    return arguments.get(root, root) + variable.removeprefix(root)
