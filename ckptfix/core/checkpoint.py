"""What was saved, in terms that hold for every trainer. Optimizer state is held by parameter, never by position."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptfix.core.position import Position
from ckptfix.core.sharding import Sharding
from ckptfix.core.tensor import Tensor

if TYPE_CHECKING:
    from ckptfix.formats.detect import Content

State = Mapping[str, Any]


class Name(NamedTuple):
    """The name of a parameter, independent of how any release spells its key.

    It is a tuple because it is hashed very often.
    """

    component: str  # Examples are `unet` and `text_encoder`.
    module: str  # This is the layer's path in that component.
    part: str  # Examples are `weight`, `bias` and `lora_A`.

    @property
    def layer(self) -> tuple[str, str]:
        return self.component, self.module

    def sibling(self, part: str) -> "Name":
        """Return the name of another parameter of the same layer."""
        return Name(self.component, self.module, part)

    def __str__(self) -> str:
        return ".".join(filter(None, (self.component, self.module, self.part)))


class Address(NamedTuple):
    """Where a part of the state lies inside a file of `torch.save` that holds several, as a plain script's does."""

    file: str
    path: tuple[str | int, ...]  # The keys and indices that lead to it, such as ("optimizer_states", 0).

    @classmethod
    def named(cls, name: str) -> "Address":
        """Return the address that has this name. That of a whole file has an empty path."""
        match = re.fullmatch(r"(.*?)((?:\[(?:'[\w.-]*'|[0-9]+)\])*)", name, re.DOTALL)
        assert match
        keys = re.findall(r"\[(?:'([\w.-]*)'|([0-9]+))\]", match[2])
        return cls(match[1], tuple(int(index) if index else key for key, index in keys))

    @property
    def name(self) -> str:
        """The name under which rules, edits and reports know this part, as if it were a file."""
        return self.file + "".join(f"[{key!r}]" for key in self.path)


@dataclass(frozen=True)
class File:
    """A file that matters for resuming, with its content or the reason that it can't be trusted."""

    name: str
    content: "Content | None"  # This is None for a damaged file and for a JSON file.
    damage: str | None = None
    remedy: str | None = None  # This tells the user how to get the real file.


@dataclass(frozen=True)
class Weight:
    """A saved tensor, with the file and the key that it is stored under."""

    file: str
    key: str
    tensor: Tensor
    name: Name | None  # This is None when the key follows no known naming scheme.


class OptimizerKind(Enum):
    ADAMW = "AdamW"
    ADAMW_8BIT = "8-bit AdamW"
    PRODIGY = "Prodigy"
    ADAFACTOR = "Adafactor"
    SGD = "SGD"
    OTHER = "an unknown optimizer"


class Certainty(Enum):
    """How sure ckptfix is about which parameter each entry of an optimizer's state belongs to."""

    DECIDED = "decided"
    ASSUMED = "assumed"  # Several orders fit, and nothing tells them apart.
    UNCHECKED = "unchecked"  # The state may well belong to these weights, but their order is not known.
    UNKNOWN = "unknown"  # No order fits.

    @property
    def has_names(self) -> bool:
        """Return whether the optimizer's parameter names are real, and not placeholders."""
        return self in (Certainty.DECIDED, Certainty.ASSUMED)


class Basis(Enum):
    """The kind of evidence that named an optimizer's parameters, for the later checks that depend on it."""

    RECORD = "record"  # The hook recorded the names at the save.
    NUMBERS = "numbers"  # The moments fit these weights, and no others.
    SHAPES = "shapes"  # Only one known order has these shapes.
    OWN_ORDER = "own order"  # No release had this order, so the parameters have no names.
    OTHER = "other"


@dataclass(frozen=True)
class Group:
    """One of a saved optimizer's parameter groups."""

    settings: State
    names: tuple[Name, ...]
    labels: tuple[str, ...] = ()  # These are torch's `param_names`, if the optimizer was given named parameters.


@dataclass(frozen=True)
class Optimizer:
    """A saved optimizer, with its state keyed by parameter name."""

    kind: OptimizerKind
    groups: tuple[Group, ...]
    state: Mapping[Name, State]  # A parameter that never had a gradient has no state.
    certainty: Certainty
    evidence: str  # This says what decided the names, or why nothing could.
    extra: State = field(default_factory=dict)  # Some optimizers add these top-level entries.
    basis: Basis = Basis.OTHER
    called: str | None = None  # This is the name of one whose kind is OTHER, if its settings tell that.

    @property
    def names(self) -> tuple[Name, ...]:
        return tuple(name for group in self.groups for name in group.names)

    @property
    def title(self) -> str:
        """Its name for a reader. Adam and AdamW are one kind, and only torch 2.6 and later save which it was."""
        is_coupled = all(group.settings.get("decoupled_weight_decay") is False for group in self.groups)
        return "Adam" if self.kind is OptimizerKind.ADAMW and is_coupled else self.called or self.kind.value


@dataclass(frozen=True)
class Adapter:
    """The settings of a saved LoRA adapter. Each mapping is keyed by component."""

    ranks: Mapping[str, frozenset[int]]
    modules: Mapping[str, tuple[str, ...]]  # They are named as PEFT's `target_modules` would name them.
    is_dora: bool
    alphas: Mapping[str, float]  # A component is listed only if a file records its alpha.
    is_stabilized: bool = False  # It is an rsLoRA, and `alphas` are those that give a plain LoRA the same scale.


@dataclass(frozen=True)
class Ema:
    """A saved exponential moving average (EMA). Its tensors are a separate component of the checkpoint's weights."""

    component: str
    file: str  # This file holds its settings.
    settings: State  # These include `decay` and `optimization_step`.
    misrecords_min_decay: bool
    listed: tuple[Name, ...] = ()  # If it was saved as a bare list, these are the parameters of its tensors.


@dataclass(frozen=True)
class Index:
    """The table of which shard holds each key."""

    shards: tuple[str, ...]
    saved: State  # This is empty if the file is absent or damaged.


class Form(Enum):
    """The kind of thing that a path holds."""

    CHECKPOINT = "checkpoint"
    MODEL = "model"  # It is a saved pipeline or model, which is loaded and not resumed.
    FILE = "file"  # It is a single weights file, outside any checkpoint.


@dataclass(frozen=True)
class Checkpoint:
    """Everything that was read from a checkpoint, a saved model or a single weights file."""

    path: Path
    kind: str  # This describes it in the user's words, such as "SDXL LoRA".
    step: int | None
    listing: frozenset[str]  # This names every file in the folder.
    files: Mapping[str, File]  # These are the files that were opened.
    weights: tuple[Weight, ...]
    form: Form = Form.CHECKPOINT
    spare_weights: frozenset[str] = frozenset()  # These files are as likely to be the weights as those that were read.
    adapter: Adapter | None = None
    average: Ema | None = None
    sharding: Sharding | None = None
    addresses: Mapping[str, Address] = field(default_factory=dict)  # By name, the parts that lie inside other files.
    indexes: Mapping[str, Index] = field(default_factory=dict)
    # Each of these is keyed by file name, and leaves out the files that are damaged.
    optimizers: Mapping[str, Optimizer] = field(default_factory=dict)
    schedulers: Mapping[str, State] = field(default_factory=dict)
    scalers: Mapping[str, State] = field(default_factory=dict)
    random_states: Mapping[str, State] = field(default_factory=dict)
    custom_objects: Mapping[str, Any] = field(default_factory=dict)
    # These are a trainer's state and arguments, and the configs.
    settings: Mapping[str, State] = field(default_factory=dict)
    # These are the configs of PEFT adapters that are in separate folders.
    adapter_configs: Mapping[str, State] = field(default_factory=dict)
    logged_base: str | None = None  # The tracker's logs name this base model.
    logged_flags: Mapping[str, str | None] = field(default_factory=dict)  # Those logs hold these arguments.
    has_tracker_logs: bool = False  # Otherwise `logged_flags` has only the few that a file of the save tells.
    # These are known from the hook's record, if at all.
    base: str | None = None
    processes: int | None = None
    position: Position | None = None
    as_recorded: frozenset[str] = frozenset()  # These files are as one finished save left them.
    overwritten: frozenset[str] = frozenset()  # These files are from a later save, which never finished.
    staged: frozenset[str] = frozenset()  # A change has written these files, and has yet to put them in the folder.

    @property
    def is_one_file(self) -> bool:
        """Return whether all its parts were saved in one file, so that none can be from another save."""
        files = {address.file for address in self.addresses.values()}
        return len(files) == 1 and files >= self.files.keys() - self.addresses.keys()

    def has_lost(self, file: str) -> bool:
        """Return whether a file is absent or damaged. One that is only not understood is not lost."""
        return file not in self.listing or bool(file in self.files and self.files[file].damage)

    @cached_property
    def tensors(self) -> Mapping[Name, Tensor]:
        return {weight.name: weight.tensor for weight in self.weights if weight.name}

    @cached_property
    def model_tensors(self) -> Mapping[Name, Tensor]:
        """Return the tensors that belong in a model.

        That leaves out the EMA's tensors, and the `position_ids` that a text encoder computes.
        """
        average = self.average and self.average.component
        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if name.component != average and name.part != "position_ids"
        }
