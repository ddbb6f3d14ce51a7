"""A file per defect. Its docstring is the explanation, `CODE` is its stable name, and `check` finds it.

Rules neither write nor print: a fix is plain data. Modules without a `CODE` hold what several of them share.
"""

import importlib
import pkgutil
from functools import cache

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.rules import laws
from ckptfix.rules.rule import Rule


@cache
def all_rules() -> tuple[Rule, ...]:
    homes = [__name__, *(f"ckptfix.trainers.{name}.rules" for name in ("diffusers", "sharded", "transformers"))]
    names = [
        info.name
        for home in homes
        for info in pkgutil.walk_packages(importlib.import_module(home).__path__, f"{home}.")
    ]
    modules = [importlib.import_module(name) for name in sorted(names, key=lambda name: name.rpartition(".")[2])]
    return tuple(Rule(m.CODE, m.__doc__ or "", getattr(m, "check", None)) for m in modules if hasattr(m, "CODE"))


def check_all(resume: Resume) -> tuple[Finding, ...]:
    """Return every rule's findings as the laws allow them, the gravest first."""
    findings = [laws.applied(resume, finding) for rule in all_rules() if rule.check for finding in rule.check(resume)]
    return tuple(sorted(findings, key=lambda f: (list(Severity).index(f.severity), not f.is_condition)))
