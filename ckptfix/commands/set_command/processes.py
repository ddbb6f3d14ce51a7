"""`--num-processes`: keep the point of the schedule, give each rank an RNG state, and advise on the batch size."""

import math
import re

from ckptfix.commands.set_command import random_states, schedule
from ckptfix.commands.set_command.draft import Draft, RefusedError
from ckptfix.core.edits import PutFile, RemoveFile
from ckptfix.core.findings import Severity
from ckptfix.core.target import Command
from ckptfix.core.wording import count
from ckptfix.saves import step_counts
from ckptfix.trainers.transformers import trainer_state

_ACCUMULATION = "gradient_accumulation_steps"


def apply(draft: Draft, number: int, *, moves_schedule: bool) -> None:
    """Add to the draft the edits for resuming on `number` processes.

    `moves_schedule` is False if `--step` is given too, since that moves the schedule.
    """
    if draft.resume.checkpoint.is_one_file:
        raise RefusedError("it doesn't record its number of processes", "give the new number to the launcher")
    old = schedule.processes(draft.resume)
    draft.show("processes", old, number)
    if moves_schedule and draft.resume.loader.behavior.schedules_each_process:
        _rescale_schedule(draft, old, number)
    _set_random_states(draft, number)
    if old and old != number:
        _advise_on_accumulation(draft, old, number, draft.resume.target.command)


def _rescale_schedule(draft: Draft, old: int | None, number: int) -> None:
    """Move the schedulers to the same point of the schedule for `number` processes, or note why they stay."""
    resume = draft.resume
    files = [file for file in draft.schedulers() if draft.value(file).get("last_epoch") != 0]
    if not files or old == number:
        return
    pace = schedule.advances_per_step(resume)
    if old is None or (pace is None and schedule.steps_each_time(resume) and not resume.checkpoint.processes):
        message = "the scheduler's position is no multiple of the step, so it doesn't tell the old number of processes"
        raise RefusedError(message, "give --step too", files[0])
    if pace != old and not (pace is None and schedule.steps_each_time(resume)):
        draft.note("the scheduler did not advance once for each process, so it stays where it is")
    elif not schedule.grows_with_processes(draft):
        message = (
            "this script's schedule has the same length for any number of processes, so the scheduler stays where it "
            f"is; it will move {number / old:.3g} x as far in each step"
        )
        draft.note(message, Severity.WARNING)
    else:
        for file in files:
            schedule.move(draft, file, draft.value(file).get("last_epoch", 0) * number // old)


def _set_random_states(draft: Draft, number: int) -> None:
    """Give each of `number` ranks an RNG state file, deriving new ones from rank 0's, and remove the others."""
    checkpoint = draft.resume.checkpoint
    saved = {int(re.sub(r"\D", "", file) or 0): file for file in checkpoint.random_states}
    if 0 not in saved:
        draft.note("there is no random state to derive others from, so each process starts from the script's seed")
        return
    first, form = draft.value(saved[0]), draft.resume.loader.behavior.random_states
    files = [form.file.format(rank=rank) for rank in range(number)]
    if form.lone_file:
        first = random_states.for_trainer(first, is_distributed=number > 1)
        files = files if number > 1 else [form.lone_file]
    for rank, file in enumerate(files):
        if file not in checkpoint.random_states:
            draft.edits[file] = PutFile(file, random_states.for_rank(first, rank) if rank else first)
    draft.edits |= {file: RemoveFile(file) for file in checkpoint.random_states if file not in files}
    draft.show("random states", len(saved), number)


def _advise_on_accumulation(draft: Draft, old: int, number: int, command: Command | None) -> None:
    """Note which gradient accumulation keeps the effective batch size on `number` processes instead of `old`."""
    goal = "to keep the effective batch size"
    arguments = draft.resume.checkpoint.settings.get(trainer_state.ARGUMENTS, {})
    recorded = step_counts.count_in(arguments, _ACCUMULATION)
    # The recorded accumulation goes with the recorded world size, since both are from before any `set`.
    old = (recorded and step_counts.count_in(arguments, "world_size")) or old
    old_accumulation = recorded or (command and max(int(command.number(_ACCUMULATION, 1)), 1))
    if not old_accumulation:
        up, down = old // math.gcd(old, number), number // math.gcd(old, number)
        verb = "multiply" if down == 1 else "divide" if up == 1 else "scale"
        factor = up if down == 1 else down if up == 1 else f"{up}/{down}"
        draft.note(f"{goal}, {verb} --{_ACCUMULATION}, or else the batch size, by {factor}")
        return
    new_accumulation, remainder = divmod(old_accumulation * old, number)
    if not remainder:
        caveat = "" if recorded else f", if the run had {old_accumulation}"
        draft.note(f"{goal}, resume with --{_ACCUMULATION} {new_accumulation}{caveat}")
        return
    flag = "train_batch_size" if command and "train_batch_size" in command.flags else None
    batch = max(int(command.number(flag, 1)), 1) if command and flag else 1
    samples_per_rank, remainder = divmod(batch * old_accumulation * old, number)
    if flag and not remainder:
        new_batch = math.gcd(samples_per_rank, batch)
        draft.note(f"{goal}, resume with --{flag} {new_batch} --{_ACCUMULATION} {samples_per_rank // new_batch}")
    else:
        new_accumulation = max(round(old_accumulation * old / number), 1)
        ratio = new_accumulation * number / (old_accumulation * old)
        message = (
            f"no accumulation keeps the effective batch size on {count(number, 'rank')}: the nearest, "
            f"--{_ACCUMULATION} {new_accumulation}, makes it {ratio:.3g} x as large"
        )
        draft.note(message, Severity.WARNING)
