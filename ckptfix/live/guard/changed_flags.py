"""Find the flags by which a script that saves by itself would go on otherwise than the run that it has loaded."""

import sys
from pathlib import Path

from ckptfix import targets
from ckptfix.commands.inspect import inspect
from ckptfix.core.errors import CkptfixError
from ckptfix.rules.command import logs_differ


def since(file: Path) -> list[str]:
    """Return what `inspect` says of this process's flags, beside those that this file or the run's logs hold."""
    try:
        target = targets.resolve(targets.TargetOptions(command=[sys.executable, *sys.argv]))
        findings = inspect(file, target, quick=True).findings
    except (CkptfixError, OSError):  # ckptfix can't judge this kind of save, or the script has moved it.
        return []
    changes = (finding for finding in findings if finding.code == logs_differ.CODE and finding.is_condition)
    return [f"{finding.message}. To go on with the same run, {finding.needs}" for finding in changes]
