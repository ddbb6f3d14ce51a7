"""Find where a lost scheduler had got to, by stepping a copy of the live one until it gives the saved rate."""

import copy
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from ckptfix.core.target import Resume
from ckptfix.targets.live_setup import Replay, Schedule, ScheduleClues
from ckptfix.targets.scripts.prepared import COMPOUNDING

# Two positions count as one if the learning rates after them are the same for at least this many steps.
_SHORTEST_LOOK_AHEAD = 1000
_MOST_CANDIDATES = 64  # If many positions fit, about this many are compared, evenly spread.
# These arguments of torch's schedulers are in their state dicts, so a load replaces what the script has just given.
_SAVED_ARGUMENTS = ("total_steps", "T_max", "T_0", "step_size", "gamma", "milestones", "total_iters", "patience")


def arguments(schedulers: Sequence[Any]) -> dict[tuple[int, str], str]:
    """Return the text of each argument that a load would replace, by the number of its scheduler and its name."""
    whole = [getattr(prepared, "scheduler", prepared) for prepared in schedulers]
    every = [*whole, *(part for scheduler in whole for part in _parts(scheduler))]
    return {
        (number, name): str(sorted(value) if isinstance(value, dict) else value)
        for number, scheduler in enumerate(every)
        for name, value in getattr(scheduler, "__dict__", {}).items()
        if name in _SAVED_ARGUMENTS
    }


def replaced(built: Mapping[tuple[int, str], str], schedulers: Sequence[Any]) -> Iterator[str]:
    """Describe each of the `arguments` that the script gave before the load, and that the file has replaced."""
    for key, loaded in arguments(schedulers).items():
        if built.get(key, loaded) != loaded:
            yield f"the load has put back {key[1]}={loaded}, in place of the script's {built[key]}"


def early_end(built: Mapping[tuple[int, str], str], schedulers: Sequence[Any]) -> str | None:
    """Describe how a `OneCycleLR` would stop the run, if the load has made it shorter than the script built it."""
    for key, loaded in arguments(schedulers).items():
        wanted = built.get(key, "")
        if key[1] == "total_steps" and loaded.isdecimal() and wanted.isdecimal() and int(loaded) < int(wanted):
            return (
                f"OneCycleLR is back at total_steps={loaded}, so it would raise there, short of the script's {wanted}"
            )
    return None


def replay(scheduler: Any, pace: int) -> Replay:
    """Return a cached function that rebuilds this scheduler's state from a checkpoint's clues.

    `pace` is how far one call of the prepared scheduler advances it: accelerate steps it once for each process.
    """
    return cache(partial(_rebuilt, scheduler, pace))


def jumps(schedulers: Sequence[Any], resume: Resume, *, calls_own_functions: bool = True) -> Iterator[str]:
    """Describe each jump from the saved learning rate to the one that the script's schedule gives at that step.

    This can happen because a `LambdaLR` doesn't save its function. A rebuilt one has no saved rate to compare.
    """
    for index, prepared in enumerate(schedulers):
        scheduler = getattr(prepared, "scheduler", prepared)
        saved = resume.checkpoint.schedulers.get(resume.loader.state_file("scheduler", index), {})
        is_comparable = saved.keys() >= {"_last_lr", "base_lrs"} and (calls_own_functions or is_from_library(scheduler))
        if is_comparable and (jump := _jump(scheduler)):
            yield jump


def _jump(scheduler: Any) -> str | None:
    if type(scheduler) is not torch.optim.lr_scheduler.LambdaLR or scheduler.last_epoch < 1:
        return None
    saved_rate = float(scheduler.get_last_lr()[0])
    script_rate = float(scheduler.base_lrs[0] * scheduler.lr_lambdas[0](scheduler.last_epoch))
    if math.isclose(saved_rate, script_rate, rel_tol=1e-6):
        return None
    return f"it was at the rate {saved_rate:.3g}, where this one has {script_rate:.3g}"


def _rebuilt(scheduler: Any, pace: int, clues: ScheduleClues) -> Schedule | None:
    """Return the scheduler's state at the position that the run had reached, or None if that can't be found."""
    is_fresh = all(getattr(part, "last_epoch", 0) <= 0 for part in [scheduler, *_parts(scheduler)])
    if not is_fresh or isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The copy is stepped without its optimizer.
        try:
            position = _position(_copied(scheduler, clues), clues.steps * pace, clues)
            if position is None:
                return None
            result = _copied(scheduler, clues)
            for _ in range(position):
                result.step()
            return Schedule(position, _plain_state(result.state_dict()), _rates(result))
        except Exception:  # A scheduler of the script's own may need arguments, or anything else.
            return None


def _position(scheduler: Any, furthest: int, clues: ScheduleClues) -> int | None:
    """Step this copy of the scheduler to find the position that fits the clues. Return None if it is ambiguous.

    A scheduler that is stepped by epoch is at some position before `furthest`.
    """
    look_ahead = max(furthest, _SHORTEST_LOOK_AHEAD)
    rates = [_rates(scheduler)[0]]
    for _ in range(furthest if clues.is_stepped_each_time else furthest + look_ahead):
        try:
            scheduler.step()
        except ValueError:  # A one-cycle schedule has come to its end.
            break
        rates.append(_rates(scheduler)[0])
    if clues.is_stepped_each_time:
        return furthest
    positions = range(min(furthest + 1, len(rates)))
    fitting = [
        position
        for position in positions
        if not clues.rates or math.isclose(rates[position], clues.rates[0], rel_tol=1e-9)
    ]
    if furthest in fitting and is_from_library(scheduler):
        return furthest
    fitting = fitting or list(positions)  # It is another schedule, whose position may still make no difference.
    future = rates[fitting[-1] : fitting[-1] + look_ahead]
    others = fitting[:: max(len(fitting) // _MOST_CANDIDATES, 1)]
    return (
        fitting[-1] if all(_are_close(rates[position : position + look_ahead], future) for position in others) else None
    )


def compounds_rate(prepared: Any) -> bool:
    """Return whether a scheduler is one of torch's that compute each learning rate from the one before."""
    kind = type(getattr(prepared, "scheduler", prepared))
    return kind.__module__.startswith("torch.") and bool(re.fullmatch(COMPOUNDING, kind.__name__))


def is_from_library(scheduler: Any) -> bool:
    """Return whether the schedule is one of diffusers' or transformers', which are defined in optimizer steps."""
    functions = [getattr(function, "func", function) for function in getattr(scheduler, "lr_lambdas", ())]
    modules = {getattr(function, "__module__", None) for function in functions}
    return bool(modules) and modules <= {"diffusers.optimization", "transformers.optimization"}


def _are_close(first: Sequence[float], second: Sequence[float]) -> bool:
    return all(math.isclose(rate, other, rel_tol=1e-9) for rate, other in zip(first, second, strict=False))


def _copied(scheduler: Any, clues: ScheduleClues) -> Any:
    """Return a copy that drives a stand-in optimizer. It starts from the saved run's rates, as a loaded one would."""
    groups = [{**group, "params": [torch.zeros(1)]} for group in scheduler.optimizer.param_groups]
    starts = [float(group.get("initial_lr", group["lr"])) for group in groups]
    saved = clues.initial_rates or starts
    factors = [old / new if new else 1.0 for old, new in zip(saved, starts, strict=False)]
    if len(saved) != len(groups):
        factors = factors[:1] * len(groups)
    for group, factor in zip(groups, factors, strict=True):
        group["lr"] = float(group["lr"]) * factor
        if "initial_lr" in group:
            group["initial_lr"] = float(group["initial_lr"]) * factor
    return _rebound(scheduler, torch.optim.SGD(groups, lr=1.0), factors)


def _rebound(scheduler: Any, optimizer: torch.optim.Optimizer, factors: Sequence[float]) -> Any:
    """Return a copy of the scheduler that drives `optimizer`, with its base learning rates scaled by `factors`.

    Functions and their owners are shared with the live scheduler, since those may hold the whole run.
    """
    result = copy.copy(scheduler)
    vars(result).update({key: copy.copy(value) for key, value in vars(result).items() if type(value) in (list, dict)})
    result.optimizer = optimizer
    if hasattr(result, "base_lrs"):
        result.base_lrs = [float(rate) * factor for rate, factor in zip(result.base_lrs, factors, strict=True)]
    if _parts(scheduler):
        result._schedulers = [_rebound(part, optimizer, factors) for part in _parts(scheduler)]
    if any(isinstance(value, torch.optim.lr_scheduler.LRScheduler) for value in vars(result).values()):
        raise TypeError("stepping the copy would step a scheduler that the live one holds")
    return result


def _parts(scheduler: Any) -> Sequence[Any]:
    """Return the schedulers inside a SequentialLR or a ChainedScheduler."""
    return list(getattr(scheduler, "_schedulers", ()))


def _rates(scheduler: Any) -> tuple[float, ...]:
    return tuple(float(group["lr"]) for group in scheduler.optimizer.param_groups)


def _plain_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a scheduler's state dict that are plain data.

    A load only updates the entries that the file has, so the live scheduler keeps the others.
    """
    plain = {key: value for key, value in state.items() if _is_plain(value)}
    if "_schedulers" in state:
        plain["_schedulers"] = [_plain_state(part) for part in state["_schedulers"]]
    if "lr_lambdas" in state:
        plain["lr_lambdas"] = [None] * len(state["lr_lambdas"])
    return plain


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, [*value, *value.values()]))
    return value is None or type(value) in (bool, int, float, str)
