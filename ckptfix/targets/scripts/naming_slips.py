"""Find two common slips in how a script of the user's own handles the name of the folder that it loads."""

import ast
import re

from ckptfix.core.target import Command
from ckptfix.targets.scripts.resuming import FLAG, Flow
from ckptfix.targets.scripts.script_text import source, syntax_tree

_LISTING = re.compile(r"\b(listdir|glob|iterdir)\(")
# Any other call may turn a name into its number.
_PLAIN_CALLS = {"sorted", "max", "list", "str", "Path", "join", "listdir", "glob", "iterdir", "startswith", "isdir"}
_LAST_AS_TEXT = re.compile(r"\bsorted\(.*\[-1\]|\bmax\(", re.DOTALL)
_TIDYING = re.compile(r"strip\(|(norm|abs|real)path\(|Path\(|removesuffix\(")
_DEEPEST = 4  # A value is followed back through this many assignments.


def sorts_as_text(command: Command) -> bool:
    """Return whether the script takes the last of a folder's names in alphabetical order, so that 5 follows 10."""
    flow = _flow(command)
    text = "\n".join(_steps_to_load(flow)) if flow and not flow.sorts_in_place else ""
    has_slip = "checkpoint" in text.replace(FLAG, "") and _LISTING.search(text) and _LAST_AS_TEXT.search(text)
    is_plain = set(re.findall(r"(\w+)\(", text)) <= _PLAIN_CALLS and not re.search(r"\b(key|reverse)=", text)
    return bool(has_slip) and is_plain


def fails_on_trailing_slash(command: Command) -> bool:
    """Return whether the script takes its step from the end of the path as it was typed."""
    flow, text = _flow(command), source(command) or ""
    steps = _steps_to_load(flow) if flow else []
    if flow is None or not any(re.fullmatch(rf"\w+\.{FLAG}", step) for step in steps) or flow.is_changed(FLAG):
        return False
    names = "|".join(re.escape(ast.unparse(loaded)) for loaded in flow.loaded)
    parses = re.search(rf"""(?m)^[^#\n]*\bint\(({names})\.split\(["'][-_]["']\)\[-1\]\)""", text)
    may_cope = re.search(rf"\bexcept\b|{FLAG}[^)]*type=(?!str\b)", text)
    return bool(parses) and not (may_cope or _TIDYING.search("\n".join(steps)))


def _flow(command: Command) -> Flow | None:
    tree = syntax_tree(source(command) or "")
    return Flow(tree) if tree else None


def _steps_to_load(flow: Flow) -> list[str]:
    """Return the source of each value that the loaded path is made from, the earliest first."""
    found, level = list(flow.loaded), flow.loaded
    for _ in range(_DEEPEST):
        names = {node.id for value in level for node in ast.walk(value) if isinstance(node, ast.Name)}
        level = [new for target, new in flow.assigned if ast.unparse(target) in names and new not in found]
        found += level
    return [ast.unparse(value) for value in reversed(found)]
