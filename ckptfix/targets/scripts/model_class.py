"""Tell from a script's source which transformer it trains. Many scripts can train several, and name only some."""

import ast
import re
from collections.abc import Collection

from ckptfix.core.target import Command, ScriptText
from ckptfix.targets.scripts import flag_values
from ckptfix.targets.scripts.branches import Branches
from ckptfix.targets.scripts.script_edits import name_of

TRANSFORMER = re.compile(r"\w+Transformer\w*Model")


def of(command: Command, text: ScriptText) -> str | None:
    """Return the script's one transformer class, unless it may build another model in its place."""
    names = [name for name in text.names if TRANSFORMER.fullmatch(name)]
    if len(names) != 1:
        return None
    if not is_from_diffusers(names[0], text):
        return names[0]  # It counts as an unknown model, on which nothing is changed.
    has_auto_model = "AutoModel" in text.modules and is_from_diffusers("AutoModel", text)
    return names[0] if not has_auto_model and _is_always_built(names[0], command) else None


def is_from_diffusers(name: str, text: ScriptText) -> bool:
    return text.modules.get(name, "diffusers").partition(".")[0] == "diffusers"


def _is_always_built(name: str, command: Command) -> bool:
    flags = flag_values.of(command)
    builds = {*flags.calls(name), *(call for call in flags.calls(r"from_\w+") if _owner(call) == name)}
    branches = Branches(flags.nodes, flags.calls("backward"))
    places = [*builds, *(node for node in flags.nodes if isinstance(node, ast.If) and _both_build(node, builds))]
    ways = (tests for place in places for tests in branches.ways_to(place))
    return any(all("__name__" in ast.unparse(test) for test in tests) for tests in ways)


def _owner(call: ast.Call) -> str | None:
    return name_of(call.func.value) if isinstance(call.func, ast.Attribute) else None


def _both_build(choice: ast.If, builds: Collection[ast.Call]) -> bool:
    """Return whether each branch builds the class, as when one of them quantizes it."""

    def does_build(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.If):
            return _both_build(statement, builds)
        return any(node in builds for node in ast.walk(statement))

    return any(map(does_build, choice.body)) and any(map(does_build, choice.orelse))
