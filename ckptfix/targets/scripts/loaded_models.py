"""Find the adapters and models that a script has a library load from its checkpoint, as its source shows."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from ckptfix.core.target import Command
from ckptfix.targets.scripts import at_resume, flag_values, script_text
from ckptfix.targets.scripts.flag_values import Flags
from ckptfix.targets.scripts.script_edits import name_of

_PEFT_CLASSES = r"\b((Auto)?Peft(Mixed)?Model\w*|(Peft|Lora)Config)\.from_pretrained$"

_ADAPTER_PATHS = ("model_id", "peft_model_id", "pretrained_model_name_or_path")


@dataclass(frozen=True)
class AdapterLoad:
    """A call of one of PEFT's loaders on the checkpoint."""

    prefix: str  # This is the subfolder with its slash, or is empty.
    reads_weights: bool
    reads_config: bool


def may_load_adapter(command: Command | None) -> bool:
    """Return whether the script calls any of PEFT's loaders."""
    return bool(_adapter_calls(flag_values.of(command)))


def may_read_adapter_config(command: Command | None) -> bool:
    """Return False only if the script's own source resumes, and loads no more of an adapter than its weights."""
    flags = flag_values.of(command)
    loaders = {name_of(call.func) for call in _adapter_calls(flags)}
    is_named = script_text.names_file(command, "adapter_config.json")
    loads_weights = bool(flags.calls("set_peft_model_state_dict")) and loaders <= {"load_peft_weights"}
    loads_none = bool(at_resume.resuming_calls(flags)) and not (loaders or flags.calls("register_load_state_pre_hook"))
    return is_named or not (loads_weights or loads_none)


def adapters_in_checkpoint(command: Command | None) -> Iterator[AdapterLoad]:
    """Yield what PEFT always reads from the folder that the script gives to `load_state`, in its load hook too."""
    flags = flag_values.of(command)
    variable, calls = at_resume.run_with_load(flags, _adapter_calls(flags))
    saves = [save for save in flags.calls("save_pretrained") if variable in ast.unparse(save)]
    yield from _adapter_loads(variable, calls, saves)
    for variable, calls in at_resume.run_in_hooks(flags, _adapter_calls(flags)):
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
    for variable, calls in at_resume.run_in_hooks(flags, flags.calls("from_pretrained")):
        for call in (call for call in calls if call.args):
            inner = [keyword.value for keyword in call.keywords if keyword.arg == "subfolder"]
            found.add(_subfolder(ast.Call(ast.Name("join"), [call.args[0], *inner], []), variable))
    return set(filter(None, found))


def _adapter_calls(flags: Flags) -> list[ast.Call]:
    built = (call for call in flags.calls("from_pretrained") if re.search(_PEFT_CLASSES, ast.unparse(call.func)))
    own = {node.name for node in flags.nodes if isinstance(node, ast.FunctionDef)}
    return [*built, *(call for call in flags.calls("load_adapter|load_peft_weights") if name_of(call.func) not in own)]
