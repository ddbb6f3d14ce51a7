"""Guard every `Accelerator` that is made in a Python process of `ckptfix run`'s command."""

import importlib
import os
import sys
from functools import partial
from types import ModuleType, TracebackType

from ckptfix.core.errors import ResumeError
from ckptfix.live.guard import latest
from ckptfix.live.launch.imports import after_import


def arm(*, lossy: bool) -> None:
    """Patch each library as it is imported, and start to resolve the script's `latest`."""

    def guarding(patch_name: str, module: ModuleType) -> None:
        getattr(importlib.import_module("ckptfix.live.guard.patches"), patch_name)(module, lossy=lossy)

    actions = {"accelerate": "guard_all", "torch": "watch", "transformers.trainer": "guard_trainers"}
    actions["safetensors.torch"] = "watch_safetensors"
    after_import({module: partial(guarding, patch_name) for module, patch_name in actions.items()})
    original_hook = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not isinstance(error, ResumeError):  # A stop has been printed already.
            original_hook(kind, error, traceback)

    sys.excepthook = excepthook
    try:
        latest.intercept(lossy=lossy)
    except ResumeError:  # Python would only report an error of its start-up, and go on.
        os._exit(1)
