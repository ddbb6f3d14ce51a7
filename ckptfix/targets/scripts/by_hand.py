"""Find the files that a script's own code saves into a checkpoint and loads from it, as its source shows."""

import ast
import re
from collections.abc import Collection, Iterator

from ckptfix.core.target import Command
from ckptfix.targets.scripts import at_resume, flag_values, loaded_models, plain_loop, script_text
from ckptfix.targets.scripts.branches import Branches
from ckptfix.targets.scripts.flag_values import Flags
from ckptfix.targets.scripts.script_edits import name_of

_LOADS = "load|load_file|load_model|safe_open|read_text|read_bytes"
_SAVES = "save|save_file|save_model|write_text|write_bytes"
_EXISTS = ("exists", "isfile", "is_file")


def loads(command: Command | None, name: str) -> bool:
    """Return whether a resume with these flags loads the file, at least if it is there."""
    return any(all(map(_is_existence, tests)) for tests in _conditions_to_file(command, name, is_saving=False))


def always_loads(command: Command | None, name: str) -> bool:
    """Return whether a resume with these flags loads the file without asking whether it is there."""
    return any(not tests for tests in _conditions_to_file(command, name, is_saving=False))


def may_load(command: Command | None, name: str) -> bool:
    """Return whether the script has a way to load the file that no flag rules out."""
    ways = _conditions_to_file(command, name, is_saving=False)
    return any(not any(at_resume.flag_behind(test, flag_values.of(command)) for test in tests) for tests in ways)


def requires(command: Command | None, name: str) -> bool:
    """Return whether the script needs the file: it always loads it, or it always saves it and loads it if present."""
    is_always_saved = any(not tests for tests in _conditions_to_file(command, name, is_saving=True))
    return always_loads(command, name) or (is_always_saved and loads(command, name))


def named_in_checkpoint(command: Command | None) -> set[str]:
    """Return the file names that the script joins to the folder that it resumes from, and then loads."""
    flags = flag_values.of(command)
    reads, names = _file_calls(flags, is_saving=False), set[str]()
    for variable, calls in (at_resume.run_with_load(flags, reads), *at_resume.run_in_hooks(flags, reads)):
        joined = re.compile(_file_in(variable))
        names.update(name for call in calls for name in joined.findall(ast.unparse(call)))
    return names


def saved_with_state(command: Command | None) -> set[str]:
    """Return the files that the script always saves into the folder of `save_state`, and loads when it resumes."""
    flags = flag_values.of(command)
    saves = [ast.unparse(call) for call in _file_calls(flags, is_saving=True)]
    calls = flags.calls("save_state")  # Of several kinds of save, such as the best and the last, one may have more.
    folders = [at_resume.bare_path(call.args[0]) for call in calls if call.args and len(calls) == 1]
    names = {name for folder in folders for save in saves for name in re.findall(_file_in(folder), save)}
    return {name for name in names if requires(command, name)}


def saved_with_optimizer(command: Command | None) -> set[str]:
    """Return the files that a plain loop always saves into the folder of its optimizer, and loads when it resumes."""
    flags = flag_values.of(command)
    saves = [ast.unparse(call) for call in _file_calls(flags, is_saving=True)]
    holders = plain_loop.optimizer_calls(flags, is_saving=True)
    of_optimizer = [call for call in flags.calls("save") if any(part in holders for part in ast.walk(call))]
    variables = {
        part.id
        for call in of_optimizer
        for path in call.args[1:]
        for part in ast.walk(path)
        if isinstance(part, ast.Name)
    }
    patterns = map(_file_in, variables)
    # The optimizer's path may also start at the run's folder, whose other files are no part of a save.
    direct = [pattern for pattern in patterns if any(re.search(pattern, ast.unparse(call)) for call in of_optimizer)]
    names = {name for pattern in direct for save in saves for name in re.findall(pattern, save)}
    return {name for name in names if requires(command, name)}


def _file_in(variable: str) -> str:
    """Return a pattern for the source that joins a file's name to this variable. Its group is that name."""
    return rf"(?<![\w.]){re.escape(variable)}(?:\)? / '|, '| \+ '/|\}}/)([\w-]+\.\w+)'(?! [+%/]|\.format)"


def _conditions_to_file(command: Command | None, file: str, *, is_saving: bool) -> Iterator[list[ast.expr]]:
    """For each way to a call that saves or loads the file, yield the conditions that are not known to hold."""
    folder, slash, name = file.rpartition("/")
    if name.startswith("adapter_model.") and not is_saving:
        prefixes = {load.prefix for load in loaded_models.adapters_in_checkpoint(command) if load.reads_weights}
        yield from [[]] if folder + slash in prefixes else ()
    if not script_text.names_file(command, name):
        return
    flags = flag_values.of(command)
    paths = {name_of(n.targets[0]) for n in flags.nodes if isinstance(n, ast.Assign) and _has_name(n.value, name, ())}
    given = flags.calls("save_state" if is_saving else "load_state") or plain_loop.optimizer_calls(
        flags, is_saving=is_saving
    )
    branches = Branches(flags.nodes, given)
    folders = [] if is_saving else [at_resume.bare_path(folder) for _, folder in at_resume.resuming_calls(flags)]
    is_set = {*folders, *(f"{folder} is not None" for folder in folders)}
    for call in _file_calls(flags, is_saving=is_saving):
        for tests in branches.ways_to(call) if _has_name(call, name, paths - {None}) else ():
            yield [test for test in tests if not (at_resume.holds(test, flags) or ast.unparse(test) in is_set)]


def _file_calls(flags: Flags, *, is_saving: bool) -> list[ast.Call]:
    """Return the calls that write files if `is_saving`, and otherwise those that read files."""
    opened = [call for call in flags.calls("open") if bool(re.search(r"'[wax]b?\+?'", ast.unparse(call))) == is_saving]
    return [*opened, *flags.calls(_SAVES if is_saving else _LOADS)]


def _has_name(expression: ast.AST, name: str, variables: Collection[str | None]) -> bool:
    """Return whether the expression has this file name as a constant, or uses one of these variables."""
    return any(
        str(part.value).rpartition("/")[2] == name if isinstance(part, ast.Constant) else name_of(part) in variables
        for part in ast.walk(expression)
    )


def _is_existence(test: ast.expr) -> bool:
    return isinstance(test, ast.Call) and name_of(test.func) in _EXISTS
