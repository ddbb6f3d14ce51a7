"""What to change in a folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

# Looks at a result before it takes effect, given where each of its files lies, and raises to stop it.
Review = Callable[[Mapping[str, Path]], None]


@dataclass(frozen=True)
class NewFile:
    write: Callable[[IO[bytes]], None]
    size: int  # An estimate, for the check of free space.
    like: str  # The file whose mode it takes.


@dataclass(frozen=True)
class Changes:
    writes: Mapping[str, NewFile]
    removals: frozenset[str]
    gate: str
    reasons: tuple[str, ...]  # Kept in the journal.

    def __bool__(self) -> bool:
        return bool(self.writes or self.removals)
