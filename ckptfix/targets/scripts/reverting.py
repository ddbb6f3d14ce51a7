"""Tell from a script's source whether it may put earlier weights back, or renew its optimizer, while it trains."""

import ast
import math
import re
from collections.abc import Iterable

from ckptfix.core.target import Command
from ckptfix.targets.scripts import flag_values, prepared
from ckptfix.targets.scripts.averaging import is_average
from ckptfix.targets.scripts.flag_values import Flags
from ckptfix.targets.scripts.script_edits import name_of

_LOADS_WEIGHTS = r"load_(state|state_dict|model|adapter)|set_peft_model_state_dict|\w*(restore|load|revert)\w*_best\w*"
_RESETS = re.compile(r"^--(reset|restart|reinit|fresh|new)[-_]opt")
_NO_MODEL = re.compile(r"(^|_)opt|sched|scaler|loader|sampler")


def may_revert(command: Command | None) -> bool:
    """Return whether the script loads weights in its training loop, or between that loop and a last save."""
    flags = flag_values.of(command)
    loops = _training_loops(flags)
    end = max((loop.end_lineno or 0 for loop in loops), default=math.inf)
    last_save = max((save.lineno for save in flags.calls("save_state")), default=0)
    after = [call for call in flags.calls(r"\w+") if end < call.lineno < last_save]
    return _loads_weights(flags, _reached(flags, [*loops, *after]))


def differences_by_design(command: Command | None) -> set[str]:
    """Return the codes of the differences from a checkpoint that the script makes on purpose.

    A resumed loop may begin with a new phase, which rewinds the weights or has an optimizer of its own. A flag such as
    `--reset_optimizer`, or a line that clears the optimizer's state, is no accident either.
    """
    flags = flag_values.of(command)
    loads = set(flags.calls("load_state"))
    bodies = (_reached(flags, [loop]) for loop in _training_loops(flags))
    reached = {part for body in bodies if loads.isdisjoint(body) for part in body}
    codes = {"weights-not-restored", "weights-left-initial"} if _loads_weights(flags, reached) else set()
    is_cleared = any(ast.unparse(call.func).endswith(".state.clear") for call in flags.calls("clear"))
    is_asked = any(flag.is_on and flag.is_typed and _RESETS.search(flag.spelling) for flag in flags.values.values())
    if is_cleared or is_asked or not reached.isdisjoint(flags.calls(prepared.OPTIMIZER)):
        codes |= {"moments-not-restored", "state-not-restored"}
    return codes


def _training_loops(flags: Flags) -> list[ast.For | ast.While]:
    marks = {*flags.calls("save_state"), *flags.calls("backward")}
    return [node for node in flags.nodes if isinstance(node, ast.For | ast.While) and marks & {*ast.walk(node)}]


def _reached(flags: Flags, starts: Iterable[ast.AST]) -> set[ast.AST]:
    """Return all parts of these nodes, and of the script's functions that they may call."""
    reached = {part for start in starts for part in ast.walk(start)}
    functions = {node for node in flags.nodes if isinstance(node, ast.FunctionDef)}
    while True:
        names = {name_of(node.func) for node in reached if isinstance(node, ast.Call)}
        called = {function for function in functions if function.name in {*names, "__call__"}}
        if not called:
            return reached
        functions -= called
        reached.update(part for function in called for part in ast.walk(function))


def _loads_weights(flags: Flags, reached: set[ast.AST]) -> bool:
    return any(call in reached and _is_for_model(call) for call in flags.calls(_LOADS_WEIGHTS))


def _is_for_model(call: ast.Call) -> bool:
    owner = (name_of(call.func.value) or "") if isinstance(call.func, ast.Attribute) else ""
    return not (_NO_MODEL.search(owner.lower()) or is_average(owner))
