"""Decide the step of a trainer that keeps it in a separate file, by comparing it with the optimizer and scheduler."""

from collections.abc import Collection, Iterable, Mapping

from ckptfix.core.checkpoint import Checkpoint, Optimizer, State
from ckptfix.formats import values

_COUNTERS = ("global_step", "step", "iteration", "epoch")


def count_in(saved: State, key: str) -> int | None:
    """Return the value of this key if it is a plausible count, and otherwise None."""
    value = saved.get(key)
    return value if type(value) is int and 0 <= value < 2**53 else None


def of_other_saves(files: Mapping[str, object], may_differ: Collection[str]) -> tuple[str, str] | None:
    """Return a file and a message if the optimizer's file has a counter that every other file has another value of.

    `files` has what the files of one save hold, by their names. The counters in `may_differ` may be one apart.
    """
    dicts = {name: saved for name, saved in files.items() if isinstance(saved, dict)}
    holders = [name for name, saved in dicts.items() if any("param_groups" in part for part in _parts(saved))]
    if not holders or any(str(key).endswith("weight") for part in _parts(dicts[holders[0]]) for key in part):
        return None  # There is no optimizer, or it was saved in one go with its weights.
    name = holders[0]
    for key in _COUNTERS:
        counts = {other: count_in(saved, key) for other, saved in dicts.items() if other not in holders}
        others = {other: count for other, count in counts.items() if count is not None}
        own = count_in(dicts[name], key)
        if others and own is not None and all(abs(own - count) > (key in may_differ) for count in others.values()):
            return name, f"{name} is of {key} {own}, and {min(others)} is of {key} {others[min(others)]}"
    return None


def _parts(saved: State) -> list[State]:
    return [value for value in saved.values() if isinstance(value, dict)]


def optimizer_steps(checkpoint: Checkpoint) -> int | None:
    """Return the most steps that any of the checkpoint's optimizers has taken, or None if none tells."""
    counts = map(steps_of, checkpoint.optimizers.values())
    return max((count for count in counts if count is not None), default=None)


def scheduler_steps(checkpoint: Checkpoint) -> int | None:
    """Return the position of the checkpoint's first scheduler, if it tells.

    A scheduler that waits for a plateau counts evaluations, and so gives None.
    """
    saved: State = next(iter(checkpoint.schedulers.values()), {})
    return None if "patience" in saved else count_in(saved, "last_epoch")


def most_skipped(step: int | None, *, is_fp16: bool) -> int:
    """Return how many optimizer steps a gradient scaler may plausibly have skipped by this step.

    A scaler backs off up to some 16 times at the start, then about once in 2,000 steps.
    """
    return 32 + (step or 0) // 1000 if is_fp16 else 0


def decide(
    recorded: int | None, named: int | None, taken: int | None, scheduled: int | None, *, is_fp16: bool
) -> int | None:
    """Return the most credible step, given the recorded one, the name's, the optimizer's and the scheduler's.

    The recorded step stands, unless nothing confirms it and two other counters agree on another.
    """
    counts = [count for count in (taken, scheduled) if count is not None]

    def agreements(step: int) -> list[bool]:
        return [0 <= step - count <= most_skipped(step, is_fp16=is_fp16) for count in counts]

    if recorded is not None and (recorded == named or not counts or any(agreements(recorded))):
        return recorded
    if named is not None and counts and all(agreements(named)):
        return named
    if taken is not None and taken == scheduled:
        return taken
    return next((step for step in (recorded, named) if step is not None), max(counts, default=None))


def steps_in(states: Iterable[State], groups: Iterable[State]) -> int | None:
    """Return the steps that an optimizer has taken. Some count them by group, and schedule-free ones call that `k`."""
    counts = [state["step"] for state in states if "step" in state] or [
        group.get("k" if "weight_sum" in group and "d0" not in group else "step") for group in groups
    ]
    steps = map(values.number, counts)
    return max((int(step) for step in steps if step is not None and 0 <= step < 2**53), default=None)


def steps_of(optimizer: Optimizer) -> int | None:
    """Return the steps that this optimizer has taken, or None if it has no count."""
    groups = [group.settings for group in optimizer.groups] if optimizer.state else []
    return steps_in(optimizer.state.values(), groups)
