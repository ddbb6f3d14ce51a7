"""Inside each process of the command: confine it at once, and watch each library from when it is imported."""

import importlib
import json
import sys
from collections.abc import Callable, Sequence
from importlib import machinery, util
from pathlib import Path
from types import ModuleType
from typing import Any

from ckptfix.script import sandbox

ORDERS, ARMED = "orders.json", "armed"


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


def arm(work: Path) -> None:
    orders = json.loads((work / ORDERS).read_text(encoding="utf-8"))
    confinement = sandbox.Confinement([Path(folder) for folder in orders["protected"]], work / "shadow")
    confinement.enforce()

    def watching(what: str) -> Callable[[ModuleType], None]:
        return lambda module: getattr(importlib.import_module("ckptfix.live.interception"), what)(module, work)

    def on_torch(module: ModuleType) -> None:
        confinement.redirect(module, "save", 1, "f")
        watching("of_torch")(module)

    actions = {
        "torch": on_torch,
        "accelerate": watching("of_accelerate"),
        "safetensors.torch": lambda module: confinement.redirect(module, "save_file", 1, "filename"),
        "huggingface_hub.hf_api": sandbox.forbid_pushing,
        "torch.utils.tensorboard.writer": lambda module: sandbox.divert_events(module, work / "events"),
    }
    sys.meta_path.insert(0, _AfterImport(actions))
    (work / ARMED).touch()
