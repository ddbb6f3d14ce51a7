"""How a trainer's loader behaves. Rules ask this, and never which trainer they have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from ckptfix.core.checkpoint import Checkpoint

Releases = Mapping[str, tuple[int, ...]]  # For each library, the oldest release that will do.


class Reaction(Enum):
    """What a loader does when a file is absent, or is there and can't be used."""

    STOPS = "stops"  # It raises an error.
    SILENT = "silent"  # It goes on without a word, and the run is wrong.
    HARMLESS = "harmless"


@dataclass(frozen=True)
class Part:
    """One part of the training state, such as the optimizer."""

    if_missing: Reaction = Reaction.STOPS
    if_unexpected: Reaction = Reaction.HARMLESS


@dataclass(frozen=True)
class RandomStates:
    """The form of the files that hold the RNG states."""

    file: str = "random_states_{rank}.pkl"
    lone_file: str | None = None  # Its name in a run of one process, which then holds no list of devices.
    numpy_key: str = "numpy_random_seed"
    cuda_key: str = "torch_cuda_manual_seed"
    has_step: bool = True  # It also holds accelerate's count of accumulated batches.
    arrays_since: Releases = field(default_factory=lambda: {"accelerate": (1, 1)})  # Those load numpy's state safely.
    if_unreadable: Reaction = Reaction.SILENT


@dataclass(frozen=True)
class HowToResume:
    """What the user types to resume: a Python call, or a flag of a script."""

    call: str | None = None  # `{path!r}` stands for the folder.
    flag: str | None = None
    script: str | None = None  # The one that has this flag, if it is always the same.
    newest: str | None = None  # What makes the trainer take the highest name, although the step is in a file.


@dataclass(frozen=True)
class Behavior:
    """What a trainer does at every load. The defaults are those of accelerate's `load_state`."""

    name: str = "accelerate"  # As a message calls the loader.
    library: str = "accelerate"
    state_suffix: str = ".bin"  # Of the optimizer's and the scheduler's files.
    last_file: str = "random_states_0.pkl"  # A save writes this last.
    optimizer: Part = Part()
    scheduler: Part = Part()
    scaler: Part = Part()
    step_file: Part = Part(Reaction.SILENT)
    random_states: RandomStates = field(default_factory=RandomStates)
    how_to_resume: HowToResume = HowToResume()
    schedules_each_process: bool = True  # The scheduler advances once for each process in each step.
    safe_loading_since: Releases = field(default_factory=lambda: {"accelerate": (1, 1), "torch": (2, 4)})
    arrays_since: Releases | None = field(default_factory=lambda: {"accelerate": (1, 1)})  # numpy's, in any file.
    step_file_caveats: Mapping[str, str] = field(default_factory=dict)  # What it means if a new one lacks a key.
    # This tells whether the trainer's log shows that the schedule went on although the optimizer is at this step.
    was_never_restarted: Callable[[Checkpoint, int], bool] | None = None
