"""The extra facts about a checkpoint that an engine saved in shards.

The checkpoint's tensors are presented whole, wherever their pieces are stored.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class Engine(Enum):
    FSDP = "FSDP"
    ZERO = "DeepSpeed"


class Caller(Enum):
    """The code that called the engine, which decides what files are saved beside the shards."""

    ACCELERATE = "accelerate"
    TRANSFORMERS = "transformers"
    SCRIPT = "script"


@dataclass(frozen=True)
class Fault:
    """One of the engine's files that can't be used."""

    file: str
    damage: str | None = None  # This is None if the file is absent.
    remedy: str | None = None  # This tells the user how to get the real file.
    rank: int | None = None


@dataclass(frozen=True)
class Tags:
    """The tags of a DeepSpeed checkpoint.

    DeepSpeed keeps each save in a folder named by a tag, and the tag to load in the file `latest`.
    """

    named: str | None  # This is the tag in `latest`, or None if there is no such file.
    read: str  # This is the tag that was checked.
    present: tuple[str, ...]
    is_used: bool = True  # The loader uses `latest`. accelerate doesn't, because it passes the tag itself.
    is_certain: bool = True  # No other tag could be meant.
    passed_over: Fault | None = None  # If a fault kept the named tag from being checked, this is that fault.
    newer: str | None = None  # This is the tag of a later save that is complete.


@dataclass(frozen=True)
class Sharding:
    """How a checkpoint is sharded, and what was found in the engine's files."""

    engine: Engine
    trainer: Caller
    ranks: int | None
    files: frozenset[str]  # These are the engine's files, which ckptfix never changes.
    faults: tuple[Fault, ...] = ()
    # For each set of shards, this gives the step that each file was saved at.
    steps: tuple[Mapping[str, int], ...] = ()
    # These are the unusual names that each pickle imports.
    imports: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # This maps each weights file that holds no numbers to its count of keys.
    empty_files: Mapping[str, int] = field(default_factory=dict)
    strict: frozenset[str] = frozenset()  # These optimizers must hold every setting that their loader has.
    tags: Tags | None = None
    # This maps each key that shares a tensor to the key that owns the tensor.
    ties: Mapping[str, str] = field(default_factory=dict)
    # This is the other state in the shards, keyed by the name that its file has in an unsharded checkpoint.
    inner: Mapping[str, Any] = field(default_factory=dict)
    has_own_scheduler: bool = False  # The scheduler is the engine's, which no unsharded run can load.
    mixes: tuple[tuple[str, str], ...] = ()  # Each pair is a file from another rank or save, and the evidence for that.
    trusts_names: bool = False  # Nothing confirms that each of ZeRO's files is from the rank that it is named for.
    zero_stage: int | None = None
