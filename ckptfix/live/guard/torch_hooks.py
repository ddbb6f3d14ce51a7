"""Detect a run's first forward pass and first step, without putting anything on its models or its optimizers.

A hook on a model would travel with every copy and pickle of it, and TorchScript would try to compile it. So these are
torch's global hooks. The one for forward passes is there only while some run waits for its first.
"""

import sys
import traceback
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ckptfix.live.process import describing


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
        # torch warns that the hook runs for the compiled wrapper too, which is just what is wanted.
        warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
        _handles.append(register_module_forward_pre_hook(_before_forward))


def forget(listener: Listener) -> None:
    _stop_awaiting_forward(listener)
    if listener in _awaiting_step:
        _awaiting_step.remove(listener)


def _stop_awaiting_forward(listener: Listener) -> None:
    _awaiting_forward.pop(listener, None)
    if _handles and not _awaiting_forward:
        _handles.pop().remove()


def _before_forward(module: torch.nn.Module, _: Any) -> None:
    # Inside compiled or traced code this must do nothing. The first step then does the checks.
    if not _is_compiling() and torch.is_grad_enabled() and not torch._C._is_tracing():
        _eager(_notify_forward)(module)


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
    notify = _eager(_notify_step)

    def step(optimizer: Any, *_: Any) -> None:
        if _awaiting_step:
            notify(describing.bare(optimizer))

    register_optimizer_step_pre_hook(step)


def _notify_step(optimizer: Any) -> None:
    owners = [listener for listener in _awaiting_step if listener.has(optimizer)]
    for listener in owners or [listener for listener in _awaiting_step if listener.is_trained_by(optimizer)]:
        listener.stepping(optimizer)


_is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", bool)


@cache
def _eager(function: Callable[..., None]) -> Callable[..., None]:
    """Return `function` in a form that `torch.compile` leaves alone."""
    disable = getattr(getattr(torch, "compiler", None), "disable", None)
    return disable(function) if disable else function
