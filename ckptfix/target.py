"""What will load the checkpoint: as the user stated it (`Target`), and as a layout worked it out (`Loader`)."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from ckptfix.checkpoint import Checkpoint, Name, OptimizerKind, State
from ckptfix.errors import CkptfixError


class Precision(Enum):
    NO = "no"
    FP16 = "fp16"
    BF16 = "bf16"


@dataclass(frozen=True)
class Libraries:
    versions: Mapping[str, str]  # Those that are installed.

    def at_least(self, library: str, *release: int) -> bool:
        """A library that isn't installed is taken to be the newest."""
        if library not in self.versions:
            return True
        return tuple(map(int, re.findall(r"\d+", self.versions[library])[: len(release)])) >= release

    def describe(self, *libraries: str) -> str:
        return " / ".join(
            f"{name} {'.'.join(self.versions[name].split('.')[:2])}" if name in self.versions else f"the newest {name}"
            for name in libraries
        )


@dataclass(frozen=True)
class Launch:
    """What a launcher's flags, config file and environment add to the script's own flags."""

    precision: Precision | None = None
    precision_source: str = ""
    processes: int | None = None  # None when it depends on the machine.


@dataclass(frozen=True)
class Command:
    script: str  # Without its folder.
    flags: Mapping[str, str | None]  # Without the dashes. None for a flag that has no value.
    launch: Launch

    def number(self, flag: str, default: float) -> float:
        if flag not in self.flags:
            return default
        try:
            value = float(self.flags[flag] or "")
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise CkptfixError(f"the training command's --{flag} needs a number, not {self.flags[flag]!r}")
        return value


@dataclass(frozen=True)
class Base:
    location: str  # A folder or a Hub id.
    revision: str | None = None
    variant: str | None = None
    shapes: Mapping[Name, tuple[int, ...]] = field(default_factory=dict)  # Empty unless it is a local folder.


@dataclass(frozen=True)
class Target:
    libraries: Libraries
    command: Command | None = None
    base: Base | None = None
    precision: Precision | None = None
    layout: str | None = None
    lora_alpha: float | None = None  # What the checkpoint was trained with.


class Reception(Enum):
    """What a loader does with a key."""

    CURRENT = "current"
    OUTDATED = "outdated"  # It loads, through a conversion kept for old files.
    IGNORED = "ignored"


@dataclass(frozen=True)
class WantedWeight:
    file: str
    key: str


@dataclass(frozen=True)
class WantedAdapter:
    """The adapter that the script adds to one component."""

    rank: int
    alpha: float
    is_dora: bool
    modules: tuple[str, ...]  # PEFT's `target_modules`.


@dataclass(frozen=True)
class WantedOptimizer:
    file: str
    scheduler_file: str
    kind: OptimizerKind
    groups: tuple[tuple[Name, ...], ...]
    settings: tuple[State, ...]  # For each group, what the script would start with. No `lr` without a command.


@dataclass(frozen=True)
class Script:
    """A training script, and how it differs from the others of its layout."""

    layout: str  # Its name for --layout.
    file: str
    family: str
    options: frozenset[str]  # Those of its flags that not every script has.
    defaults: Mapping[str, float]
    group_per_component: bool = False


@dataclass(frozen=True)
class Loader:
    script: Script
    rivals: tuple[Script, ...]  # Scripts that fit the folder as well, and would need another repair.
    is_custom: bool  # It is a script that ckptfix doesn't know, which is taken to act like `script`.
    fits_stock_script: bool  # Some script of this layout builds what was saved, given the right flags.
    gate: str  # The file without which loading fails.
    opens: frozenset[str]  # The files that it might take for the weights.
    weights: Mapping[Name, WantedWeight]  # For each saved weight that it has a place for.
    reception: Mapping[str, Reception]  # By saved key.
    adapters: Mapping[str, WantedAdapter]  # By component.
    optimizers: tuple[WantedOptimizer, ...]
    precision: Precision
    upcasts: bool  # Whether trained parameters are kept in fp32 under fp16.
    scaler_file: str
    random_state_file: str
    assumptions: tuple[str, ...]


@dataclass(frozen=True)
class Resume:
    """A checkpoint and what would load it. Whether it resumes is a fact about the pair."""

    checkpoint: Checkpoint
    target: Target
    loader: Loader
    reads_values: bool  # False under --quick.
