"""`--step`: the optimizer, the scheduler and the EMA all say that the run has come this far."""

import math
from typing import Any

import numpy as np

from ckptfix.commands.set_command import schedule
from ckptfix.commands.set_command.draft import Draft, RefusedError
from ckptfix.core.checkpoint import OptimizerKind, State
from ckptfix.core.dtypes import FLOAT32
from ckptfix.core.edits import PutJson
from ckptfix.core.findings import Severity
from ckptfix.core.target import WantedProgress
from ckptfix.core.tensor import Held, Tensor
from ckptfix.formats import derived, values
from ckptfix.rules.command import settings_changed
from ckptfix.rules.steps import counters, step_fixes
from ckptfix.saves import step_counts
from ckptfix.saves.step_counts import steps_of
from ckptfix.trainers.transformers import trainer_state

_MOMENTS = {"exp_avg": 0, "exp_avg_sq": 1, "max_exp_avg_sq": 1}  # Each with the index of its beta.


def apply(draft: Draft, step: int, processes: int | None) -> None:
    checkpoint = draft.resume.checkpoint
    if len(checkpoint.optimizers) > 1:
        message = "it has several optimizers, which may take turns, so their counts needn't agree"
        raise RefusedError(message, "set the step in your script")
    if draft.resume.loader.progress:
        _progress(draft, step, draft.resume.loader.progress)
    elif checkpoint.step is not None or draft.resume.loader.counts_steps:
        draft.show("step", checkpoint.step, step)
    taken = step
    for file, saved in checkpoint.optimizers.items():
        if (counted := steps_of(saved)) is None:
            continue
        if step == checkpoint.step and 0 < step - counted <= counters.most_skipped(checkpoint):
            draft.note(f"the optimizer is {step - counted} behind, as it is when fp16 has skipped steps, and stays so")
            taken = counted
        _optimizer(draft, file, counted, taken)
    _schedulers(draft, taken, processes)
    _average(draft, step)
    _end(draft, step)


def _end(draft: Draft, step: int) -> None:
    command, saved = draft.resume.target.command, draft.resume.checkpoint.settings.get(trainer_state.STATE, {})
    flag = next((own for own in ("max_steps", "max_train_steps") if command and own in command.flags), None)
    last = command.number(flag, 0) if command and flag else step_counts.count_in(saved, "max_steps")
    if last and 0 < last <= step:
        message = f"the run ends at step {last:.0f}, so to train on from {step}, raise --{flag or 'max_steps'}"
        draft.note(message, Severity.WARNING)


def _progress(draft: Draft, step: int, wanted: WantedProgress) -> None:
    old = step_counts.count_in(draft.resume.checkpoint.settings.get(wanted.file, {}), wanted.key)
    draft.show("step", old, step, wanted.file)
    if old != step:
        if not (edits := step_fixes.recording(draft.resume, step)):
            raise RefusedError(f"there is no {wanted.file} to put the step in", step_fixes.NEEDS_BATCH, wanted.file)
        draft.edits |= {edit.file: edit for edit in edits}


def _optimizer(draft: Draft, file: str, old: int, new: int) -> None:
    """Adam divides its moments by 1 - beta^step. A higher count beside young moments would make wild steps."""
    kind, value = draft.resume.checkpoint.optimizers[file].kind, draft.value(file)
    is_adam = kind is OptimizerKind.ADAMW
    if new > old and kind not in settings_changed.RAISABLE:
        draft.note(f"the count of {kind.value} stays at {old}: it sets the size of the steps, and can't be raised")
        new = old
    draft.show("optimizer's steps", old, new, file)
    if new == old:
        return
    groups = {slot: group for group in value["param_groups"] for slot in group["params"]}
    states = {slot: _shifted(own, new - old, groups[slot] if is_adam else {}) for slot, own in value["state"].items()}
    draft.update(file, {"state": states})
    betas = _betas(value["param_groups"][0]) if is_adam else None
    if betas and new > old and _growth(betas[1], old, new) != 1:
        draft.note("Adam's moments are rescaled for the new count, so that their bias-corrected values stay the same")
    elif betas and abs((gain := _correction(betas, new + 1) / _correction(betas, old + 1)) - 1) > 0.05:
        draft.note(f"Adam keeps its moments; with the new bias correction, its next step is {gain:.2g} x as large")


def _betas(group: State) -> tuple[float, float] | None:
    betas = [number for number in map(values.number, group.get("betas", ())) if number is not None and 0 <= number < 1]
    return (betas[0], betas[1]) if len(betas) == 2 else None


def _growth(beta: float, old: float, new: float) -> float:
    return float((1 - beta**new) / (1 - beta**old)) if old > 0 else 1.0


def _correction(betas: tuple[float, float], step: int) -> float:
    return math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)


def _shifted(state: State, shift: int, group: State) -> State:
    """A parameter that had fewer gradients than the others stays that far behind."""
    old = values.number(state.get("step"))
    if old is None or not 0 <= old < 2**53:
        return state
    new = max(int(old) + shift, 0)
    entries = {"step": _like(state["step"], new)}
    if shift > 0 and (betas := _betas(group)):
        factors = {key: _growth(betas[index], old, new) for key, index in _MOMENTS.items() if key in state}
        entries |= {key: derived.scaled(state[key], factor) for key, factor in factors.items() if factor != 1}
    return {**state, **entries}


def _like(saved: Any, number: int) -> Any:
    if not isinstance(saved, Tensor):
        return type(saved)(number)
    dtype = saved.dtype if saved.dtype.size >= 4 else FLOAT32
    return Tensor.dense(dtype, saved.shape, Held(np.array(number, dtype.numpy).tobytes()))


def _schedulers(draft: Draft, steps: int, processes: int | None) -> None:
    resume, files = draft.resume, draft.schedulers()
    if not files:
        return
    pace, old = schedule.pace(resume), schedule.processes(resume)
    if not resume.loader.behavior.schedules_each_process:
        pace = 1
    elif schedule.steps_each_time(resume):
        stated = resume.target.command and resume.target.command.launch.processes
        pace = processes or old or stated or 1
        if not processes:
            draft.show("processes", old, pace)
        if not (processes or old or stated):
            draft.note("nothing tells the number of processes, so it is taken to be 1 (else give --num-processes)")
    elif pace is None and steps:
        message = "the scheduler's position is no multiple of the step, so it is not known how far a step moves it"
        raise RefusedError(message, "set the scheduler's position in your script", files[0])
    elif processes and pace == old:
        pace = processes
    positions = [draft.value(file).get("last_epoch") for file in files]
    for file in files:
        schedule.move(draft, file, steps * (pace or 1))
    if any(position != steps * (pace or 1) for position in positions):
        draft.note("only the script knows the schedule's shape, so the first step keeps the saved rate")


def _average(draft: Draft, step: int) -> None:
    """Its count only sets the decay. A lower one would let the next weights wipe out the average."""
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
