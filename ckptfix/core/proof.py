"""The result of really loading a checkpoint and taking a training step.

This module doesn't import torch, so the result can be reported without it.
"""

from collections.abc import Set
from dataclasses import dataclass, field
from enum import Enum

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Precision

OVERFLOW = "fp16-overflow"
LOAD_FAILURES = frozenset({"load-failed", "weights-not-restored", "weights-left-initial"})
ORDER, UNCHECKED = "the optimizer's order", "the unchecked files"  # Several modules make guesses with these subjects.


class UnverifiableError(Exception):
    """Something about this machine stops the proof. It says nothing about the checkpoint."""


class OutOfRoomError(UnverifiableError):
    """The run, as it would be built here, doesn't fit in memory."""


class Strength(Enum):
    """What a proof ran with: stand-ins for the model, the real model, or the user's training script."""

    STAND_IN = "stand-in"
    MODEL = "model"
    SCRIPT = "script"


@dataclass(frozen=True)
class Guess:
    """A part of the run that verify could not build or know, so that the proof doesn't cover it."""

    subject: str  # These few words go in the report's first line.
    explains: frozenset[str] = frozenset()  # A wrong guess would cause these failures in a healthy checkpoint.
    is_listed: bool = True  # An unlisted guess matters only when one of those failures occurs.


@dataclass
class Proof:
    """What verify proved about a checkpoint, what it could not prove, and what failed."""

    strength: Strength | None = None
    device: str | None = None
    load_precision: Precision | None = None
    step_precision: Precision | None = None
    peak_memory: int | None = None  # This is the most device memory that any one process needed, in bytes.
    proved: list[str] = field(default_factory=list)
    not_proved: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    obstacle: str | None = None
    is_asking: bool = False  # The obstacle is a guess, which the training command would settle.
    is_out_of_memory: bool = False  # The obstacle is that memory ran out.
    has_lost_ranks: bool = False  # The obstacle is only that another process no longer answers.
    guesses: list[Guess] = field(default_factory=list)

    @property
    def guessed(self) -> list[str]:
        """Return the parts of the run that the proof doesn't cover."""
        return list(dict.fromkeys(guess.subject for guess in self.guesses if guess.is_listed))

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_error]

    @property
    def holds(self) -> bool:
        """Return whether nothing failed and no obstacle stopped the proof."""
        return not (self.failures or self.obstacle)

    @property
    def overflow(self) -> Finding | None:
        """Return the failure that reports an fp16 overflow, if there is one."""
        return next((finding for finding in self.failures if finding.code == OVERFLOW), None)

    def guess(self, subject: str, text: str, explains: Set[str] = frozenset()) -> None:
        """Record a guess: list `text` as not proved, and name `subject` in the report's first line."""
        self.guesses.append(Guess(subject, frozenset(explains)))
        if text not in self.not_proved:
            self.not_proved.append(text)

    def may_explain(self, subject: str, codes: Set[str]) -> None:
        """Record an unlisted guess, which is confirmed if the proof passes.

        A failure with one of these codes may mean only that the guess was wrong.
        """
        self.guesses.append(Guess(subject, frozenset(codes), is_listed=False))

    def fail(self, code: str, message: str, found: str | None = None, needs: str | None = None) -> None:
        self.findings.append(Finding(code, Severity.ERROR, message, found=found, needs=needs))
