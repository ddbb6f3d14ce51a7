"""The files that a script's own code saves into a checkpoint and loads from it, as its source shows."""

import ast
import re
from collections.abc import Collection, Iterator

from ckptfix.target import Command
from ckptfix.targets import flag_values, script_text
from ckptfix.targets.flag_values import Flags
from ckptfix.targets.script_edits import name_of

_LOADS = "load|load_file|load_model|safe_open|read_text|read_bytes"
_SAVES = "save|save_file|save_model|write_text|write_bytes"
_EXISTS = ("exists", "isfile", "is_file")
_ALWAYS = ("is_main_process", "is_local_main_process", "is_world_process_zero", "should_save")


def loads(command: Command | None, name: str) -> bool:
    """Return whether a resume with these flags loads the file, at least if it is there."""
    return any(all(map(_is_existence, tests)) for tests in _ways(command, name, is_saving=False))


def misses(command: Command | None, name: str) -> bool:
    """Return whether the file can't rightly be absent: the script always loads it, or always saves it to load it."""
    is_always_saved = any(not tests for tests in _ways(command, name, is_saving=True))
    return any(not tests for tests in _ways(command, name, is_saving=False)) or (
        is_always_saved and loads(command, name)
    )


def _ways(command: Command | None, name: str, *, is_saving: bool) -> Iterator[list[ast.expr]]:
    """For each call that saves or loads the file, yield the conditions on it that are not known to hold."""
    if not script_text.names_file(command, name):
        return
    flags = flag_values.of(command)
    paths = {name_of(n.targets[0]) for n in flags.nodes if isinstance(n, ast.Assign) and _has_name(n.value, name, ())}
    opened = [call for call in flags.calls("open") if bool(re.search(r"'[wax]b?\+?'", ast.unparse(call))) == is_saving]
    trainers = set(flags.calls("save_state" if is_saving else "load_state"))
    for call in (*opened, *flags.calls(_SAVES if is_saving else _LOADS)):
        if _has_name(call, name, paths - {None}):
            yield [test for test in _conditions(call, flags, trainers) if not _holds(test, flags)]


def _has_name(expression: ast.AST, name: str, variables: Collection[str | None]) -> bool:
    return any(
        str(part.value).rpartition("/")[2] == name if isinstance(part, ast.Constant) else name_of(part) in variables
        for part in ast.walk(expression)
    )


def _conditions(call: ast.Call, flags: Flags, trainers: set[ast.Call]) -> Iterator[ast.expr]:
    """Yield what must be true for the call to run, apart from what the trainer's own save or load needs too."""
    for node in flags.nodes:
        if not isinstance(node, ast.If | ast.IfExp | ast.Try):
            continue
        body = [node.body] if isinstance(node, ast.IfExp) else node.body
        inside = {part for statement in body for part in ast.walk(statement)}
        if call not in ast.walk(node) or (call in inside and not inside.isdisjoint(trainers)):
            continue
        if isinstance(node, ast.Try) or call not in inside:
            yield ast.Constant(None)  # Nothing is known of an `else` or of what is caught.
        elif isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And):
            yield from node.test.values
        else:
            yield node.test


def _holds(test: ast.expr, flags: Flags) -> bool:
    if flag := flags.read_by(test):
        return flag.is_on
    return name_of(test) in (*_ALWAYS, "resume_from_checkpoint") or "__name__" in ast.unparse(test)


def _is_existence(test: ast.expr) -> bool:
    return isinstance(test, ast.Call) and name_of(test.func) in _EXISTS
