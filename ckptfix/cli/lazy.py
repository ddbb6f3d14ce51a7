"""Commands that are imported when they are asked for, so that adding one doesn't slow the start of the others."""

from collections import UserDict
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


class Commands(UserDict[str, Any]):
    """A click group's commands by name. A string value names a module of `cli/` and the command to import from it."""

    def __init__(self, locations: Mapping[str, str], prepare: Callable[[Any], Any]) -> None:
        super().__init__(locations)
        self._prepare = prepare

    def __getitem__(self, name: str) -> Any:
        if isinstance(location := self.data[name], str):
            module, command = location.split(".")
            self.data[name] = self._prepare(getattr(import_module(f"{__package__}.{module}"), command))
        return self.data[name]
