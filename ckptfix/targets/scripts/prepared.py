"""Count the models, optimizers and schedulers that a script is certain to give to accelerate before it loads."""

import ast
import re
from typing import NamedTuple

from ckptfix.core.target import Command
from ckptfix.targets.scripts import before_load, flag_values
from ckptfix.targets.scripts.flag_values import Flags
from ckptfix.targets.scripts.script_edits import name_of

# accelerate passes over what is not of torch's base classes, so only these well-known makers count.
OPTIMIZER = r"(Paged|Sparse|[NR])?Adam(W|ax)?(8bit)?|A?SGD|RMSprop|Rprop|Ada(grad|delta|factor)|LBFGS|Muon|Prodigy"
_SCHEDULER = (
    r"(Lambda|Multiplicative|Step|MultiStep|Constant|Linear|Exponential|Polynomial|CosineAnnealing|Sequential|Cyclic"
    r"|OneCycle)LR|CosineAnnealingWarmRestarts|ChainedScheduler|get_scheduler|get_\w+_schedule(_with_warmup)?"
)
# These compute each learning rate from the one before, so they never raise a rate of 0.
COMPOUNDING = (
    r"(Multiplicative|Step|MultiStep|Constant|Linear|Exponential|Polynomial|CosineAnnealing)LR|ReduceLROnPlateau"
)
_LIBRARIES = ("torch", "transformers", "diffusers", "bitsandbytes", "prodigyopt")


class Prepared(NamedTuple):
    """A script prepares at least so many of each, and `load_state` wants a file for every one."""

    optimizers: int = 0
    schedulers: int = 0
    plateaus: int = 0  # accelerate saves a `ReduceLROnPlateau` only from torch 2.2 on.
    models: int = 0  # This is 0 if a hook may load them from other files.


def of(command: Command | None) -> Prepared:
    """Return what the script prepares on every way to `load_state`, with these flags."""
    flags = flag_values.of(command)
    may_forget = any(name_of(node) in ("free_memory", "_optimizers", "_schedulers") for node in flags.nodes)
    owners = {ast.unparse(call.func).rpartition(".")[0] for call in flags.calls("load_state")}
    if may_forget or len(owners) != 1 or len(flags.calls("Accelerator")) > 1:
        return Prepared()
    owner, executed = owners.pop(), before_load.executed(flags, {})
    if any(ast.unparse(call.func) == f"{owner}.clear" for call in flags.calls("clear")):
        return Prepared()
    calls = (call for call in flags.calls("prepare(_optimizer|_scheduler)?") if call in executed)
    given = {
        ast.unparse(item) for call in calls if ast.unparse(call.func).startswith(f"{owner}.") for item in call.args
    }
    makers = [found for variable in given if (found := _makers(variable, flags))]
    return Prepared(
        optimizers=sum(all(re.fullmatch(OPTIMIZER, name) for name in names) for names in makers),
        schedulers=sum(all(re.fullmatch(_SCHEDULER, name) for name in names) for names in makers),
        plateaus=sum(set(names) == {"ReduceLROnPlateau"} for names in makers),
        models=0 if flags.calls("register_(load|save)_state_pre_hook") else len(given & _optimized(flags)),
    )


def has_only_compounding_schedulers(command: Command | None) -> bool:
    """Return whether the script builds schedulers, and all of them compute each rate from the one before."""
    flags = flag_values.of(command)
    built = flags.calls(rf"{_SCHEDULER}|ReduceLROnPlateau|\w*(LRScheduler|Warmup|_sched)\w*")
    return bool(built) and built == flags.calls(COMPOUNDING)


def compounds_rate(command: Command | None) -> bool:
    """Return whether the script computes each learning rate from the one before, by hand or with its schedulers."""
    changes = (node.target for node in flag_values.of(command).nodes if isinstance(node, ast.AugAssign))
    return any(ast.unparse(target).endswith("['lr']") for target in changes) or has_only_compounding_schedulers(command)


def may_be_scheduler(variable: str, command: Command | None) -> bool:
    """Return whether the script gives this variable a value that mentions a well-known scheduler, or a like name."""
    assignments = (node for node in flag_values.of(command).nodes if isinstance(node, ast.Assign))
    values = (node.value for node in assignments if variable in map(ast.unparse, node.targets))
    names = (name_of(part) or "" for value in values for part in ast.walk(value))
    return any(re.fullmatch(f"{_SCHEDULER}|ReduceLROnPlateau|.*[sS]cheduler", name) for name in names)


def is_stepped(variable: str, command: Command | None) -> bool:
    """Return whether the script calls this variable's `step`, as it does that of an optimizer or a scheduler."""
    return any(ast.unparse(call.func) == f"{variable}.step" for call in flag_values.of(command).calls("step"))


def _optimized(flags: Flags) -> set[str]:
    """Return the variables whose `parameters()` go to one of the well-known optimizers. Those are models."""
    inside = (node for call in flags.calls(OPTIMIZER) for node in ast.walk(call) if isinstance(node, ast.Attribute))
    return {ast.unparse(node.value) for node in inside if node.attr in ("parameters", "named_parameters")}


def _makers(variable: str, flags: Flags) -> list[str]:
    """Return the libraries' classes and functions that give a variable its values, or none if it may have others."""
    values: dict[ast.AST, ast.expr] = {}
    for node in (node for node in flags.nodes if isinstance(node, ast.Assign)):
        for target in node.targets:
            values |= dict.fromkeys(target.elts if isinstance(target, ast.Tuple) else [target], node.value)
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                values |= dict(zip(target.elts, node.value.elts, strict=False))
    if any(isinstance(node, ast.arg) and node.arg == variable and _may_be_passed(node, flags) for node in flags.nodes):
        return []
    stores = (n for n in flags.nodes if isinstance(getattr(n, "ctx", None), ast.Store) and ast.unparse(n) == variable)
    names = []
    for value in map(values.get, stores):
        if not isinstance(value, ast.Call):
            return []
        if not (name := name_of(value.func) or "").startswith("prepare"):
            if not _is_from_library(ast.unparse(value.func).partition(".")[0], flags):
                return []
            names.append(name)
    return names


def _may_be_passed(parameter: ast.arg, flags: Flags) -> bool:
    """Return whether this is a parameter of a function that calls `prepare`."""
    functions = ({*ast.walk(node)} for node in flags.nodes if isinstance(node, ast.FunctionDef))
    return any(parameter in parts and not parts.isdisjoint(flags.calls(r"prepare\w*")) for parts in functions)


def _is_from_library(name: str, flags: Flags) -> bool:
    """Return whether a name can only have come from an import of one of the well-known libraries."""
    modules: dict[str, set[str]] = {name: set(), "*": set()}
    for node in flags.nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                module = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else alias.name
                bound = alias.asname or alias.name.partition(".")[0]
                modules.get(bound, set()).add(module.partition(".")[0])
        elif isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return False
    origins = modules[name] or ({name} if name in _LIBRARIES else modules["*"])
    return bool(origins) and origins.issubset(_LIBRARIES)


def may_hold_scheduler(command: Command | None) -> bool:
    """Return whether the script advances a scheduler under a condition that its optimizer's step is not under."""
    branches = (node for node in flag_values.of(command).nodes if isinstance(node, ast.If))
    codes = (
        "\n".join(map(ast.unparse, branch.body))
        for branch in branches
        if "sync_gradients" not in ast.unparse(branch.test)
    )
    return any(
        re.search(r"(?i)sch\w*\.step\(", code) and not re.search(r"(?i)opt\w*(\.step\(|\))", code) for code in codes
    )
