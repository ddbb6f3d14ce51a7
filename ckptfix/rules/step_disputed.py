"""The optimizer or the scheduler is not at the step that the trainer has recorded, and they don't agree on another.

One of the files is from another checkpoint. Put the right one back if you have it. A scheduler that alone is off can be
set to the step, which is lossy.
"""

from collections.abc import Iterator

from ckptfix.edits import PutFile
from ckptfix.findings import Finding, Fix, Safety, Severity
from ckptfix.layouts import progress
from ckptfix.rules import settings_changed
from ckptfix.target import Precision, Resume

CODE = "step-disputed"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, loader, step = resume.checkpoint, resume.loader, resume.checkpoint.step
    if not (loader.progress and loader.optimizers) or step is None:
        return
    wanted, file = loader.optimizers[0], loader.optimizers[0].scheduler_file
    taken, position = progress.optimizer_steps(checkpoint), progress.scheduler_steps(checkpoint)
    fewest = step - progress.most_skipped(step, is_fp16=loader.precision is Precision.FP16 or bool(checkpoint.scalers))
    if taken is not None and taken > step:
        message = f"it is at step {step}, but the optimizer has taken {taken}"
        needs = f"put back the files of one save; or if {taken} is right, run `ckptfix set` with --step {taken}"
        offer = settings_changed.command(resume, "--step", taken)
        yield Finding(CODE, Severity.ERROR, message, wanted.file, needs=needs, is_silent=True, command=offer)
        return
    if file is None or position is None or position == taken:
        return  # Where both are behind alike, they were started again together, which `counters-differ` tells.
    if position < fewest or (position > step and not loader.schedules_each_process):
        due = taken if taken is not None and taken >= fewest else step
        edit = PutFile(file, {**checkpoint.schedulers[file], "last_epoch": due, "_step_count": due + 1})
        fix = Fix(Safety.LOSSY, f"set the scheduler to {due}", (edit,))
        message = f"it is at step {step}, but the scheduler is at {position}"
        yield Finding(CODE, Severity.ERROR, message, file, fix, is_silent=True)
