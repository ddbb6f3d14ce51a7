"""The changes that a fix is made of, as plain data. `commands.plan` combines them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptfix.core.checkpoint import Name, State, Weight
from ckptfix.core.target import WantedWeight
from ckptfix.core.tensor import Tensor


@dataclass(frozen=True)
class PlaceWeights:
    """Give weights another key or file. A file is written in the format that its name calls for."""

    places: Mapping[Weight, WantedWeight]
    obsolete_keys: frozenset[str] = frozenset()  # These entries are no weights, and are left out of the new files.


@dataclass(frozen=True)
class DropWeights:
    weights: frozenset[Weight]


@dataclass(frozen=True)
class AddWeights:
    weights: tuple[Weight, ...]


@dataclass(frozen=True)
class ReplaceTensors:
    """Replace each tensor that is a key of `tensors` with its value, among the weights and in optimizer state."""

    tensors: Mapping[Tensor, Tensor]


@dataclass(frozen=True)
class PutMetadata:
    """Set entries in the header of a safetensors file."""

    file: str
    entries: Mapping[str, str]


@dataclass(frozen=True)
class Reindex:
    """Write an index from what its shards will hold. The index is also rewritten whenever a shard changes."""

    file: str


@dataclass(frozen=True)
class ArrangeOptimizer:
    """Give each parameter's state the position that it has in these groups."""

    file: str
    groups: tuple[tuple[Name, ...], ...]


@dataclass(frozen=True)
class PutFile:
    """Write a value as `torch.save` would. It overrides other edits of that file."""

    file: str
    value: Any


@dataclass(frozen=True)
class MakePlain:
    """Rewrite a `torch.save` file in a form that torch's safe loader accepts, after any other edits of it."""

    file: str
    keeps_arrays: bool
    makes_lists: bool


@dataclass(frozen=True)
class PutJson:
    file: str
    value: State


@dataclass(frozen=True)
class AmendJson:
    """Set and drop entries in one of the checkpoint's `settings`, which is taken as empty if it can't be read."""

    file: str
    entries: State
    dropped: frozenset[str] = frozenset()
    section: str | None = None  # The file has those settings under this key.


@dataclass(frozen=True)
class PutText:
    file: str
    text: str


@dataclass(frozen=True)
class RemoveFile:
    """Move a file to the backups. A new one is written if weights remain in it, or if another edit writes one."""

    file: str


@dataclass(frozen=True)
class OrderByAge:
    """Change no bytes, but make the right save the newest. That follows every change, for a trainer that needs it."""


WeightEdit = PlaceWeights | DropWeights | AddWeights | ReplaceTensors | PutMetadata | Reindex
Edit = WeightEdit | ArrangeOptimizer | PutFile | MakePlain | PutJson | PutText | AmendJson | RemoveFile | OrderByAge
