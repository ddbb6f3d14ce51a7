"""`--num-processes`: the same point of the schedule, a random state for each rank, and the same batch size."""

import math
import re

from ckptfix.edits import PutFile, RemoveFile
from ckptfix.findings import Severity
from ckptfix.settings import random_states, schedule
from ckptfix.settings.draft import Draft, RefusedError
from ckptfix.target import Command
from ckptfix.wording import count

_ACCUMULATION = "gradient_accumulation_steps"


def apply(draft: Draft, number: int, *, moves_schedule: bool) -> None:
    """With `--step`, that moves the schedule."""
    old = schedule.processes(draft.resume)
    draft.show("processes", old, number)
    if moves_schedule:
        _rescale(draft, old, number)
    _random_states(draft, number)
    if old and old != number:
        _accumulation(draft, old, number, draft.resume.target.command)


def _rescale(draft: Draft, old: int | None, number: int) -> None:
    resume = draft.resume
    files = [file for file in draft.schedulers() if draft.value(file).get("last_epoch") != 0]
    if not files or old == number:
        return
    pace = schedule.pace(resume)
    if old is None or (pace is None and resume.loader.counts_steps and not resume.checkpoint.processes):
        message = "the scheduler's position is no multiple of the step, so it doesn't tell the old number of processes"
        raise RefusedError(message, "give --step too", files[0])
    if pace != old and not (pace is None and resume.loader.counts_steps):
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


def _random_states(draft: Draft, number: int) -> None:
    checkpoint = draft.resume.checkpoint
    saved = {int(re.sub(r"\D", "", file) or 0): file for file in checkpoint.random_states}
    if 0 not in saved:
        draft.note("there is no random state to derive others from, so each process starts from the script's seed")
        return
    for rank in range(number):
        if rank not in saved:
            file = f"random_states_{rank}.pkl"
            draft.edits[file] = PutFile(file, random_states.for_rank(draft.value(saved[0]), rank))
    draft.edits |= {file: RemoveFile(file) for rank, file in saved.items() if rank >= number}
    draft.show("random states", len(saved), number)


def _accumulation(draft: Draft, old: int, number: int, command: Command | None) -> None:
    keep = "to keep the effective batch size"
    if command is None:
        up, down = old // math.gcd(old, number), number // math.gcd(old, number)
        how = "multiply" if down == 1 else "divide" if up == 1 else "scale"
        factor = up if down == 1 else down if up == 1 else f"{up}/{down}"
        draft.note(f"{keep}, {how} --{_ACCUMULATION}, or else the batch size, by {factor}")
        return
    steps = max(int(command.number(_ACCUMULATION, 1)), 1)
    new, rest = divmod(steps * old, number)
    if not rest:
        draft.note(f"{keep}, resume with --{_ACCUMULATION} {new}, if the run had {steps}")
        return
    flag = "train_batch_size" if "train_batch_size" in command.flags else None
    batch = max(int(command.number(flag, 1)), 1) if flag else 1
    each, rest = divmod(batch * steps * old, number)
    if flag and not rest:
        smaller = math.gcd(each, batch)
        draft.note(f"{keep}, resume with --{flag} {smaller} --{_ACCUMULATION} {each // smaller}")
    else:
        new = max(round(steps * old / number), 1)
        message = (
            f"no accumulation keeps the effective batch size on {count(number, 'rank')}: the nearest, "
            f"--{_ACCUMULATION} {new}, makes it {new * number / (steps * old):.3g} x as large"
        )
        draft.note(message, Severity.WARNING)
