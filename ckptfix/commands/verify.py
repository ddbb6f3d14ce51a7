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
    """What `inspect` found in a checkpoint, with the result of really loading it."""

    inspection: Inspection
    proof: Proof

    @property
    def findings(self) -> tuple[Finding, ...]:
        combined = (*self.proof.findings, *self.inspection.findings)
        return tuple(sorted(combined, key=lambda finding: list(Severity).index(finding.severity)))

    @property
    def outcome(self) -> Outcome:
        if self.proof.failures or any(_is_decisive(finding, self.inspection) for finding in self.inspection.findings):
            return Outcome.FAILED
        return Outcome.UNVERIFIED if self.proof.obstacle else Outcome.PROVED


def _is_decisive(finding: Finding, inspection: Inspection) -> bool:
    """Return whether this finding of `inspect` fails the checkpoint even without evidence from a real load."""
    if finding.is_guess:
        return False
    # One training step can't reveal a wrong alpha or schedule, so a condition that the given command doesn't meet
    # fails the checkpoint too.
    return finding.is_error or (finding.is_condition and inspection.target.command is not None)
