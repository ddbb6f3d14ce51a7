"""What loading a checkpoint for real and taking a step showed. Free of torch, so that it can be reported without it."""

from dataclasses import dataclass, field
from enum import Enum

from ckptfix.findings import Finding, Severity
from ckptfix.target import Precision

OVERFLOW = "fp16-overflow"


class UnverifiableError(Exception):
    """Something about this machine stops the proof. It says nothing about the checkpoint."""


class Strength(Enum):
    STAND_IN = "stand-in"
    MODEL = "model"
    SCRIPT = "script"


@dataclass
class Proof:
    strength: Strength | None = None
    device: str | None = None
    load_precision: Precision | None = None
    step_precision: Precision | None = None
    peak_memory: int | None = None  # In bytes, on the device, of the process that needed most.
    proved: list[str] = field(default_factory=list)
    not_proved: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    obstacle: str | None = None

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_error]

    @property
    def holds(self) -> bool:
        return not (self.failures or self.obstacle)

    @property
    def overflow(self) -> Finding | None:
        return next((finding for finding in self.failures if finding.code == OVERFLOW), None)

    def fail(self, code: str, message: str, found: str | None = None, needs: str | None = None) -> None:
        self.findings.append(Finding(code, Severity.ERROR, message, found=found, needs=needs))
