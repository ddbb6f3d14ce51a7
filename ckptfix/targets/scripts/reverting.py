"""Tell from a script's source whether it may put earlier weights back into its model while it trains."""

import ast
import re

from ckptfix.core.target import Command
from ckptfix.targets.scripts import flag_values
from ckptfix.targets.scripts.averaging import is_average
from ckptfix.targets.scripts.script_edits import name_of

_LOADS_WEIGHTS = r"load_(state|state_dict|model|adapter)|set_peft_model_state_dict|\w*(restore|load|revert)\w*_best\w*"
_NO_MODEL = re.compile(r"(^|_)opt|sched|scaler|loader|sampler")


def may_revert(command: Command | None) -> bool:
    """Return whether the script loads weights in its training loop, or between that loop and a last save."""
    flags = flag_values.of(command)
    saves = flags.calls("save_state")
    marks = {*saves, *flags.calls("backward")}
    loops = [node for node in flags.nodes if isinstance(node, ast.For | ast.While) and marks & {*ast.walk(node)}]
    reached = {part for loop in loops for part in ast.walk(loop)}
    if loops:
        end, last_save = max(loop.end_lineno or 0 for loop in loops), max((save.lineno for save in saves), default=0)
        reached.update(call for call in flags.calls(r"\w+") if end < call.lineno < last_save)
    functions = {node for node in flags.nodes if isinstance(node, ast.FunctionDef)}
    while True:
        names = {name_of(node.func) for node in reached if isinstance(node, ast.Call)}
        called = {function for function in functions if function.name in {*names, "__call__"}}
        if not called:
            return any(call in reached and _is_for_model(call) for call in flags.calls(_LOADS_WEIGHTS))
        functions -= called
        reached.update(part for function in called for part in ast.walk(function))


def _is_for_model(call: ast.Call) -> bool:
    owner = (name_of(call.func.value) or "") if isinstance(call.func, ast.Attribute) else ""
    return not (_NO_MODEL.search(owner.lower()) or is_average(owner))
