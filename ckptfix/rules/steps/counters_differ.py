"""The folder's name, the optimizer, the scheduler and the EMA don't agree on how far the run got.

An optimizer or EMA that is behind is normal after it was started again; otherwise its file is from an earlier
checkpoint. A scheduler that is behind the optimizer would repeat part of the schedule, unless the run's other saves
show that as its pace. Steps that fp16 skipped are
allowed for, and so is a scheduler that advanced once for each process. `ckptfix set PATH --step N` makes them agree.
It can't bring back the right optimizer, so it is not offered where the trainer records the step in a file, nor for
the optimizer or the EMA of a script of your own.
"""

from collections.abc import Iterator
from dataclasses import replace

from ckptfix.core.checkpoint import OptimizerKind
from ckptfix.core.edits import PutFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Resume, WantedOptimizer
from ckptfix.rules.command import settings_changed
from ckptfix.rules.steps import counters
from ckptfix.saves import accelerate_state, siblings
from ckptfix.saves.step_counts import count_in, steps_in, steps_of

CODE = "counters-differ"


def check(resume: Resume) -> Iterator[Finding]:
    if resume.loader.behavior.is_by_hand:
        return
    if resume.loader.picked:  # The trainer's own rules tell which of its saves the optimizer belongs to.
        return
    step = resume.checkpoint.step
    kinds = [saved.kind for saved in resume.checkpoint.optimizers.values()]
    can_offer = len(kinds) == 1 and not resume.loader.progress
    offer = settings_changed.command(resume, "--step", step) if step is not None and can_offer else None
    for finding in _differences(resume):
        is_stuck = finding.file in resume.checkpoint.optimizers and kinds[0] not in settings_changed.RAISABLE
        average = resume.checkpoint.average
        has_history = finding.file in resume.checkpoint.optimizers or bool(average and finding.file == average.file)
        may_be_right = has_history and resume.loader.choice.is_custom
        if offer and not (finding.fix or is_stuck or may_be_right or finding.severity is Severity.INFO):
            finding, offer = replace(finding, command=offer), None  # It is offered once, since it fixes them all.
        yield finding


def _differences(resume: Resume) -> Iterator[Finding]:
    checkpoint, loader = resume.checkpoint, resume.loader
    if len(loader.optimizers) == 1:  # Several optimizers may take turns.
        yield from _of_optimizer(resume, loader.optimizers[0])
    averaged = checkpoint.average.settings.get("optimization_step") if checkpoint.average else None
    if checkpoint.average and averaged and checkpoint.step is not None and averaged < checkpoint.step:
        message = f"the name says step {checkpoint.step}, and the EMA has taken {averaged}"
        if loader.choice.is_custom and _is_ema_paced(checkpoint.step, averaged):
            yield Finding(
                CODE, Severity.INFO, f"{message}, as if it is updated every few steps", checkpoint.average.file
            )
        else:
            message += ": it was started later or again, or its file is from an earlier checkpoint"
            yield Finding(CODE, Severity.WARNING, message, checkpoint.average.file)


def _is_ema_paced(step: int, updates: int) -> bool:
    """Return whether an EMA that is updated at every nth step would have this count."""
    pace = round(step / updates)
    return any(each > 1 and updates in (step // each, -(-step // each)) for each in (pace - 1, pace, pace + 1))


def _of_optimizer(resume: Resume, wanted: WantedOptimizer) -> Iterator[Finding]:
    checkpoint, named, file = resume.checkpoint, resume.checkpoint.step, wanted.scheduler_file
    saved, state = checkpoint.optimizers.get(wanted.file), checkpoint.schedulers.get(file or "")
    taken = steps_of(saved) if saved else None
    accumulation = resume.loader.progress.accumulation if resume.loader.progress else 1
    is_prodigy = saved is not None and saved.kind is OptimizerKind.PRODIGY  # It doesn't count a first step at rate 0.
    fewest = max((named or 0) // accumulation - counters.most_skipped(checkpoint) - is_prodigy, 0)
    is_behind = taken is not None and taken < fewest
    if is_behind and resume.loader.progress:
        message = (
            f"it is at step {named}, and the optimizer has taken {taken}: that is right only if the optimizer was "
            "started again since; if not, it is from an earlier checkpoint, so put the right one back"
        )
        yield Finding(CODE, Severity.WARNING, message, wanted.file)
    elif is_behind:
        message = (
            f"the name says step {named}, and the optimizer has taken {taken}: "
            "it was started again since, or is from an earlier checkpoint"
        )
        # If the scheduler bears the name out, this is what any reset leaves. If not, the name may count batches.
        position = counters.scheduler(checkpoint, wanted).get("last_epoch")
        if isinstance(position, int) and position >= fewest:
            yield Finding(CODE, Severity.INFO, message, wanted.file)
        else:
            message += (
                ", unless the name counts batches or its layers take turns" if resume.loader.choice.is_custom else ""
            )
            yield Finding(CODE, Severity.WARNING, message, wanted.file, premise=Fact.SCRIPT)
    if not (file and state and resume.loader.counts_steps) or resume.loader.source_of(Fact.SCHEDULE) is Source.GUESS:
        return  # A script may advance its scheduler at any pace. Files of two saves are `state-mixed`.
    if not isinstance(position := state.get("last_epoch"), int):
        return
    if taken and position < taken and _keeps_slower_pace(resume, wanted, taken, position):
        return
    if taken and position < taken and not resume.loader.choice.is_custom:
        processes = (resume.target.command and resume.target.command.launch.processes) or 1
        steps = (counters.steps_taken(checkpoint, wanted) or taken) * processes
        edit = PutFile(file, {**state, "last_epoch": steps, "_step_count": steps + 1})
        fix = Fix(Safety.LOSSY, f"set the scheduler to {steps}", (edit,))
        message = f"the optimizer has taken {taken} steps, but the scheduler is at {position}"
        yield Finding(CODE, Severity.ERROR, message, file, fix, is_silent=True)
    elif (
        named and not is_behind and (position < fewest or (taken and not _is_multiple(position, taken, fewest, named)))
    ):
        yield Finding(CODE, Severity.WARNING, f"the name says step {named}, but the scheduler is at {position}", file)


def _keeps_slower_pace(resume: Resume, wanted: WantedOptimizer, taken: int, position: int) -> bool:
    """Return whether the nearest save's scheduler is behind too, and the lag grows, as if it advances once an epoch."""
    other = next(siblings.of_same_run(resume.checkpoint), None)
    if not (other and (optimizer := other.read(wanted.file, accelerate_state.optimizer))):
        return False
    steps = steps_in((slot.state for slot in optimizer.slots), optimizer.groups)
    then = count_in(other.read(wanted.scheduler_file or "", accelerate_state.scheduler) or {}, "last_epoch")
    if steps is None or then is None or steps == taken:
        return False
    return then < steps and 0 <= (position - then) / (taken - steps) < 1


def _is_multiple(position: int, taken: int, fewest: int, named: int) -> bool:
    """Return whether the scheduler may have advanced a whole number of times per step, allowing for skipped steps."""
    return position % taken == 0 or -(-position // named) * fewest <= position
