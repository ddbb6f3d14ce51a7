"""Read a training script's source and summarise it. The script is parsed, and never run."""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache

from ckptfix.core.target import Command, ScriptText
from ckptfix.targets.command import script_path
from ckptfix.targets.scripts import lora_layers, statements
from ckptfix.targets.scripts.script_edits import Building, name_of

_MAX_BYTES = 2_000_000
# With any of these, the arguments may come from somewhere else than the command line and the defaults.
_OTHER_ARGUMENTS = re.compile(
    r"fromfile_prefix_chars|Namespace\(|setattr\(\s*args|(args\.__dict__|vars\(args\))\.update"
    r"|\bargs\s*=\s*\w+(\[|\.get\()[\"']args"
)


def source(command: Command) -> str | None:
    """Return the script's source, or None if it is not on this machine, can't be read or is too large."""
    try:
        path = script_path(command)
        if path.is_file() and path.stat().st_size <= _MAX_BYTES:
            return path.read_text(encoding="utf-8-sig", errors="replace")
    except (OSError, IndexError):
        return None
    return None


def names_file(command: Command | None, name: str) -> bool:
    """Return whether the script has this name of a file or folder in quotes, alone or as part of a path."""
    return bool(command and re.search(rf"[\"'/]{re.escape(name)}[\"'/]", source(command) or ""))


@lru_cache(maxsize=2)
def syntax_tree(text: str) -> ast.Module | None:
    """Return the parsed source, or None if it can't be parsed."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The script's invalid escapes are not ckptfix's to report.
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None


def read(command: Command) -> ScriptText | None:
    """Return a summary of the script's source, or None if the script can't be found or parsed."""
    text = source(command)
    return of_source(text) if text else None


@lru_cache(maxsize=2)  # Every checkpoint of a run is judged for the same script.
def of_source(text: str) -> ScriptText | None:
    """Return a summary of a script's source, or None if it can't be parsed."""
    if (tree := syntax_tree(text)) is None:
        return None
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    declared = dict(filter(None, map(_declaration, calls)))
    new_defaults = [keyword for call in calls if name_of(call.func) == "set_defaults" for keyword in call.keywords]
    declared |= {keyword.arg: _literal(keyword.value) for keyword in new_defaults if keyword.arg in declared}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assigned = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    only_read = {node.attr for node in attributes} - assigned
    has_other_arguments = _OTHER_ARGUMENTS.search(text) or any(keyword.arg is None for keyword in new_defaults)
    building = Building(nodes)
    return ScriptText(
        is_as_stock=building.is_as_stock() and not has_other_arguments,
        statements=statements.digests(tree),
        has_own_scheduler=building.has_own_scheduler(),
        trains_what_it_saves=building.trains_what_it_saves,
        takes_only_flags=not has_other_arguments,
        fixed=building.fixed_flags(),
        names=frozenset(filter(None, map(name_of, nodes))),
        declared=declared,
        modules=dict(_modules(nodes)),
        layers=lora_layers.choice(nodes),
        defaults={
            flag: str(default)
            for flag, default in declared.items()
            if type(default) in (int, float, str) and flag in only_read and not has_other_arguments
        },
        prepared_as=frozenset(
            ast.unparse(node.targets[0])
            for node in nodes
            if isinstance(node, ast.Assign)
            and isinstance(node.value, ast.Call)
            and name_of(node.value.func) == "prepare"
        ),
        prepared=frozenset(
            ast.unparse(argument) for call in calls if name_of(call.func) == "prepare" for argument in call.args
        ),
    )


def _modules(nodes: Sequence[ast.AST]) -> Iterator[tuple[str, str]]:
    """Yield the name of each class that the script defines or imports, with the module that it is from."""
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            yield node.name, "__main__"
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.asname or alias.name, "." * node.level + (node.module or "")) for alias in node.names)


def _declaration(call: ast.Call) -> tuple[str, object] | None:
    """Return the flag and the default of a call to `add_argument`. A default that is computed counts as none."""
    if name_of(call.func) != "add_argument":
        return None
    spellings = [str(argument.value) for argument in call.args if isinstance(argument, ast.Constant)]
    flag = next((spelling[2:].replace("-", "_") for spelling in spellings if spelling.startswith("--")), None)
    default = next((keyword.value for keyword in call.keywords if keyword.arg == "default"), None)
    return (flag, _literal(default)) if flag else None


def _literal(value: ast.expr | None) -> object:
    """Return the value of a constant or of a fraction such as `3 / 4`, and None for anything else."""
    match value:
        case ast.Constant(constant):
            return constant
        case ast.BinOp(ast.Constant(int(top)), ast.Div(), ast.Constant(int(bottom))) if bottom and top < 1e18:
            return top / bottom
    return None
