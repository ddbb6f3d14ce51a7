"""Inside each process of the command: confine it at once, and watch each library from when it is imported."""

import importlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ckptfix.live.launch import sandbox
from ckptfix.live.launch.imports import after_import

ORDERS, ARMED = "orders.json", "armed"


def orders(work: Path) -> Any:
    """Return the settings that verify wrote into the work folder for the command's processes."""
    return json.loads((work / ORDERS).read_text(encoding="utf-8"))


def arm(work: Path) -> None:
    """Confine this process's writes, patch each library once it is imported, and mark the work folder as armed."""
    settings = orders(work)
    os.environ.update(settings["variables"])  # A launcher may have put its own choice of devices there.
    confinement = sandbox.Confinement([Path(folder) for folder in settings["protected"]], work / "shadow")
    confinement.enforce()

    def watching(hook_name: str) -> Callable[[ModuleType], None]:
        def watch(module: ModuleType) -> None:
            watcher = importlib.import_module(f"ckptfix.live.verify.{settings['watcher']}")
            if hasattr(watcher, hook_name):  # Not every watcher needs every library.
                getattr(watcher, hook_name)(module, work)

        return watch

    def on_torch(module: ModuleType) -> None:
        confinement.redirect(module, "save", 1, "f")
        watching("of_torch")(module)

    def on_safetensors(module: ModuleType) -> None:
        confinement.redirect(module, "save_file", 1, "filename")
        watching("of_safetensors")(module)

    actions = {
        "torch": on_torch,
        "accelerate": watching("of_accelerate"),
        "transformers.trainer": watching("of_trainer"),
        "safetensors.torch": on_safetensors,
        "huggingface_hub.hf_api": sandbox.forbid_pushing,
        "torch.utils.tensorboard.writer": lambda module: sandbox.divert_events(module, work / "events"),
    }
    after_import(actions)
    (work / ARMED).touch()
