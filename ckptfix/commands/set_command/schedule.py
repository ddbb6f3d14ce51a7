"""Read and move the position of the schedulers. accelerate advances them once for each process in each step."""

from ckptfix.commands.set_command.draft import Draft, RefusedError
from ckptfix.core.target import Resume
from ckptfix.rules.steps import counters
from ckptfix.saves.step_counts import steps_of
from ckptfix.targets import diffusers_scripts as stock


def steps_each_time(resume: Resume) -> bool:
    """Return whether the scheduler is known to advance at each step, and not at each epoch, say."""
    return resume.loader.counts_steps or resume.loader.progress is not None


def advances_per_step(resume: Resume) -> int | None:
    """Return how far the scheduler has moved in each training step, or None if that can't be told.

    The step in the folder's name and the optimizer's count are both tried, since either may be wrong.
    """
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
    """Return the number of processes of the saved run, or None if it can't be told.

    A single RNG state file is weak evidence, since the diffusers scripts save only that of the first process.
    """
    ranks = len(resume.checkpoint.random_states)
    if resume.checkpoint.processes or steps_each_time(resume):
        return resume.checkpoint.processes or advances_per_step(resume) or (ranks if ranks > 1 else None)
    return ranks if ranks > 1 else advances_per_step(resume) or ranks or None


def grows_with_processes(draft: Draft) -> bool:
    """Return whether the script makes its schedule longer for more processes.

    It must do so for each step to keep its learning rate.
    """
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
    if other := next(
        (file for script in scripts for file in script.files if (file in stock.FIXED_SCHEDULE) != is_fixed), None
    ):
        doubt = f"{choice.script.file} and {other} count their schedules differently"
        if any(state.get("_last_lr") != state.get("base_lrs") for state in resume.checkpoint.schedulers.values()):
            raise RefusedError(f"{doubt}, and either may have saved this", "add -- and your training command")
        draft.note(f"{doubt}; this is for the first, or for a constant rate (else add -- COMMAND)")
    return not is_fixed


def move(draft: Draft, file: str, position: int) -> None:
    """Move the scheduler in `file` to this position. Raise RefusedError if it is of a kind that can't be moved."""
    state = draft.value(file)
    if "patience" in state:  # This scheduler waits for a plateau, so it counts evaluations and not steps.
        return
    if position != state.get("last_epoch"):
        if "lr_lambdas" not in state:
            message = (
                f"{file} is no LambdaLR: its rate depends on its past, or on lengths of its own, and can't be moved"
            )
            raise RefusedError(message, "make a new scheduler in your script, after the load", file)
        draft.update(file, {"last_epoch": position, "_step_count": position + 1})
    draft.show("scheduler's position", state.get("last_epoch"), position, file)
