"""A rule: the stable code of a defect, its explanation, and the function that finds it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ckptfix.core.findings import Finding
from ckptfix.core.target import Resume


@dataclass(frozen=True)
class Rule:
    code: str
    explanation: str
    check: Callable[[Resume], Iterable[Finding]] | None  # None for what is about the store, not the checkpoint.
