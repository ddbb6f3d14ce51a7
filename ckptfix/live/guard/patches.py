"""Put a `Guard` between a training script and accelerate. Accelerators that have none are left as they are."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ckptfix.core.errors import ResumeError
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.frameworks.patching import Around
from ckptfix.live.guard import messages
from ckptfix.live.guard.latest import CHOICE

if TYPE_CHECKING:
    from ckptfix.live.guard.guard import Guard
    from ckptfix.live.guard.own_saves import OwnSaves

# The guards are stored by their Accelerators' ids, and not on the Accelerators, which scripts may pickle.
_guards: dict[int, "Guard"] = {}
_unguarded_engines: set[str] = set()  # These engines have been reported as not guarded.


@dataclass
class _Process:
    began: float
    guards_every_optimizer: bool = False  # `ckptfix run` does, and `ckptfix.guard` only one Accelerator's.
    has_stepped: bool = False


_PROCESS = _Process(time.time() - 2)  # Some disks count their times in steps of two seconds.


def guards() -> list["Guard"]:
    """Return the guards whose Accelerators are alive, oldest first."""
    return list(_guards.values())


def guard(accelerator: Any, *, lossy: bool) -> "Guard | None":
    """Return this Accelerator's guard, made if need be, or None if it runs under an engine that can't be guarded."""
    from ckptfix.live.guard.guard import Guard

    if id(accelerator) in _guards:
        _guards[id(accelerator)].lossy |= lossy
    elif engine := accelerate_api.engine(accelerator):
        messages.say(f"this run is NOT guarded: the hook can't compare a run under {engine} with its files")
        _unguarded_engines.add(engine)
        _require_same_pick()
    else:
        _listen()
        _guards[id(accelerator)] = Guard(accelerator, lossy=lossy, on_end=partial(_guards.pop, id(accelerator), None))
    return _guards.get(id(accelerator))


def _require_same_pick() -> None:
    """Raise if the ranks chose different checkpoints for `latest`.

    The hook chose what `latest` means before it knew of the engine, and each node chose for itself.
    """
    from ckptfix.live.guard import ranks, stops

    if CHOICE.chosen:
        try:
            with stops.attempting("the ranks' agreement on a checkpoint"):
                ranks.require_agreement(CHOICE.picked)
        except ResumeError as error:
            raise messages.stopping(error) from None


def guard_all(_: ModuleType, *, lossy: bool) -> None:
    """Guard every Accelerator that is made from now on."""

    def create(accelerator: Any, call: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        call(*args, **kwargs)
        guard(accelerator, lossy=lossy)

    accelerate_api.install(accelerate_api.Listener(create=create))


def guard_trainers(module: ModuleType, *, lossy: bool) -> None:
    from ckptfix.live.guard import trainer

    trainer.patch(module.Trainer, lossy=lossy)


def watch(_: ModuleType, *, lossy: bool) -> None:
    """Guard the saves of every optimizer from now on, also of one that no Accelerator has."""
    _PROCESS.guards_every_optimizer = True
    _listen_to_torch()


def watch_safetensors(module: ModuleType, *, lossy: bool) -> None:
    _listen_to_files(module, "load_file", "save_file")


@cache
def _listen_to_torch() -> None:
    """Route torch's own steps, loads and writes to the guard for scripts that save by themselves, once."""
    import torch

    from ckptfix.live.frameworks import torch as torch_api

    def note_step(optimizer: Any, has_closure: bool) -> None:
        _PROCESS.has_stepped = True
        if _PROCESS.guards_every_optimizer or any(guard.may_train_with(optimizer) for guard in guards()):
            _own_saves().stepping(optimizer, has_closure=has_closure)

    def step(optimizer: Any, has_closure: bool) -> None:
        if not (_PROCESS.has_stepped and torch_api.is_compiling()):  # A compiled step is broken up only once.
            torch_api.eager(note_step)(optimizer, has_closure)

    def loading(owner: Any) -> AbstractContextManager[None]:
        return nullcontext() if _PROCESS.has_stepped else _own_saves().loading(owner)

    torch_api.before_step(step)
    torch_api.around_state_loads(loading)
    _listen_to_files(torch, "load", "save")


@cache
def _listen_to_files(module: ModuleType, read: str, write: str) -> None:
    """Report a module's loads up to the first step, and its writes."""
    from ckptfix.live.frameworks import torch as torch_api

    def reading(path: Path, error: BaseException | None) -> None:
        if not _PROCESS.has_stepped:
            _own_saves().reading(path, error)

    def writing(value: Any, path: Path | None) -> None:
        _own_saves().writing(value, path)

    torch_api.after_read(getattr(module, read), reading)
    torch_api.before_write(getattr(module, write), writing)


@cache
def _own_saves() -> "OwnSaves":
    from ckptfix.live.guard.own_saves import OwnSaves

    return OwnSaves(
        is_yielding=lambda: bool(_unguarded_engines) or any(guard.has_used_state for guard in guards()),
        has_accelerator=lambda: any(guard.has_prepared for guard in guards()),
        began=_PROCESS.began,
    )


@cache
def _listen() -> None:
    """Route accelerate's calls, deletions and the script's direct writes through the guards, once."""
    import safetensors.torch

    from ckptfix.live.frameworks import torch as torch_api
    from ckptfix.live.guard import deletions
    from ckptfix.live.guard.guard import Guard

    listener = accelerate_api.Listener(
        prepare=_through_guard(Guard.preparing),
        load=_through_guard(Guard.loading),
        save=_through_guard(Guard.saving),
        backward=_through_guard(Guard.backward),
        step=partial(_on_step, torch_api.eager(_note_step)),
    )
    accelerate_api.install(listener)
    deletions.reviewers.append(_on_delete)
    deletions.watch_deletions()
    _listen_to_torch()
    _listen_to_files(safetensors.torch, "load_file", "save_file")


def _on_step(
    note: Callable[[Any], None], optimizer: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    result = step(*args, **kwargs)
    note(optimizer)
    return result


def _note_step(optimizer: Any) -> None:
    for guard in guards():
        if guard.has(optimizer):
            guard.data.stepped(was_taken=optimizer.gradient_state.sync_gradients)


def _on_delete(delete: Callable[[], None], folder: Path) -> None:
    """Ask the guard of the run that the folder belongs to, or else the newest. A notebook may hold earlier ones."""
    run = folder.resolve().parent
    owners = [guard for guard in guards() if guard.stop.last_good and guard.stop.last_good.parent == run]
    if candidates := owners or guards():
        candidates[-1].deleting(delete, folder)
    else:
        delete()


def _through_guard(action: Callable[..., Any]) -> Around:
    def around(accelerator: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        found = _guards.get(id(accelerator))
        return action(found, call, *args, **kwargs) if found else call(*args, **kwargs)

    return around
