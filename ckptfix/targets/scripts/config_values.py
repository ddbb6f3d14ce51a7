"""Find the values that a script takes from a YAML or JSON file which one of its flags names."""

import ast
import json
import re
from collections.abc import Iterator, Sequence

from ckptfix.core.target import Command
from ckptfix.targets.command import directory
from ckptfix.targets.scripts import script_text
from ckptfix.targets.scripts.script_edits import name_of

_MAX_BYTES = 1_000_000
_READER = r"yaml\.(safe_|full_)?load|json\.loads?|OmegaConf\.load"
# With any of these, the script may change what it has read.
_CHANGING = r"update|setattr|merge\w*|\w*overrid\w*"


def entries(command: Command, name: str) -> dict[str, object] | None:
    """Return the mapping in a YAML or JSON file that the command names, or None if it can't be read."""
    import yaml

    path = directory(command) / name
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            return None
        text = path.read_text(encoding="utf-8")
        found = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return None
    return {str(key): value for key, value in found.items()} if isinstance(found, dict) else None


def number(expression: ast.expr, command: Command, nodes: Sequence[ast.AST]) -> float | None:
    """Return the number that an expression such as `config["lora"]["alpha"]` reads, unless it may be changed."""
    variable, keys = _path_of(expression)
    if not (variable and keys) or _may_change(variable, keys, nodes):
        return None
    value: object = next(_files_read_into(variable, command, nodes), None)
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return float(value) if isinstance(value, int | float) and 0 < value < 1e18 else None


def _path_of(expression: ast.AST) -> tuple[str | None, list[str]]:
    """Return the variable at the root of a chain of subscripts and attributes, and the keys in that chain."""
    match expression:
        case ast.Name(variable):
            return variable, []
        case ast.Subscript(holder, ast.Constant(str(key))) | ast.Attribute(holder, key):
            root, keys = _path_of(holder)
            return root, [*keys, key]
    return None, []


def _may_change(variable: str, keys: Sequence[str], nodes: Sequence[ast.AST]) -> bool:
    """Return whether the script may give the variable, or the entry at these keys, another value."""
    stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    entry_keys = (_path_of(node)[1][-1:] for node in stores if isinstance(node, ast.Subscript | ast.Attribute))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    return (
        sum(isinstance(node, ast.Name) and node.id == variable for node in stores) != 1
        or any(not last or last[0] in keys for last in entry_keys)
        or any(re.fullmatch(_CHANGING, name_of(call.func) or "") and variable in _names_in(call) for call in calls)
    )


def _files_read_into(variable: str, command: Command, nodes: Sequence[ast.AST]) -> Iterator[dict[str, object] | None]:
    """Yield the entries of the file that the script parses into this variable, if one flag names that file."""
    text = script_text.read(command)
    values = {**(text.defaults if text else {}), **command.flags}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(reader, [source, *_])) if name == variable:
                if re.fullmatch(_READER, ast.unparse(reader)):
                    opened = _opened_as(source, node, nodes)
                    named = [part.attr for part in ast.walk(opened) if isinstance(part, ast.Attribute)]
                    files = [values[flag] for flag in named if flag in values]
                    if len(files) == 1 and files[0] and not _is_assigned(named, nodes):
                        yield entries(command, files[0])


def _opened_as(source: ast.expr, assignment: ast.Assign, nodes: Sequence[ast.AST]) -> ast.expr:
    """Return the `open(...)` of the `with` around this assignment, if the source is its variable."""
    blocks = (node for node in nodes if isinstance(node, ast.With) and assignment in node.body)
    opened = {name_of(i.optional_vars): i.context_expr for block in blocks for i in block.items if i.optional_vars}
    return opened.get(name_of(source), source)


def _is_assigned(attributes: Sequence[str], nodes: Sequence[ast.AST]) -> bool:
    return any(isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store) and n.attr in attributes for n in nodes)


def _names_in(call: ast.Call) -> set[str]:
    return {node.id for node in ast.walk(call) if isinstance(node, ast.Name)}
