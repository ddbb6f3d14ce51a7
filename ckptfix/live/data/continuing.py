"""After a load, give the training loop the very next batch at its first request, if that is sure to be right.

Otherwise the data is left as the script would have it.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from ckptfix.core.position import Position, Rank, States, is_chosen_seed
from ckptfix.core.wording import listed
from ckptfix.live.data import (
    counters,
    digests,
    epoch_top,
    epochs,
    generators,
    loops,
    model_settings,
    samplers,
    steering,
    step_marks,
)
from ckptfix.live.data.batches import FOLLOWING, Batches
from ckptfix.live.data.counters import Counter, LeftAloneError, Plan
from ckptfix.live.data.replay import Replay
from ckptfix.live.process import frames, naming
from ckptfix.targets import secrets

Vote = Callable[[str | None], str | None]  # It takes this rank's objection, and returns that of any rank.

Line = tuple[CodeType, int]


@dataclass
class Outcome:
    """What became of the position. It has either `where` or `obstacle`, unless the script has no data loader."""

    where: str | None = None
    obstacle: str | None = None
    caveats: list[str] = field(default_factory=list)
    was_next_batch_compared: bool = False
    was_step_compared: bool = False  # The record has the step that followed the save in the run that made it.


class Continuation:
    """One process's way from a load to its first backward pass."""

    def __init__(
        self, position: Position, rank: Rank, seed: int, device: torch.device, vote: Vote, rates: Callable[[], str]
    ) -> None:
        assert position.loop
        assert rank.place
        self.position, self._loop, self._place, self._rank = position, position.loop, rank.place, rank
        self._seed, self._vote = seed, vote
        self._rates = rates  # It returns a digest of the learning rates.
        self._loaded_rates = self._rates_at_request = rates()
        self._outcome: Outcome | None = None
        self._epoch: epochs.Epoch | None = None
        self._next_pass: weakref.ref[Batches] | None = None  # The record has the first batch of this new epoch.
        # These states are not of the script's choosing. Any of the process's loaders may be the one that trains.
        self._incidental: set[tuple[str, bytes]] = set()
        for loader in (None, *naming.instances(DataLoader)) if rank.place.is_over else ():
            self._incidental |= _states(loader, device)
        self._after_passes: list[tuple[set[Line], set[tuple[str, bytes]]]] = []  # Each has the loops around that pass.
        self._steering: dict[str, str] = {}  # This is as the loop has it at its first request.
        self._shadowed = counters.shadow_enumerate(position.loop.module)
        FOLLOWING.before_first = self._before_first

    @property
    def skipped(self) -> int:
        """The number of this epoch's batches that were trained on before the resume, or dropped since."""
        if self._epoch is None:
            return 0
        return self._place.taken if self._has_left_record else self._epoch.taken - 1

    @property
    def _has_left_record(self) -> bool:
        """Whether the first backward pass is on another batch than it was. The script may drop some, as it did then."""
        expected = max(int(self.position.next_step.get(step_marks.BATCH, 0)), self._place.taken + 1)
        return self._epoch is not None and self._epoch.taken != expected

    def cancel(self) -> None:
        counters.unshadow(self._shadowed)
        if FOLLOWING.before_first == self._before_first:
            FOLLOWING.before_first = None

    def finish(self, models: Sequence[torch.nn.Module]) -> Outcome:
        """Return the outcome. Call it at the first backward pass."""
        self.cancel()
        if self._outcome is None:
            return Outcome(obstacle=self._vote("the script has taken batches by itself, or its loop has changed"))
        if self._epoch and self._has_left_record:
            self._epoch.states_by_fetch.clear()
            caveat = f"the run was to go on at batch {self._place.taken + 1}, and the script has skipped in its own way"
            if self._epoch.taken > self._place.taken and not self.position.next_step:
                caveat += ", which is right only if an unbroken run would have dropped those batches too"
            return Outcome(f"at batch {self._epoch.taken}", caveats=[caveat])
        if self._outcome.where and self._next_pass and (batches := self._next_pass()) is not None:
            self._compare_next_batch(self._outcome, batches.epoch.first_batch)
        if self.position.modes not in ("", modes := model_settings.modes(models)):
            self._outcome.caveats.append(f"the script trains in {modes} mode, and did in {self.position.modes} mode")
        if self.position.settings and self.position.settings != model_settings.digest(models):
            self._outcome.caveats.append(
                "the script has other frozen layers, dropout rates or gradient hooks than it had"
            )
        is_rate_set_anew = self._loaded_rates != self._rates_at_request == self._rates()
        if is_rate_set_anew and not (self._place.is_over or self.position.next_step or self._outcome.caveats):
            self._outcome.caveats.append("the script has set another learning rate than the run had at this batch")
        return self._outcome

    def _before_first(self, batches: Batches) -> None:
        """Move the pass that is about to give its first batch, if it is the recorded loop's recorded epoch."""
        replay, plan, objection, outcome = None, Plan(), None, Outcome(self._place.describe())
        try:
            found = self._plan_for_asking_loop(batches)
            if found is None or found.is_early:
                batches.after_last = partial(self._note_end_of_other_pass, set() if found else _loops_around())
                return None
            plan, replay = found, Replay(batches, self._place)
            self._wind(replay, batches, plan, outcome)
        except LeftAloneError as error:
            objection = str(error)
        except Exception as error:
            objection = f"going to the recorded batch failed with {secrets.summary(error)}"
        self.cancel()
        if objection := self._vote(objection):
            self._outcome = Outcome(obstacle=objection)
            return replay.take_back() if replay else None
        assert replay
        self._outcome = outcome
        return self._go_on(replay, batches, plan)

    def _plan_for_asking_loop(self, batches: Batches) -> Plan | None:
        """Return how the loop that is asking goes on, or None if it is another than the recorded one."""
        try:
            loop = loops.find(Batches)
        except loops.UnknownLoopError:
            return None
        if loop.site != self._loop.site or not torch.is_grad_enabled():
            return None
        self._require_same_setup(batches)
        self._rates_at_request = self._rates()
        now = steering.of(loop, is_over=self._place.is_over)
        self._steering = now.fixed | now.built_up
        plan = counters.plan(loop, self._loop, is_over=self._place.is_over)
        if plan.script_skips:  # An object by which it passes over batches counts those anew.
            owners = tuple(name.rpartition(".")[0] + "." for name in loop.body.deciding)
            self._steering |= {path: mark for path, mark in self.position.steering.items() if path.startswith(owners)}
        return plan

    def _note_end_of_other_pass(self, around: set[Line], batches: Batches) -> None:
        """Note the states after a validation inside these loops, or after an epoch that is passed over."""
        if self._place.is_over and self._outcome is None:
            with suppress(Exception):  # The script's own loop is ending, and must not see an error.
                self._after_passes.append((around, _states(batches.loader, batches.device)))

    def _require_same_setup(self, batches: Batches) -> None:
        if obstacle := epochs.obstacle_in(batches.loader):
            raise LeftAloneError(obstacle)
        if samplers.has_iterator(batches.loader):
            raise LeftAloneError("the script's sampler draws from an iterator that can't be wound back")
        if (samples := epochs.sample_count(batches.loader)) != self._place.samples:
            raise LeftAloneError(f"the dataset has {samples} samples, and had {self._place.samples}")
        sampler = batches.loader.batch_sampler  # Another kind shows its size only in the replay.
        if type(sampler) is BatchSampler and self._place.batches > 1 and sampler.batch_size != self._place.batch_size:
            raise LeftAloneError(f"the batch size is {sampler.batch_size}, and was {self._place.batch_size}")
        if self._seed != self._rank.seed and is_chosen_seed(self._seed) and is_chosen_seed(self._rank.seed):
            raise LeftAloneError(f"the seed is {self._seed}, and was {self._rank.seed}")

    def _wind(self, replay: Replay, batches: Batches, plan: Plan, outcome: Outcome) -> None:
        """Go to the recorded place, and note in `outcome` what won't be exact."""
        place, is_same_seed = self._place, self._seed == self._rank.seed
        decodes_all = place.needs_replay and place.can_replay and replay.has_same_workers and not plan.script_skips
        replay.wind(decodes_all=decodes_all, compares_values=is_same_seed)
        is_augmented_alike = replay.has_same_workers and (decodes_all or not place.needs_replay)
        is_replayed_by_script = plan.script_skips and place.has_new_workers
        outcome.caveats += self.position.caveats(is_replayed=is_replayed_by_script)
        outcome.caveats += filter(None, [self.position.doubt_of_epoch_step, *plan.caveats])
        if lost := self.position.steering.items() - self._steering.items():
            names = listed(f"`{name}`" for name, _ in sorted(lost))
            outcome.caveats.append(f"the script trains with {names}, which the resume has not restored")
        if not replay.has_same_workers:
            outcome.caveats.append("any random augmentations differ, since the number or kind of workers has changed")
        elif place.next_batch and is_augmented_alike and place.is_over:
            self._next_pass = weakref.ref(batches)
        elif place.next_batch and is_augmented_alike:
            self._compare_next_batch(outcome, batches.epoch.next_batch())

    def _compare_next_batch(self, outcome: Outcome, digest: str) -> None:
        outcome.was_next_batch_compared = digest == self._place.next_batch
        if not outcome.was_next_batch_compared:
            outcome.caveats.append(
                "the next batch has other values than it had, as with other samples or augmentations"
            )

    def _go_on(self, replay: Replay, batches: Batches, plan: Plan) -> None:
        place = self._place
        if plan.count is not None:
            Counter.asking[-1].count = plan.count
        if self.position.has_other_workers:
            others = (loader for loader in naming.instances(DataLoader) if loader is not batches.loader)
            FOLLOWING.started_before.update({id(loader): loader for loader in others if loader.persistent_workers})
        replay.go_on_with(self._rank.random)
        if place.is_over:
            return replay.begin_next(self._next_epoch_states(replay.entry))
        if plan.script_skips:
            self._epoch = replay.begin()
            before_fetch = {place.fetched - 1: place.before_fetch} if place.fetched > 1 else {}
            self._epoch.states_by_fetch = before_fetch | {place.fetched: self._rank.random}
        else:
            self._epoch = batches.epoch
        self._epoch.loop_at_start = dict(self._loop.at_start)
        return None

    def _next_epoch_states(self, entry: States) -> States:
        """Return the states for a new epoch. What the script has set since the load, as by seeding, stays as it is."""
        # Whatever it has drawn before its loop over epochs, as for an evaluation, an unbroken run has not drawn here.
        was_followed = any(rank.place and rank.place.next_batch for rank in self.position.ranks)
        if not self.position.may_miss_draws and (was_followed or epoch_top.draws_nothing()):
            entry = {name: state for name, state in entry.items() if name not in self._rank.random}
        # A state that a later epoch began with, and that a new process has too, is set at the start of every epoch.
        repeated = self._place.at_start.items() if self._loop.at_start.get(loops.EPOCH, 0) > 1 else ()
        # A generator that the script makes after its load is in the state that the run's first epoch began with.
        made_anew = {name for name, state in entry.items() if self._rank.initial.get(name) == digests.of_state(state)}
        # An unbroken run validates at the top of this epoch too, but not before its loop over epochs.
        around = _loops_around()
        incidental = self._incidental.union(*(states for loops, states in self._after_passes if not loops & around))
        set_by_script = {
            name: state
            for name, state in entry.items()
            if (name, state) in repeated or not (name in made_anew or (name.rpartition(".")[2], state) in incidental)
        }
        drawn = {state for _, states in self._after_passes for state in states} - incidental
        drawn_too_early = [name for name in entry if "." in name and (name.rpartition(".")[2], entry[name]) in drawn]
        if self._outcome and drawn_too_early and not self._rank.is_at_next_batch:
            self._outcome.caveats.append(f"a validation may have drawn from `{min(drawn_too_early)}` before it was set")
        return {**set_by_script, **self._rank.random} if self._rank.is_at_next_batch else set_by_script


def _loops_around() -> set[Line]:
    """Return where each loop begins that lies around the script's request for a batch."""
    statements = ((frame.f_code, frames.statement_of(frame)) for frame in frames.of_script())
    return {(code, loop.lineno) for code, statement in statements if statement for loop in statement.loops}


def _states(loader: Any, device: torch.device) -> set[tuple[str, bytes]]:
    """Return each state of the script and of a loader, with the last part of its name.

    The loop may reach the same objects by other variables than the function that loads.
    """
    handles = epochs.run_generators(loader, device) | ({} if loader is None else epochs.sampler_state(loader))
    return {(name.rpartition(".")[2], state) for name, state in generators.snapshot(handles).items()}
