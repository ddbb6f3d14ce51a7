"""Where the schedulers stand. accelerate advances them once for each process in each step."""

from ckptfix.commands.set_command.draft import Draft, RefusedError
from ckptfix.core.target import Resume
from ckptfix.rules.steps import counters
from ckptfix.saves.step_counts import steps_of
from ckptfix.targets import diffusers_scripts as stock


def steps_each_time(resume: Resume) -> bool:
    """Whether the scheduler is known to advance at each step, and not at each epoch, say."""
    return resume.loader.counts_steps or resume.loader.progress is not None


def pace(resume: Resume) -> int | None:
    """How far the scheduler has moved in each step. Either the name or the optimizer may be off."""
    checkpoint = resume.checkpoint
    for wanted in resume.loader.optimizers[:1]:
        position = counters.scheduler(checkpoint, wanted).get("last_epoch")
        saved = checkpoint.optimizers.get(wanted.file)
        counts = [(saved and steps_of(saved)) or 0, checkpoint.step or 0]
        if counters.steps_taken(checkpoint, wanted) != counts[0]:
            counts.sort(reverse=True)
        for steps in counts:
            if steps and isinstance(position, int) and position > 0 and position % steps == 0:
                return position // steps
    return None


def processes(resume: Resume) -> int | None:
    """Of the saved run. The diffusers scripts save only the first one's random states."""
    ranks = len(resume.checkpoint.random_states)
    if resume.checkpoint.processes or steps_each_time(resume):
        return resume.checkpoint.processes or pace(resume) or (ranks if ranks > 1 else None)
    return ranks if ranks > 1 else pace(resume) or ranks or None


def grows_with_processes(draft: Draft) -> bool:
    """Whether the script makes its schedule longer for more processes, as it must for a step to keep its rate."""
    resume = draft.resume
    choice, command = resume.loader.choice, resume.target.command
    if resume.loader.progress and resume.loader.behavior.schedules_each_process:
        return True
    if choice.is_custom or choice.script.is_generic:
        draft.note("your script is taken to multiply its schedule's length by the number of processes, as most do")
        return True
    if command:
        return command.script not in stock.FIXED_SCHEDULE
    scripts = (choice.script, *(() if resume.target.layout else (*choice.alike, *choice.rivals)))
    is_fixed = choice.script.file in stock.FIXED_SCHEDULE
    if other := next((f for own in scripts for f in own.files if (f in stock.FIXED_SCHEDULE) != is_fixed), None):
        doubt = f"{choice.script.file} and {other} count their schedules differently"
        if any(own.get("_last_lr") != own.get("base_lrs") for own in resume.checkpoint.schedulers.values()):
            raise RefusedError(f"{doubt}, and either may have saved this", "add -- and your training command")
        draft.note(f"{doubt}; this is for the first, or for a constant rate (else add -- COMMAND)")
    return not is_fixed


def move(draft: Draft, file: str, position: int) -> None:
    state = draft.value(file)
    if "patience" in state:  # It waits for a plateau, and counts evaluations.
        return
    if position != state.get("last_epoch"):
        if "lr_lambdas" not in state:
            message = (
                f"{file} is no LambdaLR: its rate depends on its past, or on lengths of its own, and can't be moved"
            )
            raise RefusedError(message, "make a new scheduler in your script, after the load", file)
        draft.update(file, {"last_epoch": position, "_step_count": position + 1})
    draft.show("scheduler's position", state.get("last_epoch"), position, file)
