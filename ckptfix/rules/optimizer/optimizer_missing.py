"""There is no optimizer file, or one with no history for another optimizer than the command's.

Scripts of spring 2023 saved only the weights. The fix is a warm start: the weights go on and the moments begin at zero.
The new optimizer's settings replace the script's, so they are never made up. They come from the running process, the
training command, a checkpoint beside this one or the tracker's logs. Only a folder that looks like a stock script's
gets that script's defaults, and the report says so.
"""

from collections.abc import Iterator

from ckptfix.core.behavior import Reaction
from ckptfix.core.checkpoint import OptimizerKind
from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.rules.files import state_skipped
from ckptfix.rules.optimizer import state_fixes
from ckptfix.targets.scripts import before_load

CODE = "optimizer-missing"
# An optimizer with no history is only its settings, and 8-bit AdamW goes on from AdamW's.
_TAKEN_BY = {OptimizerKind.ADAMW: (OptimizerKind.ADAMW, OptimizerKind.ADAMW_8BIT)}


def check(resume: Resume) -> Iterator[Finding]:
    behavior = resume.loader.behavior
    for wanted in resume.loader.optimizers:
        saved = resume.checkpoint.optimizers.get(wanted.file)
        is_silent = behavior.optimizer.if_missing is Reaction.SILENT and saved is None
        if wanted.file in resume.loader.starts_afresh:
            if finding := state_skipped.of_file(resume, wanted.file, CODE):
                yield finding
            continue
        if wanted.file not in resume.checkpoint.listing:
            message = f"there is no {wanted.file}"
            if is_silent:
                message += f", so {behavior.name} would start its schedule again"
        elif saved and not saved.state and wanted.kind not in _TAKEN_BY.get(saved.kind, (saved.kind,)):
            message = f"{wanted.file} is an unused {saved.kind.value}, and the command uses {wanted.kind.value}"
        else:
            continue
        fix = state_fixes.warm_start(resume, wanted, Safety.REBUILT)
        needs = "resume under `ckptfix run`, or give your training command after --, with its --learning_rate"
        if not wanted.groups or before_load.may_add_groups(resume.target.command):
            needs = f"resume under `ckptfix run`, which sees the script's optimizer, or put {wanted.file} back"
        yield Finding(
            CODE, Severity.ERROR, message, wanted.file, fix, needs=None if fix else needs, is_silent=is_silent
        )
