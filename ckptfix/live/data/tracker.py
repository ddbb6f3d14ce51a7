"""One Accelerator's data position: recorded at its saves, and restored after its loads."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from ckptfix.core.position import Position
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed
from ckptfix.live.data import batches, epochs, generators, gradients, inputs, steering, step_marks
from ckptfix.live.data.batches import FOLLOWING
from ckptfix.live.data.continuing import Continuation, Outcome
from ckptfix.live.data.exchange import Exchange
from ckptfix.live.data.recording import Recorder
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.process import describing, late_loads
from ckptfix.store import disk, record

_PATIENCE = 300.0  # A rank waits this many seconds for the others to reach the training loop.
_numbers = count()


class Tracker:
    """The receiver of an Accelerator's `prepare`, load, backward pass, step and save."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = weakref.proxy(accelerator)
        self._device: torch.device = accelerator.device
        self._exchange = Exchange(next(_numbers), accelerator.process_index, accelerator.num_processes)
        self.recorder = Recorder(self._exchange, self._device, partial(accelerate_api.models, self._accelerator))
        self._continuation: Continuation | None = None
        self._obstacle: str | None = None
        self._loads = 0
        self._has_trained = self._has_saved = False
        self._marks: dict[str, str] = {}  # These are of the first backward pass after the last save.
        self._first_inputs: Mapping[str, inputs.Input] | None = None  # These are of this process's first backward pass.
        self._changed_inputs: Mapping[str, str] = {}
        self._expected: Mapping[str, str] = {}  # The first step after a load had these in the run that saved.
        batches.follow()
        FOLLOWING.devices[id(self)] = self._device
        FOLLOWING.before_first = None  # An earlier run of this process may have loaded and never trained.
        FOLLOWING.asked.clear()  # Or it may have left a pass open, which lives until it is collected.

    def close(self) -> None:
        self._cancel()
        FOLLOWING.devices.pop(id(self), None)

    def prepared(self) -> None:
        """Note the seed that the script has set, before a load replaces it with the checkpoint's."""
        if not (self._loads or self._has_trained):
            self.recorder.seed = torch.initial_seed()
            for loader in accelerate_api.torch_loaders(self._accelerator):
                epochs.has_dataset_changed(loader)

    def loaded(self, folder: Path, resume: Resume | None) -> None:
        """Restore this rank's RNG state if it has no file, and wait for the training loop.

        `resume` is None for a folder that ckptfix can't judge. A run that has trained and then goes back to a
        checkpoint keeps its place in the data.
        """
        if self._has_trained:
            return
        if self._continuation:
            self._drop_gradients(self._continuation)
        self._cancel()
        self._loads += 1
        vote = partial(self._exchange.vote, self._loads, patience=_PATIENCE)
        position, obstacle = resume.checkpoint.position if resume else _recorded(folder), "no position was recorded"
        if position and position.ranks and len(position.ranks) != self._exchange.ranks:
            obstacle = f"the number of processes is {self._exchange.ranks}, and was {len(position.ranks)}"
            position = None
        if position and not self._exchange.rank:
            self._expected = position.next_step
        if position and position.ranks:
            rank, process = position.ranks[self._exchange.rank], generators.of_process(self._device)
            if not (folder / f"random_states_{self._exchange.rank}.pkl").is_file():
                generators.restore(process, rank.random)
            elif not rank.is_at_next_batch:  # Its file is from the save, and its note from the step before that.
                rank = replace(rank, random={**rank.random, **generators.snapshot(process)})
            if position.place and position.may_miss_draws:
                self.recorder.draws_after.add(position.place.is_over)
            if position.loop:
                self.recorder.initial = rank.initial
                rates = partial(step_marks.of_rates, self._accelerator)
                self._continuation = Continuation(position, rank, self.recorder.seed, self._device, vote, rates)
                # This comes before the loop, in which the script may zero them after all.
                gradients.restore(gradients.parameters(self._accelerator), position.gradients)
                return
        self._obstacle = vote((position and position.obstacle) or obstacle)

    def position(self) -> Position:
        """Return the position of the whole job, for a save."""
        if self._continuation and not self.recorder.has_stepped:  # It saves again what it has just loaded.
            return self._continuation.position
        self._has_saved, self._marks = True, {}
        position = self.recorder.position(has_optimizer=bool(accelerate_api.optimizers(self._accelerator)))
        if position.loop is None:
            return position
        steady = {path: each for path, each in self._inputs(is_saving=True).items() if each.is_steady}
        position = replace(
            self._with_steering(position),
            first_inputs=inputs.first_of_changed(self._first_inputs or {}, steady),
            frozen=step_marks.of_frozen_weights(self._accelerator),
        )
        kept = gradients.snapshot(gradients.left_over(self._accelerator, is_accumulating=position.is_accumulating))
        if kept is None or (kept and self._exchange.ranks > 1):  # Each rank may have its own.
            return replace(position, lacks_gradients=True)
        return replace(position, gradients=kept)

    def _inputs(self, *, is_saving: bool = False) -> dict[str, inputs.Input]:
        epoch = self.recorder.epoch
        if not (epoch and epoch.loop) or self._exchange.rank:
            return {}
        return inputs.of(epoch.loop, is_over=is_saving and epoch.is_over)

    def _counts(self) -> dict[str, int]:
        """Return the whole numbers that the training loop adds to and goes by, such as its step."""
        loop = self.recorder.epoch and self.recorder.epoch.loop
        if not loop:
            return {}
        return {name: value for name, value in (loop.values() or {}).items() if name in loop.body.counted}

    def _with_steering(self, position: Position) -> Position:
        """Add what the script builds up and trains with. Only a resume shows if it restores what accelerate doesn't."""
        epoch = self.recorder.epoch
        if not (epoch and epoch.loop and position.loop) or position.unsaved:
            return position
        saved = [*accelerate_api.registered(self._accelerator), *accelerate_api.models(self._accelerator)]
        unsaved, every = (steering.of(epoch.loop, known, is_over=epoch.is_over) for known in (saved, ()))
        clauses = [f"the script trains with `{name}`, which it may not restore" for name in unsaved.built_up]
        doubts = "; ".join(filter(None, [position.loop.doubts, *clauses[:1], self._unsaved_scheduler()]))
        return replace(position, steering=unsaved.fixed | every.built_up, loop=replace(position.loop, doubts=doubts))

    def _unsaved_scheduler(self) -> str:
        """Return a clause if the script has a scheduler that has advanced, and accelerate saves none."""
        if accelerate_api.schedulers(self._accelerator) or accelerate_api.registered(self._accelerator):
            return ""
        optimizers = map(describing.bare, accelerate_api.optimizers(self._accelerator))
        schedulers = (scheduler for optimizer in optimizers for scheduler in late_loads.schedulers_of(optimizer))
        has_advanced = any(getattr(scheduler, "last_epoch", 0) > 0 for scheduler in schedulers)
        return "accelerate doesn't save the script's scheduler, which it may not restore" if has_advanced else ""

    def one_step_later(self, position: Position) -> Position:
        """Return the position of a save, with what the step after it has shown."""
        later = self.recorder.at_next_batch(position)
        if self._exchange.rank or not self._marks:
            return later
        marks = self._marks | step_marks.after_step(self._accelerator)
        return replace(later, next_step=marks, first_inputs=self._changed_inputs)

    def first_step_difference(self) -> str | None:
        """Return a clause if the first step after a load has had another result than it had. Call it at each step."""
        if not self._has_trained:  # The script is winding its scheduler forward.
            return None
        recorded, self._expected = self._expected, {}
        return step_marks.difference(recorded, step_marks.after_step(self._accelerator)) if recorded else None

    def _drop_gradients(self, continuation: Continuation) -> None:
        for name, parameter in gradients.parameters(self._accelerator).items():
            if name in continuation.position.gradients:
                parameter.grad = None

    def _cancel(self) -> None:
        if self._continuation:
            self._continuation.cancel()
        self._continuation = self._obstacle = None
        self._expected = {}

    def backward(self, loss: Any) -> Outcome | None:
        """Note a backward pass. At the first after a load, return what became of the position."""
        continuation, outcome = self._continuation, self._outcome_of_load()
        self._has_trained, self._continuation, self._obstacle = True, None, None
        self.recorder.backward(skipped=continuation.skipped if continuation else 0)
        if self._first_inputs is None:
            self._first_inputs = self._inputs()
        if self._has_saved:
            self._has_saved, self._marks = False, step_marks.of(self._accelerator, loss)
            self._marks[step_marks.BATCH] = str(self.recorder.taken_of_saved_epoch)
            self._marks |= {step_marks.COUNT + name: str(value) for name, value in self._counts().items()}
            now = self._inputs()
            self._changed_inputs = inputs.first_of_changed(self._first_inputs, now)
            steady = (path for path in self._changed_inputs if now[path].is_steady)  # A count may start anew.
            self._marks |= {step_marks.INPUT + path: now[path].digest for path in steady}
        if continuation and outcome and not (outcome.obstacle or outcome.caveats or self._exchange.rank):
            self._compare_inputs(continuation.position, outcome)
        if outcome:
            self._compare_first_step(outcome, loss)
        return outcome

    def _outcome_of_load(self) -> Outcome | None:
        """Return what became of the position, or None if no load is waiting for its first backward pass."""
        if self._continuation:
            outcome = self._continuation.finish(accelerate_api.models(self._accelerator))
            if outcome.obstacle:
                self._drop_gradients(self._continuation)
            return outcome
        if not self._obstacle:
            return None
        if accelerate_api.has_stateful_loader(self._accelerator):
            return Outcome(obstacle="the script's data loader keeps its own position")
        return Outcome(obstacle=self._obstacle if FOLLOWING.asked else None)  # With no data loader, it needs none.

    def _compare_first_step(self, outcome: Outcome, loss: Any) -> None:
        """Add a caveat if the first step after a load differs from the one that followed the save."""
        if self._expected and not outcome.caveats:
            outcome.was_step_compared = True
            difference = step_marks.difference(self._expected, step_marks.of(self._accelerator, loss))
            outcome.caveats += filter(None, [difference])
        if outcome.caveats:
            self._expected = {}

    def _compare_inputs(self, position: Position, outcome: Outcome) -> None:
        """Add a caveat if the first step after a load has other inputs than the run that saved had."""
        now = {path: each.digest for path, each in (self._first_inputs or {}).items()}
        lost = {path for path, _ in position.first_inputs.items() & now.items()}
        lost |= {path for path, mark in now.items() if position.next_step.get(step_marks.INPUT + path, mark) != mark}
        at_save = position.loop.at_save if position.loop else {}
        restored = {name: value for name, value in self._counts().items() if value >= at_save.get(name, value + 1)}
        behind = [name for name, n in restored.items() if position.next_step.get(step_marks.COUNT + name) == str(n + 1)]
        if position.frozen and position.frozen != step_marks.of_frozen_weights(self._accelerator):
            outcome.caveats.append("some weights that it doesn't train are not as they were at the save")
        elif behind:
            outcome.caveats.append(f"the script saves before it adds to `{min(behind)}`, which is now one behind")
        elif lost:
            names = listed(f"`{path}`" for path in sorted(lost))
            outcome.caveats.append(f"the script had changed {names}, and the resume has not restored that")


def _recorded(folder: Path) -> Position | None:
    """Return the position in the record of a folder that ckptfix can't judge, if none of its files has changed."""
    saved, files = record.read(folder), disk.listing(folder)
    is_current = saved and not saved.is_overwritten and all(record.is_unchanged(saved, n, files) for n in saved.files)
    return saved.position if saved and is_current else None
