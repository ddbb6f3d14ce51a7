"""Find two common slips in how a script of the user's own handles the name of the folder that it loads."""

import ast
import re
from collections.abc import Sequence

from ckptfix.core.target import Command
from ckptfix.targets.scripts import resuming
from ckptfix.targets.scripts.resuming import FLAG, Flow
from ckptfix.targets.scripts.script_edits import name_of
from ckptfix.targets.scripts.script_text import source, syntax_tree

_LISTING = re.compile(r"\b(listdir|glob|iterdir)\(")
# Any other call may turn a name into its number.
_PLAIN_CALLS = {"sorted", "max", "list", "str", "Path", "join", "listdir", "glob", "iterdir", "startswith", "isdir"}
_LAST_AS_TEXT = re.compile(r"\bsorted\(.*\[-1\]|\bmax\(", re.DOTALL)
_TIDYING = re.compile(r"strip\(|(norm|abs|real)path\(|Path\(|removesuffix\(|dirname\(|replace\('/'|\[:-1\]")
_MAY_READ_NUMBER = re.compile(r"(load|open|read)\w*\(|\bor\b")  # Then it may come from a file or a default.
_OF_FLAG_ITSELF = re.compile(rf"basename\(\w+\.{FLAG}( or '')?\)")
_PARSING = re.compile(r"\b(parse|get)_args\(\)$")  # This gives the arguments, and makes nothing of them.
_DEEPEST = 4  # A value is followed back through this many assignments.


def sorts_as_text(command: Command) -> bool:
    """Return whether the script takes the last of a folder's names in alphabetical order, so that 5 follows 10."""
    flow = _flow(command)
    text = "\n".join(_steps(flow, flow.loaded)) if flow and not flow.sorts_in_place else ""
    lists_saves = "checkpoint" in text.replace(FLAG, "") or re.search(r"sorted\(os\.listdir\(\w+\.output_dir\)\)", text)
    has_slip = lists_saves and _LISTING.search(text) and _LAST_AS_TEXT.search(text)
    is_plain = set(re.findall(r"(\w+)\(", text)) <= _PLAIN_CALLS and not re.search(r"\b(key|reverse)=", text)
    return bool(has_slip) and is_plain


def cannot_take_trailing_slash(command: Command) -> bool:
    """Return whether the script is known to fail on a resume path that ends in a slash. Others may need that slash."""
    way, flow = resuming.of(command), _flow(command)
    loads_last_part = flow is not None and not flow.is_changed(FLAG) and _is_from_end(_steps(flow, flow.loaded))
    return bool(way and way.keeps_only_name) or loads_last_part or parses_end_of_path(command)


def parses_end_of_path(command: Command) -> bool:
    """Return whether the script takes its step from the end of the path as it was typed."""
    text = source(command) or ""
    tree = syntax_tree(text) if FLAG in text else None
    may_cope = re.search(rf"\bexcept\b|\.is(digit|decimal|numeric)\(|{FLAG}[^)]*type=(?!str\b)", text)
    if tree is None or may_cope or (flow := Flow(tree)).is_changed(FLAG) or not flow.loaded:
        return False
    # Under `if name.startswith("step_")`, the number is not parsed if the name is empty.
    guarded: set[ast.AST] = set()
    for branch in (node for node in ast.walk(tree) if isinstance(node, ast.If | ast.IfExp)):
        if _is_from_end(_steps(flow, [branch.test])):
            guarded.update(*map(ast.walk, branch.body if isinstance(branch, ast.If) else [branch.body]))
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node not in guarded)
    numbers = (_steps(flow, call.args) for call in calls if name_of(call.func) == "int")
    return any(_is_from_end(steps) and not _MAY_READ_NUMBER.search("\n".join(steps)) for steps in numbers)


def _is_from_end(steps: Sequence[str]) -> bool:
    """Return whether these steps take the last part of the resume flag, with nothing that drops a slash first."""
    text = "\n".join(steps)
    takes_end = re.search(r"basename\(|split\('[-_/]'\)\[-1\]$", text, re.MULTILINE)
    return bool(_OF_FLAG_ITSELF.search(text) or (takes_end and f".{FLAG}" in text and not _TIDYING.search(text)))


def _flow(command: Command) -> Flow | None:
    tree = syntax_tree(source(command) or "")
    return Flow(tree) if tree else None


def _steps(flow: Flow, values: Sequence[ast.expr]) -> list[str]:
    """Return the source of these values and of each value that they are made from, the earliest first."""
    found, level = list(values), values
    for _ in range(_DEEPEST):
        names = {node.id for value in level for node in ast.walk(value) if isinstance(node, ast.Name)}
        level = [new for target, new in flow.assigned if ast.unparse(target) in names and new not in found]
        level = [new for new in level if not _PARSING.search(ast.unparse(new))]
        found += level
    return [ast.unparse(value) for value in reversed(found)]
