"""Find the files that a script's own code saves into a checkpoint and loads from it, as its source shows."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from ckptfix.core.target import Command
from ckptfix.targets.scripts import before_load, flag_values, plain_loop, script_text
from ckptfix.targets.scripts.branches import Branches
from ckptfix.targets.scripts.flag_values import Flag, Flags
from ckptfix.targets.scripts.script_edits import name_of

_LOADS = "load|load_file|load_model|safe_open|read_text|read_bytes"
_SAVES = "save|save_file|save_model|write_text|write_bytes"
_EXISTS = ("exists", "isfile", "is_file")
_MAIN_PROCESS_TESTS = ("is_main_process", "is_local_main_process", "is_world_process_zero", "should_save")
_PEFT_CLASSES = r"\b((Auto)?Peft(Mixed)?Model\w*|(Peft|Lora)Config)\.from_pretrained$"
_ADAPTER_PATHS = ("model_id", "peft_model_id", "pretrained_model_name_or_path")


@dataclass(frozen=True)
class AdapterLoad:
    """A call of one of PEFT's loaders on the checkpoint."""

    prefix: str  # This is the subfolder with its slash, or is empty.
    reads_weights: bool
    reads_config: bool


def loads(command: Command | None, name: str) -> bool:
    """Return whether a resume with these flags loads the file, at least if it is there."""
    return any(all(map(_is_existence, tests)) for tests in _conditions_to_file(command, name, is_saving=False))


def may_load(command: Command | None, name: str) -> bool:
    """Return whether the script has a way to load the file that no flag rules out."""
    ways = _conditions_to_file(command, name, is_saving=False)
    return any(not any(_flag_behind(test, flag_values.of(command)) for test in tests) for tests in ways)


def requires(command: Command | None, name: str) -> bool:
    """Return whether the script needs the file: it always loads it, or it always saves it and loads it if present."""
    is_always_saved = any(not tests for tests in _conditions_to_file(command, name, is_saving=True))
    return any(not tests for tests in _conditions_to_file(command, name, is_saving=False)) or (
        is_always_saved and loads(command, name)
    )


def named_in_checkpoint(command: Command | None) -> set[str]:
    """Return the file names that the script joins to the folder that it resumes from, and then loads."""
    flags = flag_values.of(command)
    reads, names = _file_calls(flags, is_saving=False), set[str]()
    for variable, calls in (_run_with_load(flags, reads), *_run_in_hooks(flags, reads)):
        joined = re.compile(rf"{_joined_to(variable)}([\w-]+\.\w+)'(?! [+%/]|\.format)")
        names.update(name for call in calls for name in joined.findall(ast.unparse(call)))
    return names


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
    patterns = (rf"{_joined_to(variable)}([\w-]+\.\w+)'(?! [+%/]|\.format)" for variable in variables)
    # The optimizer's path may also start at the run's folder, whose other files are no part of a save.
    direct = [pattern for pattern in patterns if any(re.search(pattern, ast.unparse(call)) for call in of_optimizer)]
    names = {name for pattern in direct for save in saves for name in re.findall(pattern, save)}
    return {name for name in names if requires(command, name)}


def may_load_adapter(command: Command | None) -> bool:
    """Return whether the script calls any of PEFT's loaders."""
    return bool(_adapter_calls(flag_values.of(command)))


def may_read_adapter_config(command: Command | None) -> bool:
    """Return False only if the script's own source resumes, and loads no more of an adapter than its weights."""
    flags = flag_values.of(command)
    loaders = {name_of(call.func) for call in _adapter_calls(flags)}
    is_named = script_text.names_file(command, "adapter_config.json")
    loads_weights = bool(flags.calls("set_peft_model_state_dict")) and loaders <= {"load_peft_weights"}
    loads_none = bool(_resuming_calls(flags)) and not (loaders or flags.calls("register_load_state_pre_hook"))
    return is_named or not (loads_weights or loads_none)


def adapters_in_checkpoint(command: Command | None) -> Iterator[AdapterLoad]:
    """Yield what PEFT always reads from the folder that the script gives to `load_state`, in its load hook too."""
    flags = flag_values.of(command)
    variable, calls = _run_with_load(flags, _adapter_calls(flags))
    saves = [save for save in flags.calls("save_pretrained") if variable in ast.unparse(save)]
    yield from _adapter_loads(variable, calls, saves)
    for variable, calls in _run_in_hooks(flags, _adapter_calls(flags)):
        yield from _adapter_loads(variable, calls)


def _adapter_loads(variable: str, calls: Iterable[ast.Call], saves: Collection[ast.Call] = ()) -> Iterator[AdapterLoad]:
    """Yield what these calls of PEFT's loaders read from the folder in this variable."""
    for call in calls:
        may_be_new = any(save.lineno < call.lineno for save in saves)  # It may read back what it has just exported.
        if may_be_new or any(keyword.arg in ("subfolder", None) for keyword in call.keywords):
            continue
        named = [keyword.value for keyword in call.keywords if keyword.arg in _ADAPTER_PATHS]
        is_config, builds = "Config" in ast.unparse(call.func), name_of(call.func) == "from_pretrained"
        has_config = len(call.args) > 4 or any(keyword.arg == "config" for keyword in call.keywords)
        takes_model_first = builds and not is_config and "AutoPeft" not in ast.unparse(call.func)
        for path in named or call.args[takes_model_first:][:1]:
            if (prefix := _subfolder(path, variable)) is not None:
                yield AdapterLoad(prefix, not is_config, builds and not has_config)


def _subfolder(path: ast.expr, variable: str) -> str | None:
    """Return the names that an expression joins to the folder in this variable, each with a slash after it."""
    match path:
        case ast.Call(join, [start, *parts], []) if name_of(join) in ("join", "Path", "str"):
            pass
        case ast.BinOp(start, ast.Div(), part):
            parts = [part]
        case ast.BinOp(start, ast.Add(), ast.Constant(str(text))) | ast.JoinedStr(
            [ast.FormattedValue(start), ast.Constant(str(text))]
        ) if text.startswith("/"):
            parts = [ast.Constant(text[1:])]
        case _:
            return "" if ast.unparse(path) == variable else None
    names = [str(part.value) for part in parts if isinstance(part, ast.Constant)]
    before = _subfolder(start, variable)
    if before is None or len(names) < len(parts) or not all(re.fullmatch(r"[\w-]+(/[\w-]+)*", n) for n in names):
        return None
    return before + "".join(f"{name}/" for name in names)


def models_in_checkpoint(command: Command | None) -> set[str]:
    """Return the subfolders of the checkpoint that the script's load hook always gives to a `from_pretrained`."""
    flags, found = flag_values.of(command), set[str | None]()
    for variable, calls in _run_in_hooks(flags, flags.calls("from_pretrained")):
        for call in (call for call in calls if call.args):
            inner = [keyword.value for keyword in call.keywords if keyword.arg == "subfolder"]
            found.add(_subfolder(ast.Call(ast.Name("join"), [call.args[0], *inner], []), variable))
    return set(filter(None, found))


def _adapter_calls(flags: Flags) -> list[ast.Call]:
    built = (call for call in flags.calls("from_pretrained") if re.search(_PEFT_CLASSES, ast.unparse(call.func)))
    own = {node.name for node in flags.nodes if isinstance(node, ast.FunctionDef)}
    return [*built, *(call for call in flags.calls("load_adapter|load_peft_weights") if name_of(call.func) not in own)]


def _bare_path(path: ast.expr) -> str:
    """Return the source of an expression, without a `str` or `Path` around it."""
    match path:
        case ast.Call(ast.Name("str" | "Path"), [inner]):
            return _bare_path(inner)
    return ast.unparse(path)


def _joined_to(variable: str) -> str:
    """Return a pattern for the source that joins a name to this variable, up to the start of that name."""
    return rf"(?<![\w.]){re.escape(variable)}(?:\)? / '|, '| \+ '/|\}}/)"


def _resuming_calls(flags: Flags) -> list[tuple[ast.Call, ast.expr]]:
    """Return each call that resumes, `load_state` or else the Trainer's `train`, with the folder that it is given."""
    if loads := flags.calls("load_state"):
        return [(call, call.args[0]) for call in loads] if all(len(call.args) == 1 for call in loads) else []
    given = ((call, keyword) for call in flags.calls("train") for keyword in call.keywords)
    return [(call, keyword.value) for call, keyword in given if keyword.arg == "resume_from_checkpoint"]


def _run_with_load(flags: Flags, calls: Iterable[ast.Call]) -> tuple[str, list[ast.Call]]:
    """Return the variable with the folder to resume from, and the calls that always run while it has that value."""
    match _resuming_calls(flags):
        case [(load, folder)]:
            variable = _bare_path(folder)
        case _:
            return "", []
    branches = Branches(flags.nodes, [load])
    stores = [n for n in flags.nodes if isinstance(getattr(n, "ctx", None), ast.Store) and ast.unparse(n) == variable]
    is_set = (variable, f"{variable} is not None")
    certain = []
    for call in calls:
        first, last = sorted((call.lineno, load.lineno))
        is_reassigned = any(first <= getattr(store, "lineno", 0) <= last for store in stores)
        ways = branches.ways_to(call)
        is_always_run = any(all(_holds(test, flags) or ast.unparse(test) in is_set for test in way) for way in ways)
        is_same_variable = flags.read_by(folder) or branches.function_of(call) is branches.function_of(load)
        if is_always_run and is_same_variable and not is_reassigned:
            certain.append(call)
    return variable, certain


def _run_in_hooks(flags: Flags, calls: Collection[ast.Call]) -> Iterator[tuple[str, list[ast.Call]]]:
    """For each load hook that is always registered, yield its folder's parameter and the calls that it always makes."""
    registered = set(flags.calls("register_load_state_pre_hook")) & set(before_load.executed(flags, {}))
    names = {name_of(hook) for call in registered for hook in call.args}
    for hook in (node for node in flags.nodes if isinstance(node, ast.FunctionDef) and node.name in names):
        plain = takewhile(lambda statement: isinstance(statement, ast.Expr | ast.Assign), hook.body)
        reached = {part for statement in plain for part in ast.walk(statement)}
        if len(hook.args.args) == 2 and not any(isinstance(part, ast.IfExp | ast.BoolOp) for part in reached):
            yield hook.args.args[1].arg, [call for call in calls if call in reached]


def _conditions_to_file(command: Command | None, file: str, *, is_saving: bool) -> Iterator[list[ast.expr]]:
    """For each way to a call that saves or loads the file, yield the conditions that are not known to hold."""
    folder, slash, name = file.rpartition("/")
    if name.startswith("adapter_model.") and not is_saving:
        prefixes = {load.prefix for load in adapters_in_checkpoint(command) if load.reads_weights}
        yield from [[]] if folder + slash in prefixes else ()
    if not script_text.names_file(command, name):
        return
    flags = flag_values.of(command)
    paths = {name_of(n.targets[0]) for n in flags.nodes if isinstance(n, ast.Assign) and _has_name(n.value, name, ())}
    given = flags.calls("save_state" if is_saving else "load_state") or plain_loop.optimizer_calls(
        flags, is_saving=is_saving
    )
    branches = Branches(flags.nodes, given)
    folders = [] if is_saving else [_bare_path(folder) for _, folder in _resuming_calls(flags)]
    is_set = {*folders, *(f"{folder} is not None" for folder in folders)}
    for call in _file_calls(flags, is_saving=is_saving):
        for tests in branches.ways_to(call) if _has_name(call, name, paths - {None}) else ():
            yield [test for test in tests if not (_holds(test, flags) or ast.unparse(test) in is_set)]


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


def _holds(test: ast.expr, flags: Flags) -> bool:
    """Return whether a condition is known to be true in the main process of a resumed run."""
    if flag := _flag_behind(test, flags):
        return flag.is_on
    if re.fullmatch(r"state\.global_step( > 0| != 0)?", ast.unparse(test)):  # A Trainer's callback asks so.
        return True
    return name_of(test) in (*_MAIN_PROCESS_TESTS, "resume_from_checkpoint") or "__name__" in ast.unparse(test)


def _flag_behind(test: ast.expr, flags: Flags) -> Flag | None:
    """Return the flag that decides a test: the flag itself, or the one under which a variable is not None."""
    match test:
        case ast.Compare(left, [ast.IsNot()], [ast.Constant(None)]) if not flags.read_by(left):
            variable = ast.unparse(left)
        case ast.Name() | ast.Attribute() if not flags.read_by(test):
            variable = ast.unparse(test)
        case _:
            return flags.read_by(test)
    assignments = [
        node for node in flags.nodes if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == variable
    ]
    match [node for node in assignments if ast.unparse(node.value) != "None"]:
        case [ast.Assign(value=ast.IfExp(condition, ast.Call(), ast.Constant(None)))]:
            return flags.read_by(condition)
        case [ast.Assign(value=ast.Call()) as built]:
            guards = [node.test for node in flags.nodes if isinstance(node, ast.If) and built in node.body]
            return flags.read_by(guards[0]) if guards else None
    return None


def _is_existence(test: ast.expr) -> bool:
    return isinstance(test, ast.Call) and name_of(test.func) in _EXISTS
