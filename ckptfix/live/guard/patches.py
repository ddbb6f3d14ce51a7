"""Put a `Guard` between a training script and accelerate. Accelerators that have none are left as they are."""

from collections.abc import Callable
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

# The guards are stored by their Accelerators' ids, and not on the Accelerators, which scripts may pickle.
_guards: dict[int, "Guard"] = {}
_unguarded_engines: set[str] = set()  # These engines have been reported as not guarded.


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
    """Warn at the first optimizer step if a process trains without accelerate, rather than let it seem guarded."""
    from ckptfix.live.frameworks import torch as torch_api

    has_stepped: list[bool] = []

    def first_step(_: Any) -> None:
        if not has_stepped:
            has_stepped.append(True)
            torch_api.eager(_warn_if_unguarded)()

    torch_api.before_step(first_step)


def _warn_if_unguarded() -> None:
    if not _unguarded_engines and not any(guard.has_prepared for guard in guards()):
        messages.say(
            "this run is NOT guarded: it steps an optimizer, and has given nothing to an accelerate Accelerator"
        )


@cache
def _listen() -> None:
    """Route accelerate's calls, deletions and the script's direct writes through the guards, once."""
    from ckptfix.live.frameworks import torch as torch_api
    from ckptfix.live.guard import deletions
    from ckptfix.live.guard.guard import Guard

    listener = accelerate_api.Listener(
        prepare=_through_guard(Guard.preparing),
        load=_through_guard(Guard.loading),
        save=_through_guard(Guard.saving),
        backward=_through_guard(Guard.backward),
        step=_on_step,
    )
    accelerate_api.install(listener)
    deletions.reviewers.append(_on_delete)
    deletions.watch_deletions()
    torch_api.before_write(_on_write)


def _on_step(optimizer: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from ckptfix.live.frameworks import torch as torch_api

    result = step(*args, **kwargs)
    torch_api.eager(_note_step)(optimizer)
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


def _on_write(value: Any, file: str) -> None:
    """Report a write to the newest guard that trains, unless one has saved or warned already.

    A script that has saved through one of its Accelerators is taken to save that way.
    """
    if not any(guard.manual_saves.is_settled for guard in guards()):
        for guard in reversed(guards()):
            if guard.writing(value, file):
                return


def _through_guard(action: Callable[..., Any]) -> Around:
    def around(accelerator: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        found = _guards.get(id(accelerator))
        return action(found, call, *args, **kwargs) if found else call(*args, **kwargs)

    return around
