"""Find the variables that a piece of code may read before it sets them. Only their earlier values matter to it."""

import ast
from collections.abc import Iterable, Iterator, Sequence

from ckptfix.live.data import loop_body


def following(scope: ast.AST, node: ast.stmt) -> list[ast.stmt]:
    """Return the statements that run after this one in its function, if no loop goes round again."""
    return [statement for _, rest in rests(scope, node) for statement in rest]


def read_before_set(statements: Iterable[ast.stmt]) -> set[str]:
    """Return those variables, attributes and entries. A loop's body is taken to run at least once."""
    read: set[str] = set()
    _run(statements, frozenset(), read)
    return read


def rests(owner: ast.AST, node: ast.stmt) -> Iterator[tuple[ast.AST, Sequence[ast.stmt]]]:
    """For each block around a statement, the innermost first, yield its owner and the statements that follow in it."""
    for block in (getattr(owner, name, ()) for name in ("body", "orelse", "finalbody")):
        for index, part in enumerate(block):
            if part.lineno <= node.lineno <= (part.end_lineno or 0) and node in ast.walk(part):
                yield from () if part is node else rests(part, node)
                yield owner, block[index + 1 :]


def _run(statements: Iterable[ast.stmt], assigned: frozenset[str], read: set[str]) -> frozenset[str]:
    """Add to `read` what the statements read that is not `assigned`, and return what is assigned after them."""
    for statement in statements:
        variables = [part for part in _own_parts(statement) if loop_body.is_variable(part)]
        stored = {part for part in variables if isinstance(getattr(part, "ctx", None), ast.Store)}
        loaded = variables if isinstance(statement, ast.AugAssign) else set(variables) - stored
        read.update(ast.unparse(part) for part in loaded if assigned.isdisjoint(loop_body.variables_in([part])))
        assigned |= set(map(ast.unparse, stored))
        match statement:
            case ast.If(_, body, orelse):
                assigned = _run(body, assigned, read) & _run(orelse, assigned, read)
            case ast.For() | ast.While() | ast.With() | ast.Try():
                assigned = _run(statement.body, assigned, read)
    return assigned


def _own_parts(statement: ast.stmt) -> Iterator[ast.AST]:
    """Yield all parts of a statement, without those of the statements inside it."""
    for child in ast.iter_child_nodes(statement):
        yield from ast.walk(child) if isinstance(child, ast.expr | ast.withitem) else ()
