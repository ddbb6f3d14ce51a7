"""Where a run was in its data at a save, and the RNG states that it went on with."""

from collections.abc import Mapping
from dataclasses import dataclass, field

States = Mapping[str, bytes]  # This maps the name of a generator, or of a sampler's attribute, to its state.

LONGEST_REPLAY = 256  # Workers decode at most this many batches again, to bring their generators to the same state.
_LARGEST_SEED = 2**32  # torch's own seed for an unseeded process is almost always larger than any that people type.


@dataclass(frozen=True)
class Place:
    """How far one process had come in one pass over its data loader."""

    samples: int
    batch_size: int
    batches: int  # This is 0 if the loader has no length.
    workers: int
    has_persistent_workers: bool
    has_new_workers: bool  # Its workers, if it has any, were started for this pass.
    epochs_before: int  # This is the epoch that accelerate gave to the sampler.
    taken: int  # The script has had this many batches.
    fetched: int  # accelerate fetches one batch ahead of the script.
    is_over: bool  # The script has had the last batch.
    is_exhausted: bool  # The sampler has been asked for one more, at which some draw a number or count the epoch.
    indices: str  # This is a digest of the indices of the first batches, and of the one that was fetched last.
    first_batch: str  # This is a digest of that batch's values.
    next_batch: str  # This is a digest of the batch that was fetched ahead or that began the next epoch, or else empty.
    at_start: States
    before_fetch: States

    @property
    def needs_replay(self) -> bool:
        """Whether the workers' generators depend on the batches that they have decoded."""
        return self.has_persistent_workers if self.is_over else self.workers > 0

    @property
    def can_replay(self) -> bool:
        return self.has_new_workers and self.fetched <= LONGEST_REPLAY

    def describe(self) -> str:
        """Return where the run goes on, as words that follow "continuing"."""
        if self.is_over:
            return "at batch 1 of the next epoch"
        return f"at batch {self.taken + 1}" + (f" of {self.batches}" if self.batches else "")


@dataclass(frozen=True)
class Rank:
    """What one process needs in order to go on as it would have."""

    seed: int  # This was torch's seed when the script prepared its objects.
    random: States
    is_at_next_batch: bool  # `random` is from the script's next request for a batch, and not from the save.
    place: Place | None
    # These are digests of the states that the script's own generators had in the run's first epoch, and in no other.
    initial: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LoopState:
    """The script's training loop, and the values of its whole-number variables."""

    module: str
    site: str  # This is a digest of the statements that ask for a batch.
    at_start: Mapping[str, int]
    at_save: Mapping[str, int]
    was_left: bool  # The script had broken out of it.
    misses_epoch_step: bool  # Once an epoch it steps something, and a resume from here does that twice or not at all.
    doubts: str  # These clauses say why a resume may turn out not to be exact. The hook then sees whether it is.


@dataclass(frozen=True)
class Position:
    """The data position of a whole job. It has a `loop` if every rank has a `place`, and otherwise an `obstacle`."""

    ranks: tuple[Rank, ...]
    loop: LoopState | None
    obstacle: str = ""  # This is empty, too, for a script that has no data loader.
    is_accumulating: bool = False  # Gradients had been added up for a step that was not yet taken.
    gradients: States = field(default_factory=dict)  # These were left on parameters, and nothing zeroes them in time.
    # The script has drawn numbers between an earlier save and its next batch, and this save was not followed that far.
    may_miss_draws: bool = False
    unsaved: str = ""  # This says what else the script keeps that changes its data or its random numbers.
    counting: str = ""  # The dataset or the collate function counts its calls in this attribute, which is not kept.
    lacks_gradients: bool = False  # There were such gradients, which could not be kept.
    has_other_pass: bool = False  # The script was part of the way through another data loader, as for validations.
    has_other_workers: bool = False  # Another data loader had started its persistent workers, which draws a number.
    modes: str = ""  # This has "train" or "eval" for each model at the next step, if that differs from the first step.
    settings: str = ""  # This is a digest of the frozen layers and dropout rates, on the same condition.
    steering: Mapping[str, str] = field(default_factory=dict)  # These are digests of what it builds up and trains with.
    # For each plain value that the script trains with and has changed, this has a digest of its first value.
    first_inputs: Mapping[str, str] = field(default_factory=dict)
    frozen: str = ""  # This is a digest of the weights that no optimizer holds.
    next_step: Mapping[str, str] = field(default_factory=dict)  # These are digests of rank 0's next loss and the like.

    @property
    def doubt_of_epoch_step(self) -> str:
        """A clause if the source suggests that a resume misses a scheduler's step. A script may make up for that."""
        clause = "the script's resume may miss or repeat the step that its scheduler or EMA takes once an epoch"
        return clause if self.loop and self.loop.misses_epoch_step else ""

    @property
    def place(self) -> Place | None:
        """The place of rank 0, if the job can go on from it."""
        return self.ranks[0].place if self.loop else None

    def caveats(self, *, is_replayed: bool = False) -> list[str]:
        """Return a clause for each reason why a run that goes on with the right samples will still differ.

        `is_replayed` says that the script itself has the workers decode the batches that it has had.
        """
        place, found = self.place, []
        if place and place.needs_replay and not (place.can_replay or is_replayed):
            for_good = "from here on, as may all else that their copies of the dataset hold"
            until = for_good if place.has_persistent_workers else "until this epoch ends"
            found.append(f"any random augmentations in the workers differ {until}")
        if self.is_accumulating:
            found.append("the gradients that were being accumulated at the save are lost")
        if self.may_miss_draws:
            found.append("it was stopped before its next step, so any numbers that it draws after a save are not drawn")
        if self.unsaved:
            found.append(self.unsaved)
        if self.counting:
            found.append(f"`{self.counting}` changes with each batch, and is not restored")
        if self.has_other_pass:
            found.append("another data loader starts again, which changes any random numbers and orders from then on")
        if self.lacks_gradients:
            found.append(
                "gradients that were left on its parameters are lost, which matters if it clips or steps with them"
            )
        if self.ranks and not is_chosen_seed(self.ranks[0].seed):
            found.append("the script sets no seed, so any crops or caches that it makes at its start differ")
        return found


def is_chosen_seed(seed: int) -> bool:
    """Return whether a script set this seed, as opposed to torch drawing it."""
    return seed < _LARGEST_SEED
