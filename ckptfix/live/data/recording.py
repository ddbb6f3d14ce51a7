"""Keep track of which batches a run trains on, and put together the whole job's position at a save."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ckptfix.core.position import LoopState, Place, Position, Rank, States
from ckptfix.live.data import after_save, carried, digests, generators, model_settings, sample_state, unsaved
from ckptfix.live.data.batches import FOLLOWING, Batches
from ckptfix.live.data.epochs import Epoch, History, has_dataset_changed, have_weights_changed, history
from ckptfix.live.data.exchange import Exchange
from ckptfix.live.data.loops import EPOCH
from ckptfix.live.data.passes import Passes

_PATIENCE = 20.0  # The rank that saves waits this many seconds for another rank to finish the same step.
_SEVERAL = "the script took several batches before this epoch's first backward pass"
_CUT_SHORT = "the script ended its epoch before that batch, and if it resumes with the next, its order may differ"
_CAPPED = "the script ends its epoch at this save, before the loader's last batch"
_CHANGES = "the script changes its dataset as it trains, which it may not do alike again"


def _doubts(epoch: Epoch) -> Iterator[str]:
    count = epoch.loop and epoch.loop.epoch
    if epoch.was_dataset_changed:
        yield _CHANGES
    if count and count.draws and not epoch.is_over:
        yield f"the script draws `{min(count.draws)}` at the start of each epoch, and may draw another"
    if count and count.does_steer and count.is_from_zero and (count.value or epoch.is_over):
        yield "the script counts its epochs anew at each start"


class Recorder:
    """One process's part in recording the position."""

    def __init__(self, exchange: Exchange, device: torch.device, models: Callable[[], list[torch.nn.Module]]) -> None:
        self.seed = torch.initial_seed()
        self.epoch: Epoch | None = None  # The last backward pass trained on a batch of this one.
        self._exchange, self._process = exchange, generators.of_process(device)
        self._batches: weakref.ref[Batches] | None = None
        self._loader: weakref.ref[Any] | None = None
        self._used: weakref.WeakSet[Batches] = weakref.WeakSet()  # These were asked since the first backward pass.
        self._models = models
        self.initial: Mapping[str, str] | None = None  # A resume takes this over from the record.
        self._first_modes = self._switched_modes = self._first_settings = ""
        self._obstacle: str | None = None
        self._steps = self._epochs = self._trained = 0
        self._is_accumulating = self._awaits_first_batch = self._was_epoch_over = False
        # The script asked for its first batch after the step before with these states.
        self._at_next_batch: Callable[[], States] = dict
        self._patience = _PATIENCE
        self._seed_at_save = self.seed
        self._saved_epoch: Epoch | None = None
        self._passes = Passes()
        self.draws_after: set[bool] = set()  # It has drawn numbers after saves at an epoch's end (True), or within one.

    def backward(self, *, skipped: int = 0) -> None:
        """Note which pass the batch of this backward pass is from. A resume has left out `skipped` of its batches."""
        asked, modes = self._take_asked(), model_settings.modes(self._models())
        if not self._first_settings:
            self._first_modes, self._first_settings = modes, model_settings.digest(self._models())
        self._switched_modes = "" if modes == self._first_modes else modes
        self._is_accumulating, is_first_since_step, self._awaits_first_batch = True, self._awaits_first_batch, False
        if is_first_since_step:
            self._at_next_batch = dict
        self._passes.note(is_new_batch=bool(asked))
        if not asked:  # A second loss of the same batch, or batches that were fetched long ago.
            is_gone = self._batches is not None and not self._is_pass_open
            self._obstacle = "the script trains on batches that it has kept" if is_gone else self._obstacle
            return
        self._obstacle = "the script trains on several data loaders at once" if asked[1:] else None
        batches, before = asked[0], self.epoch
        self.epoch, self._batches, self._loader = batches.epoch, weakref.ref(batches), weakref.ref(batches.loader)
        self._trained, self._passes.is_last_batch = self.epoch.taken, self.epoch.is_over
        if not batches.has_trained:
            self._begin(batches, skipped)
        # The script may have dropped batches since the step, and with them the rest of that epoch.
        if is_first_since_step and before and (self.epoch is before or (before.is_over and not self._was_epoch_over)):
            self._at_next_batch = before.at_next_request or dict
        elif is_first_since_step and before and before.is_over:
            self._at_next_batch = {name: self.epoch.at_start.get(name, b"") for name in self.epoch.generators}.copy

    def _take_asked(self) -> list[Batches]:
        """Return the passes that this backward pass may have its batch from, those over the last one's loader first."""
        asked = [batches for batches in FOLLOWING.asked if batches.epoch.is_ahead or not batches.epoch.is_exhausted]
        FOLLOWING.asked.clear()
        if self.epoch:
            self._used.update(asked)
        asked = [batches for batches in asked if not batches.is_evaluating] or asked
        return sorted(asked, key=self._is_of_other_loader)

    def _is_of_other_loader(self, batches: Batches) -> bool:
        return self._loader is None or batches.loader is not self._loader()

    def _begin(self, batches: Batches, skipped: int) -> None:
        epoch, batches.has_trained = batches.epoch, True
        if epoch.taken != skipped + 1 or epoch.drawn < epoch.fetched:
            epoch.obstacle = epoch.obstacle or _SEVERAL
        epoch.measure(batches.loader)
        weakref.finalize(batches, epoch.note_left).atexit = False
        own = (epoch.generators.keys() & epoch.at_start.keys()) - self._process.keys()
        now = {name: digests.of_state(epoch.at_start[name]) for name in own}
        if self.initial is None:
            self.initial = now
        elif not skipped:
            self.initial = dict(self.initial.items() - now.items())
        self._epochs += 1
        if self._exchange.ranks > 1:
            self._exchange.leave("start", self._epochs, {} if epoch.obstacle else dict(epoch.at_start))

    def stepped(self, *, was_taken: bool) -> None:
        """Note a call of the optimizer's `step`, which is not taken while gradients are being accumulated."""
        self._steps += 1
        self._await_first_batch()
        self._is_accumulating &= not was_taken
        if self._exchange.ranks > 1:
            rank = self._rank(is_saving=False)
            place = rank.place and vars(rank.place) | {"at_start": self._epochs}
            self._exchange.leave("step", self._steps, (vars(rank) | {"place": place}, self._at_next_batch()))

    def _await_first_batch(self) -> None:
        self._awaits_first_batch = True
        if self.epoch:
            self.epoch.at_next_request, self._was_epoch_over = None, self.epoch.is_over

    @property
    def taken_of_saved_epoch(self) -> int:
        """The number of batches that the script has had by now of the epoch in which it saved last."""
        return self._saved_epoch.taken if self._saved_epoch else 0

    @property
    def has_stepped(self) -> bool:
        return self._steps > 0

    def position(self, *, has_optimizer: bool) -> Position:
        """Return the position of the whole job."""
        found = [
            self._rank(is_saving=True) if rank == self._exchange.rank else self._collected(rank)
            for rank in range(self._exchange.ranks)
        ]
        ranks = tuple(filter(None, found))
        if None in found:
            return Position((), None, "the other ranks' states were not at hand")
        obstacle = self._obstacle or (self.epoch and self.epoch.obstacle)
        if self.epoch is None or obstacle:
            return Position(tuple(replace(rank, place=None) for rank in ranks), None, obstacle or "")
        loop = self._loop_state(self.epoch)
        if self._holds_untrained_batch(self.epoch):
            obstacle = "the script saves between taking a batch and training on it"
        elif len({rank.place and (rank.place.taken, rank.place.is_over) for rank in ranks}) > 1:
            obstacle = "the ranks were at different batches"
        elif self.epoch.loop and not self.epoch.is_over and after_save.ends_epoch(self.epoch.loop):
            obstacle = _CAPPED
        elif loop is None:
            obstacle = "the script had left its loop in the middle of an epoch"
        self._seed_at_save, self._saved_epoch = torch.initial_seed(), self.epoch
        self._passes.saved()
        # The next batch is the one after the save, also in the middle of an accumulation.
        self._await_first_batch()
        assert self.epoch.loop
        ahead = after_save.read(self.epoch.loop, is_over=self.epoch.is_over)
        missed = [f"the script runs `{ahead.update}` after its save, and a resume misses that"]
        missed = missed if ahead.update and not (loop and loop.misses_epoch_step) else []
        return Position(
            self._as_when_left(self.epoch, ranks),
            None if obstacle else loop,
            obstacle or "",
            is_accumulating=self._is_accumulating and has_optimizer,
            unsaved="; ".join([*self._unsaved(self.epoch), *missed]),
            counting=self.epoch.counting,
            may_miss_draws=ahead.may_draw or self.epoch.is_over in self.draws_after,
            has_other_pass=any(
                self._is_of_other_loader(batches) and not batches.epoch.is_exhausted
                for batches in (*self._used, *FOLLOWING.asked)
            ),
            has_other_workers=self._has_other_workers,
            modes="" if self.epoch.is_over else self._switched_modes,
            settings="" if self.epoch.is_over else self._changed_settings(),
        )

    def _as_when_left(self, epoch: Epoch, ranks: tuple[Rank, ...]) -> tuple[Rank, ...]:
        """Take back the draws since the script broke out of its loop, as in a last validation.

        An unbroken run would have gone straight on. The other ranks' states are from their last step already.
        """
        own = ranks[self._exchange.rank]
        if epoch.when_left in ({}, own.random):
            return ranks
        left = replace(own, random=epoch.when_left)
        return tuple(replace(left if rank is own else rank, is_at_next_batch=True) for rank in ranks)

    def _unsaved(self, epoch: Epoch) -> Iterator[str]:
        yield from unsaved.reasons(epoch.loop) if epoch.loop else ()
        for name in carried.lost(epoch.loop, is_over=epoch.is_over)[:1] if epoch.loop else ():
            yield f"the script carries `{name}` from step to step and trains with it, and a resume starts it afresh"
        for name in carried.switched(epoch.loop)[:1] if epoch.loop else ():
            yield f"the script has changed `{name}` at an earlier step or epoch, and a resume may start it afresh"
        yield from self._since_save(is_mid_batch=self._passes.are_unfinished)
        loader = self._loader and self._loader()
        if loader is not None and not epoch.was_dataset_changed and has_dataset_changed(loader):
            yield "the script changed its dataset before this save, and no file holds that"
        caches = unsaved.filled_caches(epoch.loop) if epoch.loop and loader is not None else []
        if caches and sample_state.is_augmented(loader):
            yield f"the script fills `{caches[0]}` as it trains, and any augmented samples in that are drawn again"
        if loader is not None and have_weights_changed(loader):
            yield "the script has changed its sampler's weights, and they are not recorded"

    def _since_save(self, *, is_mid_batch: bool) -> Iterator[str]:
        """Yield the reasons why a resume is not exact that may show only after the save."""
        if is_mid_batch:
            yield "the save came between two steps on one batch, and the rest of those are left out"
        loader, saved = self._loader and self._loader(), self._saved_epoch
        known = history(loader) if loader is not None else History()
        if saved and known.changing and known.passes - saved.number > (self.epoch is not saved):
            yield "the script begins other passes over its loader, and what those do to its sampler is not restored"

    def at_next_batch(self, position: Position) -> Position:
        """Return the position with the RNG states of the script's next request for a batch. Call it a step later.

        A script may draw numbers between its save and that request, as in a validation. A resumed one doesn't.
        """
        if position.loop is None:
            return position
        notes = [self._note(rank) for rank in range(self._exchange.ranks)] if self._exchange.ranks > 1 else []
        if None in notes or (notes and position.is_accumulating):  # The other ranks don't know where the save came.
            return position
        states = [note[1] for note in notes] or [self._at_next_batch()]
        ranks = tuple(
            replace(rank, random=state, is_at_next_batch=True) if state and state != rank.random else rank
            for rank, state in zip(position.ranks, states, strict=True)
        )
        if ranks != position.ranks and torch.initial_seed() == self._seed_at_save:  # A new seed is set at a resume too.
            self.draws_after.add(bool(position.place and position.place.is_over))
        position = replace(position, ranks=ranks, may_miss_draws=position.may_miss_draws and not all(states))
        position = replace(position, modes=self._switched_modes, settings=self._changed_settings())
        later = self._since_save(is_mid_batch=self._passes.was_saved_too_early)
        clauses = [position.unsaved, *(clause for clause in later if clause not in position.unsaved)]
        position = replace(position, unsaved="; ".join(filter(None, clauses)))
        return self._with_next_epoch(replace(position, has_other_workers=self._has_other_workers))

    @property
    def _has_other_workers(self) -> bool:
        own = self._loader and self._loader()
        return any(loader is not own for loader in (*FOLLOWING.persistent.values(), *FOLLOWING.started_before.values()))

    def _with_next_epoch(self, position: Position) -> Position:
        """If the step after a save began an epoch, add how it began, for a resume to be compared with."""
        index, epoch = self._exchange.rank, self.epoch
        own = position.ranks[index]
        if not (position.loop and own.place and epoch and epoch is not self._saved_epoch):
            return position
        saved = self._saved_epoch
        if not own.place.is_over and saved and saved.taken == own.place.taken and not saved.is_exhausted:
            return replace(position, loop=None, obstacle=_CAPPED)
        if not own.place.is_over:
            doubts = position.loop.doubts or ("" if saved and saved.is_over else _CUT_SHORT)
            return replace(position, loop=replace(position.loop, doubts=doubts))
        own = replace(own, place=replace(own.place, next_batch=epoch.first_batch))
        loop = replace(position.loop, doubts=position.loop.doubts or (_CHANGES if epoch.was_dataset_changed else ""))
        return replace(position, ranks=(*position.ranks[:index], own, *position.ranks[index + 1 :]), loop=loop)

    def _changed_settings(self) -> str:
        settings = model_settings.digest(self._models())
        return "" if settings == self._first_settings else settings

    def _rank(self, *, is_saving: bool) -> Rank:
        epoch = self.epoch
        if epoch is None or epoch.obstacle:
            return Rank(self.seed, generators.snapshot(self._process), False, None)
        place = epoch.place(digests_next_batch=is_saving)
        return Rank(self.seed, generators.snapshot(epoch.generators), False, place, dict(self.initial or {}))

    def _note(self, rank: int) -> Any:
        """Return what a rank left after the step that this one has just taken. A rank that is silent is given up."""
        note = self._exchange.collect("step", self._steps, rank, self._patience) if self._steps else None
        self._patience = self._patience if note or not self._steps else 0
        return note

    def _collected(self, rank: int) -> Rank | None:
        if (note := self._note(rank)) is None:
            return None
        fields, place = note[0], note[0]["place"]
        at_start = place and self._exchange.collect("start", place["at_start"], rank, self._patience)
        return Rank(**fields | {"place": Place(**place | {"at_start": at_start}) if at_start else None})

    def _loop_state(self, epoch: Epoch) -> LoopState | None:
        assert epoch.loop
        values = epoch.loop.values()
        was_left = not (epoch.is_over or self._is_pass_open)
        if (values is None and not epoch.is_over) or (was_left and EPOCH not in epoch.loop_at_start):
            return None
        misses_step = epoch.loop.epoch is not None and epoch.loop.epoch.misses_step(is_over=epoch.is_over)
        at_start, doubts = dict(epoch.loop_at_start), "; ".join(_doubts(epoch))
        for index in epoch.loop.finished_indices():
            at_start.pop(index, None)
            (values or {}).pop(index, None)
        if values and (untrained := epoch.loop.untrained_index()) and untrained in values:
            values[untrained] -= 1  # The record has the last round that was trained.
        return LoopState(epoch.loop.module, epoch.loop.site, at_start, values or {}, was_left, misses_step, doubts)

    @property
    def _is_pass_open(self) -> bool:
        return self._batches is not None and self._batches() is not None

    def _holds_untrained_batch(self, epoch: Epoch) -> bool:
        """Return whether the training loop has taken a batch since its last backward pass, and still has it."""
        site = epoch.loop and epoch.loop.site
        return any(
            other.taken > self._trained if other is epoch else other.fetched and other.loop and other.loop.site == site
            for other in (batches.epoch for batches in FOLLOWING.asked)
        )
