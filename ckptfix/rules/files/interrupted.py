"""A repair or an undo was stopped while it was moving files, or `--output` while it was copying.

The folder is left so that it can't load as a mix of old and new. `repair` and `undo` both put the originals back
first. An unfinished copy has no originals: delete it and copy again. One that was stopped before
or after the moving leaves the checkpoint whole, and only files that take up space, which is a warning.
"""

from ckptfix.core import wording
from ckptfix.core.findings import Finding, Fix, Safety, Severity

CODE = "interrupted"


def in_place() -> Finding:
    """Return the error for a repair or an undo that was stopped while it was moving files."""
    fix = Fix(Safety.EXACT, "put the originals back, then repair as usual", ())
    return Finding(CODE, Severity.ERROR, "a repair or undo was stopped half-way", fix=fix)


def leftovers(size: int) -> Finding:
    """Return the warning for `size` bytes of unneeded files that a stopped command left in `.ckptfix/`."""
    message = f"a repair, undo or clean was stopped, and left {wording.size(size)} that nothing needs in .ckptfix/"
    return Finding(CODE, Severity.WARNING, message, fix=Fix(Safety.EXACT, "delete that", ()))


def copy() -> Finding:
    """Return the error for a copy that `--output` never finished."""
    needs = "delete this folder and run the command with --output again"
    return Finding(CODE, Severity.ERROR, "this is a copy that was never finished", needs=needs)
