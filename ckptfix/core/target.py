"""What will load the checkpoint: as the user stated it (`Target`), and as `trainers` worked it out (`Loader`)."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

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
    """The versions of the libraries that will load the checkpoint."""

    versions: Mapping[str, str]  # Only the installed libraries are listed.
    python: str | None = field(default=None, compare=False)  # This is None for the Python that runs ckptfix.

    def at_least(self, library: str, *release: int) -> bool:
        """Return whether a library is at least this release. One that isn't installed counts as the newest."""
        if library not in self.versions:
            return True
        return tuple(map(int, re.findall(r"\d+", self.versions[library])[: len(release)])) >= release

    def has(self, releases: Releases) -> bool:
        """Return whether each of these libraries is at least that release."""
        return all(self.at_least(library, *release) for library, release in releases.items())

    def describe(self, *libraries: str) -> str:
        """Return these libraries with their major and minor versions, as text for a message."""
        return " / ".join(
            f"{name} {'.'.join(self.versions[name].split('.')[:2])}" if name in self.versions else f"the newest {name}"
            for name in libraries
        )


@dataclass(frozen=True)
class Launch:
    """What a launcher's flags, config file and environment add to the script's own flags."""

    precision: Precision | None = None
    precision_source: str = ""
    processes: int | None = None  # This is None when the number depends on the machine.
    engine: Engine | None = None


@dataclass(frozen=True)
class Command:
    """A parsed training command."""

    script: str  # This is the script's file name, without its folder.
    flags: Mapping[str, str | None]  # The names have no leading dashes. A flag that has no value maps to None.
    launch: Launch
    words: tuple[str, ...]
    script_at: int  # This is the script's index in `words`.

    @property
    def engine(self) -> Engine | None:
        """Return the sharding engine that the Trainer's flags or the launcher turn on, if any."""
        for flag, engine in (("deepspeed", Engine.ZERO), ("fsdp", Engine.FSDP)):
            if flag in self.flags and (self.flags[flag] is None or str(self.flags[flag]).lower() not in ("", "false")):
                return engine
        return self.launch.engine

    def number(self, flag: str, default: float) -> float:
        """Return a flag's value as a finite number, or `default` if the command lacks the flag."""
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
class LayerChoice:
    """How a script chooses the `target_modules` of its denoiser's LoRA."""

    default: tuple[str, ...]
    flag: str | None = None  # This flag replaces the default with a list that is separated by commas.


@dataclass(frozen=True)
class ScriptText:
    """What the source of the training script shows."""

    names: frozenset[str]  # It uses these variables, attributes and keyword arguments.
    declared: Mapping[str, object]  # It declares these flags with argparse. Each has its default, if that is a literal.
    defaults: Mapping[str, str]  # These are the defaults that are certain, written as on a command line.
    prepared: frozenset[str]  # It passes these expressions to `Accelerator.prepare`.
    prepared_as: frozenset[str]  # The variables that it assigns the results to.
    takes_only_flags: bool  # Nothing suggests that its arguments also come from a file.
    fixed: frozenset[str]  # It overrides these flags with fixed values.
    is_as_stock: bool  # It builds its adapter and its optimizer as diffusers' own scripts do.
    statements: frozenset[str]  # These are the digests of the statements that touch the training state.
    has_own_scheduler: bool  # It builds one of torch's schedulers, so `--lr_scheduler` may not tell its schedule.
    trains_what_it_saves: bool  # Nothing suggests that its optimizer has other parameters than the saved weights.
    modules: Mapping[str, str]  # This has the module of each class that it defines or imports.
    layers: LayerChoice | None  # This is None if the source doesn't show which layers get the LoRA.

    @property
    def flags(self) -> frozenset[str]:
        return frozenset(self.declared)


@dataclass(frozen=True)
class Base:
    """The base model that training starts from."""

    location: str  # This is a folder or a Hub id.
    revision: str | None = None
    variant: str | None = None
    # This is empty unless the model is in a local folder.
    shapes: Mapping[Name, tuple[int, ...]] = field(default_factory=dict)
    transformer: str | None = None  # This is the class of its transformer, known only for a local folder.
    # These are the shapes of a stock language model's layers, known only for a local folder.
    decoder: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Target:
    """What is known about the run that will load the checkpoint."""

    libraries: Libraries
    command: Command | None = None
    base: Base | None = None
    precision: Precision | None = None
    layout: str | None = None
    lora_alpha: float | None = None  # The checkpoint was trained with this alpha.
    setup: Setup | None = None  # This describes the running process, when the hook is the caller.
    script_text: ScriptText | None = None  # This is None if the command's script was not found.
    # This is the transformer's class, if the base, the record or the script names one. A class that is not diffusers'
    # own has its module's name in front.
    transformer: str | None = None

    @property
    def has_custom_transformer(self) -> bool:
        """Whether the script has its own class of transformer. A copy of a known class may have kept an old order."""
        return "." in (self.transformer or "")


class Method(Enum):
    """How a loader gets the weights."""

    LORA = "lora_state_dict"  # A pipeline's LoRA loader converts the keys, and PEFT sets them.
    PEFT = "load_adapter"  # PEFT reads its own adapter folder.
    FOLDERS = "from_pretrained"  # Each model is built again from a folder that has its config.
    ACCELERATE = "load_state"  # Each prepared model takes the state dict in the file at its position.
    BY_MODEL = "by_model"  # A `PeftModel` loads an adapter, and any other model takes a state dict.


class Reception(Enum):
    """What a loader does with a key."""

    CURRENT = "current"
    OUTDATED = "outdated"  # It loads, through a conversion kept for old files.
    LEAKED = "leaked"  # It loads only into a model that is wrapped as the saved one was.
    UNCONVERTED = "unconverted"  # It is right, but needs a conversion that this loader leaves out.
    IGNORED = "ignored"


@dataclass(frozen=True)
class WantedWeight:
    """The file and the key under which a loader looks for a weight."""

    file: str
    key: str


@dataclass(frozen=True)
class WantedAdapter:
    """The adapter that the script adds to one component."""

    rank: int
    alpha: float  # This is its scale times its rank, which for rsLoRA is not the script's `lora_alpha`.
    is_dora: bool
    modules: tuple[str, ...]  # These are PEFT's `target_modules`.
    is_stabilized: bool = False

    def lora_alpha(self, alpha: float) -> float:
        """Return the `lora_alpha` with which the script's adapter would be as strong as a plain LoRA of this alpha."""
        return round(alpha / math.sqrt(self.rank), 9) if self.is_stabilized and self.rank > 0 else alpha


@dataclass(frozen=True)
class WantedOptimizer:
    """An optimizer that the script builds, and the files that it loads its state from."""

    file: str
    scheduler_file: str | None  # This is None if the script has no scheduler for it.
    kind: OptimizerKind
    groups: tuple[tuple[Name, ...], ...]  # This is empty if nothing tells which parameters it has.
    # The script would start each group with these settings. They have no `lr` unless there is a training command.
    settings: tuple[State, ...]
    source: str | None = None  # This says where the settings come from, if a file gives them.
    is_scheduler_lost: bool = False  # Another checkpoint of the run has the scheduler file that this one lacks.
    scheduler: State | None = None  # This is that file's state, moved to this step if it can be moved.


@dataclass(frozen=True)
class WantedProgress:
    """The JSON file that a trainer takes its step from."""

    file: str
    key: str
    fresh: State | None  # A new file must also hold these entries. This is None if nothing supplies them.
    accumulation: int = 1  # The file counts batches, and the optimizer steps once in this many.
    section: str | None = None  # The file has its entries under this key, and the checkpoint's `settings` has those.
    lacks: str | None = None  # This says what a new file can't have, if that matters to the run.
    is_fresh_exact: bool = False  # `fresh` has the counts of the checkpoint's step, which replace another save's.


@dataclass(frozen=True)
class WantedEma:
    """The EMA that the script loads, and what is needed to start a new one."""

    component: str
    file: str  # This file holds its settings.
    # The file must hold these entries besides tensors. This is None if nothing supplies the model's config.
    settings: State | None
    fresh_settings: State | None  # These take the place of `settings` for an EMA that starts again.
    fresh_weights: tuple[Weight, ...]  # These are the model's weights, placed where the EMA's belong.
    listed: tuple[Name, ...] = ()  # This is the order of its tensors, if it is loaded as a bare list.


@dataclass(frozen=True)
class Script:
    """A training script, and how it differs from the others of its layout."""

    layout: str  # This is its name for --layout.
    file: str
    family: str
    options: frozenset[str] = frozenset()  # These are its flags that not every script has.
    defaults: Mapping[str, float] = field(default_factory=dict)
    group_per_component: bool = False
    twins: tuple[str, ...] = ()  # These other scripts save and load in the same way.
    is_generic: bool = False  # It stands for any script that saves this way.
    # This maps the flags of diffusers' scripts to this script's names for them.
    spellings: Mapping[str, str] = field(default_factory=dict)
    transformer: str | None = None  # This is the class of the transformer that it adapts.

    def flag(self, name: str) -> str:
        """Return a flag of diffusers' scripts as this script spells it, with its dashes."""
        return f"--{self.spellings.get(name, name)}"

    @property
    def files(self) -> tuple[str, ...]:
        return self.file, *self.twins


@dataclass(frozen=True)
class Choice:
    """The script that will load a checkpoint."""

    script: Script
    used: frozenset[str] = frozenset()  # The saved run must have had these options.
    alike: tuple[Script, ...] = ()  # These fit too, and load the same files the same way.
    rivals: tuple[Script, ...] = ()  # These fit too, and would need another repair.
    is_custom: bool = False  # It is a script that ckptfix doesn't know, which is taken to act like `script`.
    is_unusual: bool = False  # No stock script of this family builds what was saved, whatever its flags.


@dataclass(frozen=True)
class Loader:
    """How the chosen script loads a checkpoint: the files, keys and state that it expects."""

    choice: Choice
    gate: str  # Loading fails without this file.
    weights: Mapping[Name, WantedWeight]  # This covers each saved weight that it has a place for.
    method: Method = Method.ACCELERATE
    behavior: Behavior = field(default_factory=Behavior)
    can_set: bool = False  # `set` knows every place where this trainer keeps its learning rates and counts.
    trained: frozenset[Name] = frozenset()
    reception: Mapping[Weight, Reception] = field(default_factory=dict)  # Weights with current keys are left out.
    obsolete_keys: frozenset[str] = frozenset()  # These belong to the saved spelling, and go when that is changed.
    is_strict: bool = False  # A key that it doesn't know stops the load.
    opens: frozenset[str] = frozenset()  # If it guesses which files hold the weights, it would pick these.
    required: frozenset[str] = frozenset()  # Nothing can stand in for these files.
    unread: frozenset[str] = frozenset()  # These files describe the run, but it loads without them.
    # Without one of these files it says nothing, and starts that part again. Each maps to the part's name.
    starts_afresh: Mapping[str, str] = field(default_factory=dict)
    previous: Path | None = None  # This is the save before, where the folders' names have more than a number in them.
    picked: str | None = None  # If the folder holds the weights of several saves, this is the one to go on from.
    shadows: frozenset[str] = frozenset()  # It would load these files in place of the weights.
    lacking: tuple[str, ...] = ()  # Its model is known to have these keys, but they were not saved.
    redundant: frozenset[Name] = frozenset()  # It computes these buffers itself, and refuses to load them.
    derived: tuple[Weight, ...] = ()  # It also wants these weights, which follow from the saved ones.
    # This maps each config file that it lacks to the content for it, or to None if nothing supplies that.
    configs: Mapping[str, State | None] = field(default_factory=dict)
    registered: frozenset[str] = frozenset()  # It loads these custom objects.
    adapters: Mapping[str, WantedAdapter] = field(default_factory=dict)  # This is keyed by component.
    transformer: str | None = None  # The adapter is taken to be on a transformer of this class.
    average: WantedEma | None = None
    optimizers: tuple[WantedOptimizer, ...] = ()
    precision: Precision = Precision.NO
    casts_trained: bool = False  # Trained parameters take the frozen ones' dtype, unless its own flag says fp16.
    counts_steps: bool = False  # It takes the step from the folder's name, and advances its scheduler at each step.
    progress: WantedProgress | None = None
    step_parts: tuple[str, ...] = ()  # These parts of a `torch.save` file each hold a count of steps.
    scaler_file: str | None = None
    random_state_file: str | None = None
    assumptions: tuple[str, ...] = ()
    alpha_assumption: str | None = None  # This one of them goes if the hook's record has the alpha.
    # This maps saved weights to the running process's parameters, where their names show the match.
    places: Mapping[Name, Parameter] = field(default_factory=dict)
    sources: Mapping[Fact, Source] = field(default_factory=dict)  # A fact that is not listed is a guess.
    may_be_stock: bool = False  # The folder looks like a stock script's, and no clue speaks against that.
    unchecked: tuple[str, ...] = ()  # This has a sentence for each part that is kept without being understood.

    @property
    def script(self) -> Script:
        return self.choice.script

    def source_of(self, fact: Fact) -> Source:
        return self.sources.get(fact, Source.GUESS)

    def state_file(self, stem: str, index: int) -> str:
        """Return the file name for the optimizer or scheduler at this index. `stem` says which of the two it is."""
        return (f"{stem}_{index}" if index else stem) + self.behavior.state_suffix

    def random_state_of(self, rank: int) -> str:
        """Return the name of the file that holds this rank's RNG state."""
        return (self.random_state_file or "random_states_0.pkl").replace("_0.", f"_{rank}.")

    def received(self, weight: Weight) -> Reception:
        """Return what the loader does with this weight's key."""
        return self.reception.get(weight, Reception.CURRENT)


@dataclass(frozen=True)
class Resume:
    """A checkpoint and what would load it. Whether it resumes depends on both."""

    checkpoint: Checkpoint
    target: Target
    loader: Loader
    reads_values: bool  # This is False under --quick.

    @property
    def upcasts(self) -> bool:
        """Return whether trained parameters are kept in fp32 under fp16."""
        command = self.target.command
        has_flag = command is None or command.flags.get("mixed_precision") == Precision.FP16.value
        return has_flag or not self.loader.casts_trained

    @property
    def libraries(self) -> tuple[str, ...]:
        """Return the libraries that the verdict depends on most."""
        if (library := self.loader.behavior.library) != "accelerate":
            return (library, "peft") if self.loader.adapters else (library,)
        components = {name.component for name in self.checkpoint.tensors}
        is_any_model = self.loader.method is Method.ACCELERATE and self.loader.script.is_generic and bool(components)
        if is_any_model and all(re.fullmatch(r"model(_\d+)?", component) for component in components):
            return "accelerate", "torch"
        if self.loader.method is Method.PEFT and self.loader.script.is_generic and not self.loader.transformer:
            return "accelerate", "peft"
        return ("accelerate", "torch") if self.loader.progress else ("diffusers", "transformers")

    def placed(self) -> Iterator[tuple[Weight, WantedWeight]]:
        """Yield each saved weight that the loader has a place for, with that place."""
        for weight in self.checkpoint.weights:
            if weight.name and (wanted := self.loader.weights.get(weight.name)):
                yield weight, wanted
