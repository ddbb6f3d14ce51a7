"""What a check found, the fix for it as plain data, and the verdict that the findings add up to."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from ckptfix.core.edits import Edit
from ckptfix.core.sources import Fact


class Safety(Enum):
    """Whether a fix keeps the saved state exactly, rebuilds an absent file, or drops or alters saved state."""

    EXACT = "exact"
    REBUILT = "rebuilt"
    LOSSY = "lossy"


@dataclass(frozen=True)
class Fix:
    safety: Safety
    description: str
    edits: tuple[Edit, ...]


class Severity(Enum):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


@dataclass(frozen=True)
class Finding:
    """One thing that a check found, with its fix if it has one."""

    code: str
    severity: Severity
    message: str
    file: str | None = None
    fix: Fix | None = None
    found: str | None = None
    wanted: str | None = None
    needs: str | None = None  # The user must supply or change this, because no file can provide it.
    is_silent: bool = False  # The script would go on without an error, but wrongly.
    command: str | None = None  # A user who meant the run to change can paste this command.
    premise: Fact | None = None  # It is a defect only if this fact about the target is as the loader states it.
    is_of_lost_file: bool = False  # The run had saved this file and the script needs it, so no flag is at fault.
    is_guess: bool = False  # Its premise is not known, so the checkpoint may well be sound.

    @property
    def is_error(self) -> bool:
        return self.severity is Severity.ERROR

    @property
    def is_condition(self) -> bool:
        """Return whether the files are sound in this respect, and resume once the user supplies what `needs` names."""
        return self.severity is Severity.WARNING and self.needs is not None


class Verdict(Enum):
    """Whether a checkpoint resumes. The members are in order from best to worst."""

    RESUMES = "resumes"
    RESUMES_IF = "resumes-if"
    REPAIRABLE = "repairable"
    NEEDS_DECISION = "needs-decision"
    LOST = "lost"

    @property
    def resumes(self) -> bool:
        return self in (Verdict.RESUMES, Verdict.RESUMES_IF)


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    """Return the worst verdict that any of the findings leads to."""
    return max(map(_verdict_for, findings), key=list(Verdict).index, default=Verdict.RESUMES)


def _verdict_for(finding: Finding) -> Verdict:
    if not finding.is_error:
        return Verdict.RESUMES_IF if finding.is_condition else Verdict.RESUMES
    if finding.fix:
        return Verdict.NEEDS_DECISION if finding.fix.safety is Safety.LOSSY else Verdict.REPAIRABLE
    return Verdict.NEEDS_DECISION if finding.needs else Verdict.LOST
