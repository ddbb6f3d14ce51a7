"""What a pickle holds when none of its code is run: each import and call is a record that can be written back."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Global:
    """A class or function that the pickle names."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False)
class Call:
    """The object that calling `function` would have made, and what the pickle then put into it."""

    function: Any
    args: tuple[Any, ...]
    is_new: bool = False  # The object would have been made by `function.__new__`.
    state: Any = None
    elements: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)


class StateDict(dict[Any, Any]):
    """A `collections.OrderedDict`. torch keeps module versions in an attribute of it."""

    state: Any = None


ORDERED_DICT = Global("collections", "OrderedDict")
