"""Optimizers by the parameter that each state belongs to, their schedulers, and the step."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptfix.commands.diff import trees
from ckptfix.commands.diff.report import Difference, in_form, in_numbers, only_in
from ckptfix.commands.diff.trees import Gap
from ckptfix.core.checkpoint import Certainty, Checkpoint, Optimizer, State
from ckptfix.core.wording import count
from ckptfix.models.optimizers import moments
from ckptfix.saves import averages
from ckptfix.saves.accelerate_state import SCHEDULER

_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas")
# All that `repair` puts in a new scheduler, from the step and the optimizer. One that torch saved has more.
_REBUILT = {"last_epoch", "_step_count", *_PER_GROUP}


def compare(first: Checkpoint, second: Checkpoint) -> Iterator[Difference]:
    if None not in (first.step, second.step) and first.step != second.step:
        yield from in_numbers("step-differs", "they are at other steps", trees.between(first.step, second.step, "step"))
    lone, fresh = list[Gap](), list[Gap]()
    for file in {**first.optimizers, **second.optimizers}:
        one, other = first.optimizers.get(file), second.optimizers.get(file)
        if one and other:
            yield from _optimizers(file, one, other)
        elif own := one or other:
            (lone if own.state else fresh).append(only_in(file, own is one))
    ones, others = schedulers(first), schedulers(second)
    for file in {**ones, **others}:
        if file in ones and file in others:
            gaps = _settings(*_regrouped(ones[file], others[file]))
            yield from in_numbers("scheduler-differs", f"other values for {{}} in {file}", gaps, "setting")
        else:
            is_rebuilt = (ones.get(file) or others[file]).keys() <= _REBUILT
            (fresh if is_rebuilt else lone).append(only_in(file, file in ones))
    yield from in_numbers("state-unmatched", "{} of training state on one side only", lone, "file")
    yield from in_form("fresh-state", "{} on one side only, with nothing learned", fresh, "file")
    if first.average and second.average:
        gaps = trees.between(averages.corrected(first.average), averages.corrected(second.average))
        yield from in_numbers("settings-differ", "other values for {} of the EMA", gaps, "setting")


def assumptions(first: Checkpoint, second: Checkpoint) -> Iterator[str]:
    for file in sorted(first.optimizers.keys() & second.optimizers.keys()):
        pair = first.optimizers[file], second.optimizers[file]
        if not all(own.state for own in pair):
            continue
        if not all(own.certainty.has_names for own in pair):
            yield f"Both {file} have one order. Whose each state is can't be told, so positions are compared."
        elif any(own.certainty is Certainty.ASSUMED for own in pair):
            yield f"The states in {file} are in their script's usual order, which the files don't confirm."


def schedulers(checkpoint: Checkpoint) -> Mapping[str, State]:
    """Old scripts kept theirs as a registered object."""
    registered = [own for own in checkpoint.custom_objects.values() if is_scheduler(own)]
    return checkpoint.schedulers or ({SCHEDULER: registered[0]} if registered else {})


def is_scheduler(value: Any) -> bool:
    return isinstance(value, dict) and "last_epoch" in value


def _optimizers(file: str, first: Optimizer, second: Optimizer) -> Iterator[Difference]:
    is_named = first.certainty.has_names and second.certainty.has_names
    one, other = _by_owner(first, is_named), _by_owner(second, is_named)
    shared = [name for name in one if name in other]
    if first.kind is not second.kind:
        yield from in_numbers(
            "optimizer-differs",
            f"{file} is of another kind",
            [Gap(file, f"{first.kind.value} and {second.kind.value}")],
        )
    else:
        gaps = (max(trees.between(one[n][0], other[n][0], n), key=lambda gap: gap.size, default=None) for n in shared)
        yield from in_numbers("optimizer-differs", f"other state for {{}} in {file}", gaps, "parameter")
    lone = [only_in(name, name in one) for name, (state, _) in {**one, **other}.items() if state and name not in shared]
    yield from in_numbers("state-unmatched", f"state for {{}} on one side only, in {file}", lone, "parameter")

    members: dict[tuple[int, int], list[str]] = {}
    for name in shared:
        members.setdefault((one[name][1], other[name][1]), []).append(name)
    settings = trees.between(first.extra, second.extra)
    for (own, theirs), names in members.items():
        where = f", for {count(len(names), 'parameter')} from {names[0]} on" if len(members) > 1 else ""
        found = _settings(first.groups[own].settings, second.groups[theirs].settings)
        settings += [Gap(gap.name, gap.detail + where) for gap in found]
    yield from in_numbers("hyperparameters-differ", f"other values for {{}} in {file}", settings, "setting")

    places = [
        {name: place for place, name in enumerate(n for n in own if n in one and n in other)} for own in (one, other)
    ]
    moved = [Gap(n, f"slot {places[0][n]} and {places[1][n]}") for n in shared if places[0][n] != places[1][n]]
    yield from in_form("order-differs", f"other positions for {{}} in {file}", moved, "parameter")
    sizes = [[len(group.names) for group in own.groups] for own in (first, second)]
    if sizes[0] != sizes[1]:
        yield from in_form("groups-differ", f"other groups in {file}", [Gap("sizes", f"{sizes[0]} and {sizes[1]}")])
    retyped = (gap for name in shared for gap in trees.retyped(one[name][0], other[name][0], name))
    yield from in_form("dtypes-differ", f"other types for {{}} in {file}", retyped, "tensor")


def _by_owner(optimizer: Optimizer, is_named: bool) -> dict[str, tuple[State, int]]:
    """Each parameter's state, and the number of its group."""
    members = [(name, index) for index, group in enumerate(optimizer.groups) for name in group.names]
    return {
        str(name) if is_named else f"slot {slot}": (moments.flattened(optimizer.state.get(name, {})), index)
        for slot, (name, index) in enumerate(members)
    }


def _settings(first: State, second: State) -> list[Gap]:
    """Each release of torch adds switches, which are off where an older one lacks them."""
    one, other = (
        {key: value for key, value in own.items() if key in theirs or not (value is None or value is False)}
        for own, theirs in ((first, second), (second, first))
    )
    return trees.between(one, other)


def _regrouped(first: State, second: State) -> tuple[State, State]:
    """A value that all groups share is the same, however many groups there are."""
    one, other = dict(first), dict(second)
    for saved in (one, other):  # torch saves None for a plain function, and {} for a partial one.
        if isinstance(saved.get("lr_lambdas"), list):
            saved["lr_lambdas"] = [None if item == {} else item for item in saved["lr_lambdas"]]
    for key in _PER_GROUP:
        lists = [own[key] for own in (one, other) if isinstance(own.get(key), list) and own[key]]
        if len(lists) == 2 and not any(trees.between(item, own[0]) for own in lists for item in own):
            one[key], other[key] = one[key][0], other[key][0]
    return one, other
