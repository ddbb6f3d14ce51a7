"""The training command has `--push_to_hub`, which uploads the whole output folder, with ckptfix's backups in it.

Run `ckptfix clean` on the checkpoint once you no longer need `undo`.
"""

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Target

CODE = "backups-uploaded"


def given_backups(target: Target) -> tuple[Finding, ...]:
    """Return a warning if the command has `--push_to_hub`. The caller has checked that there are backups."""
    message = "--push_to_hub would upload the backups in .ckptfix/ too; `ckptfix clean` deletes them"
    return (
        (Finding(CODE, Severity.WARNING, message),) if target.command and "push_to_hub" in target.command.flags else ()
    )
