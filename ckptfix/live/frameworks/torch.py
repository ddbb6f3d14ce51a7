"""The calls of torch that the hook and verify listen to, in every model, optimizer and data loader of the process.

Nothing is put on the objects themselves. A hook on a model would travel with every copy and pickle of it, and
TorchScript would try to compile it.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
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
_stepping: list[Any] = []  # This has the optimizer whose step is running.
is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", bool)


def before_step(listener: Callable[[Any, bool], None]) -> None:
    """Before each step from now on, call `listener` with the optimizer and whether the step was given a closure."""

    def hook(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        listener(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))

    register_optimizer_step_pre_hook(hook)


def before_forward(listener: Callable[[torch.nn.Module], None]) -> RemovableHandle:
    """Call `listener` with each module that is called with gradients on, outside of compiled or traced code."""

    def hook(module: torch.nn.Module, _: Any) -> None:
        if not is_compiling() and torch.is_grad_enabled() and not torch._C._is_tracing():
            eager(listener)(module)

    # torch warns that the hook runs for the compiled wrapper too, which is just what is wanted.
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
    return register_module_forward_pre_hook(hook)


def around_steps(listener: Callable[[Any, Callable[[], None]], None]) -> None:
    """Have `listener` make each step of the optimizers that are built from now on, given a function that takes it."""
    real = torch.optim.Optimizer.profile_hook_step

    def hooked(step: Callable[..., Any]) -> Callable[..., Any]:
        with_hooks = real(step)

        @wraps(with_hooks)
        def around(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if _stepping:  # A subclass or a wrapper calls another optimizer's step inside its own.
                return with_hooks(optimizer, *args, **kwargs)
            results: list[Any] = []
            _stepping.append(optimizer)
            try:
                eager(listener)(optimizer, lambda: results.append(with_hooks(optimizer, *args, **kwargs)))
            finally:
                _stepping.pop()
            return results[0]

        return around

    torch.optim.Optimizer.profile_hook_step = staticmethod(hooked)  # type: ignore[assignment, method-assign]


def before_write(write: Callable[..., Any], listener: Callable[[Any, Path | None], None]) -> None:
    """Call `listener` with the object and the path before each call of `torch.save` or safetensors' `save_file`.

    The path is None for a write to memory.
    """

    @wraps(write)
    def reported(*args: Any, **kwargs: Any) -> Any:
        value = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
        listener(value, _path_of(args[1] if args[1:] else kwargs.get("f", kwargs.get("filename"))))
        return write(*args, **kwargs)

    aliases.replace_everywhere({write: reported})


def after_read(read: Callable[..., Any], listener: Callable[[Path, BaseException | None], None]) -> None:
    """Call `listener` with the path, and any exception, after each call of `torch.load` or safetensors' `load_file`."""

    @wraps(read)
    def reported(*args: Any, **kwargs: Any) -> Any:
        path = _path_of(args[0] if args else kwargs.get("f", kwargs.get("filename")))
        if path is None:
            return read(*args, **kwargs)
        try:
            value = read(*args, **kwargs)
        except Exception as error:
            listener(path, error)
            raise
        listener(path, None)
        return value

    aliases.replace_everywhere({read: reported})


def around_state_loads(listener: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Run each `load_state_dict` of a module, an optimizer or a scheduler inside the context from `listener`."""

    def reported(owner: Any, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with listener(owner):
            return real(*args, **kwargs)

    patching.wrap(torch.nn.Module, "load_state_dict", reported)
    patching.wrap(torch.optim.Optimizer, "load_state_dict", reported)
    patching.wrap(torch.optim.lr_scheduler.LRScheduler, "load_state_dict", reported)


def _path_of(file: Any) -> Path | None:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return Path(os.fsdecode(name)).absolute() if isinstance(name, str | os.PathLike) else None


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
