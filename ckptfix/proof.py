"""What loading a checkpoint for real and taking a step showed. Free of torch, so that it can be reported without it."""

from dataclasses import dataclass, field

from ckptfix.findings import Finding, Severity
from ckptfix.target import Precision


class UnverifiableError(Exception):
    """Something about this machine stops the proof. It says nothing about the checkpoint."""


@dataclass
class Proof:
    device: str | None = None
    load_precision: Precision | None = None
    step_precision: Precision | None = None
    proved: list[str] = field(default_factory=list)
    not_proved: list[str] = field(default_factory=list)
    failures: list[Finding] = field(default_factory=list)
    obstacle: str | None = None

    def fail(self, code: str, message: str, found: str | None = None) -> None:
        self.failures.append(Finding(code, Severity.ERROR, message, found=found))
