"""The changes that a fix is made of, as plain data. `plan` composes them."""

from collections.abc import Mapping
from typing import Any

from ckptfix.core.checkpoint import Name, State, Weight
from ckptfix.core.target import WantedWeight
from ckptfix.core.tensor import Tensor
from ckptfix.immutable import immutable


@immutable
class PlaceWeights:
    """Give weights another key or file. A file is written in the format that its name calls for."""

    places: Mapping[Weight, WantedWeight]


@immutable
class DropWeights:
    weights: frozenset[Weight]


@immutable
class AddWeights:
    weights: tuple[Weight, ...]


@immutable
class ReplaceTensors:
    """Wherever one of these tensors was saved, as a weight or in an optimizer's state, write the other."""

    tensors: Mapping[Tensor, Tensor]


@immutable
class PutMetadata:
    """Set entries in the header of a safetensors file."""

    file: str
    entries: Mapping[str, str]


@immutable
class Reindex:
    """Write an index from what its shards will hold. That also happens whenever one of them changes."""

    file: str


@immutable
class ArrangeOptimizer:
    """Give each parameter's state the position that it has in these groups."""

    file: str
    groups: tuple[tuple[Name, ...], ...]


@immutable
class PutFile:
    """Write a value as `torch.save` would. It overrides other edits of that file."""

    file: str
    value: Any


@immutable
class MakePlain:
    """Write a file of `torch.save` in a form that torch's safe loader takes, after any other edits of it."""

    file: str
    keeps_arrays: bool
    makes_lists: bool


@immutable
class PutJson:
    file: str
    value: State


@immutable
class AmendJson:
    """Set and drop entries in one of the checkpoint's `settings`, which is taken as empty if it can't be read."""

    file: str
    entries: State
    dropped: frozenset[str] = frozenset()


@immutable
class PutText:
    file: str
    text: str


@immutable
class RemoveFile:
    """Move a file to the backups. A new one is written if weights remain in it, or if another edit writes one."""

    file: str


WeightEdit = PlaceWeights | DropWeights | AddWeights | ReplaceTensors | PutMetadata | Reindex
Edit = WeightEdit | ArrangeOptimizer | PutFile | MakePlain | PutJson | PutText | AmendJson | RemoveFile
