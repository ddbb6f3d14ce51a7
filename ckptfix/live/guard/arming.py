"""Inside each Python process of `ckptfix run`'s command: guard every `Accelerator` that it makes."""

import importlib
import os
import sys
from functools import partial
from types import ModuleType, TracebackType

from ckptfix.core.errors import ResumeError
from ckptfix.live.guard import latest
from ckptfix.live.launch.imports import after_import


def arm(*, lossy: bool) -> None:
    def guarding(what: str, module: ModuleType) -> None:
        getattr(importlib.import_module("ckptfix.live.guard.patches"), what)(module, lossy=lossy)

    actions = {"accelerate": "guard_all", "torch": "watch", "transformers.trainer": "guard_trainers"}
    after_import({module: partial(guarding, what) for module, what in actions.items()})
    report = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not isinstance(error, ResumeError):  # That has been said.
            report(kind, error, traceback)

    sys.excepthook = excepthook
    try:
        latest.intercept(lossy=lossy)
    except ResumeError:  # Python would only report an error of its start-up, and go on.
        os._exit(1)
