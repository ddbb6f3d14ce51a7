"""Build installed model classes on torch's `meta` device, and list their tensors.

This is a program of its own, for a Python that may not have ckptfix. Its input is a JSON list of requests, each a
library, a class and a config. It prints a JSON list with a description of each, or null for one that can't be built.
"""

import sys

if __name__ == "__main__":  # The current folder may hold anything, and nothing may be imported from it.
    sys.path[:] = [entry for entry in sys.path if entry]

import importlib
import importlib.util
import json
from pathlib import Path
from typing import Any


def is_installed(library: str, class_name: str) -> bool:
    """Return whether the library may have this class, without the seconds that it takes to import it."""
    spec = importlib.util.find_spec(library)
    if spec is None or spec.origin is None:
        return False
    return library != "diffusers" or class_name in Path(spec.origin).read_text(encoding="utf-8")


def describe(library: str, class_name: str, config: "dict[str, Any]") -> "dict[str, Any] | None":
    """Return the shapes of a model's parameters, in their order, and the keys of its buffers."""
    if not is_installed(library, class_name):
        return None
    import torch

    try:
        kind = getattr(importlib.import_module(library), class_name)
        with torch.device("meta"):
            model = kind.from_config(config) if library == "diffusers" else kind(kind.config_class(**config))
    except Exception:  # A class may refuse a config with any exception.
        return None
    parameters = {name: list(tensor.shape) for name, tensor in model.named_parameters(remove_duplicate=False)}
    return {"parameters": parameters, "buffers": [key for key in model.state_dict() if key not in parameters]}


if __name__ == "__main__":
    print(json.dumps([describe(*request) for request in json.load(sys.stdin)]))
