"""The calls of torch that the hook and verify listen to, in every model and optimizer of the process.

These are torch's global hooks. A hook on a model would travel with every copy and pickle of it, and TorchScript would
try to compile it.
"""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ckptfix.live.frameworks import aliases

_is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", bool)


def before_step(listener: Callable[[Any], None]) -> None:
    """Call `listener` with the optimizer before each step from now on."""
    register_optimizer_step_pre_hook(lambda optimizer, *_: listener(optimizer))


def before_forward(listener: Callable[[torch.nn.Module], None]) -> RemovableHandle:
    """Call `listener` with each module that is called with gradients on, outside of compiled or traced code."""

    def hook(module: torch.nn.Module, _: Any) -> None:
        if not _is_compiling() and torch.is_grad_enabled() and not torch._C._is_tracing():
            eager(listener)(module)

    # torch warns that the hook runs for the compiled wrapper too, which is just what is wanted.
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
    return register_module_forward_pre_hook(hook)


def before_write(listener: Callable[[Any, str], None]) -> None:
    """Call `listener` with the object and the file's name before each `torch.save` and safetensors' `save_file`."""
    writers: list[Callable[..., Any]] = [torch.save]
    with suppress(ImportError):
        import safetensors.torch

        writers.append(safetensors.torch.save_file)
    aliases.replace_everywhere({writer: _reporting(writer, listener) for writer in writers})


def _reporting(write: Callable[..., Any], listener: Callable[[Any, str], None]) -> Callable[..., Any]:
    @wraps(write)
    def reporting(*args: Any, **kwargs: Any) -> Any:
        with suppress(Exception):  # Whatever is being saved, the save itself comes first.
            value = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
            file = args[1] if args[1:] else kwargs.get("f", kwargs.get("filename"))
            name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
            if isinstance(name, str | os.PathLike):  # Anything else is in memory.
                listener(value, Path(name).name)
        return write(*args, **kwargs)

    return reporting


@cache
def eager(function: Callable[..., None]) -> Callable[..., None]:
    """Return `function` in a form that `torch.compile` leaves alone."""
    disable = getattr(getattr(torch, "compiler", None), "disable", None)
    return disable(function) if disable else function
