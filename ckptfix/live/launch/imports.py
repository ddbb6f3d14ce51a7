"""Act on a library as soon as a process has imported it, and not at all if it never does."""

import sys
from collections.abc import Callable, Sequence
from importlib import machinery, util
from types import ModuleType
from typing import Any


def after_import(actions: dict[str, Callable[[ModuleType], None]]) -> None:
    """Call each action with its module once that has been imported, or now if it already has been."""
    for name in actions.keys() & sys.modules.keys():  # Another sitecustomize got there first.
        actions.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(actions))


class _AfterImport:
    """A finder that finds nothing itself, and runs an action once a module has been executed."""

    def __init__(self, actions: dict[str, Callable[[ModuleType], None]]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> machinery.ModuleSpec | None:
        action = self._actions.pop(name, None)
        if action is None:
            return None
        try:
            spec = util.find_spec(name)
        finally:
            self._actions[name] = action  # Libraries look for a module without importing it.
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            self._actions.pop(name, None)
            execute(module)
            action(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
