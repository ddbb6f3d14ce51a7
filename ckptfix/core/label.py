"""A path that stands for a place on the Hub."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    _LocalPath = Path
else:
    _LocalPath = type(Path())  # Path itself can be subclassed only from Python 3.12.


class Label(_LocalPath):
    """A path that prints as an `hf://` address, for use wherever a report names a path.

    A plain `Path` would collapse the two slashes into one.
    """

    def __str__(self) -> str:
        return "hf://" + super().__str__().replace("\\", "/").partition("/")[2]
