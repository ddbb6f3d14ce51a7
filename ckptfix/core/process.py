"""A training process as plain data: the one that is about to load a checkpoint, or the one that saved it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptfix.core.position import Position


@dataclass(frozen=True)
class Parameter:
    """A parameter or buffer of a live model."""

    model: int | None  # This is None for a parameter that an optimizer holds and no model does.
    key: str  # This is its key in its model's state dict. A tied parameter has the first of its keys.
    shape: tuple[int, ...]
    is_trained: bool = False


@dataclass(frozen=True)
class LiveModel:
    kind: str  # This is the name of its class.
    tensors: Mapping[str, Parameter]
    lora: Mapping[str, Any] = field(default_factory=dict)  # This is PEFT's config of the LoRA adapter that it trains.
    alpha: float | None = None  # This alpha gives a plain LoRA the same scale. It is set if all layers have one scale.


@dataclass(frozen=True)
class LiveGroup:
    settings: Mapping[str, Any]
    parameters: tuple[Parameter, ...]


@dataclass(frozen=True)
class LiveOptimizer:
    groups: tuple[LiveGroup, ...]
    scheduler: int | None = None  # This is its scheduler's position among the schedulers that accelerate saves.

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(parameter for group in self.groups for parameter in group.parameters)


@dataclass(frozen=True)
class Setup:
    """The models, optimizers and other objects that a training process saves and loads."""

    models: tuple[LiveModel, ...]
    optimizers: tuple[LiveOptimizer, ...]
    registered: int = 0  # This counts the custom objects that are registered for checkpointing.
    has_load_hook: bool = False


@dataclass(frozen=True)
class Record:
    """The facts that the hook recorded at a save, because the checkpoint's files leave them out."""

    setup: Setup  # It includes only the parameters that an optimizer holds.
    script: str
    base: str | None
    libraries: Mapping[str, str]
    processes: int
    files: Mapping[str, str]  # This maps each file to its fingerprint.
    is_overwritten: bool = False  # Another save into the same folder has begun.
    position: Position | None = None
