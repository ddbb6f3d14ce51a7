"""The job's config names another kind of optimizer than `optimizer.pt` holds.

ai-toolkit loads the saved settings in place of the new optimizer's, and its first step then stops with a `KeyError`.
Name the old one again. To change it on purpose, move `optimizer.pt` away and repair.
"""

from collections.abc import Iterator

from ckptfix.core.checkpoint import OptimizerKind
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.trainers.ai_toolkit.checkpoint import JobCheckpoint
from ckptfix.trainers.ai_toolkit.saves import OPTIMIZER

CODE = "optimizer-changed"
_NAMES = {
    OptimizerKind.ADAMW: "adamw",
    OptimizerKind.ADAMW_8BIT: "adamw8bit",
    OptimizerKind.ADAFACTOR: "adafactor",
    OptimizerKind.PRODIGY: "prodigy",
}


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, saved = resume.checkpoint, resume.checkpoint.optimizers.get(OPTIMIZER)
    if not (isinstance(checkpoint, JobCheckpoint) and saved and saved.state and saved.kind in _NAMES):
        return
    stated, name = checkpoint.config.optimizer, _NAMES[saved.kind]
    if stated != name and stated in _NAMES.values():
        message = f"the config has the optimizer {stated}, and {OPTIMIZER} is {saved.kind.value}'s"
        needs = f"set `optimizer: {name}` in the config; or move {OPTIMIZER} away and repair, for a warm start"
        yield Finding(CODE, Severity.WARNING, message, OPTIMIZER, needs=needs)
