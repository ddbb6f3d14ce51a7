"""A save into a folder that already held a checkpoint was stopped half-way, so its files are from two different steps.

Each file is sound, and the mix would load. Only the hook's record shows it. Go back to another checkpoint. To resume
from the mix anyway, delete the `record-v*` folders in its `.ckptfix`.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed

CODE = "save-unfinished"


def check(resume: Resume) -> Iterator[Finding]:
    if newer := sorted(resume.checkpoint.overwritten):
        message = f"a later save replaced {listed(newer)}, and stopped before it had replaced the rest"
        yield Finding(CODE, Severity.ERROR, message, newer[0], is_silent=True)
