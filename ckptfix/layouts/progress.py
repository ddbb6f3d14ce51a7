"""The step of a trainer that keeps it in a file of its own, weighed against the optimizer and the scheduler."""

from ckptfix.checkpoint import Checkpoint, State
from ckptfix.formats import values


def count_in(saved: State, key: str) -> int | None:
    value = saved.get(key)
    return value if type(value) is int and 0 <= value < 2**53 else None


def optimizer_steps(checkpoint: Checkpoint) -> int | None:
    states = (state for saved in checkpoint.optimizers.values() for state in saved.state.values())
    steps = (values.number(state.get("step")) for state in states)
    return max((int(step) for step in steps if step is not None and 0 <= step < 2**53), default=None)


def scheduler_steps(checkpoint: Checkpoint) -> int | None:
    """One that waits for a plateau counts evaluations, and so tells nothing."""
    saved: State = next(iter(checkpoint.schedulers.values()), {})
    return None if "patience" in saved else count_in(saved, "last_epoch")


def most_skipped(step: int | None, *, is_fp16: bool) -> int:
    return 32 + (step or 0) // 1000 if is_fp16 else 0


def decide(
    recorded: int | None, named: int | None, taken: int | None, scheduled: int | None, *, is_fp16: bool
) -> int | None:
    """The recorded step stands, unless nothing bears it out and two other counters agree on another."""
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
