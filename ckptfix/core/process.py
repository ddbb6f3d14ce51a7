"""A training process as plain data: the one that is about to load a checkpoint, or the one that saved it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Parameter:
    """Or a buffer."""

    model: int | None  # None for one that an optimizer holds, and no model.
    key: str  # In its model's state dict. A tied one has its first.
    shape: tuple[int, ...]
    is_trained: bool = False


@dataclass(frozen=True)
class LiveModel:
    kind: str  # Its class.
    tensors: Mapping[str, Parameter]
    lora: Mapping[str, Any] = field(default_factory=dict)  # PEFT's config of the adapter that it trains.
    alpha: float | None = None  # That which gives a plain LoRA its scale, if all layers have the same.


@dataclass(frozen=True)
class LiveGroup:
    settings: Mapping[str, Any]
    parameters: tuple[Parameter, ...]


@dataclass(frozen=True)
class LiveOptimizer:
    groups: tuple[LiveGroup, ...]
    scheduler: int | None = None  # Its position among those that accelerate saves.

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(parameter for group in self.groups for parameter in group.parameters)


@dataclass(frozen=True)
class Setup:
    models: tuple[LiveModel, ...]
    optimizers: tuple[LiveOptimizer, ...]
    registered: int = 0  # Custom objects.
    has_load_hook: bool = False


@dataclass(frozen=True)
class Record:
    """What the hook noted at a save, since the files leave it out."""

    setup: Setup  # With only the parameters that an optimizer holds.
    script: str
    base: str | None
    libraries: Mapping[str, str]
    processes: int
    files: Mapping[str, str]  # Fingerprints.
    is_overwritten: bool = False  # Another save into the same folder has begun.
