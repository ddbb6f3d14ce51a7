"""The weights, the EMA, the optimizer or the scheduler is from another save than the rest of the folder.

It loads without a word, and the run goes on with another step's momentum or learning rate. The signs are these: a file
is the very file of a checkpoint beside this one, the optimizer and the scheduler disagree on the learning rate, the
optimizer doesn't follow from that of the checkpoint before, or the weights in a folder such as `latest` are far newer
than its optimizer. Put the right file back. If it is gone, resume from another checkpoint, or delete the wrong
optimizer or scheduler and repair.

Files that the hook recorded at one save are never mixed. Weights that repeat an earlier save's are only a note if the
file was written in its turn with the others, or if the script loads weights while it trains, as one that goes back to
its best weights does, and the file's time doesn't show a copy. The same goes for a scheduler that has its optimizer's
rate, and that the script may have stopped advancing, as after a warm-up.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from ckptfix.core.checkpoint import Certainty, Optimizer, State
from ckptfix.core.dtypes import FLOAT32
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume, WantedOptimizer
from ckptfix.core.tensor import tensors_in
from ckptfix.core.wording import count
from ckptfix.formats import values
from ckptfix.formats.detect import value_of
from ckptfix.models.optimizers import lineage, moments
from ckptfix.models.optimizers.fit import Slot
from ckptfix.rules import unchecked
from ckptfix.rules.optimizer import moments_misplaced, state_fixes
from ckptfix.rules.state import foreign_copies, oddities, own_doing, saved_over, several_models, stale_files
from ckptfix.rules.state.several_models import Sign
from ckptfix.rules.steps import counters, step_disputed
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import file_times, siblings
from ckptfix.saves.ema_files import LIST
from ckptfix.saves.siblings import Sibling
from ckptfix.saves.step_counts import steps_in, steps_of
from ckptfix.targets.scripts.averaging import is_average

CODE = "state-mixed"
_NEEDS = "put back the files of one save, or resume from another checkpoint"
_ASK = "If your script saves the same weights again on purpose, add -- COMMAND"
_ONE_SWAP = 4  # Swapping two layers of a LoRA moves this many slots.


def check(resume: Resume) -> Iterator[Finding]:
    if resume.checkpoint.is_one_file:
        return
    notes: dict[str, str] = {}
    for file, message in filter(None, _signs(resume)):
        if file in notes or own_doing.is_recorded(resume, file):
            continue
        if note := own_doing.doubt(resume, file):
            notes[file] = note
            continue
        if not any(step_disputed.check(resume)):  # That says more, where a trainer records its step.
            may_ask = resume.target.command is None and own_doing.origin_of_weights(resume, file)
            needs = f"{_NEEDS}. {_ASK}" if may_ask else _NEEDS
            if file in resume.checkpoint.schedulers and not resume.loader.behavior.is_by_hand:
                needs += f". If only {file} is wrong, delete it and repair"
            yield Finding(CODE, Severity.ERROR, message, file, needs=needs, is_silent=True)
        return
    if resume.reads_values and resume.checkpoint.weights and not resume.checkpoint.sharding:
        stale = (*stale_files.doubts(resume), *foreign_copies.doubts(resume))
        doubts = (doubt for file, doubt in stale if file not in notes)
        # `oddities` tells of a scheduler that has not advanced.
        repeats = (note for file, note in notes.items() if file not in resume.checkpoint.schedulers)
        yield from (replace(unchecked.finding(note), is_silent=True) for note in (*repeats, *doubts))
        yield from map(unchecked.finding, oddities.sentences(resume))


def _signs(resume: Resume) -> Iterator[Sign | None]:
    checkpoint = resume.checkpoint
    if checkpoint.sharding or not checkpoint.weights:
        return
    yield from saved_over.signs(resume)
    for saved, wanted in state_fixes.fitting_optimizers(resume):
        yield from _Save(resume, saved, wanted).signs()
    if resume.reads_values and not _has_other_weights(resume):
        yield from several_models.signs(checkpoint)
    if resume.reads_values:
        yield from stale_files.signs(resume)
        yield from foreign_copies.signs(resume)


def _has_other_weights(resume: Resume) -> bool:
    """Return whether an optimizer may train what is in a file of the script's own, or in a registered object."""
    checkpoint = resume.checkpoint
    others = [saved for saved in checkpoint.custom_objects.values() if not (isinstance(saved, dict) and LIST in saved)]
    for name in set(state.unread(checkpoint)) - resume.loader.unread:
        if not (name.endswith((".json", ".jsonl", ".yaml", ".yml", ".csv")) or is_average(name)):
            if (content := siblings.content_of(checkpoint.path, name)) is None:
                return True
            others.append(value_of(content))
    shapes = {tensor.shape for tensor in tensors_in(others)}
    states = [slot for saved in checkpoint.optimizers.values() for slot in saved.state.values()]
    trained = {moments.shape(slot) for slot in states}
    return bool(shapes) and (not trained or None in trained or not shapes.isdisjoint(trained))


class _Save:
    """One checkpoint's optimizer and scheduler, beside those of the checkpoint before it."""

    def __init__(self, resume: Resume, saved: Optimizer, wanted: WantedOptimizer) -> None:
        self.resume, self.checkpoint, self.saved, self.wanted = resume, resume.checkpoint, saved, wanted
        self.scheduler = counters.scheduler(resume.checkpoint, wanted)
        self.scheduler_file = counters.scheduler_home(resume.checkpoint, wanted)
        self.taken, self.position = steps_of(saved), self.scheduler.get("last_epoch")
        self.number = siblings.number_in_name(resume.checkpoint.path)
        self.previous = siblings.previous(resume.checkpoint)

    def signs(self) -> Iterator[Sign | None]:
        """Yield the result of each check in turn: a file that seems to be from another save and a message, or None."""
        if len(self.resume.loader.optimizers) > 1:  # They may take turns, so their counts and files prove less.
            yield self._other_rate() if self._rates_agreed_before() else None
            yield self._other_slots()
        else:
            yield self._copied_state() or self._other_rate() or self._other_schedule() or self._too_many_steps()
            yield self._other_slots()
            yield self._copied_weights()
        yield self._copied_average()

    @cached_property
    def earlier(self) -> state.SavedOptimizer | None:
        """The same optimizer's file in the previous checkpoint, or None if it can't be read."""
        return self.previous.read(self.wanted.file, state.optimizer) if self.previous else None

    def _copied_state(self) -> Sign | None:
        """Return a sign if the optimizer or the scheduler is a copy of another checkpoint's.

        Of two checkpoints with the same file, it belongs to the one whose name fits the file's step count.
        """
        if self.taken == self.number and self.position in (None, self.number):
            return None
        for sibling in siblings.named_alike(self.checkpoint):
            if self.saved.state and sibling.has_copy(self.checkpoint, self.wanted.file):
                named = self._name_for(self.taken)  # A name that counts epochs fits no count of steps.
                is_told = named in (self.number, sibling.number)
                belongs_to_sibling = named == sibling.number if is_told else self._belongs_to(sibling)
                file = self.wanted.file if belongs_to_sibling else None
            else:  # A scheduler that advances once an epoch is the same in several checkpoints.
                belongs_to_sibling = self.position == sibling.number and self.taken in (None, self.number)
                belongs_to_sibling |= self._was_due_to_advance(sibling)
                file = (
                    self.scheduler_file
                    if belongs_to_sibling and sibling.has_copy(self.checkpoint, self.scheduler_file)
                    else None
                )
            if file and not (self._has_same_weights(sibling) or self._may_have_rested(sibling)):
                return file, f"{file} is the same file as that of {sibling.path.name}, whose weights are different"
        return None

    def _may_have_rested(self, sibling: Sibling) -> bool:
        """Return whether this is one of several optimizers, and a file of weights that it may train is unchanged."""
        checkpoint = self.checkpoint
        if len(checkpoint.optimizers) < 2 or (self.saved.certainty.has_names and not checkpoint.spare_weights):
            return False
        files = {*checkpoint.spare_weights, *(weight.file for weight in checkpoint.weights)}
        return any(sibling.has_copy(checkpoint, file) for file in files)

    def _belongs_to(self, sibling: Sibling) -> bool:
        """Return whether an optimizer whose step count doesn't tell belongs to the sibling that has the same file.

        The schedulers that came with it decide, or else the file's time.
        """
        sibling_scheduler = sibling.read(self.scheduler_file or "", state.scheduler) or {}
        if self._rates_differ() or sibling_scheduler.get("_last_lr") != self.scheduler.get("_last_lr"):
            return self._rates_differ()
        if self.position in (self.number, sibling.number) and self.position == sibling_scheduler.get("last_epoch"):
            return self.position != self.number  # The scheduler was copied too.
        return sibling.has_original(self.checkpoint, self.wanted.file)

    def _was_due_to_advance(self, sibling: Sibling) -> bool:
        """Return whether a scheduler that watches for a plateau has kept a pace that called for a step since then.

        Other kinds are left out, since a script may stop advancing one at the end of a warm-up.
        """
        if not ("patience" in self.scheduler and sibling == self.previous and isinstance(self.position, int)):
            return False
        gap, before_that = (self.number or 0) - sibling.number, siblings.before(self.checkpoint, sibling)
        if before_that is None:
            return self.position > 0 and 0 < sibling.number <= gap
        earlier = (before_that.read(self.scheduler_file or "", state.scheduler) or {}).get("last_epoch")
        is_steady = isinstance(earlier, int) and earlier * sibling.number == self.position * before_that.number > 0
        return is_steady and sibling.number - before_that.number <= gap

    def _name_for(self, steps: int | None) -> int | None:
        """Return the number that a save after so many steps has. fp16 skips some, so then the nearest name wins."""
        if steps is None or self.number is None or not self.checkpoint.scalers:
            return steps
        numbers = [self.number, *(sibling.number for sibling in siblings.named_alike(self.checkpoint))]
        return min((number for number in numbers if number >= steps), default=None)

    @cached_property
    def trained_files(self) -> list[str]:
        average = self.checkpoint.average
        files = {weight.file for weight in self.checkpoint.weights} - {average and average.file}
        return sorted(file for file in files if not (average and file.startswith(f"{average.component}/")))

    def _has_same_weights(self, sibling: Sibling) -> bool:
        return all(sibling.has_copy(self.checkpoint, file) for file in self.trained_files)

    def _rates_differ(self) -> bool:
        return _differ([group.settings for group in self.saved.groups], "lr", self.scheduler.get("_last_lr"))

    def _other_rate(self) -> Sign | None:
        """Return a sign if the optimizer and the scheduler have different learning rates.

        A scheduler puts its rate into the optimizer of the same save. But a script may set another by hand, so a second
        piece of evidence is needed.
        """
        if not self._rates_differ() or len(self.checkpoint.schedulers) > len(self.resume.loader.optimizers):
            return None
        groups, first_rates = [group.settings for group in self.saved.groups], self.scheduler.get("base_lrs")
        # A scheduler that waits for a plateau, or has not begun during a warm-up by hand, says nothing of the step.
        is_waiting = "patience" in self.scheduler or self.scheduler["_last_lr"] == first_rates
        is_at_other_step = self.taken and self.position not in (None, self.taken) and not is_waiting
        # If both are at this step and began at one rate, the script may just have set another.
        may_be_by_hand = isinstance(first_rates, list) and self.taken == self.position == self.number
        has_just_parted = self._rates_agreed_before() and not may_be_by_hand
        if not (is_at_other_step or _differ(groups, "initial_lr", first_rates) or has_just_parted):
            return None
        rate, scheduled = values.number(groups[0]["lr"]), values.number(self.scheduler["_last_lr"][0])
        is_stale = self.previous and self.previous.has_copy(self.checkpoint, self.scheduler_file)
        file = (is_stale and self.scheduler_file) or self.wanted.file
        return file, f"the optimizer has the learning rate {rate:g}, but the scheduler has {scheduled:g}"

    def _other_schedule(self) -> Sign | None:
        """Return a sign if the scheduler has another base learning rate and another step than the optimizer.

        Two schedules may happen to reach one rate. A script may also change the base rate, but not the position.
        """
        groups = [group.settings for group in self.saved.groups]
        if not (
            self.previous and self.scheduler_file and _differ(groups, "initial_lr", self.scheduler.get("base_lrs"))
        ):
            return None
        earlier = self.previous.read(self.scheduler_file, state.scheduler) or {}
        steps, steps_before = self.taken or self.number, self._steps_before() or self.previous.number
        if self.position != steps and earlier.get("last_epoch") == steps_before:
            return self.scheduler_file, "the scheduler has another base rate and another step than the optimizer"
        return None

    def _steps_before(self) -> float:
        return (self.earlier and steps_in((slot.state for slot in self.earlier.slots), self.earlier.groups)) or 0

    def _rates_agreed_before(self) -> bool:
        if not (self.previous and self.earlier and self.scheduler_file):
            return False
        scheduler = self.previous.read(self.scheduler_file, state.scheduler) or {}
        return "_last_lr" in scheduler and not _differ(self.earlier.groups, "lr", scheduler["_last_lr"])

    def _too_many_steps(self) -> Sign | None:
        """Return a sign if the optimizer has taken more steps than the folder's name says.

        A name may count epochs. The previous checkpoint shows whether it counts steps.
        """
        step, previous = self.checkpoint.step, self.previous
        if not (previous and step and self.taken and self.taken > step and self.earlier):
            return None
        if not 0 <= previous.number - self._steps_before() <= counters.most_skipped(self.checkpoint):
            return None
        return self.wanted.file, f"the name says step {step}, but the optimizer has taken {self.taken}"

    def _other_slots(self) -> Sign | None:
        """Return a sign if the optimizer's states have other shapes or slots than in the previous checkpoint."""
        if not (self.previous and self.earlier and self.saved.state) or any(moments_misplaced.check(self.resume)):
            return None
        now, then, name = state_fixes.slots(self.saved), self.earlier.slots, self.previous.path.name
        if self._is_for_other_weights(now, then):
            return self.wanted.file, f"its states have other shapes than the weights, and than those of {name}"
        has_gone_on = self.taken == self.number and self._steps_before() == self.previous.number
        if len(now) < len(then) and has_gone_on and siblings.is_of_same_run(self.previous, self.checkpoint):
            return self.wanted.file, f"it has {count(len(now), 'slot')}, and that of {name} has {len(then):,}"
        has_same_groups = [len(g.names) for g in self.saved.groups] == [len(g["params"]) for g in self.earlier.groups]
        moved = lineage.count_moved(now, then) if has_same_groups and self.resume.reads_values else 0
        # If this order is a known one, many moves mean that the earlier checkpoint is in another release's.
        is_suspect = moved and (moved <= _ONE_SWAP or self.saved.certainty is not Certainty.DECIDED)
        if is_suspect and not siblings.was_rewritten(self.checkpoint, self.wanted.file):
            return self.wanted.file, f"some of the optimizer's states are in other slots than in {name}"
        return None

    def _is_for_other_weights(self, now: Sequence[Slot], then: Sequence[Slot]) -> bool:
        """Return whether the same kind of optimizer now has shapes that no weight has, and lacks some that it had."""
        keys_now, keys_then = ({key for slot in slots for key in slot.state} for slots in (now, then))
        held, earlier = (Counter(shape for slot in slots for shape in lineage.shapes(slot)) for slots in (now, then))
        weights = {weight.tensor.shape for weight in self.checkpoint.weights}
        has_unknown_shapes, has_lost_shapes = (
            not weights.issuperset(held - earlier),
            not weights.isdisjoint(earlier - held),
        )
        return keys_now == keys_then and has_unknown_shapes and has_lost_shapes

    def _copied_weights(self) -> Sign | None:
        """Return a sign if the weights are those of a nearby checkpoint, although training went on."""
        checkpoint = self.checkpoint
        if not self.resume.reads_values or (_has_other_weights(self.resume) and not self._trained_only_these()):
            return None
        for sibling in siblings.with_like_weights(checkpoint):
            belongs_to_sibling = all(sibling.has_original(checkpoint, file) for file in self.trained_files)
            if belongs_to_sibling and self._has_trained_since(sibling):
                message = f"the weights are those of {sibling.path.name}, although training went on between the two"
                return checkpoint.weights[0].file, message
        return None

    def _trained_only_these(self) -> bool:
        """Return whether the weights changed between the two saves before, and account for every optimizer state."""
        before_that = self.previous and siblings.before(self.checkpoint, self.previous)
        if not (before_that and siblings.is_of_same_run(before_that, self.checkpoint)):
            return False
        held = Counter(moments.shape(slot) for slot in self.saved.state.values())
        held.subtract(tensor.shape for tensor in self.checkpoint.model_tensors.values())
        return bool(held) and max(held.values()) <= 0 and not self._has_same_weights(before_that)

    def _copied_average(self) -> Sign | None:
        """Return a sign if the EMA is a copy of another checkpoint's.

        An EMA may be updated less often than it is saved, so its count must also be that of the other checkpoint.
        """
        if (average := self.checkpoint.average) is None:
            return None
        for sibling in siblings.named_alike(self.checkpoint):
            is_at_sibling_step = 0 < sibling.number == average.settings.get("optimization_step")
            if (
                is_at_sibling_step
                and sibling.has_copy(self.checkpoint, average.file)
                and not self._has_same_weights(sibling)
            ):
                return average.file, f"the EMA is that of {sibling.path.name}, whose weights are different"
        files = stale_files.files_of_average(self.checkpoint)
        # In half precision, an update may round to nothing.
        is_exact = all(w.tensor.dtype == FLOAT32 for w in self.checkpoint.weights if w.tensor.dtype.is_float)
        for sibling in siblings.nearest(self.checkpoint) if files and is_exact and self.resume.reads_values else ():
            has_counted = average.settings.get("optimization_step") == self.number
            is_copy = has_counted and all(sibling.has_original(self.checkpoint, file) for file in files)
            if is_copy and not self._has_same_weights(sibling):
                return files[0], f"the EMA's weights are those of {sibling.path.name}, although its count went on"
        return None

    def _has_backed_off(self, sibling: Sibling) -> bool:
        """Return whether fp16 may have skipped every step since that checkpoint, which resets the scaler's count."""
        scaler, earlier = self.checkpoint.scalers.get(state.SCALER), sibling.read(state.SCALER, state.scaler)
        return scaler is not None and not (scaler["_growth_tracker"] and earlier != scaler)

    def _has_trained_since(self, sibling: Sibling) -> bool:
        """Return whether training must have changed the weights between the sibling and this checkpoint.

        Weights can stay the same under a learning rate near 0, in half precision, or while fp16 skips every step.
        """
        checkpoint, earlier = self.checkpoint, sibling.read(self.wanted.file, state.optimizer)
        if earlier is None:
            return False
        rates = [values.number(group.get("lr")) or 0 for group in (earlier.groups[0], self.saved.groups[0].settings)]
        if all(file_times.was_copied_in(checkpoint.path, sibling.path, file) for file in self.trained_files):
            # A run's last save often has a rate of 0. The first of the two saves has the rate of a step between them.
            rates = rates[:1] if sibling.number < (self.number or 0) else rates[1:]
        has_stepped = not sibling.has_copy(self.checkpoint, self.wanted.file) or not (
            self.saved.state or self._has_backed_off(sibling)
        )
        # `set --step` and `rebuild` give the same weights a new name, with no new RNG state or direction.
        has_new_rng_state = any(
            not sibling.has_copy(self.checkpoint, file)
            for file in checkpoint.random_states
            if (sibling.path / file).exists()
        )
        if not has_new_rng_state and not lineage.has_changed_direction(state_fixes.slots(self.saved), earlier.slots):
            return False
        return has_stepped and min(rates) >= several_models.least_visible_rate(checkpoint.weights)


def _differ(groups: Sequence[State], key: str, rates: object) -> bool:
    """Return whether the first group and the scheduler's list both have a rate, and these differ."""
    if not (isinstance(rates, list) and len(rates) == len(groups)):
        return False
    rate, scheduled = values.number(groups[0].get(key)), values.number(rates[0])
    return rate is not None and scheduled is not None and not math.isclose(rate, scheduled, rel_tol=1e-6)
