"""Look at the script's own stack frames: the statement that each is at, and the values of its variables."""

import ast
import builtins
import inspect
import linecache
import sys
import threading
import traceback
import warnings
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

_LIBRARIES = frozenset({"ckptfix", "torch", "accelerate", "tqdm", "rich", "contextlib", "runpy"})
_MOST_FRAMES = 5
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Module)


class Statement(NamedTuple):
    """The statement that a frame is running, and what lies around it."""

    node: ast.stmt
    loops: tuple[ast.For | ast.While, ...]  # These are around it in the same function, the outermost first.
    scope: ast.AST


def of_script(start: FrameType | None = None) -> list[FrameType]:
    """Return the innermost frames that are not the libraries', the innermost first, from `start` or from here."""
    frames = (frame for frame, _ in traceback.walk_stack(start or sys._getframe()))
    return list(islice((frame for frame in frames if package_of(frame) not in _LIBRARIES), _MOST_FRAMES))


def of_main_thread() -> list[FrameType]:
    """Return what `of_script` would in the main thread, which may be waiting for this one."""
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    frames = (frame for frame, _ in stack if package_of(frame) not in (*_LIBRARIES, "threading", "concurrent"))
    return list(islice(frames, _MOST_FRAMES))


def running(code: CodeType) -> FrameType | None:
    """Return the innermost frame that runs this code."""
    return next((frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is code), None)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def variables(frame: FrameType) -> dict[str, Any]:
    """Return a frame's global and local variables, or only the global ones where reading the others could show."""
    if sys.version_info < (3, 13) and "locals" in frame.f_code.co_names and _keeps_locals(statement_of(frame)):
        return dict(frame.f_globals)
    local = frame.f_locals
    found = frame.f_globals | dict(local)
    # Before Python 3.13 the frame keeps that dict, and with it every model and tensor that the script later deletes.
    if type(local) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.gettrace() is None:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
            local.pop(name, None)
    return found


@lru_cache(maxsize=16)
def _keeps_locals(statement: Statement | None) -> bool:
    """Return whether a function may keep the dict of `locals()`, which is the one that `f_locals` fills in."""
    nodes = ast.walk(statement.scope) if statement else ()
    assigned = (ast.unparse(node.value) for node in nodes if isinstance(node, ast.Assign))
    return statement is None or "locals()" in assigned


def value_of(node: ast.expr, names: dict[str, Any]) -> Any:
    """Return the value of a name, an attribute, a dict's entry or a list's length, or None. No script code is run."""
    match node:
        case ast.Name(name):
            return names.get(name, getattr(builtins, name, None))
        case ast.Attribute(owner, name):
            return _attribute(value_of(owner, names), name)
        case ast.Subscript(owner, ast.Constant(key)):
            table = value_of(owner, names)
            return dict.get(table, key) if issubclass(type(table), dict) else None
        case ast.Call(ast.Name("len"), [inner]):
            return len(items) if type(items := value_of(inner, names)) is list else None
    return None


def _attribute(owner: Any, name: str) -> Any:
    """Return an attribute as it is stored. A torch module keeps its buffers in a table of their own."""
    buffers = inspect.getattr_static(owner, "_buffers", None)
    return inspect.getattr_static(owner, name, buffers.get(name) if type(buffers) is dict else None)


def statement_of(frame: FrameType) -> Statement | None:
    """Return the statement that a frame is at, or None if its source can't be read."""
    return _statement_at(frame.f_code, frame.f_code.co_filename, frame.f_lineno)


def now_in(code: CodeType) -> tuple[FrameType, Statement] | None:
    """Return the frame that runs this code and the statement that it is at, or None if either can't be found."""
    frame = running(code)
    return (frame, statement) if frame and (statement := statement_of(frame)) else None


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """Return the source of a function, or None if that can't be read."""
    tree = source_of(code)
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)) if tree else ()
    first_lines = ((node, node.decorator_list[0].lineno if node.decorator_list else node.lineno) for node in functions)
    return next((node for node, line in first_lines if line == code.co_firstlineno), None)


def source_of(code: CodeType) -> ast.Module | None:
    """Return the parsed file that has this code, or None if its source can't be read."""
    return _parsed("".join(linecache.getlines(code.co_filename)))


@lru_cache(maxsize=256)
def _statement_at(code: CodeType, file: str, line: int) -> Statement | None:  # A file may be run again after an edit.
    linecache.checkcache(file)
    tree = _parsed("".join(linecache.getlines(file)))
    around: list[Any] = [tree] if tree else []
    while around and (inner := _inner_statement(around[-1], line)):
        around.append(inner)
    if len(around) < 2:
        return None
    *outer, node = around
    scope = max(index for index, part in enumerate(outer) if isinstance(part, _SCOPES))
    loops = tuple(part for part in outer[scope:] if isinstance(part, ast.For | ast.While))
    return Statement(node, loops, outer[scope])


def _inner_statement(node: ast.AST, line: int) -> ast.AST | None:
    """Return the statement inside `node` that is on this line. Of several, it is the one that calls `next`."""
    if isinstance(node, ast.For) and node.lineno == line:
        return None
    parts = (part for part in ast.iter_child_nodes(node) if isinstance(part, ast.stmt | ast.ExceptHandler))
    on_line = [part for part in parts if part.lineno <= line <= (part.end_lineno or 0)]
    return next((part for part in on_line[1:] if "next(" in ast.unparse(part)), next(iter(on_line), None))


@lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return None
