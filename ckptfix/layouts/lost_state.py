"""Where a new optimizer or scheduler can take its contents from, when the saved one is absent or damaged."""

import re
from collections.abc import Iterator
from dataclasses import replace

from ckptfix.checkpoint import Checkpoint, Name, OptimizerKind, State
from ckptfix.formats import values
from ckptfix.layouts import accelerate_state as state
from ckptfix.layouts import script_flags, siblings, trainer_siblings
from ckptfix.layouts.siblings import Sibling
from ckptfix.layouts.tracker_logs import Flags, Start
from ckptfix.sources import Source
from ckptfix.target import Command, Launch, Method, Resume, WantedOptimizer

_ADAM_FLAGS = {"adam_beta1", "adam_beta2", "adam_epsilon", "adam_weight_decay"}
_OPTIMIZERS = ("adam", "adamw", "prodigy")
# Some optimizers keep part of their history among their settings. Only Prodigy's is known well enough to start again.
_HISTORY = {"k", "step", "d", "weight_sum", "lr_max", "train_mode"}
# The schedulers that keep nothing but their position and their settings, each by a key that it has.
_POSITIONAL = {"lr_lambdas", "gamma", "T_max", "total_iters", "_schedule_phases"}
_DIFFUSERS_SCHEDULES = re.compile(r"linear|cosine(_with_restarts)?|polynomial|(piecewise_)?constant(_with_warmup)?")


def states_optimizer(resume: Resume, wanted: WantedOptimizer, flags: Flags) -> bool:
    """Return whether the flags of a script that ckptfix doesn't know give all that its optimizer was built with."""
    rates = resume.checkpoint.schedulers.get(wanted.scheduler_file or "", {}).get("base_lrs")
    names = resume.target.script_text.names if resume.target.script_text else frozenset()
    return (
        flags.keys() >= _ADAM_FLAGS
        and (flags.get("optimizer") or "adamw").lower() in _OPTIMIZERS
        and not any(re.search("fused|amsgrad|lora_?plus", word) for word in (*flags, *names))
        and (not isinstance(rates, list) or len(rates) == len(wanted.groups))
    )


def states_schedule(flags: Flags) -> bool:
    """Return whether the flags are those of diffusers' `get_scheduler`, whose schedules advance at every step."""
    return "lr_warmup_steps" in flags and bool(_DIFFUSERS_SCHEDULES.fullmatch(flags.get("lr_scheduler") or ""))


def optimizer_from_run(resume: Resume, wanted: WantedOptimizer, start: Start | None) -> WantedOptimizer | None:
    """Return the optimizer that a checkpoint beside this one has, or else the one that the logged arguments give."""
    for sibling in _siblings(resume):
        saved = sibling.read(wanted.file, state.optimizer)
        if saved and _can_be_copied(saved, resume.checkpoint, wanted):
            return _like(saved, wanted, f"as in {sibling.path.name}")
    if start is None or not states_optimizer(resume, wanted, start.flags):
        return None
    command = Command(resume.loader.script.file, start.flags, Launch(), (), 0)
    chosen = replace(resume.loader.choice, is_custom=True)
    kind = script_flags.optimizer_kind(chosen, command, None)
    settings = (script_flags.group_settings(chosen.script, command, kind, i > 0) for i in range(len(wanted.groups)))
    return replace(wanted, kind=kind, settings=tuple(settings), source=f"from {start.label}")


def _siblings(resume: Resume) -> Iterator[Sibling]:
    """The Trainer's checkpoints record their arguments, which tell another attempt in the same folder."""
    is_trainers = resume.loader.method is Method.TRAINER
    return trainer_siblings.of(resume.checkpoint) if is_trainers else siblings.of_same_run(resume.checkpoint)


def _can_be_copied(saved: state.SavedOptimizer, checkpoint: Checkpoint, wanted: WantedOptimizer) -> bool:
    """One with no history may have been rebuilt on a guess itself. Plain SGD never has any."""
    rates = checkpoint.schedulers.get(wanted.scheduler_file or "", {}).get("base_lrs")
    first_rates = [values.number(group.get("initial_lr")) for group in saved.groups]
    return (
        (any(slot.state for slot in saved.slots) or saved.kind is OptimizerKind.SGD)
        and not saved.extra
        and (saved.kind is OptimizerKind.PRODIGY or _HISTORY.isdisjoint(saved.groups[0]))
        and (not isinstance(rates, list) or list(map(values.number, rates)) == first_rates)
    )


def _like(saved: state.SavedOptimizer, wanted: WantedOptimizer, source: str) -> WantedOptimizer:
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
    has_scheduler = "initial_lr" in saved.groups[0]
    scheduler_file = wanted.scheduler_file if has_scheduler else None
    return WantedOptimizer(wanted.file, scheduler_file, saved.kind, groups, tuple(settings), source)


def scheduler_from_run(resume: Resume, wanted: WantedOptimizer) -> tuple[WantedOptimizer, Source]:
    """Take the scheduler of a checkpoint beside this one, if it is of a kind that can be moved to another step.

    The source is RUN if that settles the schedule, and FILES if it only shows that the run saved a scheduler.
    """
    checkpoint, source = resume.checkpoint, Source.GUESS
    for sibling in _siblings(resume):
        scheduler = sibling.read(wanted.scheduler_file or "", state.scheduler)
        if scheduler is None:
            continue
        wanted, source = replace(wanted, is_scheduler_lost=True), Source.FILES
        optimizer = sibling.read(wanted.file, state.optimizer)
        steps = [values.number(slot.state.get("step")) or 0 for slot in optimizer.slots] if optimizer else []
        taken = int(max(steps, default=0)) or sibling.number
        if _advances_each_step(scheduler, taken) and (
            "lr_lambdas" in scheduler or wanted.file in checkpoint.optimizers
        ):
            pace = scheduler["last_epoch"] // taken
            return replace(wanted, scheduler=scheduler, scheduler_pace=pace), Source.RUN
    return wanted, source


def _advances_each_step(scheduler: State, steps: int) -> bool:
    position = scheduler.get("last_epoch")
    is_positional = not _POSITIONAL.isdisjoint(scheduler) and "_schedulers" not in scheduler
    return is_positional and isinstance(position, int) and 0 < steps <= position and position % steps == 0
