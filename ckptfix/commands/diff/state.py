"""Compare training state: the step, the optimizers parameter by parameter, the schedulers and the EMA's settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptfix.commands.diff import trees
from ckptfix.commands.diff.report import Difference, in_form, in_numbers, only_in
from ckptfix.commands.diff.trees import Gap
from ckptfix.core.checkpoint import Certainty, Checkpoint, Optimizer, State
from ckptfix.core.wording import count
from ckptfix.models.optimizers import moments
from ckptfix.saves import ema_files
from ckptfix.saves.accelerate_state import SCHEDULER

_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas")
# These are all the keys that `repair` puts in a new scheduler, from the step and the optimizer. torch saves more.
_REBUILT = {"last_epoch", "_step_count", *_PER_GROUP}


def compare(first: Checkpoint, second: Checkpoint) -> Iterator[Difference]:
    """Yield the differences in the training state of two checkpoints."""
    if None not in (first.step, second.step) and first.step != second.step:
        yield from in_numbers("step-differs", "they are at other steps", trees.between(first.step, second.step, "step"))
    unmatched, fresh = list[Gap](), list[Gap]()
    for file in {**first.optimizers, **second.optimizers}:
        optimizer_a, optimizer_b = first.optimizers.get(file), second.optimizers.get(file)
        if optimizer_a and optimizer_b:
            yield from _compare_optimizers(file, optimizer_a, optimizer_b)
        elif optimizer := optimizer_a or optimizer_b:
            (unmatched if optimizer.state else fresh).append(only_in(file, optimizer is optimizer_a))
    schedulers_a, schedulers_b = schedulers(first), schedulers(second)
    for file in {**schedulers_a, **schedulers_b}:
        if file in schedulers_a and file in schedulers_b:
            gaps = _setting_gaps(*_without_group_count(schedulers_a[file], schedulers_b[file]))
            yield from in_numbers("scheduler-differs", f"other values for {{}} in {file}", gaps, "setting")
        else:
            is_rebuilt = (schedulers_a.get(file) or schedulers_b[file]).keys() <= _REBUILT
            (fresh if is_rebuilt else unmatched).append(only_in(file, file in schedulers_a))
    yield from in_numbers("state-unmatched", "{} of training state on one side only", unmatched, "file")
    yield from in_form("fresh-state", "{} on one side only, with nothing learned", fresh, "file")
    if first.average and second.average:
        gaps = trees.between(ema_files.corrected(first.average), ema_files.corrected(second.average))
        yield from in_numbers("settings-differ", "other values for {} of the EMA", gaps, "setting")


def assumptions(first: Checkpoint, second: Checkpoint) -> Iterator[str]:
    """Yield what had to be assumed about the order of the optimizers' states in order to compare them."""
    for file in sorted(first.optimizers.keys() & second.optimizers.keys()):
        pair = first.optimizers[file], second.optimizers[file]
        if not all(optimizer.state for optimizer in pair):
            continue
        if not all(optimizer.certainty.has_names for optimizer in pair):
            yield f"Both {file} have one order. Whose each state is can't be told, so positions are compared."
        elif any(optimizer.certainty is Certainty.ASSUMED for optimizer in pair):
            yield f"The states in {file} are in their script's usual order, which the files don't confirm."


def schedulers(checkpoint: Checkpoint) -> Mapping[str, State]:
    """Return the schedulers by file, or else the one that an old script kept as a registered object."""
    registered = [value for value in checkpoint.custom_objects.values() if is_scheduler(value)]
    return checkpoint.schedulers or ({SCHEDULER: registered[0]} if registered else {})


def is_scheduler(value: Any) -> bool:
    return isinstance(value, dict) and "last_epoch" in value


def _compare_optimizers(file: str, first: Optimizer, second: Optimizer) -> Iterator[Difference]:
    """Yield the differences between two optimizers: in state, hyperparameters, order, groups and dtypes."""
    is_named = first.certainty.has_names and second.certainty.has_names
    states_a, states_b = _state_by_parameter(first, is_named), _state_by_parameter(second, is_named)
    shared = [name for name in states_a if name in states_b]
    if first.kind is not second.kind:
        yield from in_numbers(
            "optimizer-differs",
            f"{file} is of another kind",
            [Gap(file, f"{first.kind.value} and {second.kind.value}")],
        )
    else:
        gaps = (
            max(trees.between(states_a[name][0], states_b[name][0], name), key=lambda gap: gap.size, default=None)
            for name in shared
        )
        yield from in_numbers("optimizer-differs", f"other state for {{}} in {file}", gaps, "parameter")
    unmatched = [
        only_in(name, name in states_a)
        for name, (state, _) in {**states_a, **states_b}.items()
        if state and name not in shared
    ]
    yield from in_numbers("state-unmatched", f"state for {{}} on one side only, in {file}", unmatched, "parameter")

    members: dict[tuple[int, int], list[str]] = {}
    for name in shared:
        members.setdefault((states_a[name][1], states_b[name][1]), []).append(name)
    settings = trees.between(first.extra, second.extra)
    for (group_a, group_b), names in members.items():
        where = f", for {count(len(names), 'parameter')} from {names[0]} on" if len(members) > 1 else ""
        found = _setting_gaps(first.groups[group_a].settings, second.groups[group_b].settings)
        settings += [Gap(gap.name, gap.detail + where) for gap in found]
    yield from in_numbers("hyperparameters-differ", f"other values for {{}} in {file}", settings, "setting")

    positions = [
        {
            name: position
            for position, name in enumerate(name for name in states if name in states_a and name in states_b)
        }
        for states in (states_a, states_b)
    ]
    moved = [
        Gap(name, f"slot {positions[0][name]} and {positions[1][name]}")
        for name in shared
        if positions[0][name] != positions[1][name]
    ]
    yield from in_form("order-differs", f"other positions for {{}} in {file}", moved, "parameter")
    sizes = [[len(group.names) for group in optimizer.groups] for optimizer in (first, second)]
    if sizes[0] != sizes[1]:
        yield from in_form("groups-differ", f"other groups in {file}", [Gap("sizes", f"{sizes[0]} and {sizes[1]}")])
    retyped = (gap for name in shared for gap in trees.retyped(states_a[name][0], states_b[name][0], name))
    yield from in_form("dtypes-differ", f"other types for {{}} in {file}", retyped, "tensor")


def _state_by_parameter(optimizer: Optimizer, is_named: bool) -> dict[str, tuple[State, int]]:
    """Return each parameter's state and the index of its group, by name if `is_named`, or else by position."""
    members = [(name, index) for index, group in enumerate(optimizer.groups) for name in group.names]
    return {
        str(name) if is_named else f"slot {slot}": (moments.flattened(optimizer.state.get(name, {})), index)
        for slot, (name, index) in enumerate(members)
    }


def _setting_gaps(first: State, second: State) -> list[Gap]:
    """Return the gaps between two sets of settings, ignoring any that only one side has, as None or False.

    Each release of torch adds switches, which are off where an older one lacks them.
    """
    settings_a, settings_b = (
        {
            key: value
            for key, value in settings.items()
            if key in other_settings or not (value is None or value is False)
        }
        for settings, other_settings in ((first, second), (second, first))
    )
    return trees.between(settings_a, settings_b)


def _without_group_count(first: State, second: State) -> tuple[State, State]:
    """Return both schedulers' states, with a list reduced to one value where each side's groups all share one.

    Such a value is then the same, however many groups there are.
    """
    state_a, state_b = dict(first), dict(second)
    for saved in (state_a, state_b):  # torch saves None for a plain function, and {} for a partial one.
        if isinstance(saved.get("lr_lambdas"), list):
            saved["lr_lambdas"] = [None if item == {} else item for item in saved["lr_lambdas"]]
    for key in _PER_GROUP:
        lists = [state[key] for state in (state_a, state_b) if isinstance(state.get(key), list) and state[key]]
        if len(lists) == 2 and not any(trees.between(item, per_group[0]) for per_group in lists for item in per_group):
            state_a[key], state_b[key] = state_a[key][0], state_b[key][0]
    return state_a, state_b
