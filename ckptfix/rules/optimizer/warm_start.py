"""The optimizer holds no history, because it was rebuilt or never took a step.

Training goes on from the saved weights, and the moments begin at zero. The run will not be the one that it would have
been without the stop.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.rules.optimizer import state_fixes

CODE = "warm-start"


def check(resume: Resume) -> Iterator[Finding]:
    for saved, wanted in state_fixes.fitting_optimizers(resume):
        if not saved.state and saved.groups[0].settings.get("momentum") != 0:  # Plain SGD never has any.
            message = "the optimizer has no history, so this is a warm start"
            if len(resume.checkpoint.optimizers) > 1:
                message = f"{wanted.file} has no history: it was rebuilt, or its first step is yet to come"
            yield Finding(CODE, Severity.INFO, message, wanted.file)
