"""What was saved, in terms that hold for every trainer. Optimizer state is held by parameter, never by position."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

from ckptfix.formats.detect import Content
from ckptfix.formats.tensor import Tensor

State = Mapping[str, Any]


@dataclass(frozen=True)
class Name:
    """A parameter, apart from any release's way of spelling it."""

    component: str  # unet, text_encoder, ...
    module: str  # The layer's path in that component.
    part: str  # weight, bias, lora_A, ...

    @property
    def layer(self) -> tuple[str, str]:
        return self.component, self.module

    def sibling(self, part: str) -> "Name":
        return Name(self.component, self.module, part)

    def __str__(self) -> str:
        return f"{self.component}.{self.module}.{self.part}"


@dataclass(frozen=True)
class File:
    """A file that bears on resuming: what it holds, or why that can't be trusted."""

    name: str
    content: Content | None
    damage: str | None = None


@dataclass(frozen=True)
class Weight:
    file: str
    key: str
    tensor: Tensor
    name: Name | None  # None when the key is in no known dialect.


class OptimizerKind(Enum):
    ADAMW = "AdamW"
    ADAMW_8BIT = "8-bit AdamW"
    PRODIGY = "Prodigy"
    OTHER = "an unknown optimizer"


class Certainty(Enum):
    DECIDED = "decided"
    ASSUMED = "assumed"  # Several orders fit, and nothing tells them apart.
    UNKNOWN = "unknown"  # No order fits. The optimizer's names are placeholders.


@dataclass(frozen=True)
class Group:
    settings: State
    names: tuple[Name, ...]


@dataclass(frozen=True)
class Optimizer:
    kind: OptimizerKind
    groups: tuple[Group, ...]
    state: Mapping[Name, State]  # A parameter that never had a gradient has none.
    certainty: Certainty
    evidence: str  # What decided the names, or why nothing could.
    extra: State = field(default_factory=dict)  # Top-level entries that some optimizers add.

    @property
    def names(self) -> tuple[Name, ...]:
        return tuple(name for group in self.groups for name in group.names)


@dataclass(frozen=True)
class Adapter:
    ranks: Mapping[str, frozenset[int]]  # By component.
    modules: Mapping[str, tuple[str, ...]]  # By component, as PEFT's `target_modules` would name them.
    is_dora: bool
    alphas: Mapping[str, float]  # By component, where a file records it.


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    kind: str  # In the user's words, such as "SDXL LoRA".
    step: int | None
    listing: frozenset[str]  # Every file in the folder.
    files: Mapping[str, File]  # Those that were opened.
    weights: tuple[Weight, ...]
    spare_weights: frozenset[str]  # Files with as good a claim to be the weights as those that were read.
    adapter: Adapter | None
    # Each of these is by file name, and lacks the files that are damaged.
    optimizers: Mapping[str, Optimizer]
    schedulers: Mapping[str, State]
    scalers: Mapping[str, State]
    random_states: Mapping[str, State]
    custom_objects: Mapping[str, Any]

    @cached_property
    def tensors(self) -> Mapping[Name, Tensor]:
        return {weight.name: weight.tensor for weight in self.weights if weight.name}
