"""Tell from a script's source whether it updates its EMA less often than at every step."""

import ast
import re
from collections.abc import Iterator

from ckptfix.core.target import Command
from ckptfix.targets.scripts import flag_values
from ckptfix.targets.scripts.script_edits import name_of

_STORING = re.compile(r"save|state_dict|dump|log")


def is_average(name: str) -> bool:
    """Return whether a name suggests an average of the weights, an EMA or SWA."""
    return bool(re.search(r"(?<![a-z])(ema|swa)(?![a-z])", name.lower()))


def may_rest(command: Command | None) -> bool:
    """Return whether the script's average may rightly be the same in two saves.

    That is so unless the loop that calls `backward` uses the average at each pass, and the average's class has no
    period of its own. Without such a loop in the source, nothing suggests it.
    """
    nodes = flag_values.of(command).nodes
    classes = (node for node in nodes if isinstance(node, ast.ClassDef) and is_average(node.name))
    loops = [node for node in nodes if isinstance(node, ast.For | ast.While) and _calls(node, "backward")]
    innermost = [loop for loop in loops if not any(part is not loop and part in loops for part in ast.walk(loop))]
    is_stepped = any(is_average(name_of(part) or "") for loop in innermost for part in _at_each_pass(loop))
    return any(map(_has_period, classes)) or (bool(innermost) and not is_stepped)


def is_frozen_by_flag(command: Command | None) -> bool:
    """Return whether a flag gives the average a decay of 1, with which it never moves."""
    flags = flag_values.of(command).values
    decays = (flag.value for name, flag in flags.items() if is_average(name) and re.search("decay|momentum|beta", name))
    return any(re.fullmatch(r"1(\.0*)?", decay) for decay in decays)


def _at_each_pass(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the parts of a loop, apart from those that run only every so many steps, or that store something."""
    for child in ast.iter_child_nodes(node):
        is_periodic = isinstance(child, ast.If) and _has_period(child.test)
        if not (is_periodic or (isinstance(child, ast.Call) and _STORING.search(name_of(child.func) or ""))):
            yield child
            yield from _at_each_pass(child)


def _has_period(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Mod) for part in ast.walk(node))


def _calls(node: ast.AST, name: str) -> bool:
    return any(isinstance(part, ast.Call) and name_of(part.func) == name for part in ast.walk(node))
