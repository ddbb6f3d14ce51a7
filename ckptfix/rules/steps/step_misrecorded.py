"""`trainer_state.json` or `train_state.json` has another step than the run had reached.

The trainer works out from it which epoch and batch come next, and when to stop. kohya counts from its last resume, so
each state of a resumed run has too low a step. The step is corrected where two of the optimizer, the scheduler and the
folder's name agree on another. Steps that fp16 skipped are allowed for.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.rules.steps import step_fixes
from ckptfix.saves import step_counts

CODE = "step-misrecorded"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, wanted, step = resume.checkpoint, resume.loader.progress, resume.checkpoint.step
    if wanted is None or wanted.file not in checkpoint.settings:
        return
    recorded = step_counts.count_in(checkpoint.settings[wanted.file], wanted.key)
    if recorded is None or recorded != step:
        said = f"has no valid `{wanted.key}`" if recorded is None else f"says step {recorded}"
        message = f"{wanted.file} {said}"
        if step is not None:
            message += f", and the run had reached {step}"
        fix = None if step is None else Fix(Safety.EXACT, f"set it to {step}", step_fixes.recording(resume, step))
        needs = None if fix else f"set `{wanted.key}` to the step that it was saved at"
        yield Finding(CODE, Severity.ERROR, message, wanted.file, fix, needs=needs, is_silent=recorded is not None)
