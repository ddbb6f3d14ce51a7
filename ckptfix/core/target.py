"""What will load the checkpoint: as the user stated it (`Target`), and as a layout worked it out (`Loader`)."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum

from ckptfix.core.behavior import Behavior, Releases
from ckptfix.core.checkpoint import Checkpoint, Name, OptimizerKind, State, Weight
from ckptfix.core.errors import CkptfixError
from ckptfix.core.process import Parameter, Setup
from ckptfix.core.sharding import Engine
from ckptfix.core.sources import Fact, Source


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

    def has(self, releases: Releases) -> bool:
        """Return whether each of these libraries is at least that release."""
        return all(self.at_least(library, *release) for library, release in releases.items())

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
    engine: Engine | None = None


@dataclass(frozen=True)
class Command:
    script: str  # Without its folder.
    flags: Mapping[str, str | None]  # Without the dashes. None for a flag that has no value.
    launch: Launch
    words: tuple[str, ...]
    script_at: int  # Among the words.

    @property
    def engine(self) -> Engine | None:
        """The one that the Trainer's flags or the launcher turn on."""
        for flag, engine in (("deepspeed", Engine.ZERO), ("fsdp", Engine.FSDP)):
            if flag in self.flags and (self.flags[flag] is None or str(self.flags[flag]).lower() not in ("", "false")):
                return engine
        return self.launch.engine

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
class ScriptText:
    """What the source of the training script shows."""

    names: frozenset[str]  # The variables, attributes and keyword arguments that it uses.
    flags: frozenset[str]  # Those that it declares with argparse.
    defaults: Mapping[str, str]  # As a command line would give them, for the flags whose default is certain.
    prepared: frozenset[str]  # The expressions that it gives to `Accelerator.prepare`.
    takes_only_flags: bool  # Nothing suggests that its arguments also come from a file.
    fixed: frozenset[str]  # The flags that it overrides with values of its own.
    is_as_stock: bool  # It builds its adapter and its optimizer as diffusers' own scripts do.


@dataclass(frozen=True)
class Base:
    location: str  # A folder or a Hub id.
    revision: str | None = None
    variant: str | None = None
    shapes: Mapping[Name, tuple[int, ...]] = field(default_factory=dict)  # Empty unless it is a local folder.
    transformer: str | None = None  # Its class, likewise.
    decoder: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # A stock language model's layers, likewise.


@dataclass(frozen=True)
class Target:
    libraries: Libraries
    command: Command | None = None
    base: Base | None = None
    precision: Precision | None = None
    layout: str | None = None
    lora_alpha: float | None = None  # What the checkpoint was trained with.
    setup: Setup | None = None  # The running process, when the hook asks.
    script_text: ScriptText | None = None  # None if the command's script was not found.
    transformer: str | None = None  # Its class, if the base, the record or the script's source names one.


class Method(Enum):
    """How a loader gets the weights."""

    LORA = "lora_state_dict"
    PEFT = "load_adapter"
    FOLDERS = "from_pretrained"
    ACCELERATE = "load_state"
    TRAINER = "resume_from_checkpoint"


class Reception(Enum):
    """What a loader does with a key."""

    CURRENT = "current"
    OUTDATED = "outdated"  # It loads, through a conversion kept for old files.
    LEAKED = "leaked"  # It loads only into a model that is wrapped as the saved one was.
    UNCONVERTED = "unconverted"  # It is right, for a conversion that this loader leaves out.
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
    scheduler_file: str | None  # None if the script has no scheduler for it.
    kind: OptimizerKind
    groups: tuple[tuple[Name, ...], ...]  # Empty if nothing tells which parameters it has.
    settings: tuple[State, ...]  # For each group, what the script would start with. No `lr` without a command.
    source: str | None = None  # Where those come from, if a file tells.
    is_scheduler_lost: bool = False  # Another checkpoint of the run has the scheduler file that this one lacks.
    scheduler: State | None = None  # What that file holds, moved to this step, if it can be moved.


@dataclass(frozen=True)
class WantedProgress:
    """The JSON file that a trainer takes its step from."""

    file: str
    key: str
    fresh: State | None  # What else a new one must hold. None if nothing supplies that.


@dataclass(frozen=True)
class WantedAverage:
    component: str
    file: str  # The one that holds its settings.
    settings: State | None  # All that this file must hold but tensors. None if nothing supplies the model's config.
    fresh_settings: State | None  # The same, for an EMA that starts again.
    fresh_weights: tuple[Weight, ...]  # The model's own, where the EMA's belong.
    listed: tuple[Name, ...] = ()  # The order of its tensors, if it is loaded as a bare list.


@dataclass(frozen=True)
class Script:
    """A training script, and how it differs from the others of its layout."""

    layout: str  # Its name for --layout.
    file: str
    family: str
    options: frozenset[str] = frozenset()  # Those of its flags that not every script has.
    defaults: Mapping[str, float] = field(default_factory=dict)
    group_per_component: bool = False
    twins: tuple[str, ...] = ()  # Other scripts that save and load alike.
    is_generic: bool = False  # It stands for any script that saves this way.
    spellings: Mapping[str, str] = field(default_factory=dict)  # Its own names for the flags of diffusers' scripts.

    def flag(self, name: str) -> str:
        return f"--{self.spellings.get(name, name)}"

    @property
    def files(self) -> tuple[str, ...]:
        return self.file, *self.twins


@dataclass(frozen=True)
class Choice:
    """The script that will load a checkpoint."""

    script: Script
    used: frozenset[str] = frozenset()  # The options that the saved run must have had.
    alike: tuple[Script, ...] = ()  # These fit too, and load the same files the same way.
    rivals: tuple[Script, ...] = ()  # These fit too, and would need another repair.
    is_custom: bool = False  # It is a script that ckptfix doesn't know, which is taken to act like `script`.
    is_unusual: bool = False  # No stock script of this family builds what was saved, whatever its flags.


@dataclass(frozen=True)
class Loader:
    choice: Choice
    gate: str  # The file without which loading fails.
    weights: Mapping[Name, WantedWeight]  # For each saved weight that it has a place for.
    method: Method = Method.ACCELERATE
    behavior: Behavior = field(default_factory=Behavior)
    can_set: bool = False  # `set` knows every place where this trainer keeps its rates and counts.
    trained: frozenset[Name] = frozenset()
    reception: Mapping[Weight, Reception] = field(default_factory=dict)  # Absent for those that are current.
    is_strict: bool = False  # A key that it doesn't know stops the load.
    opens: frozenset[str] = frozenset()  # The files that it would guess, if it guesses, to be the weights.
    required: frozenset[str] = frozenset()  # The files that nothing can stand in for.
    unread: frozenset[str] = frozenset()  # Those that tell of the run, and that it loads without.
    shadows: frozenset[str] = frozenset()  # Those that it would load in place of the weights.
    lacking: tuple[str, ...] = ()  # The keys that its model is known to have, and that were not saved.
    redundant: frozenset[Name] = frozenset()  # Buffers that it computes itself, and refuses to load.
    derived: tuple[Weight, ...] = ()  # What it wants besides, which follows from the saved weights.
    configs: Mapping[str, State | None] = field(default_factory=dict)  # Those that it lacks. None with no source.
    registered: frozenset[str] = frozenset()  # The custom objects that it loads.
    adapters: Mapping[str, WantedAdapter] = field(default_factory=dict)  # By component.
    average: WantedAverage | None = None
    optimizers: tuple[WantedOptimizer, ...] = ()
    precision: Precision = Precision.NO
    casts_trained: bool = False  # Trained parameters take the frozen ones' dtype, unless its own flag says fp16.
    counts_steps: bool = False  # It takes the step from the folder's name, and advances its scheduler at each step.
    progress: WantedProgress | None = None
    scaler_file: str | None = None
    random_state_file: str | None = None
    assumptions: tuple[str, ...] = ()
    places: Mapping[Name, Parameter] = field(default_factory=dict)  # In a running process, where names tell.
    sources: Mapping[Fact, Source] = field(default_factory=dict)  # A fact that is not listed is a guess.
    may_be_stock: bool = False  # The folder looks like a stock script's, and no clue speaks against that.
    unchecked: tuple[str, ...] = ()  # A sentence for each part that is carried along without being understood.

    @property
    def script(self) -> Script:
        return self.choice.script

    def source_of(self, fact: Fact) -> Source:
        return self.sources.get(fact, Source.GUESS)

    def state_file(self, stem: str, index: int) -> str:
        """That of the process's `optimizer` or `scheduler` at this position."""
        return (f"{stem}_{index}" if index else stem) + self.behavior.state_suffix

    def random_state_of(self, rank: int) -> str:
        return (self.random_state_file or "random_states_0.pkl").replace("_0.", f"_{rank}.")

    def received(self, weight: Weight) -> Reception:
        return self.reception.get(weight, Reception.CURRENT)


@dataclass(frozen=True)
class Resume:
    """A checkpoint and what would load it. Whether it resumes is a fact about the pair."""

    checkpoint: Checkpoint
    target: Target
    loader: Loader
    reads_values: bool  # False under --quick.

    @property
    def upcasts(self) -> bool:
        """Whether trained parameters are kept in fp32 under fp16."""
        command = self.target.command
        has_flag = command is None or command.flags.get("mixed_precision") == Precision.FP16.value
        return has_flag or not self.loader.casts_trained

    @property
    def libraries(self) -> tuple[str, ...]:
        """Those that the verdict depends on most."""
        if (library := self.loader.behavior.library) != "accelerate":
            return (library, "peft") if self.loader.adapters else (library,)
        components = {name.component for name in self.checkpoint.tensors}
        is_any_model = self.loader.method is Method.ACCELERATE and self.loader.script.is_generic and bool(components)
        if is_any_model and all(re.fullmatch(r"model(_\d+)?", own) for own in components):
            return "accelerate", "torch"
        return ("accelerate", "torch") if self.loader.progress else ("diffusers", "transformers")

    def placed(self) -> Iterator[tuple[Weight, WantedWeight]]:
        """Each saved weight that the loader has a place for, and that place."""
        for weight in self.checkpoint.weights:
            if weight.name and (wanted := self.loader.weights.get(weight.name)):
                yield weight, wanted
