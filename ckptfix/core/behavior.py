"""How a trainer's loader behaves. Rules ask this, and never which trainer they have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from ckptfix.core.checkpoint import Checkpoint

Releases = Mapping[str, tuple[int, ...]]  # This maps each library to the oldest release that will do.


class Reaction(Enum):
    """What a loader does when a file is absent, or is there and can't be used."""

    STOPS = "stops"  # It raises an error.
    SILENT = "silent"  # It continues without an error, and the run is wrong.
    HARMLESS = "harmless"


class ResumePoint(Enum):
    """Where a trainer's count of steps and epochs goes on after a load."""

    STEP = "step"
    EPOCH = "epoch"  # It starts the saved epoch again, and counts its steps from 0.
    START = "start"  # It counts both from the start.


@dataclass(frozen=True)
class Part:
    """How a loader reacts when one part of the training state, such as the optimizer, is missing or unexpected."""

    if_missing: Reaction = Reaction.STOPS
    if_unexpected: Reaction = Reaction.HARMLESS


@dataclass(frozen=True)
class RandomStates:
    """The names and keys of the files that hold the RNG states, and how a loader treats those files."""

    file: str = "random_states_{rank}.pkl"
    lone_file: str | None = None  # A single-process run uses this name, and saves no list of devices.
    numpy_key: str = "numpy_random_seed"
    cuda_key: str = "torch_cuda_manual_seed"
    has_step: bool = True  # The file also holds accelerate's count of accumulated batches.
    # These releases and later ones load numpy's RNG state safely.
    arrays_since: Releases = field(default_factory=lambda: {"accelerate": (1, 1)})
    if_unreadable: Reaction = Reaction.SILENT


@dataclass(frozen=True)
class HowToResume:
    """What the user types to resume: a Python call, or a flag of a script."""

    call: str | None = None  # `{path!r}` stands for the folder.
    flag: str | None = None
    script: str | None = None  # This script has the flag. It is set only if the script is always the same.
    # This argument makes the trainer pick the folder with the highest name, although the step is in a file.
    newest: str | None = None


@dataclass(frozen=True)
class Behavior:
    """What a trainer does at every load. The defaults are those of accelerate's `load_state`."""

    name: str = "accelerate"  # Messages call the loader by this name.
    library: str = "accelerate"
    state_suffix: str = ".bin"  # The optimizer's and the scheduler's files end with this.
    last_file: str = "random_states_0.pkl"  # A save writes this last.
    optimizer: Part = Part()
    scheduler: Part = Part()
    scaler: Part = Part()
    step_file: Part = Part(Reaction.SILENT)
    random_states: RandomStates = field(default_factory=RandomStates)
    how_to_resume: HowToResume = HowToResume()
    resumes_at: ResumePoint = ResumePoint.STEP
    # The trainer runs the loop. It builds the optimizer and the scheduler from the arguments that it saves, advances
    # the scheduler at each step, and finds its place in the data. Otherwise the script does all that.
    runs_loop: bool = False
    is_by_hand: bool = False  # The user's own code saves and loads each part, so its counters may count anything.
    saves_each_rank: bool = False  # Every process writes its RNG state, so the files tell how many there were.
    schedules_each_process: bool = True  # The scheduler advances once for each process in each step.
    swallows: str = ""  # It goes on without an error if a file that matches this pattern is damaged.
    sets_scheduler: bool = False  # After the load, it gives the scheduler a position of its own.
    safe_loading_since: Releases = field(default_factory=lambda: {"accelerate": (1, 1), "torch": (2, 4)})
    # These releases and later ones load numpy arrays from any file.
    arrays_since: Releases | None = field(default_factory=lambda: {"accelerate": (1, 1)})
    may_load_unsafely: bool = False  # The script can turn torch's safe loader off, and many do.
    # For each key, this says what happens if a new step file lacks it.
    step_file_caveats: Mapping[str, str] = field(default_factory=dict)
    # This tells whether the trainer's log shows that the schedule went on although the optimizer is at this step.
    was_never_restarted: Callable[[Checkpoint, int], bool] | None = None
    # This tells whether another folder of the run was saved with the same arguments, if the trainer saves them.
    is_same_attempt: Callable[[Checkpoint, Path], bool] | None = None

    @property
    def loads_itself(self) -> bool:
        """Return whether the trainer calls `torch.load` itself, and not through accelerate or transformers."""
        return self.library == "torch"
