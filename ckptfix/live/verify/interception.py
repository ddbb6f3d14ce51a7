"""Put a `Witness` between a training script and its libraries. This runs in the script's own processes."""

import atexit
import sys
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckptfix.live.verify.watcher import Witness


@cache
def _witness(work: Path) -> "Witness":
    """Not before it is needed: a launcher imports the same libraries, and has nothing to tell."""
    from ckptfix.live.verify.watcher import Witness

    witness = Witness(work)
    sys.excepthook = lambda _, error, __: witness.crashed(error)
    atexit.register(witness.exited)
    return witness


def _around(owner: Any, name: str, action: Callable[..., Any]) -> None:
    """`action` gets the object, and a function that makes the call as it was made."""
    real = getattr(owner, name)

    @wraps(real)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return action(self, lambda: real(self, *args, **kwargs), *args, **kwargs)

    setattr(owner, name, method)


def of_torch(_: ModuleType, work: Path) -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(lambda *_: _witness(work).stepping_unprepared())


def of_trainer(module: Any, work: Path) -> None:
    """transformers' Trainer loads by itself, in several calls, of which that for the random state is the last."""
    trainer, real_train = module.Trainer, module.Trainer.train

    @wraps(real_train)
    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Most scripts name their folders in code, where no flag can point them at the checkpoint."""
        folder = _witness(work).training(self) if resume_from_checkpoint else None
        return real_train(self, folder, *args, **kwargs)

    def last(_: Any, call: Callable[[], Any], checkpoint: Any = None) -> Any:
        return _witness(work).loading(call) if checkpoint else call()

    trainer.train = train
    for name in vars(trainer).keys() & {"_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler"}:
        _around(trainer, name, lambda _, call, *__, **___: _witness(work).attempting(call))
    _around(trainer, "_load_rng_state", last)
    _around(trainer, "_save_checkpoint", lambda *_, **__: None)


def of_accelerate(accelerate: Any, work: Path) -> None:
    accelerator, real_init = accelerate.Accelerator, accelerate.Accelerator.__init__

    @wraps(real_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        witness = _witness(work)
        real_init(self, *args, **kwargs | ({"log_with": None} if "log_with" in kwargs else {}))
        witness.started(self)

    accelerator.__init__ = init
    for name in ("init_trackers", "save_state", "save_model"):
        _around(accelerator, name, lambda *_, **__: None)
    _around(accelerator, "load_state", lambda _, call, *__, **___: _witness(work).loading(call))
    _around(accelerator, "backward", lambda _, call, loss, **__: _witness(work).backward(loss, call))
    _around(
        accelerate.optimizer.AcceleratedOptimizer,
        "step",
        lambda own, call, *_, **__: _witness(work).stepping(own, call),
    )
