"""The calls of accelerate that the hook and verify listen to.

No other module patches accelerate, or reads an Accelerator's private attributes.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ckptfix.live.frameworks import patching
from ckptfix.live.frameworks.patching import Around

# Under these engines the process holds only a part of each tensor, or holds it out of reach.
_ENGINES = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA", "TPU")


@dataclass(frozen=True)
class Listener:
    """The functions to put around accelerate's calls. A call that has none is left as it is."""

    create: Around | None = None
    prepare: Around | None = None
    load: Around | None = None
    save: Around | None = None
    save_model: Around | None = None
    start_trackers: Around | None = None
    backward: Around | None = None
    step: Around | None = None  # Its object is the prepared optimizer, and not the Accelerator.


def install(listener: Listener) -> None:
    """Patch every Accelerator of this process. A listener that is installed later goes around the earlier ones."""
    from accelerate.accelerator import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    for kind, name, around in (
        (Accelerator, "__init__", listener.create),
        (Accelerator, "prepare", listener.prepare),
        (Accelerator, "prepare_model", listener.prepare),
        (Accelerator, "load_state", listener.load),
        (Accelerator, "save_state", listener.save),
        (Accelerator, "save_model", listener.save_model),
        (Accelerator, "init_trackers", listener.start_trackers),
        (Accelerator, "backward", listener.backward),
        (AcceleratedOptimizer, "step", listener.step),
    ):
        if around:
            patching.wrap(kind, name, around)


def is_accelerator(value: object) -> bool:
    """Return whether the value is an Accelerator, without importing accelerate."""
    return any(kind.__module__ == "accelerate.accelerator" for kind in type(value).__mro__)


def engine(accelerator: Any) -> str | None:
    """Return the name of the engine that keeps this process from being compared with its files, if there is one."""
    name: str = accelerator.distributed_type.value
    return name if name in _ENGINES else None


def models(accelerator: Any) -> list[Any]:
    """Return the prepared models, in the order of their files. They may be wrapped."""
    return list(accelerator._models)


def optimizers(accelerator: Any) -> list[Any]:
    """Return accelerate's wrappers of the prepared optimizers, in the order of their files."""
    return list(accelerator._optimizers)


def schedulers(accelerator: Any) -> list[Any]:
    """Return accelerate's wrappers of the prepared schedulers, in the order of their files."""
    return list(accelerator._schedulers)


def registered(accelerator: Any) -> list[Any]:
    """Return the objects that the script gave to `register_for_checkpointing`."""
    return list(accelerator._custom_objects)


def load_hooks(accelerator: Any) -> dict[int, Any]:
    """Return the script's load hooks by their ids. It is the very table that `load_state` goes through."""
    hooks: dict[int, Any] = accelerator._load_model_state_pre_hook
    return hooks


@contextmanager
def not_loading(is_skipped: Callable[[Any], bool]) -> Iterator[None]:
    """Within the block, `load_state` opens no file for the registered objects that this function picks."""
    from unittest import mock

    import accelerate.accelerator

    real = accelerate.accelerator.load_custom_state

    def load(item: Any, *args: Any, **kwargs: Any) -> None:
        if not is_skipped(item):
            real(item, *args, **kwargs)

    with mock.patch.object(accelerate.accelerator, "load_custom_state", load):
        yield


def torch_loaders(accelerator: Any) -> list[Any]:
    """Return torch's loaders inside the prepared ones. Before accelerate 0.34 they are the same objects."""
    return [getattr(loader, "base_dataloader", loader) for loader in accelerator._dataloaders]


def batches_per_epoch(accelerator: Any) -> int | None:
    """Return the length of the first prepared data loader, unless that would run a sampler of the script's."""
    for loader in accelerator._dataloaders[:1]:
        sampler = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
        parts = (sampler, getattr(sampler, "sampler", None))
        if all(type(part).__module__.startswith(("torch.", "accelerate.")) for part in parts):
            with suppress(TypeError):
                return len(loader)
    return None


def has_stateful_loader(accelerator: Any) -> bool:
    """Return whether accelerate saves and loads the position of one of the prepared data loaders."""
    return any(getattr(loader, "use_stateful_dataloader", False) for loader in accelerator._dataloaders)


def asking_loader() -> Any:
    """Return the prepared data loader that is asking torch's loader for a batch right now, or None."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next(frame for frame in callers if not str(frame.f_globals.get("__name__")).startswith("ckptfix."))
    return frame.f_locals["self"] if frame.f_globals.get("__name__") == "accelerate.data_loader" else None


def reads_on_each_rank(prepared_loader: Any) -> bool:
    """Return whether each process reads its own batches, as opposed to rank 0 reading and sending them."""
    return type(prepared_loader).__name__ == "DataLoaderShard"


def is_skipping(sampler: Any) -> bool:
    """Return whether `skip_first_batches` made this sampler."""
    return type(sampler).__name__ == "SkipBatchSampler"


def share_sampler_state(prepared_loader: Any) -> None:
    """Give every rank the sampler's generator state of rank 0, as a new epoch does. All ranks must call this."""
    from accelerate.utils import synchronize_rng_states

    if prepared_loader.rng_types is not None:
        synchronize_rng_states(prepared_loader.rng_types, prepared_loader.synchronized_generator)
