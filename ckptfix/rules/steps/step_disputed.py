"""The optimizer or the scheduler is not at the step that the trainer has recorded, and they don't agree on another.

One of the files is from another checkpoint. Put the right one back if you have it. A scheduler that alone is off can be
set to the step, which is lossy. An optimizer that is behind is also what a warm start leaves, so it is disputed only if
its rate is not the scheduler's, if it is the very file of an earlier checkpoint beside this one, or if the Trainer's
log shows that the schedule went on. Otherwise it is `counters-differ`.
"""

import filecmp
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.edits import PutFile
from ckptfix.core.file_errors import DamagedFileError
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Precision, Resume, WantedOptimizer, WantedProgress
from ckptfix.formats import jsonfile, values
from ckptfix.rules.command import settings_changed
from ckptfix.rules.steps import counters
from ckptfix.saves import step_counts

CODE = "step-disputed"
_ONE_SAVE = "put back the files of one save, or resume from another checkpoint"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, loader, step = resume.checkpoint, resume.loader, resume.checkpoint.step
    if not (loader.progress and loader.optimizers) or step is None:
        return
    wanted, file = loader.optimizers[0], loader.optimizers[0].scheduler_file
    taken, position = step_counts.optimizer_steps(checkpoint), step_counts.scheduler_steps(checkpoint)
    fewest = step // loader.progress.accumulation - step_counts.most_skipped(
        step, is_fp16=loader.precision is Precision.FP16 or bool(checkpoint.scalers)
    )
    if taken is not None and taken > step and not _was_trained_before(resume, wanted, position):
        message = f"it is at step {step}, but the optimizer has taken {taken}"
        needs = f"put back the files of one save; or if {taken} is right, run `ckptfix set` with --step {taken}"
        offer = settings_changed.command(resume, "--step", taken)
        yield Finding(CODE, Severity.ERROR, message, wanted.file, needs=needs, is_silent=True, command=offer)
        return
    if taken and taken < fewest and (sign := _sign_of_mix(resume, wanted, loader.progress, taken)):
        message = f"it is at step {step}, but the optimizer has taken {taken}, and {sign}"
        yield Finding(CODE, Severity.ERROR, message, wanted.file, needs=_ONE_SAVE, is_silent=True)
        return
    recorded = step_counts.count_in(checkpoint.settings.get(loader.progress.file, {}), loader.progress.key) or 0
    if taken and step < recorded and (origin := _origin(checkpoint, wanted.file, loader.progress, taken)):
        # The optimizer and the scheduler outvoted the record. Beside other weights, it is they that are wrong.
        message = f"it says step {recorded}, but has the optimizer of {origin.name}, whose weights are others"
        yield Finding(CODE, Severity.ERROR, message, wanted.file, needs=_ONE_SAVE, is_silent=True)
        return
    if file is None or position is None or position == taken or loader.behavior.sets_scheduler:
        return  # Where both are behind alike, they were started again together, which `counters-differ` tells.
    if position < fewest or (position > step and not loader.behavior.schedules_each_process):
        expected = taken if taken is not None and taken >= fewest else step
        edit = PutFile(file, {**checkpoint.schedulers[file], "last_epoch": expected, "_step_count": expected + 1})
        fix = Fix(Safety.LOSSY, f"set the scheduler to {expected}", (edit,))
        message = f"it is at step {step}, but the scheduler is at {position}"
        yield Finding(CODE, Severity.ERROR, message, file, fix, is_silent=True)


def _sign_of_mix(resume: Resume, wanted: WantedOptimizer, progress: WantedProgress, taken: int) -> str | None:
    """Return evidence that an optimizer that is behind is from another save and not from a warm start, or None.

    One such sign is the learning rate: a scheduler puts the rates that it records into the optimizer of the same save.
    """
    checkpoint = resume.checkpoint
    if origin := _origin(checkpoint, wanted.file, progress, taken):
        return f"is the same file as {origin.name}'s"
    saved, rates = checkpoint.optimizers.get(wanted.file), counters.scheduler(checkpoint, wanted).get("_last_lr")
    if saved and isinstance(rates, list) and len(rates) == len(saved.groups):
        rate, scheduled = values.number(saved.groups[0].settings.get("lr")), values.number(rates[0])
        if rate is not None and scheduled is not None and not math.isclose(rate, scheduled, rel_tol=1e-6):
            return f"has the rate {rate:g} where the scheduler has {scheduled:g}"
    was_never_restarted = resume.loader.behavior.was_never_restarted
    if (
        was_never_restarted
        and step_counts.scheduler_steps(checkpoint) == taken
        and was_never_restarted(checkpoint, taken)
    ):
        return "the logged learning rate shows that the run never started again"
    return None


def _was_trained_before(resume: Resume, wanted: WantedOptimizer, position: int | None) -> bool:
    """Return whether an optimizer that is ahead is of this save all the same, as after a second call of `train`.

    Then it has the scheduler's rate. That proves nothing while the rate is still the one that the run began with.
    """
    saved = resume.checkpoint.optimizers.get(wanted.file)
    rates = counters.scheduler(resume.checkpoint, wanted).get("_last_lr")
    if saved is None or position != resume.checkpoint.step or not (isinstance(rates, list) and rates):
        return False
    rate, initial = (values.number(saved.groups[0].settings.get(key)) for key in ("lr", "initial_lr"))
    return bool(rate) and rate != initial and rate == values.number(rates[0])


def _origin(checkpoint: Checkpoint, file: str, progress: WantedProgress, taken: int) -> Path | None:
    """Return the checkpoint beside this one that is at the optimizer's step and has the same optimizer file, if any.

    One that has the same weights too is the same step, saved twice.
    """
    folder, weights = checkpoint.path.resolve(), sorted({weight.file for weight in checkpoint.weights})
    for other in sorted(path.parent for path in folder.parent.glob(f"*/{progress.file}")):
        with suppress(OSError, DamagedFileError):
            saved = jsonfile.read(other / progress.file)
            entries = saved.get(progress.section) if progress.section else saved
            step = step_counts.count_in(entries, progress.key) if isinstance(entries, dict) else None
            is_at_step = other.resolve() != folder and (step or 0) // progress.accumulation == taken
            is_copy = is_at_step and filecmp.cmp(other / file, folder / file, shallow=False)
            if is_copy and filecmp.cmpfiles(other, folder, weights, shallow=False)[0] != weights:
                return other
    return None
