"""Read and move the position of the schedulers. accelerate advances them once for each process in each step."""

import math

from ckptfix.commands.set_command.draft import Draft, RefusedError
from ckptfix.core.checkpoint import State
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
        if "lr_lambdas" not in state and not _move_rates(draft, file, position):
            message = (
                f"{file} can't be moved: unlike a LambdaLR's, its rate depends on its past, or on lengths of its own"
            )
            raise RefusedError(message, "make a new scheduler in your script, after the load", file)
        draft.update(file, {"last_epoch": position, "_step_count": position + 1})
    draft.show("scheduler's position", state.get("last_epoch"), position, file)


def _move_rates(draft: Draft, file: str, position: int) -> bool:
    """Give the scheduler and its optimizer the rates of this position, and return whether those are known.

    They are known for torch's cosine, step and exponential schedules, if the formula gives the rates that were saved.
    """
    state = draft.value(file)
    owners = [wanted.file for wanted in draft.resume.loader.optimizers if wanted.scheduler_file == file]
    if len(owners) != 1 or owners[0] not in draft.resume.checkpoint.optimizers:
        return False
    groups = draft.value(owners[0])["param_groups"]
    saved, rates = _rates_at(state, state.get("last_epoch")), _rates_at(state, position)
    if len(saved) != len(groups) or not all(
        isinstance(group.get("lr"), float) and math.isclose(group["lr"], rate, rel_tol=1e-6, abs_tol=1e-15)
        for group, rate in zip(groups, saved, strict=True)
    ):
        return False
    draft.update(file, {"_last_lr": rates})
    draft.update(owners[0], {"param_groups": [group | {"lr": rate} for group, rate in zip(groups, rates, strict=True)]})
    draft.show("rate of the next step", saved[0], rates[0], owners[0])
    return True


def _rates_at(state: State, position: object) -> list[float]:
    """Return each group's learning rate at this position, or none if the schedule has no known formula."""
    match state, position:
        case {"base_lrs": list(rates), "T_max": int(length), "eta_min": float(low) | int(low)}, int(step) if length:
            return [low + (rate - low) * (1 + math.cos(math.pi * step / length)) / 2 for rate in rates]
        case {"base_lrs": list(rates), "gamma": float(gamma)}, int(step) if "milestones" not in state and gamma <= 1:
            return [rate * gamma ** (step // state.get("step_size", 1)) for rate in rates]
    return []
