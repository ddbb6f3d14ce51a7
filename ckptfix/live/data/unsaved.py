"""Find what a script keeps outside its checkpoints that gives it other data or random numbers after a resume."""

import ast
import gc
import re
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType, GeneratorType
from typing import Any

from ckptfix.live.data import after_save, carried, inputs, loop_body
from ckptfix.live.data.loops import Loop
from ckptfix.live.process import frames

_LOADERS = ("ckptfix.", "accelerate.", "torch.utils.data.")
_START = r"[\w.]*(?:first|start|initial|resum)\w*"
_SINCE_START = re.compile(rf"(?<= - ){_START}(?=(?: \+ 1)?\) % | == )|(?<= == )(?!args\.){_START}")
_WRAPPING_DEPTH = 4  # A generator may hold a loader's iterator inside a progress bar, inside an `enumerate`.


def reasons(loop: Loop) -> tuple[str, ...]:
    """Return a clause for each such thing in the function that has the training loop, or elsewhere in its file."""
    if not (running := frames.now_in(loop.code)):
        return ()
    frame, statement = running
    names = frames.variables(frame)
    streams = [name for name, node in _asked_in_loops(statement.scope) if _is_stream(frames.value_of(node, names))]
    streams += [path for path, value in inputs.advanced(loop).items() if _is_stream(value) and "sampler." not in path]
    drawn = _drawn_on_first_use(frames.source_of(loop.code), statement.scope)
    kept = _drawn_now_and_then(statement.scope)
    flags = _drawing_once(frames.source_of(loop.code), statement.scope)
    starts = _validating_from_start(statement.scope)
    hooks = _counting_hooks(frames.source_of(loop.code) or statement.scope)
    return (
        *(f"the script's `{name}` counts its calls, and starts again" for name in hooks[:1]),
        *(f"the script times its validation from `{name}`, which moves at each start" for name in starts[:1]),
        *(f"the script draws numbers once under its flag `{name}`, and would draw them again" for name in flags[:1]),
        *(f"the script also takes data from `{name}`, which starts again" for name in streams[:1]),
        *(f"the script draws `{name}` when it first needs it, and would draw it again" for name in drawn[:1]),
        *(f"the script keeps a random `{name}` for several batches, and would not have it" for name in kept[:1]),
    )


def filled_caches(loop: Loop) -> list[str]:
    """Return the dicts that the training loop fills with what it lacks, and trains with."""
    running = frames.now_in(loop.code)
    return _filled_caches(running[1].scope, loop.line) if running else []


@lru_cache(maxsize=8)
def _filled_caches(scope: ast.AST, line: int) -> list[str]:
    found = set()
    for loop in carried.loops_around(scope, line)[:1]:
        for node in ast.walk(loop):
            match node:
                case ast.Call(ast.Attribute(cache, "setdefault")) | ast.If(ast.Compare(_, [ast.NotIn()], [cache])):
                    if re.search(rf"{re.escape(ast.unparse(cache))}(\.setdefault\(|\[.*\] = )", ast.unparse(node)):
                        found.add(ast.unparse(cache))
        found &= loop_body.variables_in(carried.sources_of_training(loop))
    return sorted(found)


@lru_cache(maxsize=8)
def _asked_in_loops(scope: ast.AST) -> list[tuple[str, ast.expr]]:
    """Return what a function gives to `next` inside its loops."""
    calls = (node for loop in _loops(scope) for node in ast.walk(loop) if isinstance(node, ast.Call) and node.args)
    return [(ast.unparse(call.args[0]), call.args[0]) for call in calls if ast.unparse(call.func) == "next"]


def _is_stream(value: Any) -> bool:
    """Return whether this is an iterator with a place of its own. One over a data loader is followed elsewhere."""
    is_counter = type(value).__name__ in ("count", "repeat")
    return hasattr(type(value), "__next__") and not is_counter and not _is_over_loader(value, _WRAPPING_DEPTH)


def _is_over_loader(value: Any, depth: int) -> bool:
    if f"{type(value).__module__}.".startswith(_LOADERS) and hasattr(type(value), "__next__"):
        return True
    is_wrapper = type(value) in (GeneratorType, FrameType) or hasattr(type(value), "__next__")
    return bool(depth) and is_wrapper and any(_is_over_loader(part, depth - 1) for part in gc.get_referents(value))


@lru_cache(maxsize=8)
def _drawn_on_first_use(module: ast.Module | None, scope: ast.AST) -> list[str]:
    """Return the variables that get a random value under a test such as `if noise is None`, and keep it."""
    found = [name for loop in _loops(scope) for name in _drawn_if_absent(loop, reset=_set_to_none(loop))]
    for node in (node for loop in _loops(scope) for node in ast.walk(loop)):
        match node:
            case ast.Call(ast.Attribute(cache, "setdefault"), [_, value]):
                if loop_body.DRAWING.search(ast.unparse(value)):
                    found.append(ast.unparse(cache))
    for function in (node for node in ast.walk(module or scope) if isinstance(node, ast.FunctionDef)):
        is_cached = any("cache" in ast.unparse(decorator) for decorator in function.decorator_list)
        code = ast.unparse(function) if is_cached and f"{function.name}(" in ast.unparse(scope) else ""
        if loop_body.DRAWING.search(code) and "generator" not in code.lower():
            found.append(f"{function.name}()")
        if function is not scope and function.name != "__init__":
            shared = (node.names for node in ast.walk(function) if isinstance(node, ast.Global | ast.Nonlocal))
            kept = {name for names in shared for name in names}
            drawn = _drawn_if_absent(function, reset=_set_to_none(function))
            found += [name for name in drawn if name in kept or name.startswith("self.")]
    return found


@lru_cache(maxsize=8)
def _drawn_now_and_then(scope: ast.AST) -> list[str]:
    """Return the variables that a loop draws only under a test such as `step % 10 == 0`, and then trains with."""
    found: list[str] = []
    for loop in (node for outer in _loops(scope) for node in ast.walk(outer) if isinstance(node, ast.For | ast.While)):
        for branch in (part for part in loop.body if isinstance(part, ast.If) and " % " in ast.unparse(part.test)):
            later = loop.body[loop.body.index(branch) + 1 :]
            others = [part for part in (*loop.body, *branch.orelse) if part is not branch]
            others += [ast.Expr(loop.target)] if isinstance(loop, ast.For) else []
            names = [node for part in others for node in ast.walk(part) if isinstance(node, ast.Name)]
            set_otherwise = {name.id for name in names if isinstance(name.ctx, ast.Store)}
            assignments = (line for line in branch.body if isinstance(line, ast.Assign))
            drawn = [line.targets[0] for line in assignments if loop_body.DRAWING.search(ast.unparse(line.value))]
            if any("backward(" in ast.unparse(part) for part in later):
                found += sorted({*map(ast.unparse, drawn)} & loop_body.variables_in(later) - set_otherwise)
    return found


@lru_cache(maxsize=8)
def _drawing_once(module: ast.Module | None, scope: ast.AST) -> list[str]:
    """Return the flags such as `logged` whose branch in a loop draws numbers and then switches the flag."""
    functions = (node for node in ast.walk(module or scope) if isinstance(node, ast.FunctionDef) and node is not scope)
    calls = tuple(f"{function.name}(" for function in functions if loop_body.DRAWING.search(ast.unparse(function)))
    found = []
    for branch in (node for loop in _loops(scope) for node in ast.walk(loop) if isinstance(node, ast.If)):
        is_negated = isinstance(branch.test, ast.UnaryOp)
        name, code = ast.unparse(branch.test).removeprefix("not "), [ast.unparse(line) for line in branch.body]
        draws = any(loop_body.DRAWING.search(line) or any(call in line for call in calls) for line in code)
        if draws and f"{name} = {is_negated}" in code:
            found.append(name)
    return found


@lru_cache(maxsize=8)
def _validating_from_start(scope: ast.AST) -> list[str]:
    """Return each variable by which a validation is timed, as in `step == first_step + 3`."""
    branches = (node for loop in _loops(scope) for node in ast.walk(loop) if isinstance(node, ast.If))
    tests = (branch.test for branch in branches if after_save.may_draw(ast.unparse(ast.Module(branch.body, []))))
    return [name for test in tests for name in _SINCE_START.findall(ast.unparse(test))]


@lru_cache(maxsize=8)
def _counting_hooks(module: ast.AST) -> list[str]:
    """Return the hooks that change a gradient or an output, and add to a count that outlives the call."""
    if not re.search(r"\.register_(\w*(for|back)ward_\w*)?hook\(", ast.unparse(module)):
        return []
    found = []
    for hook in (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and "hook" in node.name):
        parts = list(ast.walk(hook))
        shared = {name for part in parts if isinstance(part, ast.Global | ast.Nonlocal) for name in part.names}
        added = (part.target for part in hook.body if isinstance(part, ast.AugAssign))
        counts = any(not isinstance(target, ast.Name) or target.id in shared for target in added)
        if counts and any(isinstance(part, ast.Return) and part.value for part in parts):
            found.append(hook.name)
    return found


def _drawn_if_absent(body: ast.AST, reset: set[str]) -> Iterator[str]:
    for branch in (node for node in ast.walk(body) if isinstance(node, ast.If)):
        match branch.test:
            case ast.Compare(kept, [ast.Is()], [ast.Constant(None)]) | ast.Compare(_, [ast.NotIn()], [kept]):
                name, code = ast.unparse(kept), [ast.unparse(line) for line in branch.body]
                is_filled = any(line.startswith((f"{name} = ", f"{name}[")) for line in code)
                if is_filled and name not in reset and any(map(loop_body.DRAWING.search, code)):
                    yield name


def _set_to_none(body: ast.AST) -> set[str]:
    """Return the variables that this code empties again, so that they are not kept."""
    assignments = (node for node in ast.walk(body) if isinstance(node, ast.Assign))
    emptied = (node.targets for node in assignments if ast.unparse(node.value) in ("None", "{}"))
    return {ast.unparse(target) for targets in emptied for target in targets}


def _loops(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the outermost loops of a function, without those of the functions that it defines."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.For | ast.While):
            yield node
        elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield from _loops(node)
