"""Read what a script does at the top of an epoch, before it asks for the first batch."""

import ast
import re

from ckptfix.live.process import frames

_DRAWING_NOTHING = re.compile(r"train|zero_grad|tqdm|enumerate|len|range|print|info|time|set_description|max|min")


def draws_nothing() -> bool:
    """Return whether the loop over epochs is known to have used no random generator on its way to this request."""
    for depth, frame in enumerate(frames.of_script()):
        statement = frames.statement_of(frame)
        if statement is None or not (depth or isinstance(statement.node, ast.For)):
            return False
        block = statement.loops[-1] if statement.loops else statement.scope
        last_line = statement.node.lineno - bool(depth)  # In an outer frame, that line calls the inner one.
        calls = (node for node in ast.walk(block) if isinstance(node, ast.Call) and node.lineno <= last_line)
        if not all(_DRAWING_NOTHING.fullmatch(ast.unparse(call.func).rpartition(".")[2]) for call in calls):
            return False
        if statement.loops:  # A script that seeds at the end of each epoch does so before its loop too.
            return "seed" not in ast.unparse(block)
    return False
