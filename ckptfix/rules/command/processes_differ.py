"""The command starts another number of processes than the run had.

The effective batch size changes. accelerate also advances the scheduler once for each process, so unless the rate is
constant, the run would go on from the wrong point of its schedule. `ckptfix set PATH --num-processes N` moves the
scheduler, gives each new process a random state of its own, and says which accumulation keeps the batch size.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sharding import Engine
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume, WantedOptimizer
from ckptfix.rules import unchecked
from ckptfix.rules.command import settings_changed
from ckptfix.rules.steps import counters
from ckptfix.saves import step_counts
from ckptfix.targets import choice
from ckptfix.targets.diffusers_scripts import FIXED_SCHEDULE

CODE = "processes-differ"


def check(resume: Resume) -> Iterator[Finding]:
    command = resume.target.command
    return for_number(resume, command.launch.processes if command else None)


def for_number(resume: Resume, number: int | None) -> Iterator[Finding]:
    """Yield what follows if the command starts so many processes. None means that this is up to the machine."""
    command, sharding = resume.target.command, resume.checkpoint.sharding
    if sharding and sharding.engine is Engine.ZERO:
        return  # That is `world-size-differs`.
    for wanted in resume.loader.optimizers[:1]:
        is_counted = resume.loader.counts_steps or resume.checkpoint.processes
        ranks = _ranks_that_scheduled(resume, wanted)
        saved = (counters.processes(resume.checkpoint, wanted) if is_counted else None) or ranks
        if saved and not (resume.checkpoint.processes or ranks or _schedules_as_stock(resume)):
            if command and saved > 1 and saved != number:
                pace = f"the scheduler has advanced {saved} times for each step"
                yield unchecked.finding(f"{pace}. If the run had {saved} processes, resume with as many")
        elif command and saved and saved > 1 and not number:
            yield unchecked.finding(f"the run had {saved} processes, and the command doesn't say how many it starts")
        elif command and saved and number and number != saved:
            if not resume.loader.behavior.schedules_each_process and len(resume.checkpoint.random_states) == number:
                return  # `set` has run. The saved count is from the Trainer's arguments, which stay the first run's.
            message = f"the number of processes was {saved}, and the command has {number}"
            # Otherwise the count is from the scheduler alone.
            premise = None if resume.checkpoint.processes or ranks == saved else Fact.SCHEDULE
            is_fixed = command.script in FIXED_SCHEDULE  # Then there is nothing to move.
            offer = None if is_fixed else settings_changed.command(resume, "--num-processes", number, names_script=True)
            kind = command.flags.get("lr_scheduler")
            is_constant = kind == "constant" if kind else not (ranks and _has_moved(resume, wanted))
            if is_constant:
                message += ", which changes the effective batch size"
                yield Finding(CODE, Severity.WARNING, message, command=offer, premise=premise)
            else:
                message += f", so the schedule would {'go on at another pace' if is_fixed else 'jump'}"
                needs = f"launch with --num_processes {saved}"
                yield Finding(
                    CODE, Severity.WARNING, message, needs=needs, is_silent=True, command=offer, premise=premise
                )


def _schedules_as_stock(resume: Resume) -> bool:
    """Return whether the scheduler's position tells the number of processes.

    A script of the user's own may advance it at each batch, or start its optimizer again.
    """
    if not choice.is_own_script(resume.target):
        return True
    checkpoint, text = resume.checkpoint, resume.target.script_text
    skipped = (checkpoint.step or 0) - (step_counts.optimizer_steps(checkpoint) or checkpoint.step or 0)
    is_named_by_steps = checkpoint.step is not None and 0 <= skipped <= counters.most_skipped(checkpoint)
    return is_named_by_steps and (text is None or "sync_gradients" in text.names)


def _ranks_that_scheduled(resume: Resume, wanted: WantedOptimizer) -> int | None:
    """Return the number of saved RNG states, if there are several and the scheduler has advanced once for each."""
    checkpoint, saved = resume.checkpoint, resume.checkpoint.optimizers.get(wanted.file)
    ranks, steps = len(checkpoint.random_states), step_counts.steps_of(saved) if saved else None
    position = counters.scheduler(checkpoint, wanted).get("last_epoch")
    return ranks if ranks > 1 and steps and position == ranks * steps else None


def _has_moved(resume: Resume, wanted: WantedOptimizer) -> bool:
    scheduler = counters.scheduler(resume.checkpoint, wanted)
    return bool(scheduler.get("_last_lr") != scheduler.get("base_lrs"))
