"""Notice a resumed run that trains nothing, because no backward pass reaches the parameters of its optimizers."""

import ast
from collections.abc import Iterator
from typing import Any

import torch

from ckptfix.live.process import describing, frames, naming, tensors

_FROZEN = "They are all frozen; with `PeftModel.from_pretrained` or `load_adapter`, pass `is_trainable=True`"
_DETACHED = (
    "Check that it holds the parameters of the model that is trained, and not those of one that the script has since "
    "copied or replaced"
)


class Stall:
    """The first steps of a process, for as long as none of them has had a gradient."""

    def __init__(self) -> None:
        self._sums: dict[int, list[float]] = {}  # By optimizer, this has the sum of its parameters before each step.
        self._has_trained = False

    def is_certain(self, optimizer: Any, *, has_closure: bool) -> bool:
        """Note a step that is about to be taken. Return whether every optimizer has now twice had nothing to do."""
        self._has_trained = self._has_trained or has_closure or _has_gradients(optimizer)
        if self._has_trained or not _follows_backward():
            return False
        held = filter(tensors.has_numbers, describing.parameters([optimizer]))
        sums = self._sums.setdefault(id(describing.bare(optimizer)), [])
        sums.append(sum(float(parameter.detach().sum(dtype=torch.float32)) for parameter in held))
        self._has_trained = sums[-1] != sums[0]  # The script may move the weights in a way of its own.
        every = (id(describing.bare(other)) for other in naming.instances(torch.optim.Optimizer))
        return not self._has_trained and all(len(self._sums.get(key, ())) > 1 for key in every)


def fault(optimizer: Any) -> str | None:
    """Return what is wrong if the script has made a backward pass, and this optimizer has no gradient from it."""
    if _has_gradients(optimizer) or not _follows_backward():
        return None
    is_frozen = not any(parameter.requires_grad for parameter in describing.parameters([optimizer]))
    return f"the optimizer steps with no gradient for any of its parameters. {_FROZEN if is_frozen else _DETACHED}"


def _has_gradients(optimizer: Any) -> bool:
    """Return whether a parameter has a gradient, or a hook that may use one up during the backward pass."""
    held = describing.parameters([optimizer])
    return any(each.grad is not None or getattr(each, "_post_accumulate_grad_hooks", None) for each in held)


def _follows_backward() -> bool:
    """Return whether a backward pass always comes before this step."""
    statement = next(filter(None, map(frames.statement_of, frames.of_script())), None)
    if statement is None:
        return False
    around = statement.loops[-1] if statement.loops else statement.scope
    return any(line <= statement.node.lineno for line in _lines_of_backward(around))


def _lines_of_backward(code: ast.AST) -> Iterator[int]:
    """Yield the lines of the backward passes in this code that are under no test."""
    for node in ast.iter_child_nodes(code):
        if isinstance(node, ast.Attribute) and node.attr == "backward":
            yield node.lineno
        elif not isinstance(node, ast.If | ast.Try | ast.FunctionDef | ast.ClassDef):
            yield from _lines_of_backward(node)
