"""Rebuild a lost scheduler from the live one, where the position that it had reached is known."""

import math
from dataclasses import replace
from itertools import islice

from ckptfix.core.checkpoint import Optimizer
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Resume, WantedOptimizer
from ckptfix.formats import values
from ckptfix.rules.steps import counters
from ckptfix.saves import accelerate_state, siblings
from ckptfix.targets import choice
from ckptfix.targets.live_setup import LiveSetup, Replay, Schedule, ScheduleClues
from ckptfix.trainers.evidence import lost_state

_NEAREST = 2


def applied(resume: Resume) -> Resume:
    """Record whether the schedule is known, and give a rebuilt optimizer the learning rate that it had reached."""
    loader, optimizers, is_known = resume.loader, [], True
    for wanted in loader.optimizers:
        schedule = rebuilt(resume, wanted)
        if schedule and len(schedule.rates) == len(wanted.settings):
            settings = tuple({**group, "lr": rate} for group, rate in zip(wanted.settings, schedule.rates, strict=True))
            optimizers.append(replace(wanted, settings=settings))
        else:
            optimizers.append(wanted)
        if can_replay(resume, wanted) and schedule is None:
            is_known = False
    sources = {**loader.sources, Fact.SCHEDULE: Source.PROCESS if is_known else Source.GUESS}
    return replace(resume, loader=replace(loader, optimizers=tuple(optimizers), sources=sources))


def can_replay(resume: Resume, wanted: WantedOptimizer) -> bool:
    """Return whether this optimizer's scheduler is lost, and the process has one to rebuild it from."""
    is_lost = wanted.scheduler_file is not None and not counters.scheduler(resume.checkpoint, wanted)
    is_readable = wanted.scheduler_file in resume.checkpoint.schedulers
    file = resume.checkpoint.files.get(wanted.scheduler_file or "")
    is_not_understood = wanted.scheduler_file in resume.checkpoint.listing and not (file and file.damage)
    return is_lost and not is_readable and not is_not_understood and _replay(resume, wanted) is not None


def rebuilt(resume: Resume, wanted: WantedOptimizer) -> Schedule | None:
    """Return the live schedule replayed to the checkpoint's step, or None if it is not lost or can't be replayed."""
    replay, steps = _replay(resume, wanted), counters.steps_taken(resume.checkpoint, wanted)
    if replay is None or not can_replay(resume, wanted):
        return None
    is_stepped_each_time = resume.loader.behavior.runs_loop or not choice.is_own_script(resume.target)
    if steps is None:
        steps, is_stepped_each_time = _steps_by_name(resume, wanted), True
    if steps is None:
        return None
    saved = resume.checkpoint.optimizers.get(wanted.file)
    clues = ScheduleClues(steps, is_stepped_each_time, _rates(saved, "initial_lr"), _rates(saved, "lr"))
    return replay(clues) or _at_position_of_run(resume, wanted, replay, clues)


def _at_position_of_run(
    resume: Resume, wanted: WantedOptimizer, replay: Replay, clues: ScheduleClues
) -> Schedule | None:
    """Return the live schedule at the position that the saves beside this one show, if it has the saved rates there."""
    moved = lost_state.scheduler_from_run(resume, wanted, None)[0].scheduler or {}
    if not isinstance(position := moved.get("last_epoch"), int):
        return None
    steps = position // max(len(resume.checkpoint.random_states), 1)  # accelerate advances it for each process.
    found = replay(replace(clues, steps=steps, is_stepped_each_time=True))
    return found if found and all(map(math.isclose, found.rates, clues.rates)) else None


def _steps_by_name(resume: Resume, wanted: WantedOptimizer) -> int | None:
    """Return the number in a name such as `step_6`, if that is the scheduler's position in the saves beside it."""
    nearest = islice(siblings.of_same_run(resume.checkpoint), _NEAREST)
    schedulers = ((other, other.read(wanted.scheduler_file or "", accelerate_state.scheduler)) for other in nearest)
    agree = [saved.get("last_epoch") == other.number > 1 for other, saved in schedulers if saved]
    is_known = agree and all(agree) and len(resume.checkpoint.random_states) == 1
    return siblings.number_in_name(resume.checkpoint.path) if is_known else None


def _replay(resume: Resume, wanted: WantedOptimizer) -> Replay | None:
    """Return the function that replays this optimizer's live scheduler, or None if there is none."""
    setup = resume.target.setup
    replays = setup.replays if isinstance(setup, LiveSetup) else ()
    by_file = {resume.loader.state_file("optimizer", index): replay for index, replay in enumerate(replays)}
    return by_file.get(wanted.file)


def _rates(saved: Optimizer | None, key: str) -> tuple[float, ...]:
    """Return the learning rate under `key` for each group, or nothing if they are not all known.

    An optimizer without state may have been rebuilt, so its rates tell nothing.
    """
    if saved is None or not saved.state:
        return ()
    rates = [values.number(group.settings.get(key)) for group in saved.groups]
    return () if None in rates else tuple(float(rate or 0) for rate in rates)
