"""The calls of transformers' Trainer that the hook and verify listen to. The Trainer is patched nowhere else."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from ckptfix.live.frameworks import patching
from ckptfix.live.frameworks.patching import Around


@dataclass(frozen=True)
class Listener:
    """The functions to put around the Trainer's calls. It loads in several calls, and the RNG state comes last."""

    train: Around | None = None
    load_weights: Around | None = None
    load_optimizer: Around | None = None
    load_scaler: Around | None = None
    load_random_state: Around | None = None
    save: Around | None = None


def install(trainer_class: type, listener: Listener) -> None:
    """Patch every Trainer of this process."""
    for name, around in _methods(listener, trainer_class).items():
        patching.wrap(trainer_class, name, around)


@contextmanager
def listening(trainer: Any, listener: Listener) -> Iterator[None]:
    """Patch one Trainer within the block, whichever of these methods its class overrides."""
    with ExitStack() as patches:
        for name, around in _methods(listener, type(trainer)).items():
            patches.enter_context(patching.wrapped(trainer, name, around))
        yield


def _methods(listener: Listener, trainer_class: type) -> dict[str, Around]:
    """Return the listener's functions by the name of their method. Older releases have no `_load_scaler`."""
    methods = {
        "train": listener.train,
        "_load_from_checkpoint": listener.load_weights,
        "_load_optimizer_and_scheduler": listener.load_optimizer,
        "_load_scaler": listener.load_scaler,
        "_load_rng_state": listener.load_random_state,
        "_save_checkpoint": listener.save,
    }
    return {name: around for name, around in methods.items() if around and hasattr(trainer_class, name)}
