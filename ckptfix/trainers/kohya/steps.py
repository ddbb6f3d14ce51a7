"""Work out the true step of a kohya or musubi state."""

import re

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import step_counts
from ckptfix.store import record
from ckptfix.trainers.kohya import run_files

FILE, KEY = "train_state.json", "current_step"
_MOST_PROCESSES = 64


def true_step(checkpoint: Checkpoint) -> int | None:
    """Return the checkpoint's step, as decided from all of its counters, or None if they leave it open.

    The step file and the folder's name count from the last resume, and the optimizer from the last warm start. The
    scheduler counts the whole run, but once for each process.
    """
    recorded = step_counts.count_in(checkpoint.settings.get(FILE, {}), KEY)
    taken, position = step_counts.optimizer_steps(checkpoint), step_counts.scheduler_steps(checkpoint)
    match = re.search(r"-step([0-9]{1,18})-state$", checkpoint.path.name or checkpoint.path.resolve().name)
    named = int(match[1]) if match and int(match[1]) >= (taken or 0) else None
    is_fp16 = state.SCALER in checkpoint.listing
    skipped = step_counts.most_skipped(recorded, is_fp16=is_fp16)
    if taken and position and position > taken and (recorded is None or 0 <= recorded - taken <= skipped):
        possible = _steps_by_scheduler(checkpoint, position, taken)
        if taken not in possible and recorded not in possible:  # The optimizer began at the last resume.
            return possible[0] if len(possible) == 1 else None
    if not taken and recorded and position and position > recorded:  # The optimizer is lost, or has begun again.
        possible = _steps_by_scheduler(checkpoint, position, recorded)
        if recorded not in possible:
            return possible[0] if len(possible) == 1 else None
    steps = (steps for steps in (recorded, named, taken) if steps and steps >= (taken or 0))
    scheduled = next((candidate for candidate in steps if position and position % candidate == 0), position)
    return step_counts.decide(recorded, named, taken, scheduled, is_fp16=is_fp16)


def processes(checkpoint: Checkpoint) -> int | None:
    """Return the number of processes of the saved run, if the hook's record or the LoRA file tells it."""
    recorded = record.read(checkpoint.path)
    return recorded.processes if recorded else run_files.notes(checkpoint.path).processes


def _steps_by_scheduler(checkpoint: Checkpoint, position: int, taken: int) -> list[int]:
    """Return the steps that this position of the scheduler can stand for, by the number of processes."""
    known, notes = processes(checkpoint), run_files.notes(checkpoint.path)
    # An epoch may have been repeated, and never left out.
    epoch = step_counts.count_in(checkpoint.settings.get(FILE, {}), "current_epoch") or notes.count("epoch") or 1
    fewest = max(
        taken,
        (epoch - 1) * (notes.steps_per_epoch or 0)
        + 1
        - step_counts.most_skipped(taken, is_fp16=state.SCALER in checkpoint.listing),
    )
    counts = [known] if known and position % known == 0 else range(1, _MOST_PROCESSES + 1)
    possible = [position // count for count in counts if position % count == 0 and position // count >= taken]
    return [step for step in possible if step >= fewest] or possible
