"""Put a `Guard` between a training script and accelerate. Accelerators that have none are left as they are."""

import shutil
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ckptfix.hook import voice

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


def guard(accelerator: Any, *, lossy: bool) -> "Guard | None":
    from ckptfix.live.guard.guard import Guard

    if id(accelerator) in _guards:
        _guards[id(accelerator)].lossy |= lossy
    elif (engine := accelerator.distributed_type.value) in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA", "TPU"):
        voice.say(f"this run is NOT guarded: the hook can't compare a run under {engine} with its files")
    else:
        _patch(next(kind for kind in type(accelerator).__mro__ if kind.__module__ == "accelerate.accelerator"))
        _guards[id(accelerator)] = Guard(accelerator, lossy=lossy, on_end=partial(_guards.pop, id(accelerator), None))
    return _guards.get(id(accelerator))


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
    is_first = True

    def first_step(*_: Any) -> None:
        nonlocal is_first
        if is_first and not _guards and not getattr(sys.modules.get("accelerate.state"), "is_initialized", bool)():
            voice.say("this run is NOT guarded: it steps an optimizer, and has made no accelerate Accelerator")
        is_first = False

    register(first_step)


@cache
def _patch(kind: type) -> None:
    for method, action in _METHODS.items():
        setattr(kind, method, _through_guard(getattr(kind, method), action))
    real_rmtree = shutil.rmtree

    @wraps(real_rmtree)
    def rmtree(path: Any, *args: Any, **kwargs: Any) -> None:
        delete = partial(real_rmtree, path, *args, **kwargs)
        newest = next(reversed(_guards.values()), None)  # A notebook may still hold those of earlier runs.
        return newest.deleting(delete, path) if newest else delete()

    for module in (shutil, sys.modules["__main__"]):
        if getattr(module, "rmtree", None) is real_rmtree:
            module.rmtree = rmtree  # type: ignore[attr-defined]


def _through_guard(real: Callable[..., Any], action: str) -> Callable[..., Any]:
    @wraps(real)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = _guards.get(id(self))
        return getattr(own, action)(partial(real, self), *args, **kwargs) if own else real(self, *args, **kwargs)

    return method
