"""Tell from a script's source whether it sets its LoRA's scale as it trains, as for a slider or a warm-up."""

import ast
from functools import lru_cache

from ckptfix.targets.scripts.script_edits import RESCALING, name_of
from ckptfix.targets.scripts.script_text import syntax_tree


@lru_cache(maxsize=2)
def is_in_training_loop(source: str) -> bool:
    """Return whether a loop with a backward pass sets the scale, itself or through a function of the script."""
    nodes = list(ast.walk(syntax_tree(source) or ast.Pass()))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    setting = RESCALING | {function.name for function in functions if _names(function) & RESCALING}
    loops = (_names(node) for node in nodes if isinstance(node, ast.For | ast.While))
    return any("backward" in names and names & setting for names in loops)


def _names(code: ast.AST) -> set[str | None]:
    return set(map(name_of, ast.walk(code)))
