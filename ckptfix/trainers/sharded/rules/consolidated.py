"""`consolidate` wrote a plain checkpoint from the shards. The warnings under this code say where it had to choose.

The numbers are the shards' own. Each optimizer state is at the position that its parameter has in the model.
"""

from collections.abc import Iterable

from ckptfix.core.edits import Edit
from ckptfix.core.findings import Finding, Fix, Safety, Severity

CODE = "consolidated"


def joining(what: str, edits: Iterable[Edit], *, is_lossy: bool) -> Finding:
    """Return the finding whose fix writes the plain checkpoint."""
    fix = Fix(Safety.LOSSY, "leave out what is damaged", tuple(edits)) if is_lossy else None
    return Finding(CODE, Severity.INFO, what, fix=fix or Fix(Safety.EXACT, "join the shards", tuple(edits)))


def caveat(message: str) -> Finding:
    return Finding(CODE, Severity.WARNING, message)


def remark(message: str) -> Finding:
    return Finding(CODE, Severity.INFO, message)
