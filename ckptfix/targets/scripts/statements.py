"""Take a digest of each statement with which a script builds, advances, saves or loads its training state.

`make models` lists these digests for every version of diffusers' scripts. A script that has one of their names, and a
statement that none of them had, was edited where it matters. Edits to the data, the loss or the logging don't show.
"""

import ast
import hashlib
import re
from collections.abc import Iterator, Sequence

from ckptfix.targets.scripts.script_edits import name_of

_STATE = re.compile(
    r"optimi[sz]|lr_sched|lora|adapter|peft|target_modules|requires_grad|^(?!n_|num_|total_).*param"
    r"|hook|(save|load)_state|register_|(^|_)ema($|_)",
    re.IGNORECASE,
)
_MODEL = re.compile(r"unet|transformer|controlnet|text_encoder(_\w+)?|(flux_)?(model|controlnet|transformer)")
# These variables decide where the run saves, which step it goes on from, and how long and in which precision it trains.
_PROGRESS = re.compile(r"\w*(_step|_steps|_epoch|_epochs)(_\w+)?|(save_)?path|dirs|accelerator\w*|weight_dtype")
_FLAG_FOR_DATA = re.compile(r"valid|prompt|resolution|crop|flip|data|column|log|report|hub|cache|worker|seed|noise|snr")
_ON_THE_SIDE = re.compile(r"Dataset$|Sampler$|^collate_fn$|^log_validation$|^save_model_card$")
# These calls leave the training state as it is.
_HARMLESS = re.compile(
    r"print\w*|.*(log|valid|sampl|gradient_checkpointing|xformers).*|info|warn\w*|debug"
    r"|clip_grad_\w+|zero_grad|train|eval|save_lora_weights|load_lora_weights"
)


def digests(tree: ast.Module) -> frozenset[str]:
    """Return a digest for each statement that touches the training state, which also covers where that stands."""
    return frozenset(hashlib.sha256(text.encode()).hexdigest()[:8] for text in _described(tree.body, "", in_hook=False))


def _described(block: Sequence[ast.AST], place: str, *, in_hook: bool) -> Iterator[str]:
    """Yield each statement that matters as text, after the conditions and the loops that it is in."""
    for node in block:
        match node:
            case ast.If(test, body, otherwise):
                yield from _described(body, f"{place} if {_spelled(test)}", in_hook=in_hook)
                yield from _described(otherwise, f"{place} unless {_spelled(test)}", in_hook=in_hook)
            case ast.For(_, items, body) if any(map(_STATE.search, _names(items))):
                yield from _described(body, f"{place} loop {_spelled(items)}", in_hook=in_hook)
            case ast.For(body=body) | ast.While(body=body):
                yield from _described(body, f"{place} loop ", in_hook=in_hook)
            case ast.FunctionDef(name) | ast.ClassDef(name):
                if not _ON_THE_SIDE.search(name):
                    yield from _described(node.body, place, in_hook=in_hook or name.endswith("_hook"))
            case ast.With() | ast.Try() | ast.ExceptHandler():
                yield from _described(list(ast.iter_child_nodes(node)), place, in_hook=in_hook)
            case ast.Expr(ast.Call(function)) if _HARMLESS.fullmatch(name_of(function) or ""):
                pass
            case ast.Expr(ast.Call()) | ast.Assign() | ast.AugAssign() | ast.AnnAssign():
                if in_hook or _touches_state(node):
                    yield f"{place} {_spelled(node)}"


def _touches_state(node: ast.Expr | ast.Assign | ast.AugAssign | ast.AnnAssign) -> bool:
    """Return whether a statement assigns to some training state, calls its methods, or hands it to a function."""
    changed: Sequence[ast.AST]
    if isinstance(node, ast.Expr):
        function = next(ast.iter_child_nodes(node.value))
        changed = [node.value if isinstance(function, ast.Name) else function]
    else:
        changed = node.targets if isinstance(node, ast.Assign) else [node.target]
    names = {name for part in changed for name in _names(part)}
    if not isinstance(node, ast.Expr):
        is_setting = "args" in names and not any(map(_FLAG_FOR_DATA.search, names))
        if is_setting or any(map(_PROGRESS.fullmatch, names)):
            return True
    return any(_STATE.search(name) or _MODEL.fullmatch(name) for name in names)


def _names(node: ast.AST) -> Iterator[str]:
    return filter(None, map(name_of, ast.walk(node)))


def _spelled(node: ast.AST) -> str:
    """Return the code as text that no formatter changes. Unlike that of `ast.dump`, it is the same in every Python."""
    return " ".join(
        repr(part.value) if isinstance(part, ast.Constant) else name_of(part) or type(part).__name__
        for part in ast.walk(node)
    )
