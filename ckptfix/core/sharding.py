"""What a checkpoint has besides when an engine saved it in shards. Its tensors are whole, wherever their pieces lie."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class Engine(Enum):
    FSDP = "FSDP"
    ZERO = "DeepSpeed"


class Caller(Enum):
    """What called the engine, which decides the files beside the shards."""

    ACCELERATE = "accelerate"
    TRANSFORMERS = "transformers"
    SCRIPT = "script"


@dataclass(frozen=True)
class Fault:
    """One of the engine's files that can't be used."""

    file: str
    damage: str | None = None  # None if it is absent.
    remedy: str | None = None  # How the user can get the real file.
    rank: int | None = None


@dataclass(frozen=True)
class Tags:
    """DeepSpeed keeps each save in a folder named by a tag, and the tag to load in the file `latest`."""

    named: str | None  # What `latest` holds. None if there is no such file.
    read: str  # The one that was judged.
    present: tuple[str, ...]
    is_used: bool = True  # accelerate gives the tag itself.
    is_certain: bool = True  # No other tag could be meant.
    passed_over: Fault | None = None  # What is wrong with the named one, if that is why it was not judged.
    newer: str | None = None  # A later save that is whole.


@dataclass(frozen=True)
class Sharding:
    engine: Engine
    trainer: Caller
    ranks: int | None
    files: frozenset[str]  # The engine's own, which ckptfix never changes.
    faults: tuple[Fault, ...] = ()
    steps: tuple[Mapping[str, int], ...] = ()  # For each set of shards, the step that each file was saved at.
    imports: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # What a pickle asks for beyond the usual.
    empty_files: Mapping[str, int] = field(default_factory=dict)  # Weights files with no numbers, and how many keys.
    strict: frozenset[str] = frozenset()  # The optimizers that must hold every setting that their loader has.
    tags: Tags | None = None
    ties: Mapping[str, str] = field(default_factory=dict)  # For a key that shares its tensor, the key that owns it.
    inner: Mapping[str, Any] = field(default_factory=dict)  # What else is in the shards, by its plain file's name.
    has_own_scheduler: bool = False  # The engine's, which no plain run can load.
    mixes: tuple[tuple[str, str], ...] = ()  # Each file that is not its rank's of this save, and what shows that.
    trusts_names: bool = False  # Nothing confirms that each of ZeRO's files is from the rank that it is named for.
    zero_stage: int | None = None
