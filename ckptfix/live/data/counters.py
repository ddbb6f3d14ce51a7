"""Decide from the loop's variables whether the script may be given the next batch, and set its counter.

The hook can set the counter of `enumerate`. Every other variable must have the value that it had at the save.
"""

import ast
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckptfix.core.position import LoopState
from ckptfix.live.data import arithmetic, carried, epoch_sums, loop_body
from ckptfix.live.data.loops import DRAWN, EPOCH, LAST_EPOCH, Loop
from ckptfix.live.process import frames

Values = Mapping[str, int]


class LeftAloneError(Exception):
    """The data must be left as the script would have it. The message says why."""


@dataclass(frozen=True)
class Plan:
    """How the loop goes on."""

    is_early: bool = False  # The script passes over whole epochs, and has yet to come to the recorded one.
    script_skips: bool = False  # The script passes over the batches that it has had, so it must be given them all.
    count: int | None = None  # This is the next value of `enumerate`.
    caveats: tuple[str, ...] = ()


def plan(loop: Loop, saved: LoopState, *, is_over: bool) -> Plan:
    """Return how the loop goes on from the recorded one, or raise `LeftAloneError`."""
    now, then = loop.values() or {}, {**saved.at_start, **saved.at_save}
    script_skips = bool(_changed(loop.body.deciding, now, then))
    is_new_epoch = is_over and loop.is_for and loop.is_plain
    epochs_ahead = now.get(EPOCH, 0) - then.get(EPOCH, 0) - (is_over and EPOCH in now)
    if script_skips and (epochs_ahead > 0 or not (loop.is_for and loop.is_plain and EPOCH in now)):
        raise LeftAloneError("the script skips batches itself")
    if script_skips and epochs_ahead:
        return Plan(is_early=True)
    if epochs_ahead > 0 or (epochs_ahead and saved.was_left):
        raise LeftAloneError(
            f"the script goes on with another epoch: {now.get(EPOCH)}, after a save in {then.get(EPOCH)}"
        )
    redrawn = [] if is_over else _changed((name for name in now if name.startswith(DRAWN)), now, saved.at_start)
    caveats = [f"the script has drawn another `{name.removeprefix(DRAWN)}` for this epoch" for name in redrawn]
    if script_skips:
        return Plan(script_skips=not is_over, caveats=tuple(caveats))

    is_step_restored = is_new_epoch or _require_counts(loop, now, then)
    if epochs_ahead < 0 and not (_has_restored_count(loop, now, then) or (is_step_restored and not is_new_epoch)):
        raise LeftAloneError("the script starts again at an earlier epoch")
    if not is_over and loop.body.bar_count:
        raise LeftAloneError(f"the script counts its batches by `{loop.body.bar_count}`, which would start at 0")
    if not is_over and _counts_epochs_left(loop, now, then):
        raise LeftAloneError("the script works out how many whole epochs are left, and would end too early")
    if not is_over and (total := epoch_sums.deciding_best(loop)):
        raise LeftAloneError(
            f"the script picks its best checkpoint by `{total}`, which would sum only part of this epoch"
        )
    for name in _restarted_indices(loop, now, then)[:1]:
        caveats.append(f"the script trains with `{name}`, which its loop has started again")
    if epochs_ahead < 0 and loop.epoch and loop.epoch.does_steer and not loop.epoch.is_from_zero:
        epochs = f"epoch {now[EPOCH]}, where the run had come to {now[EPOCH] - epochs_ahead}"
        caveats.append(f"the script goes on in {epochs}, so its length or whatever else depends on the epoch differs")
    elif epochs_ahead < 0 and loop.epoch and loop.epoch.does_steer:
        caveats.append(
            "the script counts its epochs anew, so its length or whatever else it takes from that count differs"
        )
    elif epochs_ahead < 0 and loop.epoch and loop.epoch.is_of_range and not loop.epoch.is_from_zero:
        epochs = f"epoch {now[EPOCH]}, after a save in {then.get(EPOCH)}"
        caveats.append(f"the script works out that it is in {epochs}, so it may train for longer")
    return Plan(count=None if is_new_epoch else _count(loop, now, then), caveats=tuple(caveats))


def _changed(names: Iterable[str], now: Values, then: Values) -> list[str]:
    return sorted(name for name in names if name in now and now[name] != then.get(name))


def _require_counts(loop: Loop, now: Values, then: Values) -> bool:
    """Raise unless the script has restored what it counts by itself. Return whether the loops around `next` go on."""
    for name in _changed(loop.body.counted & then.keys(), now, then):
        if now[name] != then[name] + 1:  # A script may save before it counts the step.
            raise LeftAloneError(f"the script's `{name}` is {now[name]}, and was {then[name]} at the save")
    if not loop.indices:
        return False
    ahead = [now[name] - then[name] for name in loop.indices if name in now and name in then]
    may_start_again = not ahead or ahead[0]  # The script was between two rounds of those loops.
    if next(filter(None, ahead), 0) != 1 and not (may_start_again and _has_restored_count(loop, now, then)):
        raise LeftAloneError("the script's loop doesn't go on from the step of the save")
    return True


def _restarted_indices(loop: Loop, now: Values, then: Values) -> list[str]:
    """Return the variables of the loops around `next` that reach the training, if those loops have not gone on."""
    changed = [name for name in loop.indices if name in now and name in then and now[name] != then[name]]
    if not changed or now[changed[0]] == then[changed[0]] + 1 or not (running := frames.now_in(loop.code)):
        return []
    sources = carried.sources_of_training(carried.loops_around(running[1].scope, loop.line)[0])
    return [name for name in changed if name in loop_body.variables_in(sources)]


def _counts_epochs_left(loop: Loop, now: Values, then: Values) -> bool:
    """Return whether the script starts at epoch 0 and runs fewer epochs than the saved run had left.

    It has then allowed for its resume by the steps that remain, and needs every batch of those epochs.
    """
    if not (loop.epoch and loop.epoch.is_from_zero):
        return False
    if LAST_EPOCH in now and LAST_EPOCH in then and now[LAST_EPOCH] - now[EPOCH] < then[LAST_EPOCH] - then[EPOCH]:
        return True
    return not loop.epoch.ends_by.isdisjoint(loop.body.counted)


def _has_restored_count(loop: Loop, now: Values, then: Values) -> bool:
    return any(then.get(name) and now.get(name, 0) - then[name] in (0, 1) for name in loop.body.counted)


def _count(loop: Loop, now: Values, then: Values) -> int | None:
    if loop.counter is None:
        return None
    if offsets := _changed(loop.body.beside_counter, now, then):
        raise LeftAloneError(f"the script allows for a resume itself, with `{offsets[0]}`")
    if loop.counter not in then or not Counter.asking:
        raise LeftAloneError(f"the counter `{loop.counter}` of the script's loop can't be set")
    _require_no_first_batch(loop, loop.counter, then[loop.counter] + 1)
    return then[loop.counter] + 1


def _require_no_first_batch(loop: Loop, counter: str, count: int) -> None:
    """Raise if the script would lack a variable that it sets at an epoch's first batch, as for a preview."""
    if not (running := frames.now_in(loop.code)):
        return
    frame, statement = running
    names = frames.variables(frame)
    for target, test in loop_body.set_by_count(statement.scope, loop.line, counter):
        at_first, now = (arithmetic.holds(test, names | {counter: each}) for each in (Counter.asking[-1].count, count))
        if (
            (at_first or (at_first is None and f"{counter} == 0" in ast.unparse(test)))
            and not now
            and frames.value_of(target, names) is None
        ):
            raise LeftAloneError(f"the script needs an epoch's first batch, at which it sets `{ast.unparse(target)}`")


class Counter:
    """An `enumerate` whose count can be set while it waits for its first item."""

    asking: list["Counter"] = []  # noqa: RUF012  These are waiting for an item right now.

    def __init__(self, iterable: Iterable[Any], start: int = 0) -> None:
        self._items, self.count = iter(iterable), start

    def __iter__(self) -> "Counter":
        return self

    def __next__(self) -> tuple[int, Any]:
        Counter.asking.append(self)
        try:
            item = next(self._items)
        finally:
            Counter.asking.remove(self)
        self.count += 1
        return self.count - 1, item


def shadow_enumerate(module: str) -> list[dict[str, Any]]:
    """Make `enumerate` a `Counter` in the loop's module. Return the globals that `unshadow` must be given."""
    candidates = [frame.f_globals for frame in frames.of_script()]
    candidates += [vars(sys.modules[module])] if module in sys.modules else []
    shadowed = []
    for names in candidates:
        if names.get("__name__") in (module, "__main__") and "enumerate" not in names:
            names["enumerate"] = Counter
            shadowed.append(names)
    return shadowed


def unshadow(shadowed: list[dict[str, Any]]) -> None:
    while shadowed:
        shadowed.pop().pop("enumerate", None)
