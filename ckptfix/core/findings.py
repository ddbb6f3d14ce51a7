"""What a check found, the fix for it as plain data, and the verdict that the findings add up to."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from ckptfix.core.edits import Edit
from ckptfix.core.sources import Fact


class Safety(Enum):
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
    code: str
    severity: Severity
    message: str
    file: str | None = None
    fix: Fix | None = None
    found: str | None = None
    wanted: str | None = None
    needs: str | None = None  # What the user must supply or change, where no file can.
    is_silent: bool = False  # The script would go on without an error, but wrongly.
    command: str | None = None  # One to paste, for a user who meant the run to change.
    premise: Fact | None = None  # It is a defect only if this fact about the target is as the loader states it.
    is_guess: bool = False  # Its premise is not known, so the checkpoint may well be sound.

    @property
    def is_error(self) -> bool:
        return self.severity is Severity.ERROR

    @property
    def is_condition(self) -> bool:
        """The files are sound in this respect, and resume once the need is met."""
        return self.severity is Severity.WARNING and self.needs is not None


class Verdict(Enum):
    RESUMES = "resumes"
    RESUMES_IF = "resumes-if"
    REPAIRABLE = "repairable"
    NEEDS_DECISION = "needs-decision"
    LOST = "lost"

    @property
    def resumes(self) -> bool:
        return self in (Verdict.RESUMES, Verdict.RESUMES_IF)


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    return max(map(_outlook, findings), key=list(Verdict).index, default=Verdict.RESUMES)


def _outlook(finding: Finding) -> Verdict:
    if not finding.is_error:
        return Verdict.RESUMES_IF if finding.is_condition else Verdict.RESUMES
    if finding.fix:
        return Verdict.NEEDS_DECISION if finding.fix.safety is Safety.LOSSY else Verdict.REPAIRABLE
    return Verdict.NEEDS_DECISION if finding.needs else Verdict.LOST
