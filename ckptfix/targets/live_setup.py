"""Describe what the hook knows of a running process beyond the models and optimizers in a `Setup`."""

from collections.abc import Callable
from dataclasses import dataclass

from ckptfix.core.checkpoint import State
from ckptfix.core.process import Parameter, Setup
from ckptfix.core.target import Target


@dataclass(frozen=True)
class ScheduleClues:
    """The facts that a checkpoint without its scheduler file still holds about that scheduler's position."""

    steps: int  # This is the number of steps that the optimizer has taken.
    is_stepped_each_time: bool  # The trainer is known to advance its scheduler at every optimizer step.
    initial_rates: tuple[float, ...] = ()  # Each saved group has one. It is empty if the optimizer was lost too.
    rates: tuple[float, ...] = ()


@dataclass(frozen=True)
class Schedule:
    """A live scheduler, as it would be at the position that the run had reached."""

    position: int
    state: State
    rates: tuple[float, ...]


# A replay returns None if the clues fit several positions from which the run would go on differently.
Replay = Callable[[ScheduleClues], Schedule | None]


@dataclass(frozen=True)
class LiveSetup(Setup):
    """A `Setup` with the further facts that the hook reads from the running process."""

    prepared: int = 0  # This many of the models were given to accelerate. The others come after those.
    non_finite: frozenset[Parameter] = frozenset()  # These were built with NaN or infinity, as masks are.
    buffers: frozenset[Parameter] = frozenset()  # A load may resize these, as it does a quantization observer's.
    # Each optimizer has one. None means that transformers' Trainer has yet to build the scheduler from its arguments.
    replays: tuple[Replay | None, ...] = ()
    from_torch: tuple[bool, ...] = ()  # This says for each optimizer whether its class is one of torch's.
    compounds_rate: bool = False  # Its first scheduler computes each learning rate from the one before.
    batches: int | None = None  # The first prepared data loader has this many, if that is known without running it.


@dataclass(frozen=True)
class CustomLoaderTarget(Target):
    """A subclass of transformers' Trainer that has replaced a part of the loader with code that ckptfix can't see."""

    loads_weights: bool = False
    loads_optimizer: bool = False


def loads_weights_itself(target: Target) -> bool:
    return isinstance(target, CustomLoaderTarget) and target.loads_weights


def loads_optimizer_itself(target: Target) -> bool:
    return isinstance(target, CustomLoaderTarget) and target.loads_optimizer
