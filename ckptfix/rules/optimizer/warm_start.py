"""The optimizer holds no history, because it was rebuilt or never took a step.

Training goes on from the saved weights, and the moments begin at zero. The run will not be the one that it would have
been without the stop.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import count
from ckptfix.rules import unchecked
from ckptfix.rules.optimizer import state_fixes
from ckptfix.saves import siblings
from ckptfix.targets import choice
from ckptfix.targets.scripts import optimizer_groups

CODE = "warm-start"


def check(resume: Resume) -> Iterator[Finding]:
    for saved, wanted in state_fixes.fitting_optimizers(resume):
        if not saved.state and saved.groups[0].settings.get("momentum") != 0:  # Plain SGD never has any.
            message = "the optimizer has no history, so this is a warm start"
            if len(resume.checkpoint.optimizers) > 1:
                message = f"{wanted.file} has no history: it was rebuilt, or its first step is yet to come"
            yield Finding(CODE, Severity.INFO, message, wanted.file)
            if _has_unknown_groups(resume) and siblings.was_rewritten(resume.checkpoint, wanted.file):
                groups = count(len(saved.groups), "parameter group")
                message = f"{wanted.file} was rebuilt with {groups}; `verify` checks that the script makes as many"
                yield unchecked.finding(message, wanted.file)


def _has_unknown_groups(resume: Resume) -> bool:
    return choice.is_for_plain_load_state(resume) and optimizer_groups.count(resume.target.command) is None
