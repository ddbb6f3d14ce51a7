"""A difference: one finding for any number of things that differ in one way."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ckptfix.commands.diff.trees import Gap
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.wording import count


@dataclass(frozen=True)
class Difference:
    finding: Finding
    gaps: tuple[Gap, ...]  # The largest first.


def in_numbers(code: str, message: str, gaps: Iterable[Gap | None], noun: str = "") -> Iterator[Difference]:
    """Nothing if there is no gap. `{}` in the message becomes their count, of `noun`."""
    return _of(Severity.ERROR, code, message, gaps, noun)


def in_form(code: str, message: str, gaps: Iterable[Gap | None], noun: str = "") -> Iterator[Difference]:
    return _of(Severity.INFO, code, message, gaps, noun)


def only_in(name: object, is_first: bool) -> Gap:
    return Gap(str(name), f"only in {'A' if is_first else 'B'}")


def _of(severity: Severity, code: str, message: str, gaps: Iterable[Gap | None], noun: str) -> Iterator[Difference]:
    if found := tuple(sorted(filter(None, gaps), key=lambda gap: -gap.size)):
        yield Difference(Finding(code, severity, message.replace("{}", count(len(found), noun), 1)), found)
