"""A save into a folder that already held a checkpoint was stopped half-way, so its files are from two different steps.

Each file is sound, and the mix would load. Only the hook's record shows it. Go back to another checkpoint. To resume
from the mix anyway, delete the `record-v*` folders in its `.ckptfix`.

If the script deleted the folder before its save, the hook has kept it, and `ckptfix undo RUN` brings it back.
"""

import shlex
from collections.abc import Iterator
from pathlib import Path

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed

CODE = "save-unfinished"


def beside_whole_copy(folder: Path) -> Finding:
    """Return the error for an unfinished save that took the name of a checkpoint which the hook has set aside."""
    message = f"the save of {folder.name} was cut short, and the hook has kept the {folder.name} before it"
    return Finding(CODE, Severity.ERROR, message, needs=f"ckptfix undo {shlex.quote(str(folder.parent))}")


def of_held_back(run: Path, kept: Path) -> Finding:
    """Return the error for a run whose only whole checkpoint is one that the hook has set aside during a save."""
    message = f"a save has not ended, and the hook has kept {kept.name} from before it"
    return Finding(CODE, Severity.ERROR, message, needs=f"ckptfix undo {shlex.quote(str(run))}")


def advice_for_held_back(run: Path, kept: Path) -> str:
    """Return the same as one sentence for an exception."""
    finding = of_held_back(run, kept)
    return f"in {run}, {finding.message}. `{finding.needs}` brings it back, and `ckptfix clean` deletes it"


def check(resume: Resume) -> Iterator[Finding]:
    if newer := sorted(resume.checkpoint.overwritten):
        message = f"a later save replaced {listed(newer)}, and stopped before it had replaced the rest"
        yield Finding(CODE, Severity.ERROR, message, newer[0], is_silent=True)
