"""Detect a run's first forward pass and first step, without putting anything on its models or its optimizers.

The hook for forward passes is there only while some run waits for its first.
"""

import sys
import traceback
from functools import cache
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch

from ckptfix.live.frameworks import torch as torch_api
from ckptfix.live.process import describing, winding


class Listener(Protocol):
    """An object that is called before a run's first forward pass and before its first optimizer step."""

    def has(self, optimizer: Any) -> bool: ...
    def is_trained_by(self, optimizer: Any) -> bool: ...
    def running(self) -> None: ...
    def stepping(self, optimizer: Any) -> None: ...


# This has each listener's models by their ids. One that is freed drops out, since a new module may get its id.
_awaiting_forward: dict[Listener, WeakValueDictionary[int, torch.nn.Module]] = {}
_awaiting_step: list[Listener] = []
_handles: list[Any] = []


def listen(listener: Listener, models: list[torch.nn.Module]) -> None:
    """Call `listener` before the next training forward pass of these models, and before each step until `forget`."""
    forget(listener)
    _awaiting_forward[listener] = WeakValueDictionary({id(model): model for model in models})
    _awaiting_step.append(listener)
    _watch_steps()
    if not _handles:
        _handles.append(torch_api.before_forward(_notify_forward))


def forget(listener: Listener) -> None:
    _stop_awaiting_forward(listener)
    if listener in _awaiting_step:
        _awaiting_step.remove(listener)


def _stop_awaiting_forward(listener: Listener) -> None:
    _awaiting_forward.pop(listener, None)
    if _handles and not _awaiting_forward:
        _handles.pop().remove()


def _notify_forward(module: torch.nn.Module) -> None:
    children = vars(module).get("_modules")
    compiled = children.get("_orig_mod") if isinstance(children, dict) else None
    for listener, models in list(_awaiting_forward.items()):
        if (id(module) in models or id(compiled) in models) and not _has_borrowed_parameters():
            _stop_awaiting_forward(listener)
            listener.running()


def _has_borrowed_parameters() -> bool:
    """Return whether `torch.func.functional_call` is running, which puts other tensors in a model for one call."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.nn.utils.stateless" for frame, _ in frames)


@cache
def _watch_steps() -> None:
    """Register the global step hook, once. It can't be removed while it runs, so it stays, with nothing to do."""
    notify = torch_api.eager(_notify_step)

    def step(optimizer: Any, _: bool) -> None:
        if _awaiting_step:
            notify(describing.bare(optimizer))

    torch_api.before_step(step)


def _notify_step(optimizer: Any) -> None:
    if winding.is_step_of(optimizer):
        return
    owners = [listener for listener in _awaiting_step if listener.has(optimizer)]
    for listener in owners or [listener for listener in _awaiting_step if listener.is_trained_by(optimizer)]:
        listener.stepping(optimizer)
