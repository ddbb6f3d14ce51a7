"""ckptfix doesn't understand this part of the checkpoint or of the command, so it is carried along as it is.

That is no sign of damage. `ckptfix verify PATH -- COMMAND` and `ckptfix run` see what the script really loads.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume

CODE = "unchecked"


def check(resume: Resume) -> Iterator[Finding]:
    return map(finding, resume.loader.unchecked)


def finding(message: str, file: str | None = None) -> Finding:
    """Return a note that says what ckptfix could not check."""
    return Finding(CODE, Severity.INFO, message, file)
