"""A rule: the stable code of a defect, its explanation, and the function that finds it."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType

from ckptfix.core.findings import Finding
from ckptfix.core.target import Resume


@dataclass(frozen=True)
class Rule:
    """One kind of defect, with its code, its explanation and its check."""

    code: str
    explanation: str
    check: Callable[[Resume], Iterable[Finding]] | None  # It is None if a command reports the finding itself.

    @classmethod
    def of(cls, module: ModuleType) -> "Rule":
        """Return the rule of a module that has a `CODE`. Its docstring is the explanation."""
        return cls(module.CODE, module.__doc__ or "", getattr(module, "check", None))


def in_package(name: str) -> tuple[Rule, ...]:
    """Return the rules of a package and its subpackages. Modules without a `CODE` hold what several rules share."""
    found = pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}.")
    modules = (importlib.import_module(module.name) for module in found)
    return tuple(Rule.of(module) for module in modules if hasattr(module, "CODE"))
