"""Put a `Guard` between a training script and accelerate. Accelerators that have none are left as they are."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ckptfix.core.errors import ResumeError
from ckptfix.live.guard import messages
from ckptfix.live.guard.latest import INTENT

if TYPE_CHECKING:
    from ckptfix.live.guard.guard import Guard

_METHODS = {
    "prepare": "preparing",
    "prepare_model": "preparing",
    "load_state": "loading",
    "save_state": "saving",
    "backward": "passing",
}
_guards: dict[int, "Guard"] = {}  # By their accelerators' ids. Kept off those, which scripts may pickle.
_unguarded: set[str] = set()  # The engines that this process has been told are not guarded.


def guards() -> list["Guard"]:
    """Return those whose Accelerators are alive, oldest first."""
    return list(_guards.values())


def guard(accelerator: Any, *, lossy: bool) -> "Guard | None":
    from ckptfix.live.guard.guard import Guard

    if id(accelerator) in _guards:
        _guards[id(accelerator)].lossy |= lossy
    elif (engine := accelerator.distributed_type.value) in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA", "TPU"):
        messages.say(f"this run is NOT guarded: the hook can't compare a run under {engine} with its files")
        _unguarded.add(engine)
        _require_same_pick()
    else:
        _patch(next(kind for kind in type(accelerator).__mro__ if kind.__module__ == "accelerate.accelerator"))
        _guards[id(accelerator)] = Guard(accelerator, lossy=lossy, on_end=partial(_guards.pop, id(accelerator), None))
    return _guards.get(id(accelerator))


def _require_same_pick() -> None:
    """The hook chose what `latest` means before it knew of the engine, and each node chose for itself."""
    from ckptfix.live.guard import ranks, stops

    if INTENT.chosen:
        try:
            with stops.attempting("the ranks' agreement on a checkpoint"):
                ranks.require_agreement(INTENT.picked)
        except ResumeError as error:
            raise messages.stopping(error) from None


def guard_all(accelerate: ModuleType, *, lossy: bool) -> None:
    real_init = accelerate.Accelerator.__init__

    @wraps(real_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        real_init(self, *args, **kwargs)
        guard(self, lossy=lossy)

    accelerate.Accelerator.__init__ = init


def guard_trainers(module: ModuleType, *, lossy: bool) -> None:
    from ckptfix.live.guard import trainer

    trainer.patch(module.Trainer, lossy=lossy)


def watch(torch: ModuleType, *, lossy: bool) -> None:
    """Say so if a process trains without accelerate, rather than let it seem guarded."""
    register = getattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_pre_hook", None)
    if register is None:
        return
    has_stepped: list[bool] = []

    def first_step(*_: Any) -> None:
        if not has_stepped:
            has_stepped.append(True)
            disable = getattr(getattr(torch, "compiler", None), "disable", None)
            (disable(_tell_if_unguarded) if disable else _tell_if_unguarded)()

    register(first_step)


def _tell_if_unguarded() -> None:
    if not _unguarded and not any(guard.has_prepared for guard in guards()):
        messages.say(
            "this run is NOT guarded: it steps an optimizer, and has given nothing to an accelerate Accelerator"
        )


@cache
def _patch(kind: type) -> None:
    from ckptfix.live.guard import deletions, own_saves

    for method, action in _METHODS.items():
        setattr(kind, method, _through_guard(getattr(kind, method), action))
    deletions.reviewers.append(_deleting)
    deletions.watch_deletions()
    own_saves.listeners.append(_writing)
    own_saves.watch()


def _deleting(delete: Callable[[], None], folder: Path) -> None:
    """Ask the guard of the run that the folder belongs to, or else the newest. A notebook may hold earlier ones."""
    run = folder.resolve().parent
    owners = [guard for guard in guards() if guard.stop.last_good and guard.stop.last_good.parent == run]
    if candidates := owners or guards():
        candidates[-1].deleting(delete, folder)
    else:
        delete()


def _writing(value: Any, file: str) -> None:
    """A script that has saved through one of its Accelerators is taken to save that way."""
    if not any(guard.own_saves.is_settled for guard in guards()):
        for guard in reversed(guards()):
            if guard.writing(value, file):
                return


def _through_guard(real: Callable[..., Any], action: str) -> Callable[..., Any]:
    @wraps(real)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if found := _guards.get(id(self)):
            return getattr(found, action)(partial(real, self), *args, **kwargs)
        return real(self, *args, **kwargs)

    return method
