"""Replace a library's function, also where a module has already imported it by name."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any


def replace_everywhere(replacements: Mapping[Callable[..., Any], Callable[..., Any]]) -> None:
    """Replace each old function with its new one in the globals of every imported module."""
    by_id = {id(old): new for old, new in replacements.items()}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # This doesn't wake a lazy module.
            for name, value in list(names.items()):
                if id(value) in by_id:
                    names[name] = by_id[id(value)]
