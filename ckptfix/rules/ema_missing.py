"""The command has `--use_ema`, and no EMA was saved.

diffusers 0.11 never saved it. It starts again from the weights, with its decay warming up as at the start of a run.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Safety, Severity
from ckptfix.rules import weight_fixes
from ckptfix.target import Resume

CODE = "ema-missing"


def check(resume: Resume) -> Iterator[Finding]:
    wanted = resume.loader.average
    if wanted and resume.checkpoint.average is None:
        fix = weight_fixes.new_average(resume, Safety.REBUILT)
        needs = None if fix else "the model's config, from --base"
        message = f"there is no {wanted.component}/, which --use_ema needs"
        yield Finding(CODE, Severity.ERROR, message, wanted.file, fix, needs=needs)
