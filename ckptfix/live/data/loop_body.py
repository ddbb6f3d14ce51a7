"""Read from the body of a training loop which variables count its batches, and which make it pass over some."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

_LOGGING = re.compile(r"print|log\w*|info|debug|warn\w*|write|set_(postfix|description)\w*|add_scalars?|update")
DRAWING = re.compile(r"\b(rand\w*|choices?|permutation|sample|uniform|integers|normal|multinomial)\(")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


@dataclass(frozen=True)
class Body:
    """The variables of a loop's body, each as it is written, such as `step` or `self.state["step"]`."""

    counted: frozenset[str]  # The body adds to these, and uses them for more than logs and averages.
    deciding: frozenset[str]  # These are set before the loop, and decide whether a batch is trained on.
    # These are from before the loop, and are added to its counter, compared or passed with it.
    beside_counter: frozenset[str]
    bar_count: str | None  # It goes by this count of the progress bar that it runs over.


@lru_cache(maxsize=32)
def read(loop: ast.For | ast.While, counter: str | None) -> Body:
    nodes = list(ast.walk(loop))
    added = {ast.unparse(target) for node in nodes if (target := _added_to(node))}
    from_counter = _derived_from(counter, nodes)
    beside = [node for node in nodes if _is_sum_or_ordering(node) and from_counter & variables_in([node])]
    calls = [node.args for node in nodes if isinstance(node, ast.Call) and not _is_logging(node)]
    passed = [argument for given in calls if from_counter & variables_in(given) for argument in given]
    beside += [argument for argument in passed if isinstance(argument, ast.Name)]
    bar_count = f"{ast.unparse(_iterated(loop.iter))}.n" if isinstance(loop, ast.For) else None
    return Body(
        counted=frozenset(added & steering(loop)) | _counted_by_calls(nodes),
        deciding=variables_in(tests_of_training(loop)) - changed_in(loop),
        beside_counter=variables_in(beside) - changed_in(loop),
        bar_count=bar_count if bar_count in steering(loop) else None,
    )


def _iterated(source: ast.expr) -> ast.expr:
    match source:
        case ast.Call(ast.Name("enumerate"), [inner, *_]):
            return inner
    return source


def tests_of_training(loop: ast.AST) -> list[ast.expr]:
    """Return the tests that decide whether a batch is trained on."""
    return [node.test for node in ast.walk(loop) if isinstance(node, ast.If) and _decides_on_training(node)]


@lru_cache(maxsize=32)
def set_by_count(scope: ast.AST, line: int, counter: str) -> list[tuple[ast.expr, ast.expr]]:
    """Return each variable that the loop at this line sets only under a test of its counter, with that test.

    One that the script uses only in that branch, or after asking whether it is None, is left out.
    """
    found: list[tuple[ast.expr, ast.expr]] = []
    nodes, source = list(ast.walk(scope)), ast.unparse(scope)
    for loop in (node for node in nodes if isinstance(node, ast.For) and node.lineno == line):
        tests = (node for node in ast.walk(loop) if isinstance(node, ast.If) and counter in variables_in([node.test]))
        for branch in tests:
            inside = {part for statement in branch.body for part in ast.walk(statement)}
            otherwise = {ast.unparse(target) for node in {*ast.walk(loop)} - inside for target in _targets(node)}
            loads = (node for node in nodes if node not in inside and isinstance(getattr(node, "ctx", None), ast.Load))
            used = set(map(ast.unparse, loads)) - otherwise
            for target in (target for node in inside for target in _targets(node) if isinstance(target, ast.expr)):
                if (name := ast.unparse(target)) in used and f"{name} is " not in source:
                    found.append((target, branch.test))
    return found


def deciding_in_function(function: ast.FunctionDef) -> frozenset[str]:
    """Return the variables from outside a function that decide whether it gets to its backward pass."""
    nodes = list(ast.walk(function))
    last = max(
        (node.lineno for node in nodes if isinstance(node, ast.Attribute) and node.attr == "backward"), default=0
    )
    branches = (node for node in nodes if isinstance(node, ast.If) and node.lineno <= last)
    tests = [node.test for node in branches if isinstance(node.body[-1], ast.Return) or _decides_on_training(node)]
    return variables_in(tests) - changed_in(function)


@lru_cache(maxsize=32)
def changed_in(code: ast.AST) -> frozenset[str]:
    """Return the variables that this code adds to or sets anew. One that it only counts down is not among them."""
    nodes = list(ast.walk(code))
    added = {ast.unparse(target) for node in nodes if (target := _added_to(node))}
    return frozenset(added | {ast.unparse(target) for node in nodes for target in _targets(node)})


def _counted_by_calls(nodes: list[ast.AST]) -> frozenset[str]:
    """Return the counts that the body computes with and raises by a call, such as `len(losses)` or `meter.count`."""
    methods = [node.func for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)]
    lists, meters = ({ast.unparse(m.value) for m in methods if m.attr == name} for name in ("append", "update"))
    made_here = {ast.unparse(target) for node in nodes for target in _targets(node)}
    sums = [node for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)]
    logs = (
        node for node in nodes if isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Call) and _is_logging(node))
    )
    logged, found = {part for node in logs for part in ast.walk(node)}, set()
    for term in (side for node in sums if node not in logged for side in (node.left, node.right)):
        term = term.left if isinstance(term, ast.BinOp) and isinstance(term.op, ast.Div) else term
        match term:
            case ast.Call(ast.Name("len"), [owner]) if ast.unparse(owner) in lists - made_here:
                found.add(ast.unparse(term))
            case ast.Attribute(owner, "n" | "count") if ast.unparse(owner) in meters - made_here:
                found.add(ast.unparse(term))
    return frozenset(found)


def _derived_from(counter: str | None, nodes: list[ast.AST]) -> frozenset[str]:
    """Return the counter and the variables that are computed from it by arithmetic."""
    found = {counter} if counter else set()
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    for node in sorted(assignments, key=lambda node: node.lineno):
        if isinstance(node.value, ast.Name | ast.BinOp) and found & variables_in([node.value]):
            found.update(map(ast.unparse, node.targets))
    return frozenset(found)


def variables_in(nodes: Iterable[ast.AST]) -> frozenset[str]:
    return frozenset(ast.unparse(part) for node in nodes for part in ast.walk(node) if is_variable(part))


@lru_cache(maxsize=32)
def steering(loop: ast.For | ast.While) -> frozenset[str]:
    """Return the variables that a loop reads for more than logs and averages."""
    return frozenset(ast.unparse(node) for node in _steering_nodes(loop) if is_variable(node))


@lru_cache(maxsize=32)
def ends_by_count(loop: ast.For | ast.While) -> bool:
    """Return whether nothing but the end of its range stops a loop."""
    inner = (node for node in ast.walk(loop) if isinstance(node, ast.For | ast.While) and node is not loop)
    of_inner = {part for node in inner for line in node.body for part in ast.walk(line) if isinstance(part, ast.Break)}
    exits = (node for node in {*ast.walk(loop)} - of_inner if isinstance(node, ast.Break | ast.Return | ast.Raise))
    return isinstance(loop, ast.For) and not any(exits)


@lru_cache(maxsize=32)
def counted_by(loop: ast.While | ast.FunctionDef) -> frozenset[str]:
    """Return the variables that a `while` loop or a function adds to once in each round, as with `epoch += 1`."""
    return frozenset(ast.unparse(target) for node in loop.body if (target := _added_to(node)))


@lru_cache(maxsize=32)
def counted_attributes(scope: ast.AST) -> frozenset[str]:
    """Return the attributes that a function adds to and names as steps, as with `self.step += 1`."""
    added = (target for node in ast.walk(scope) if isinstance(target := _added_to(node), ast.Attribute))
    return frozenset(ast.unparse(target) for target in added if "step" in target.attr)


@lru_cache(maxsize=32)
def step_lines(epoch_loop: ast.For | ast.While, line: int) -> tuple[int, ...]:
    """Return the lines at which the loop over epochs takes a step of its own, outside the statement at this line.

    A step that shares this line counts as being on the one before or after it.
    """
    here = [part for part in epoch_loop.body if part.lineno <= line <= (part.end_lineno or 0)]
    nodes = (node for part in epoch_loop.body if part not in here for node in ast.walk(part))
    beside = [part for part in here if _is_step(part.value if isinstance(part, ast.Expr) else part)]
    return (
        *(node.lineno for node in nodes if isinstance(node, ast.stmt | ast.Call) and _is_step(node)),
        *(line - 1 if part is here[0] else line + 1 for part in beside if len(here) > 1),
    )


@lru_cache(maxsize=32)
def drawn_before(epoch_loop: ast.For | ast.While, line: int) -> frozenset[str]:
    """Return the variables that each epoch draws at random before the statement at this line, which then uses them."""
    drawn: list[ast.expr] = []
    for node in (node for part in epoch_loop.body if (part.end_lineno or 0) < line for node in ast.walk(part)):
        match node:
            case ast.Assign(targets, value) if DRAWING.search(ast.unparse(value)):
                drawn += targets
            case ast.Call(ast.Name("shuffle") | ast.Attribute(attr="shuffle"), [shuffled]):
                drawn.append(shuffled)
    return variables_in(drawn) & variables_in(part for part in epoch_loop.body if (part.end_lineno or 0) >= line)


def _is_step(node: ast.AST) -> bool:
    """Return whether this calls a `step`, or computes a learning rate from its last value."""
    match node:
        case ast.Call(ast.Attribute(attr="step")) | ast.AugAssign(ast.Subscript(slice=ast.Constant("lr"))):
            return True
        case ast.Assign([ast.Subscript(slice=ast.Constant("lr")) as rate], value):
            return ast.unparse(rate) in variables_in([value])
    return False


def _steering_nodes(node: ast.AST) -> Iterator[ast.AST]:
    parts: Iterable[ast.AST] = ast.iter_child_nodes(node)
    match node:
        case ast.JoinedStr():
            parts = []
        case ast.Call() if _is_logging(node):
            parts = []
        case ast.BinOp(left, ast.Div()):
            parts = [left]
        case ast.Assign() | ast.AugAssign() if _added_to(node):
            parts = []
        case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()) | ast.Subscript(ctx=ast.Load()):
            yield node
    for part in parts:
        yield from _steering_nodes(part)


def _is_logging(call: ast.Call) -> bool:
    return bool(_LOGGING.fullmatch(getattr(call.func, "id", None) or getattr(call.func, "attr", "")))


def _added_to(node: ast.AST) -> ast.expr | None:
    """Return `x` for `x += ...` and for `x = x + ...`."""
    match node:
        case ast.AugAssign(target, ast.Add()) if is_variable(target):
            return target
        case ast.Assign([target], ast.BinOp(left, ast.Add())) if ast.unparse(left) == ast.unparse(target):
            return target
    return None


def _targets(node: ast.AST) -> list[ast.AST]:
    """Return the variables that a statement sets anew."""
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.For) else []
    parts = (part for target in targets for part in ast.walk(target))
    stored = [part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store)]
    return [] if isinstance(node, ast.Assign) and variables_in(stored) & variables_in([node.value]) else stored


def _decides_on_training(branch: ast.If) -> bool:
    """Return whether an `if` holds a `continue` or the backward pass."""
    return any(
        isinstance(node, ast.Continue) or (isinstance(node, ast.Attribute) and node.attr == "backward")
        for node in ast.walk(branch)
    )


def _is_sum_or_ordering(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare):
        return isinstance(node.ops[0], _ORDERINGS)
    return isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Add | ast.Sub)


def is_variable(node: ast.AST) -> bool:
    """Return whether this is a name, or an attribute or a constant entry of one."""
    match node:
        case ast.Attribute(owner) | ast.Subscript(owner, ast.Constant()):
            return is_variable(owner)
    return isinstance(node, ast.Name)
