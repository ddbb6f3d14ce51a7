"""Put a `Watcher` between a training script and its libraries. This runs in the script's own processes."""

import atexit
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.frameworks import patching
from ckptfix.live.frameworks import transformers as trainer_api

if TYPE_CHECKING:
    from ckptfix.live.verify.watcher import Watcher


Call = Callable[..., Any]
WRITES_NOTHING = accelerate_api.Listener(save=patching.skip, save_model=patching.skip, start_trackers=patching.skip)


@cache
def _watcher(work: Path) -> "Watcher":
    """Return this process's watcher, and create it on first use.

    It is not created earlier, because a launcher imports the same libraries and has nothing to report.
    """
    from ckptfix.live.verify.watcher import Watcher

    watcher = Watcher(work)
    sys.excepthook = lambda _, error, __: watcher.crashed(error)
    atexit.register(watcher.exited)
    return watcher


def of_torch(_: ModuleType, work: Path) -> None:
    """Tell the watcher of every optimizer step, so that it notices one that bypasses accelerate."""
    from ckptfix.live.frameworks import torch as torch_api

    torch_api.before_step(lambda optimizer, _: _watcher(work).stepping_unprepared(optimizer))


def of_trainer(module: Any, work: Path) -> None:
    """Patch transformers' Trainer so that its loads go through the watcher, and it saves no checkpoint."""

    def train(trainer: Any, call: Call, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Have a Trainer that was told to resume load the checkpoint that is being verified.

        Most scripts name their folders in code, where no flag can point them at the checkpoint.
        """
        _watcher(work).require_same_stage(trainer)
        folder = _watcher(work).training(trainer) if resume_from_checkpoint else None
        return call(folder, *args, **kwargs)

    def load_part(_: Any, call: Call, *args: Any, **kwargs: Any) -> Any:
        return _watcher(work).attempting(partial(call, *args, **kwargs))

    def load_last(_: Any, call: Call, checkpoint: Any = None) -> Any:
        return _watcher(work).loading(partial(call, checkpoint)) if checkpoint else call(checkpoint)

    listener = trainer_api.Listener(
        train=train,
        load_weights=load_part,
        load_optimizer=load_part,
        load_scaler=load_part,
        load_random_state=load_last,
        save=patching.skip,
    )
    trainer_api.install(module.Trainer, listener)


def of_accelerate(_: ModuleType, work: Path) -> None:
    """Patch accelerate so that loads, backward passes and steps go through the watcher, and nothing is saved."""

    def create(accelerator: Any, call: Call, *args: Any, **kwargs: Any) -> None:
        watcher = _watcher(work)
        call(*args, **kwargs | ({"log_with": None} if "log_with" in kwargs else {}))
        watcher.started(accelerator)

    def prepare(_: Any, call: Call, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        _watcher(work).prepared()
        return result

    def load(_: Any, call: Call, *args: Any, **kwargs: Any) -> Any:
        return _watcher(work).loading(partial(call, *args, **kwargs))

    def backward(_: Any, call: Call, loss: Any, **kwargs: Any) -> Any:
        return _watcher(work).backward(loss, partial(call, loss, **kwargs))

    def step(optimizer: Any, call: Call, *args: Any, **kwargs: Any) -> None:
        _watcher(work).stepping(optimizer, partial(call, *args, **kwargs))

    accelerate_api.install(
        replace(WRITES_NOTHING, create=create, prepare=prepare, load=load, backward=backward, step=step)
    )
