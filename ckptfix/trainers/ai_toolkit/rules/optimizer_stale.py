"""ai-toolkit's one `optimizer.pt` belongs to another save than the one that it would go on from.

It is overwritten just after each save's weights. So a kill between the two leaves it a save behind, and deleting the
newest weights leaves it ahead. The files' times tell whose it is, or else its count of steps does. If it is behind,
the fix goes back to its own save; to keep the later weights with a new optimizer, delete `optimizer.pt` and repair. If
it is ahead, the fix is a warm start.
"""

import math
from collections.abc import Iterator

from ckptfix.core.edits import DropWeights, Edit, RemoveFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.rules import unchecked
from ckptfix.rules.files import state_skipped
from ckptfix.rules.optimizer import moments_not_finite
from ckptfix.saves import step_counts, waivers
from ckptfix.trainers.ai_toolkit.checkpoint import JobCheckpoint
from ckptfix.trainers.ai_toolkit.saves import OPTIMIZER, Save

CODE = "optimizer-stale"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    if not isinstance(checkpoint, JobCheckpoint) or OPTIMIZER not in checkpoint.optimizers or not checkpoint.weights:
        return
    save, taken = checkpoint.save, step_counts.optimizer_steps(checkpoint)
    owner = checkpoint.job.owner or _owner_by_count(checkpoint, taken)
    is_ahead = owner.updates > save.updates if owner else _surplus(checkpoint, save, taken) > _drift(checkpoint, save)
    if is_ahead and not any(moments_not_finite.check(resume)):
        whose = f"is that of {owner.files[-1]}" if owner else f"has taken {taken} steps"
        fix = state_skipped.going_without(resume, OPTIMIZER, Safety.LOSSY)
        message = f"{OPTIMIZER} {whose}, which is later than {save.files[-1]}"
        yield Finding(CODE, Severity.ERROR, message, OPTIMIZER, fix, is_silent=True)
    elif owner and owner.updates < save.updates:
        later = [file for other in checkpoint.job.saves if other.updates > owner.updates for file in other.files]
        edits: tuple[Edit, ...] = (DropWeights(frozenset(checkpoint.weights)), *map(RemoveFile, later))
        fix = Fix(Safety.LOSSY, f"set the later saves aside, and go on from {owner.files[-1]}", edits)
        message = f"{OPTIMIZER} is that of {owner.files[-1]}, which is earlier than {save.files[-1]}"
        yield Finding(CODE, Severity.ERROR, message, OPTIMIZER, fix, is_silent=True)
    elif not checkpoint.job.owner and _surplus(checkpoint, save, taken) > 0:
        message = f"{OPTIMIZER} has taken {taken} steps, which fits {save.files[-1]} only if the job has been resumed"
        yield unchecked.finding(message, OPTIMIZER)


def _owner_by_count(checkpoint: JobCheckpoint, taken: int | None) -> Save | None:
    """Return the save that has had as many steps as the optimizer.

    Of those that fit, a later one that can't be used comes first, and then the one to go on from.
    """
    unfit = [save for save in checkpoint.job.saves if save.files[0] in checkpoint.later]
    saves = (*unfit, checkpoint.save, *reversed(checkpoint.job.saves))
    return next((save for save in saves if 0 <= _surplus(checkpoint, save, taken) <= _drift(checkpoint, save)), None)


def _surplus(checkpoint: JobCheckpoint, save: Save, taken: int | None) -> float:
    """Return how many more steps the optimizer has taken than this save's would have, or NaN if that is not known."""
    if taken is None or checkpoint.config.counts_otherwise:
        return math.nan
    started_at = waivers.step_of(checkpoint.settings, OPTIMIZER) or 0
    has_started_again = save.step is not None and save.step > started_at
    return taken - (save.updates - (started_at if has_started_again else 0))


def _drift(checkpoint: JobCheckpoint, save: Save) -> int:
    """Return how far a save's own optimizer may be ahead. Each resume repeats a step, and needs a save before it."""
    numbered = [other.step for other in checkpoint.job.saves if other.step and not other.is_final]
    interval = min(filter(None, (checkpoint.config.save_every, math.gcd(*numbered))), default=0)
    return (save.step or 0) // (interval or 10)
