"""`--step`: make the optimizer, the scheduler and the EMA all say that the run has reached this step."""

import math
from typing import Any

import numpy as np

from ckptfix.commands.set_command import schedule
from ckptfix.commands.set_command.draft import Draft, RefusedError
from ckptfix.core.checkpoint import OptimizerKind, State
from ckptfix.core.dtypes import FLOAT32
from ckptfix.core.edits import PutFile, PutJson
from ckptfix.core.findings import Severity
from ckptfix.core.target import WantedProgress
from ckptfix.core.tensor import InMemory, Tensor
from ckptfix.formats import derived, values
from ckptfix.rules.command import settings_changed
from ckptfix.rules.steps import counters, step_fixes
from ckptfix.saves import step_counts
from ckptfix.saves.step_counts import steps_of
from ckptfix.trainers.transformers import trainer_state

# Maps each of Adam's moments to the index of its beta.
_MOMENTS = {"exp_avg": 0, "exp_avg_sq": 1, "max_exp_avg_sq": 1}


def apply(draft: Draft, step: int, processes: int | None) -> None:
    """Add to the draft the edits that put the checkpoint at `step`."""
    checkpoint = draft.resume.checkpoint
    if len(checkpoint.optimizers) > 1:
        message = "it has several optimizers, which may take turns, so their counts needn't agree"
        raise RefusedError(message, "set the step in your script")
    if draft.resume.loader.progress:
        _set_recorded_step(draft, step, draft.resume.loader.progress)
    elif checkpoint.is_one_file:
        _set_counters(draft, step)
    elif checkpoint.step is not None or draft.resume.loader.counts_steps:
        draft.show("step", checkpoint.step, step)
    taken = step
    for file, saved in checkpoint.optimizers.items():
        if (counted := steps_of(saved)) is None:
            continue
        if step == checkpoint.step and 0 < step - counted <= counters.most_skipped(checkpoint):
            draft.note(f"the optimizer is {step - counted} behind, as it is when fp16 has skipped steps, and stays so")
            taken = counted
        _set_optimizer_step(draft, file, counted, taken)
    _move_schedulers(draft, taken, processes)
    _set_ema_step(draft, step)
    _warn_if_past_end(draft, step)


def _warn_if_past_end(draft: Draft, step: int) -> None:
    command, saved = draft.resume.target.command, draft.resume.checkpoint.settings.get(trainer_state.STATE, {})
    flag = next((name for name in ("max_steps", "max_train_steps") if command and name in command.flags), None)
    last_step = command.number(flag, 0) if command and flag else step_counts.count_in(saved, "max_steps")
    if last_step and 0 < last_step <= step:
        message = f"the run ends at step {last_step:.0f}, so to train on from {step}, raise --{flag or 'max_steps'}"
        draft.note(message, Severity.WARNING)


def _set_recorded_step(draft: Draft, step: int, wanted: WantedProgress) -> None:
    old = step_counts.count_in(draft.resume.checkpoint.settings.get(wanted.file, {}), wanted.key)
    draft.show("step", old, step, wanted.file)
    if old != step:
        if not (edits := step_fixes.recording(draft.resume, step)):
            raise RefusedError(f"there is no {wanted.file} to put the step in", step_fixes.NEEDS_BATCH, wanted.file)
        draft.edits |= {edit.file: edit for edit in edits}


def _set_counters(draft: Draft, step: int) -> None:
    """Set the step in a checkpoint that is one file. Only the script knows how many steps make an epoch."""
    checkpoint, parts = draft.resume.checkpoint, draft.resume.loader.step_parts
    if not parts:
        raise RefusedError("it records no step under a name that ckptfix knows", "set the step in your script")
    draft.show("step", checkpoint.step, step, draft.resume.loader.gate)
    draft.edits |= {part: PutFile(part, step) for part in parts if draft.value(part) != step}
    if step != checkpoint.step:
        draft.note("the epoch, and the place in it, stay as they were saved")


def _set_optimizer_step(draft: Draft, file: str, old: int, new: int) -> None:
    """Change the optimizer's step count from `old` to `new`.

    Adam divides its moments by 1 - beta^step. A higher count with moments from early in training would cause wild
    updates, so the moments are rescaled when the count rises.
    """
    kind, value = draft.resume.checkpoint.optimizers[file].kind, draft.value(file)
    is_adam = kind is OptimizerKind.ADAMW
    if new > old and kind not in settings_changed.RAISABLE:
        draft.note(f"the count of {kind.value} stays at {old}: it sets the size of the steps, and can't be raised")
        new = old
    draft.show("optimizer's steps", old, new, file)
    if new == old:
        return
    groups = {slot: group for group in value["param_groups"] for slot in group["params"]}
    states = {
        slot: _shifted_state(state, new - old, groups[slot] if is_adam else {})
        for slot, state in value["state"].items()
    }
    draft.update(file, {"state": states})
    betas = _betas(value["param_groups"][0]) if is_adam else None
    if betas and new > old and _moment_factor(betas[1], old, new) != 1:
        draft.note("Adam's moments are rescaled for the new count, so that their bias-corrected values stay the same")
    elif betas and abs((gain := _bias_correction(betas, new + 1) / _bias_correction(betas, old + 1)) - 1) > 0.05:
        draft.note(f"Adam keeps its moments; with the new bias correction, its next step is {gain:.2g} x as large")


def _betas(group: State) -> tuple[float, float] | None:
    betas = [number for number in map(values.number, group.get("betas", ())) if number is not None and 0 <= number < 1]
    return (betas[0], betas[1]) if len(betas) == 2 else None


def _moment_factor(beta: float, old: float, new: float) -> float:
    """Return the factor that keeps a moment's bias-corrected value the same when the count goes from `old` to `new`."""
    return float((1 - beta**new) / (1 - beta**old)) if old > 0 else 1.0


def _bias_correction(betas: tuple[float, float], step: int) -> float:
    """Return the factor by which Adam's bias correction multiplies the update at this step."""
    return math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)


def _shifted_state(state: State, shift: int, group: State) -> State:
    """Return one parameter's state with its step count moved by `shift`, and Adam's moments rescaled if it rises.

    A parameter that had fewer gradients than the others stays that far behind.
    """
    old = values.number(state.get("step"))
    if old is None or not 0 <= old < 2**53:
        return state
    new = max(int(old) + shift, 0)
    entries = {"step": _in_same_form(state["step"], new)}
    if shift > 0 and (betas := _betas(group)):
        factors = {key: _moment_factor(betas[index], old, new) for key, index in _MOMENTS.items() if key in state}
        entries |= {key: derived.scaled(state[key], factor) for key, factor in factors.items() if factor != 1}
    return {**state, **entries}


def _in_same_form(saved: Any, number: int) -> Any:
    """Return `number` as the same kind of value as `saved`. A tensor of fewer than 32 bits becomes fp32."""
    if not isinstance(saved, Tensor):
        return type(saved)(number)
    dtype = saved.dtype if saved.dtype.size >= 4 else FLOAT32
    return Tensor.dense(dtype, saved.shape, InMemory(np.array(number, dtype.numpy).tobytes()))


def _move_schedulers(draft: Draft, steps: int, processes: int | None) -> None:
    """Move each scheduler to the position that it has after this many optimizer steps."""
    resume, files = draft.resume, draft.schedulers()
    if not files:
        return
    pace, old_processes = schedule.advances_per_step(resume), schedule.processes(resume)
    if resume.checkpoint.is_one_file and pace is None:
        draft.note("the scheduler has not advanced at each step, so it stays where it is")
        return
    if not (resume.loader.behavior.schedules_each_process or resume.checkpoint.is_one_file):
        pace = 1
    elif schedule.steps_each_time(resume):
        stated_processes = resume.target.command and resume.target.command.launch.processes
        pace = processes or old_processes or stated_processes or 1
        if not processes:
            draft.show("processes", old_processes, pace)
        if not (processes or old_processes or stated_processes):
            draft.note("nothing tells the number of processes, so it is taken to be 1 (else give --num-processes)")
    elif pace is None and steps:
        message = "the scheduler's position is no multiple of the step, so it is not known how far a step moves it"
        raise RefusedError(message, "set the scheduler's position in your script", files[0])
    elif processes and pace == old_processes:
        pace = processes
    positions = [draft.value(file).get("last_epoch") for file in files]
    for file in files:
        schedule.move(draft, file, steps * (pace or 1))
    lambdas = [position for file, position in zip(files, positions, strict=True) if "lr_lambdas" in draft.value(file)]
    if any(position != steps * (pace or 1) for position in lambdas):
        draft.note("only the script knows the schedule's shape, so the first step keeps the saved rate")


def _set_ema_step(draft: Draft, step: int) -> None:
    """Raise the EMA's step count to `step`, but never lower it.

    The count only sets the decay. A lower one would let the next weights wipe out the average.
    """
    average, wanted = draft.resume.checkpoint.average, draft.resume.loader.average
    old = average.settings.get("optimization_step") if average else None
    if average is None or not old:
        return
    draft.show("EMA's steps", old, max(old, step), average.file)
    if step < old:
        draft.note("the EMA keeps its count, since a lower one would make it forget its average")
    elif step > old and average.file in draft.resume.checkpoint.custom_objects:
        draft.update(average.file, {"optimization_step": step})
    elif step > old:
        if not (wanted and wanted.settings and wanted.file == average.file):
            raise RefusedError(f"{average.file} is not in today's form", "run `ckptfix repair` first", average.file)
        draft.edits[average.file] = PutJson(average.file, {**wanted.settings, "optimization_step": step})
