"""There is no `trainer_state.json` or `train_state.json`, which is where the trainer reads its step.

transformers' Trainer stops with `FileNotFoundError`. kohya says nothing, and counts its epochs from the start again. A
new file gets the step that the optimizer, the scheduler and the folder's name give. The Trainer's batch size and
intervals come from the command, `training_args.bin` or a checkpoint beside it, which also tells the best checkpoint so
far. Its log of losses, this step's evaluation and the count towards early stopping can't be brought back.
"""

from collections.abc import Iterator

from ckptfix.core.behavior import Reaction
from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.rules.steps import step_fixes

CODE = "step-missing"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, wanted = resume.checkpoint, resume.loader.progress
    if wanted and checkpoint.weights and wanted.file not in checkpoint.listing:
        fix = step_fixes.new_progress(resume, Safety.REBUILT)
        needs = "run `ckptfix rebuild` with --step N" if checkpoint.step is None else step_fixes.NEEDS_BATCH
        is_silent = resume.loader.behavior.step_file.if_missing is Reaction.SILENT
        message = f"there is no {wanted.file}"
        if is_silent:
            message += ", so the epochs would be counted from the start"
        yield Finding(
            CODE, Severity.ERROR, message, wanted.file, fix, needs=None if fix else needs, is_silent=is_silent
        )
