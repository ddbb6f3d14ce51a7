"""The description of a change to a folder, as plain data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

# A review gets the path of each file of a result before the result takes effect, and raises to reject it.
Review = Callable[[Mapping[str, Path]], None]


@dataclass(frozen=True)
class NewFile:
    """A file that is yet to be written."""

    write: Callable[[IO[bytes]], None]
    size: int  # This is an estimate, for the check of free space.
    like: str  # The new file takes its mode from the file with this name.


@dataclass(frozen=True)
class Changes:
    """The files to write to a folder and to remove from it, by their relative names."""

    writes: Mapping[str, NewFile]
    removals: frozenset[str]
    gate: str  # The loader can't do without this file, so it is kept out of the folder while other files move.
    reasons: tuple[str, ...]  # These are stored in the journal.
    modified_at: int | None = None  # The new files get this modification time, in nanoseconds, in place of now.

    def __bool__(self) -> bool:
        return bool(self.writes or self.removals)
