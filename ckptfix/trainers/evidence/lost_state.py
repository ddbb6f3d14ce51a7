"""Find the contents for a new optimizer or scheduler when the saved one is absent or damaged."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain, islice

from ckptfix.core.checkpoint import Checkpoint, Name, Optimizer, OptimizerKind, State
from ckptfix.core.sources import Source
from ckptfix.core.target import Command, Launch, Resume, WantedOptimizer
from ckptfix.core.wording import count
from ckptfix.formats import values
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import save_order, script_flags, siblings, step_counts
from ckptfix.saves.siblings import Sibling
from ckptfix.saves.tracker_logs import Flags, Start
from ckptfix.targets.scripts import before_load, optimizer_groups

_NEAREST = 3  # A run may have hundreds of checkpoints.
_ADAM_FLAGS = {"adam_beta1", "adam_beta2", "adam_epsilon", "adam_weight_decay"}
_OPTIMIZERS = ("adam", "adamw", "prodigy")
_OTHER_OPTIMIZERS = {"RAdam", "NAdam", "Adamax", "Adafactor", "AdEMAMix", "Lion", "SGD", "RMSprop", "AdamWScheduleFree"}
# Some optimizers keep part of their history among their settings. Only Prodigy's is known well enough to start again.
_HISTORY = {"k", "step", "weight_sum", "lr_max", "train_mode"}
# Each of these keys marks a scheduler that keeps nothing but its position and its settings.
_POSITIONAL = {"lr_lambdas", "gamma", "T_max", "total_iters", "_schedule_phases"}
_BY_GROUP = ("base_lrs", "min_lrs", "_last_lr")
_DIFFUSERS_SCHEDULES = re.compile(r"linear|cosine(_with_restarts)?|polynomial|(piecewise_)?constant(_with_warmup)?")


def states_optimizer(resume: Resume, wanted: WantedOptimizer, flags: Flags) -> bool:
    """Return whether the flags of a script that ckptfix doesn't know give all that its optimizer was built with."""
    rates = resume.checkpoint.schedulers.get(wanted.scheduler_file or "", {}).get("base_lrs")
    text = resume.target.script_text
    names, fixed = (text.names, text.fixed) if text else (frozenset[str](), frozenset[str]())
    return (
        flags.keys() - fixed >= _ADAM_FLAGS
        and ("optimizer" in flags or names.isdisjoint(_OTHER_OPTIMIZERS))
        and (flags.get("optimizer") or "adamw").lower() in _OPTIMIZERS
        and not any(re.search("fused|amsgrad|lora_?plus", word) for word in (*flags, *names))
        and (not isinstance(rates, list) or len(rates) == len(wanted.groups))
        and not _may_add_groups(resume)
        and (text is None or text.trains_what_it_saves)
        and optimizer_groups.count(resume.target.command) in (None, 1)  # Each group may have settings of its own.
    )


def has_other_rate(resume: Resume, wanted: WantedOptimizer, start: Start | None) -> bool:
    """Return whether the scheduler began at no rate that the logs have, so that the script doesn't just pass it on."""
    rates = _numbers(resume.checkpoint.schedulers.get(wanted.scheduler_file or "", {}).get("base_lrs"))
    if start is None or resume.target.script_text or "scale_lr" in start.flags or not rates:
        return False
    try:
        logged = float(start.flags.get("learning_rate") or "")
    except ValueError:
        return False
    return not any(rate is not None and math.isclose(rate, logged, rel_tol=1e-6) for rate in rates)


def has_one_cycle(checkpoint: Checkpoint) -> bool:
    """Return whether the run has a `OneCycleLR`. That keeps its settings in the optimizer, and no flag gives them."""
    states = (*checkpoint.schedulers.values(), *checkpoint.custom_objects.values())
    return any(isinstance(each, Mapping) and "_schedule_phases" in each for each in states)


def has_other_slots(resume: Resume, wanted: WantedOptimizer) -> bool:
    """Return whether the nearest checkpoint with the same weights has another number of slots than are wanted."""
    others = islice(_siblings(resume, None), _NEAREST)
    alike = (sibling for sibling in others if not siblings.has_more_weights(sibling, resume.checkpoint))
    saved = (sibling.read(wanted.file, state.optimizer) for sibling in alike)
    nearest = next((each for each in saved if each and any(slot.state for slot in each.slots)), None)
    return nearest is not None and len(nearest.slots) != sum(map(len, wanted.groups))


def states_schedule(flags: Flags) -> bool:
    """Return whether the flags are those of diffusers' `get_scheduler`, whose schedules advance at every step."""
    return "lr_warmup_steps" in flags and bool(_DIFFUSERS_SCHEDULES.fullmatch(flags.get("lr_scheduler") or ""))


def optimizer_from_run(resume: Resume, wanted: WantedOptimizer, start: Start | None) -> WantedOptimizer | None:
    """Return the optimizer that a checkpoint beside this one has, or else the one that the logged arguments give."""
    checkpoint = resume.checkpoint
    usable = (
        (sibling, saved)
        for sibling in _siblings(resume, start)
        if (saved := sibling.read(wanted.file, state.optimizer))
        and _can_be_copied(saved, checkpoint, wanted)
        and not _has_other_groups(checkpoint, sibling, saved)
    )
    nearest = list(islice(usable, _NEAREST))
    if nearest and _may_add_groups(resume):
        # Groups are only ever added, so this save had the same ones if the saves on both sides of it agree.
        number = siblings.number_in_name(checkpoint.path) or 0
        later = next(((sibling, saved) for sibling, saved in chain(nearest, usable) if sibling.number > number), None)
        nearest = [nearest[0], later] if later and nearest[0][0].number < number else []
    # Checkpoints that disagree are of several runs, and nothing tells which is this one's.
    if nearest and all(_constant_settings(saved) == _constant_settings(nearest[0][1]) for _, saved in nearest):
        return _optimizer_like(checkpoint, *nearest[0], wanted)
    if start is None or has_one_cycle(checkpoint) or not states_optimizer(resume, wanted, start.flags):
        return None
    if has_other_rate(resume, wanted, start):
        return None
    command = Command(resume.loader.script.file, start.flags, Launch(), (), 0)
    chosen = replace(resume.loader.choice, is_custom=True)
    kind = script_flags.optimizer_kind(chosen, command, None)
    settings = (script_flags.group_settings(chosen.script, command, kind, i > 0) for i in range(len(wanted.groups)))
    groups = count(len(wanted.groups), "parameter group")
    source = f"from {start.label}, if the script builds that kind of optimizer with those flags, in {groups}"
    return replace(wanted, kind=kind, settings=tuple(settings), source=source)


def shows_other_optimizer(resume: Resume, wanted: WantedOptimizer, start: Start | None) -> bool:
    """Return whether the run shows another kind of optimizer than the wanted one, or groups that changed."""
    for sibling in islice(_siblings(resume, start), _NEAREST):
        if saved := sibling.read(wanted.file, state.optimizer):
            is_other_kind = saved.kind is not wanted.kind and any(slot.state for slot in saved.slots)
            if is_other_kind or _has_other_groups(resume.checkpoint, sibling, saved):
                return True
    return _may_add_groups(resume)


def _may_add_groups(resume: Resume) -> bool:
    return before_load.may_add_groups(resume.target.command)


def _has_other_groups(checkpoint: Checkpoint, sibling: Sibling, saved: state.SavedOptimizer) -> bool:
    """Return whether a scheduler, prepared or registered, has gained or lost a group since a sibling's save."""
    for file, scheduler in (*checkpoint.schedulers.items(), *checkpoint.custom_objects.items()):
        here = _group_counts(scheduler)
        there = (sibling.read(file, _group_counts) if here else None) or {}
        # With several optimizers, only a scheduler that fitted this one counts.
        if any(there[key] == len(saved.groups) != here[key] for key in here.keys() & there.keys()):
            return True
    return False


def _group_counts(scheduler: object) -> dict[str, int]:
    """Return the length of each list in which a scheduler has one entry for each group."""
    lists = scheduler if isinstance(scheduler, Mapping) else {}
    return {key: len(lists[key]) for key in _BY_GROUP if isinstance(lists.get(key), list)}


def _siblings(resume: Resume, start: Start | None) -> Iterator[Sibling]:
    """Yield the other checkpoints that belong to the same attempt as this one.

    The saved arguments reveal another attempt in the same folder, and so does the time of a fresh start.
    """
    began = start.began if start and start.is_fresh else 0.0
    candidates: Iterator[Sibling] = siblings.of_same_run(resume.checkpoint)
    if is_same := resume.loader.behavior.is_same_attempt:
        candidates = (sibling for sibling in islice(candidates, _NEAREST) if is_same(resume.checkpoint, sibling.path))
    return (sibling for sibling in candidates if save_order.time_written(sibling.path) >= began)


def _constant_settings(saved: state.SavedOptimizer) -> list[object]:
    """Return the settings that no schedule changes."""
    keys = ("initial_lr", "weight_decay", "eps")
    numbers = [values.number(group.get(key)) for group in saved.groups for key in keys]
    betas = [group.get("betas") for group in saved.groups if "max_momentum" not in group]
    return [saved.kind, *numbers, *(list(map(values.number, pair)) for pair in betas if isinstance(pair, tuple | list))]


def _can_be_copied(saved: state.SavedOptimizer, checkpoint: Checkpoint, wanted: WantedOptimizer) -> bool:
    """Return whether a sibling's optimizer can supply the settings for a new one.

    An optimizer without state may itself have been rebuilt on a guess, except plain SGD, which never has state.
    """
    rates = checkpoint.schedulers.get(wanted.scheduler_file or "", {}).get("base_lrs")
    first_rates = [values.number(group.get("initial_lr")) for group in saved.groups]
    return (
        (any(slot.state for slot in saved.slots) or saved.kind is OptimizerKind.SGD)
        and not saved.extra
        and (saved.kind is OptimizerKind.PRODIGY or _HISTORY.isdisjoint(saved.groups[0]))
        and (not isinstance(rates, list) or list(map(values.number, rates)) == first_rates)
    )


def _optimizer_like(
    checkpoint: Checkpoint, sibling: Sibling, saved: state.SavedOptimizer, wanted: WantedOptimizer
) -> WantedOptimizer:
    """Return an optimizer with the kind, groups and settings of a sibling's, but without its history."""
    sizes = [len(group["params"]) for group in saved.groups]
    groups = wanted.groups
    if sizes != [len(group) for group in groups]:
        groups = tuple(tuple(Name("", "", f"slot {slot}") for slot in group["params"]) for group in saved.groups)
    settings = []
    for group in saved.groups:
        copied = {key: value for key, value in group.items() if key not in ("params", "d_hat", "d_denom")}
        if saved.kind is OptimizerKind.PRODIGY:
            copied |= {"d": copied["d0"], "d_max": copied["d0"], "d_numerator": 0.0, "k": 0}
        settings.append(copied)
    scheduler_file = _scheduler_in(sibling, saved, wanted)
    if scheduler_file and _drives_another(checkpoint, sibling, scheduler_file, wanted):
        scheduler_file = None
    return WantedOptimizer(
        wanted.file, scheduler_file, saved.kind, groups, tuple(settings), f"as in {sibling.path.name}"
    )


def _scheduler_in(sibling: Sibling, saved: state.SavedOptimizer, wanted: WantedOptimizer) -> str | None:
    """Return the file of the scheduler that drives a sibling's optimizer, or None if none does.

    With several optimizers the files' numbers don't tell, but a scheduler has the rates that it gave its optimizer.
    """
    by_number, is_marked = wanted.file.replace("optimizer", "scheduler"), "initial_lr" in saved.groups[0]
    files = [file.name for file in sibling.path.glob("scheduler*") if re.fullmatch(state.SCHEDULERS, file.name)]
    if not any(sibling.path.glob("optimizer_1.*")) or not files:
        usual = wanted.scheduler_file or by_number
        is_there = usual != wanted.file and (sibling.path / usual).exists()
        return usual if is_there else wanted.scheduler_file if is_marked else None
    rates = [values.number(group.get("lr")) for group in saved.groups]
    for file in sorted(files, key=lambda file: (file != by_number, file)):
        scheduler = sibling.read(file, state.scheduler) or {}
        last = scheduler.get("_last_lr")
        has_rates = not isinstance(last, list) or list(map(values.number, last)) == rates
        if scheduler and has_rates and (is_marked or "base_lrs" not in scheduler):
            return file
    return None


def _drives_another(checkpoint: Checkpoint, sibling: Sibling, file: str, wanted: WantedOptimizer) -> bool:
    """Return whether the optimizers that are left account for a scheduler's rates, in this save and in the sibling."""
    scheduler, earlier = checkpoint.schedulers.get(file, {}), sibling.read(file, state.scheduler) or {}
    rates, earlier_rates = (_numbers(each.get("_last_lr")) for each in (scheduler, earlier))

    def follows(name: str, optimizer: Optimizer) -> bool:
        then, groups = sibling.read(name, state.optimizer), [group.settings for group in optimizer.groups]
        is_marked_alike = ("initial_lr" in groups[0]) == ("base_lrs" in scheduler)
        now_and_then = [_numbers([group.get("lr") for group in each]) for each in (groups, then.groups if then else ())]
        return is_marked_alike and now_and_then == [rates, earlier_rates]

    followers = sum(follows(name, other) for name, other in checkpoint.optimizers.items() if name != wanted.file)
    alike = sum(_numbers(other.get("_last_lr")) == rates for other in checkpoint.schedulers.values())
    return followers >= alike > 0


def _numbers(rates: object) -> list[float | None]:
    return list(map(values.number, rates)) if isinstance(rates, list) else []


def scheduler_from_run(resume: Resume, wanted: WantedOptimizer, start: Start | None) -> tuple[WantedOptimizer, Source]:
    """Take the scheduler of a checkpoint beside this one, if it is of a kind that can be moved to this step.

    The source is RUN if that settles the schedule, and FILES if it only shows that the run saved a scheduler.
    """
    checkpoint, source = resume.checkpoint, Source.GUESS
    saved = checkpoint.optimizers.get(wanted.file)
    # A rebuilt optimizer has the settings in `wanted`.
    groups = [group.settings for group in saved.groups] if saved else wanted.settings
    nearest = islice(_siblings(resume, start), _NEAREST)
    read = ((sibling, sibling.read(wanted.scheduler_file or "", state.scheduler)) for sibling in nearest)
    found = [
        (sibling, candidate)
        for sibling, candidate in read
        if candidate is not None and not _has_other_rates(candidate, groups)
    ]
    for sibling, scheduler in found:
        wanted, source = replace(wanted, is_scheduler_lost=True), Source.FILES
        is_positional = not _POSITIONAL.isdisjoint(scheduler) and "_schedulers" not in scheduler
        if save_order.optimizer_steps(sibling.path):
            position = _position(checkpoint, sibling, scheduler, wanted)
            if position is None:  # The pace is not steady this near, whatever a save that is further away suggests.
                break
        else:
            position = _position_by_names(
                checkpoint, {other.number: candidate.get("last_epoch") for other, candidate in found}
            )
        if is_positional and position and ("lr_lambdas" in scheduler or saved):
            moved = {**scheduler, "last_epoch": position, "_step_count": position + 1}
            moved.pop("_last_lr", None)  # Those are the rates of the sibling's step.
            rates = {"_last_lr": [group.get("lr") for group in groups]} if saved else {}
            return replace(wanted, scheduler=moved | rates), Source.RUN
    return wanted, source


def _has_other_rates(scheduler: State, groups: Sequence[State]) -> bool:
    """Return whether the scheduler's base learning rates differ from the groups' initial ones."""
    rates, first_rates = scheduler.get("base_lrs"), [values.number(group.get("initial_lr")) for group in groups]
    return isinstance(rates, list) and None not in first_rates and list(map(values.number, rates)) != first_rates


def _position_by_names(checkpoint: Checkpoint, positions: Mapping[int, object]) -> int | None:
    """Return the position for a run whose optimizer has no count, given the others' by the number in their names.

    Names may count from 0 or from 1, so it takes two other saves to know the pace, unless the names are the position.
    """
    number = siblings.number_in_name(checkpoint.path)
    known = [(name, position) for name, position in positions.items() if isinstance(position, int)]
    if number is None or not known:
        return None
    for pace in (1, max(len(checkpoint.random_states), 1)):  # accelerate advances it once for each process.
        if all(position == pace * name > 0 for name, position in known) and (pace == 1 or known[0][0] > 1):
            return pace * number
    if len(known) < 2:
        return None
    (first, start), (second, end) = known[:2]
    slope = Fraction(end - start, second - first)
    here, *others = (start + slope * (name - first) for name in (number, *(name for name, _ in known)))
    is_steady = slope > 0 and others == [position for _, position in known]
    return int(here) if is_steady and here.denominator == 1 and here > 0 else None


def _position(checkpoint: Checkpoint, sibling: Sibling, scheduler: State, wanted: WantedOptimizer) -> int | None:
    """Return where the sibling's scheduler would be at this checkpoint, if it advances at every step.

    A name may count steps, batches or epochs, and an optimizer may have been started again. So the position is carried
    over by both, and is known where they agree.
    """
    position, number = scheduler.get("last_epoch"), siblings.number_in_name(checkpoint.path)
    taken, sibling_steps = save_order.optimizer_steps(checkpoint.path), save_order.optimizer_steps(sibling.path)
    if wanted.file not in checkpoint.optimizers:
        taken = None
    if not (isinstance(position, int) and number and sibling.number):
        return None
    steps = sibling_steps or sibling.number
    if position != sibling.number and (position < steps or position % steps):
        return None
    by_name, rest = divmod(number * position, sibling.number)
    skipped = step_counts.most_skipped(number, is_fp16=bool(checkpoint.scalers))
    if taken and sibling_steps == position and abs(by_name - taken) <= skipped:
        return taken
    if position == sibling.number >= steps and (taken or 0) <= number:
        return number  # The name counts the scheduler's steps, whatever has become of the optimizer since.
    if taken is None:  # Then only a name that counts steps can tell.
        return by_name if not rest and steps == sibling.number else None
    return by_name if not rest and by_name * steps == taken * position else None
