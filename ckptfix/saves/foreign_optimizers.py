"""Read the optimizer of a trainer that builds it in its own way, so that its order is never changed."""

import re
from collections.abc import Iterable
from dataclasses import replace

from ckptfix.core.checkpoint import Certainty, Optimizer, OptimizerKind, Weight
from ckptfix.core.target import WantedOptimizer
from ckptfix.models.optimizers import unordered
from ckptfix.models.optimizers.decide import SlotOrder
from ckptfix.saves import accelerate_state as state
from ckptfix.saves.folder import Folder


def read(folder: Folder, file: str, weights: Iterable[Weight]) -> dict[str, Optimizer]:
    """Return the optimizer in this file by the file's name, or nothing if that is absent or damaged."""
    return {name: named(saved, weights) for name, saved in folder.use_all(re.escape(file), state.optimizer).items()}


def named(saved: state.SavedOptimizer, weights: Iterable[Weight]) -> Optimizer:
    """Return the optimizer with placeholders for names, and as another run's if it fits hardly any weight.

    A trainer may fuse some layers when it saves, or keep a few trained tensors in another file.
    """
    tensors, states = [weight.tensor for weight in weights], sum(bool(slot.state) for slot in saved.slots)
    has_plain_shapes = saved.kind in (OptimizerKind.ADAMW, OptimizerKind.ADAMW_8BIT)
    if tensors and has_plain_shapes and unordered.unmatched(saved.slots, tensors) > 0.9 * states:
        return saved.named(SlotOrder(Certainty.UNKNOWN, "its states have other shapes, as with another rank"))
    return saved.named(SlotOrder(Certainty.UNCHECKED, "the code that saved it has an order of its own"))


def wanted(file: str, saved: Optimizer | None, scheduler_file: str | None = None) -> WantedOptimizer:
    """Return the optimizer that the trainer builds, which is taken to be the saved one."""
    unknown = WantedOptimizer(file, scheduler_file, OptimizerKind.OTHER, (), ())
    if saved is None:
        return unknown
    groups, settings = zip(*((group.names, group.settings) for group in saved.groups), strict=True)
    return replace(unknown, kind=saved.kind, groups=groups, settings=settings)
