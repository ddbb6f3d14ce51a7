"""Ask the target's own Python about a model class that is newer than ckptfix's catalog."""

import json
import os
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

from ckptfix.core.target import Target
from ckptfix.models import catalog
from ckptfix.models.architectures import Architecture, children_of
from ckptfix.models.catalog import ModelClass
from ckptfix.targets import base_model, build_empty

_TIMEOUT_SECONDS = 120


def transformer_class(target: Target) -> ModelClass | None:
    """Return the class that the target names for its transformer, or None if neither ckptfix nor diffusers has it."""
    name = target.transformer or ""
    if name in catalog.classes() or not name.isidentifier() or target.setup:  # A live process shows its own order.
        return catalog.classes().get(name)
    config = base_model.transformer_config(target.base.location) if target.base else {}
    request = "diffusers", name, config if config.get("_class_name") == name else {}
    return _built(target.libraries.python or sys.executable, name, json.dumps([request]))


@lru_cache(maxsize=2)
def _built(python: str, name: str, requests: str) -> ModelClass | None:
    """Build the class in a child process, so that this one never imports torch."""
    program = Path(build_empty.__file__).read_text(encoding="utf-8")
    try:
        done = subprocess.run(
            [python, "-c", program],
            input=requests,
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
            check=True,
        )
        (model,) = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None
    return ModelClass(name, Architecture(children_of(model["parameters"]))) if model else None
