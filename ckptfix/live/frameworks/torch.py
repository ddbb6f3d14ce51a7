"""The calls of torch that the hook and verify listen to, in every model, optimizer and data loader of the process.

Nothing is put on the objects themselves. A hook on a model would travel with every copy and pickle of it, and
TorchScript would try to compile it.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from ckptfix.live.frameworks import aliases, patching

IndexFilter = Callable[[Iterator[Any]], Iterator[Any]]  # It stands between a loader and its sampler's indices.
StartPass = Callable[[IndexFilter], Iterator[Any]]  # It makes torch's own iterator, with that filter.

_filters: dict[int, IndexFilter] = {}  # This has the filter of each loader, by its id, while a pass over it starts.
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


def around_passes(listener: Callable[[Any, StartPass], Iterator[Any]]) -> None:
    """Have `listener` make the iterator for each pass over a `DataLoader`, from the loader and a `StartPass`."""
    real_sampler = vars(DataLoader)["_index_sampler"].fget

    def index_sampler(loader: Any) -> Any:
        return _Filtered(real_sampler(loader), id(loader)) if id(loader) in _filters else real_sampler(loader)

    def iterate(loader: Any, real: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        def start(index_filter: IndexFilter) -> Iterator[Any]:
            _filters[id(loader)] = index_filter
            try:
                return real()
            finally:
                del _filters[id(loader)]

        return listener(loader, start)

    DataLoader._index_sampler = property(index_sampler)  # type: ignore[assignment, method-assign]
    patching.wrap(DataLoader, "__iter__", iterate)


class _Filtered:
    """A loader's sampler, seen through the filter of the pass that is starting. Persistent workers keep this."""

    def __init__(self, sampler: Any, key: int) -> None:
        self._sampler, self._key = sampler, key

    def __iter__(self) -> Iterator[Any]:
        return _filters.get(self._key, iter)(iter(self._sampler))

    def __len__(self) -> int:
        return len(self._sampler)


def has_waiting_workers(loader: Any) -> bool:
    """Return whether a loader's persistent workers have been started."""
    return loader._iterator is not None


def stop_waiting_workers(loader: Any) -> None:
    loader._iterator = None
