"""Counts and lists in plain English."""

from collections.abc import Iterable


def count(number: int, noun: str) -> str:
    """Return a number with its noun in the singular or plural, such as "2 files"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[object], limit: int = 3, conjunction: str = "and") -> str:
    """Return the distinct items as "a, b and c". Items past `limit` are counted, as in "a, b, c and 2 more"."""
    words = list(dict.fromkeys(map(str, items)))
    if len(words) > limit:
        words = [*words[:limit], f"{len(words) - limit:,} more"]
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)


def size(nbytes: float) -> str:
    """Return a number of bytes as text in kB, MB or GB."""
    for unit in ("kB", "MB", "GB"):
        nbytes /= 1000
        if nbytes < 1000 or unit == "GB":
            break
    return f"{nbytes:,.1f} {unit}"
