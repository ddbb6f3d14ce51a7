"""Commands that are imported when they are asked for, so that adding one doesn't slow the start of the others."""

from collections import UserDict
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


class Commands(UserDict[str, Any]):
    """For a click group. A value that is text names a module of `cli/` and a command in it."""

    def __init__(self, homes: Mapping[str, str], prepared: Callable[[Any], Any]) -> None:
        super().__init__(homes)
        self._prepared = prepared

    def __getitem__(self, name: str) -> Any:
        if isinstance(where := self.data[name], str):
            module, command = where.split(".")
            self.data[name] = self._prepared(getattr(import_module(f"{__package__}.{module}"), command))
        return self.data[name]
