"""The result of `ckptfix verify`. `live.verify` does the work, since that takes real processes."""

from dataclasses import dataclass
from enum import Enum

from ckptfix.commands.inspect import Inspection
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.proof import Proof


class Outcome(Enum):
    PROVED = "proved"
    FAILED = "failed"
    UNVERIFIED = "unverified"


@dataclass(frozen=True)
class Verification:
    inspection: Inspection
    proof: Proof

    @property
    def findings(self) -> tuple[Finding, ...]:
        every = (*self.proof.findings, *self.inspection.findings)
        return tuple(sorted(every, key=lambda finding: list(Severity).index(finding.severity)))

    @property
    def outcome(self) -> Outcome:
        if self.proof.failures or any(_is_decisive(finding, self.inspection) for finding in self.inspection.findings):
            return Outcome.FAILED
        return Outcome.UNVERIFIED if self.proof.obstacle else Outcome.PROVED


def _is_decisive(finding: Finding, inspection: Inspection) -> bool:
    """Return whether this finding of inspect's fails the checkpoint, with no evidence from a real load."""
    if finding.is_guess:
        return False
    # One step can't show that the alpha or the schedule is not the run's, so a command's conditions count as they are.
    return finding.is_error or (finding.is_condition and inspection.target.command is not None)
