"""A file is damaged or gone, and the originals from before a repair are still in `.ckptfix/`.

Move the damaged file away, then `ckptfix undo` and repair again. Until the folder is sound, `clean` refuses.
"""

from collections.abc import Iterable

from ckptfix.core.findings import Finding, Severity
from ckptfix.rules.files import file_damaged
from ckptfix.rules.weights import weights_missing, weights_zeroed

CODE = "backups-remain"


def given_backups(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Return a warning that points to the backups if a file is damaged or weights are missing or zeroed.

    The caller has checked that the checkpoint has backups.
    """
    if not any(
        finding.is_error and finding.code in (file_damaged.CODE, weights_missing.CODE, weights_zeroed.CODE)
        for finding in findings
    ):
        return ()
    needs = "move any damaged file away, then run `ckptfix undo` and repair again"
    return (Finding(CODE, Severity.WARNING, "the originals from before a repair are still in .ckptfix/", needs=needs),)
