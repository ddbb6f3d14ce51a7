"""What was saved, in terms that hold for every trainer. Optimizer state is held by parameter, never by position."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptfix.core.sharding import Sharding
from ckptfix.core.tensor import Tensor

if TYPE_CHECKING:
    from ckptfix.formats.detect import Content

State = Mapping[str, Any]


class Name(NamedTuple):
    """A parameter, apart from any release's way of spelling it. It is a tuple since it is hashed all the time."""

    component: str  # unet, text_encoder, ...
    module: str  # The layer's path in that component.
    part: str  # weight, bias, lora_A, ...

    @property
    def layer(self) -> tuple[str, str]:
        return self.component, self.module

    def sibling(self, part: str) -> "Name":
        return Name(self.component, self.module, part)

    def __str__(self) -> str:
        return ".".join(filter(None, (self.component, self.module, self.part)))


@dataclass(frozen=True)
class File:
    """A file that bears on resuming: what it holds, or why that can't be trusted."""

    name: str
    content: "Content | None"  # None if it is damaged, or JSON.
    damage: str | None = None
    remedy: str | None = None  # How the user can get the real file.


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
    ADAFACTOR = "Adafactor"
    SGD = "SGD"
    OTHER = "an unknown optimizer"


class Certainty(Enum):
    DECIDED = "decided"
    ASSUMED = "assumed"  # Several orders fit, and nothing tells them apart.
    UNCHECKED = "unchecked"  # It may well belong to these weights, but their order is not known.
    UNKNOWN = "unknown"  # No order fits.

    @property
    def has_names(self) -> bool:
        """If not, the optimizer's names are placeholders."""
        return self in (Certainty.DECIDED, Certainty.ASSUMED)


class Basis(Enum):
    """What gave an optimizer's slots their names, where later checks depend on that."""

    RECORD = "record"  # The hook recorded the names at the save.
    NUMBERS = "numbers"  # The moments fit these weights, and no others.
    SHAPES = "shapes"  # Only one known order has these shapes.
    OTHER = "other"


@dataclass(frozen=True)
class Group:
    settings: State
    names: tuple[Name, ...]
    labels: tuple[str, ...] = ()  # torch's `param_names`, if it was given named parameters.


@dataclass(frozen=True)
class Optimizer:
    kind: OptimizerKind
    groups: tuple[Group, ...]
    state: Mapping[Name, State]  # A parameter that never had a gradient has none.
    certainty: Certainty
    evidence: str  # What decided the names, or why nothing could.
    extra: State = field(default_factory=dict)  # Top-level entries that some optimizers add.
    basis: Basis = Basis.OTHER

    @property
    def names(self) -> tuple[Name, ...]:
        return tuple(name for group in self.groups for name in group.names)


@dataclass(frozen=True)
class Adapter:
    ranks: Mapping[str, frozenset[int]]  # By component.
    modules: Mapping[str, tuple[str, ...]]  # By component, as PEFT's `target_modules` would name them.
    is_dora: bool
    alphas: Mapping[str, float]  # By component, where a file records it.
    is_stabilized: bool = False  # rsLoRA. The alphas are those that give a plain LoRA the same scale.


@dataclass(frozen=True)
class Average:
    """An EMA. Its tensors are among the checkpoint's weights, as a component of their own."""

    component: str
    file: str  # The one that holds its settings.
    settings: State  # `decay`, `optimization_step` and the rest.
    misrecords_min_decay: bool
    listed: tuple[Name, ...] = ()  # The owners of its tensors, if it was saved as a bare list.


@dataclass(frozen=True)
class Index:
    """The table of which shard holds each key."""

    shards: tuple[str, ...]
    saved: State  # Empty if the file is absent or damaged.


class Form(Enum):
    CHECKPOINT = "checkpoint"
    MODEL = "model"  # A saved pipeline or model, which is loaded and not resumed.
    FILE = "file"  # One weights file, outside any checkpoint.


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    kind: str  # In the user's words, such as "SDXL LoRA".
    step: int | None
    listing: frozenset[str]  # Every file in the folder.
    files: Mapping[str, File]  # Those that were opened.
    weights: tuple[Weight, ...]
    form: Form = Form.CHECKPOINT
    spare_weights: frozenset[str] = frozenset()  # Files with as good a claim to be the weights as those read.
    adapter: Adapter | None = None
    average: Average | None = None
    sharding: Sharding | None = None
    indexes: Mapping[str, Index] = field(default_factory=dict)
    # Each of these is by file name, and lacks the files that are damaged.
    optimizers: Mapping[str, Optimizer] = field(default_factory=dict)
    schedulers: Mapping[str, State] = field(default_factory=dict)
    scalers: Mapping[str, State] = field(default_factory=dict)
    random_states: Mapping[str, State] = field(default_factory=dict)
    custom_objects: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, State] = field(default_factory=dict)  # A trainer's state and arguments, and configs.
    adapter_configs: Mapping[str, State] = field(default_factory=dict)  # Of PEFT adapters in folders of their own.
    logged_base: str | None = None  # The base model that the tracker's logs name.
    logged_flags: Mapping[str, str | None] = field(default_factory=dict)  # The arguments that those logs hold.
    # These are known from the hook's record, if at all.
    base: str | None = None
    processes: int | None = None
    overwritten: frozenset[str] = frozenset()  # Files from a later save, which never finished.

    def has_lost(self, file: str) -> bool:
        """Return whether a file is absent or damaged. One that is only not understood is not lost."""
        return file not in self.listing or bool(file in self.files and self.files[file].damage)

    @cached_property
    def tensors(self) -> Mapping[Name, Tensor]:
        return {weight.name: weight.tensor for weight in self.weights if weight.name}

    @cached_property
    def model_tensors(self) -> Mapping[Name, Tensor]:
        """Those that belong in a model: not the EMA's, nor the `position_ids` that a text encoder computes."""
        average = self.average and self.average.component
        return {n: tensor for n, tensor in self.tensors.items() if n.component != average and n.part != "position_ids"}
