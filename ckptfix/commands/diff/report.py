"""Build the differences that `diff` reports. Each is one finding for any number of things that differ in one way."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ckptfix.commands.diff.trees import Gap
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.wording import count


@dataclass(frozen=True)
class Difference:
    finding: Finding
    gaps: tuple[Gap, ...]  # The largest comes first.


def in_numbers(code: str, message: str, gaps: Iterable[Gap | None], noun: str = "") -> Iterator[Difference]:
    """Yield a difference in the numbers, which is an error, or nothing if there are no gaps.

    `{}` in the message becomes the count of the gaps, followed by `noun`.
    """
    return _difference(Severity.ERROR, code, message, gaps, noun)


def in_form(code: str, message: str, gaps: Iterable[Gap | None], noun: str = "") -> Iterator[Difference]:
    """Yield a difference in form only, which is not an error. The arguments are those of `in_numbers`."""
    return _difference(Severity.INFO, code, message, gaps, noun)


def only_in(name: object, is_first: bool) -> Gap:
    """Return the gap for something that only one side has."""
    return Gap(str(name), f"only in {'A' if is_first else 'B'}")


def _difference(
    severity: Severity, code: str, message: str, gaps: Iterable[Gap | None], noun: str
) -> Iterator[Difference]:
    if found := tuple(sorted(filter(None, gaps), key=lambda gap: -gap.size)):
        yield Difference(Finding(code, severity, message.replace("{}", count(len(found), noun), 1)), found)
