"""What loading a checkpoint for real and taking a step showed. Free of torch, so that it can be reported without it."""

from collections.abc import Set
from dataclasses import dataclass, field
from enum import Enum

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Precision

OVERFLOW = "fp16-overflow"
LOAD_FAILURES = frozenset({"load-failed", "weights-not-restored", "weights-left-initial"})
ORDER, UNCHECKED = "the optimizer's order", "the unchecked files"  # Subjects of guesses that several modules make.


class UnverifiableError(Exception):
    """Something about this machine stops the proof. It says nothing about the checkpoint."""


class OutOfRoomError(UnverifiableError):
    """The run, as it would be built here, doesn't fit in memory."""


class Strength(Enum):
    STAND_IN = "stand-in"
    MODEL = "model"
    SCRIPT = "script"


@dataclass(frozen=True)
class Guess:
    """A part of the run that verify could not build or know, so that the proof doesn't cover it."""

    subject: str  # A few words, for the report's first line.
    explains: frozenset[str] = frozenset()  # The failures that a wrong guess would cause in a healthy checkpoint.
    is_listed: bool = True  # If not, it matters only when one of those failures occurs.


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
    is_asking: bool = False  # The obstacle is a guess, which the training command would settle.
    is_out_of_memory: bool = False  # The obstacle is that.
    has_lost_ranks: bool = False  # The obstacle is only that another process no longer answers.
    guesses: list[Guess] = field(default_factory=list)

    @property
    def guessed(self) -> list[str]:
        """The parts of the run that the proof doesn't cover."""
        return list(dict.fromkeys(guess.subject for guess in self.guesses if guess.is_listed))

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_error]

    @property
    def holds(self) -> bool:
        return not (self.failures or self.obstacle)

    @property
    def overflow(self) -> Finding | None:
        return next((finding for finding in self.failures if finding.code == OVERFLOW), None)

    def guess(self, subject: str, text: str, explains: Set[str] = frozenset()) -> None:
        """List `text` as not proved, and name `subject` in the first line."""
        self.guesses.append(Guess(subject, frozenset(explains)))
        if text not in self.not_proved:
            self.not_proved.append(text)

    def may_explain(self, subject: str, codes: Set[str]) -> None:
        """Note a guess that a pass confirms, and that a failure with one of these codes may only refute."""
        self.guesses.append(Guess(subject, frozenset(codes), is_listed=False))

    def fail(self, code: str, message: str, found: str | None = None, needs: str | None = None) -> None:
        self.findings.append(Finding(code, Severity.ERROR, message, found=found, needs=needs))
