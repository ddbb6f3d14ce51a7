"""Find the conditions under which a line of a script runs, as far as its source shows them."""

import ast
import re
from collections.abc import Collection, Iterator, Sequence

from ckptfix.targets.scripts.script_edits import name_of

_UNKNOWN = ast.Constant(None)  # This stands for a condition that can't be stated.
_EXISTS = ast.Call(ast.Name("exists"), [], [])  # A load inside a `try` is made if its file is there.
_CALLED_BY_TRAINER = r"_save(_checkpoint)?|_load_from_checkpoint|_load_optimizer_and_scheduler|on_save|on_train_begin"
_TAKES_HOOK = r"register_(save|load)_state_pre_hook"


class Branches:
    """The branches of a script's syntax tree. Any condition that leads to one of the `given` calls counts as true."""

    def __init__(self, nodes: Sequence[ast.AST], given: Collection[ast.Call]) -> None:
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self._given = {ancestor for call in given for ancestor in self._ancestors(call)}

    def function_of(self, node: ast.AST) -> ast.FunctionDef | None:
        """Return the innermost function that holds the node, or None at the top level."""
        return next((outer for outer in self._ancestors(node) if isinstance(outer, ast.FunctionDef)), None)

    def ways_to(self, node: ast.AST, callers: Collection[ast.AST] = ()) -> Iterator[list[ast.expr]]:
        """Yield the conditions of each way to reach this node. A function that nothing calls has no way."""
        function, tests = self.function_of(node), list(self._within_function(node))
        if function is None or function in self._given or re.fullmatch(_CALLED_BY_TRAINER, function.name):
            yield tests
        elif function not in callers:
            for call in self._calls_of(function):
                yield from ([*tests, *outer] for outer in self.ways_to(call, [*callers, function]))

    def _ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the node itself, and then each node that holds it."""
        yield node
        if node in self._parents:
            yield from self._ancestors(self._parents[node])

    def _calls_of(self, function: ast.FunctionDef) -> Iterator[ast.Call]:
        """Yield each call of the function, and each call that registers it as a save or load hook."""
        for call in (node for node in self._parents if isinstance(node, ast.Call)):
            called = name_of(call.func) or ""
            if function.name in (map(name_of, call.args) if re.fullmatch(_TAKES_HOOK, called) else [called]):
                yield call

    def _within_function(self, node: ast.AST) -> Iterator[ast.expr]:
        """Yield the conditions for reaching a node from the start of its function."""
        parent = self._parents.get(node)
        if parent is None or isinstance(node, ast.FunctionDef):
            return
        block = next((part for _, part in ast.iter_fields(parent) if isinstance(part, list) and node in part), [node])
        yield from self._early_exits(block[: block.index(node)], block)
        if self._given.isdisjoint(block) or _catches(parent):
            yield from _conditions(parent, node)
        yield from self._within_function(parent)

    def _early_exits(self, earlier: Sequence[ast.AST], block: Sequence[ast.AST]) -> Iterator[ast.expr]:
        """Yield the conditions under which the earlier statements of a block don't leave it."""
        start = max((at + 1 for at, statement in enumerate(block) if statement in self._given), default=0)
        for statement in earlier[start:]:
            match statement:
                case ast.If(ast.UnaryOp(ast.Not(), test), [*_, ast.Return() | ast.Continue() | ast.Break()]):
                    yield test
                case ast.If() if any(isinstance(part, ast.Return) for part in ast.walk(statement)):
                    yield _UNKNOWN


def _catches(node: ast.AST) -> bool:
    """Return whether the node is a `try` with handlers or a `with suppress(...)`."""
    suppresses = isinstance(node, ast.With) and any("suppress(" in ast.unparse(item) for item in node.items)
    return suppresses or (isinstance(node, ast.Try) and bool(node.handlers))


def _opposite(test: ast.expr) -> ast.expr:
    """Return the condition of the `else` that belongs to a test, if it is as simple as `x` or `x is not None`."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return operand
        case ast.Compare(left, [ast.Is()], [ast.Constant(None) as none]):
            return ast.Compare(left, [ast.IsNot()], [none])
    return _UNKNOWN


def _conditions(parent: ast.AST, child: ast.AST) -> list[ast.expr]:
    """Return what must be true for a node to run this child."""
    match parent:
        case ast.If(test, body) | ast.IfExp(test, body) if child is not test:
            if child not in (body if isinstance(body, list) else [body]):
                return [_opposite(test)]
            return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
        case ast.BoolOp(_, [first, *_]) if child is not first:
            return [_UNKNOWN]
        case ast.Lambda() | ast.match_case():
            return [_UNKNOWN]
        case ast.Try(body, [_, *_]) if child in body:
            return [_EXISTS]
    return [_UNKNOWN] if _catches(parent) else []
