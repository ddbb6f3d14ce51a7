"""The optimizers and schedulers that the target script would make."""

import importlib
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from diffusers.optimization import get_scheduler

from ckptfix.checkpoint import Name, Optimizer, OptimizerKind, State
from ckptfix.identity import moments
from ckptfix.proof import UnverifiableError
from ckptfix.target import Resume, WantedOptimizer

_CLASSES = {
    OptimizerKind.ADAMW: "torch.optim.AdamW",
    OptimizerKind.ADAMW_8BIT: "bitsandbytes.optim.AdamW8bit",
    OptimizerKind.PRODIGY: "prodigyopt.Prodigy",
    OptimizerKind.ADAFACTOR: "torch.optim.Adafactor",
    OptimizerKind.SGD: "torch.optim.SGD",
}


def build(
    resume: Resume,
    wanted: WantedOptimizer,
    every: Sequence[torch.Tensor],
    live: Mapping[Name, torch.Tensor],
    *,
    is_real: bool,
) -> Any:
    """`every` has the models' parameters in their own order. Of a real model, ckptfix's idea of that isn't used."""
    saved = resume.checkpoint.optimizers[wanted.file]
    if wanted.kind not in _CLASSES:
        raise UnverifiableError(f"{wanted.file} is of a kind that ckptfix can't build; give the training command")
    settings, path = saved.groups[0].settings, _CLASSES[wanted.kind]
    if wanted.kind is OptimizerKind.ADAFACTOR and "relative_step" in settings:
        path = "transformers.Adafactor"
    elif wanted.kind is OptimizerKind.ADAMW and settings.get("decoupled_weight_decay") is False:
        path = "torch.optim.Adam"
    module, _, name = path.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise UnverifiableError(f"{wanted.kind.value} needs the {module.partition('.')[0]} package: {error}") from error

    if saved.certainty.has_names:
        group_of = {
            id(live[name]): index for index, names in enumerate(wanted.groups) for name in names if name in live
        }
        is_only = len(resume.loader.optimizers) == 1 and is_real
        groups: list[list[torch.Tensor]] = [[] for _ in wanted.groups]
        for parameter in every:
            if id(parameter) in group_of or (is_only and parameter.requires_grad):
                groups[group_of.get(id(parameter), 0)].append(parameter)
    else:
        groups = _unnamed(saved, every, is_real=is_real)
    default = resume.loader.script.defaults["learning_rate"]
    own = [
        {"params": held, "lr": settings.get("lr", default)}
        for held, settings in zip(groups, wanted.settings, strict=True)
    ]
    return kind([group for group, names in zip(own, wanted.groups, strict=True) if group["params"] or not names])


def _unnamed(saved: Optimizer, every: Sequence[torch.Tensor], *, is_real: bool) -> list[list[torch.Tensor]]:
    """In the real model's order if it holds all of them. Else each slot takes any parameter of its shape."""
    trained = [parameter for parameter in every if parameter.requires_grad]
    for parameters in (trained, every) if is_real and len(saved.groups) == 1 else ():
        if len(parameters) == len(saved.names):
            return [list(parameters)]
    free: dict[tuple[int, ...] | None, list[torch.Tensor]] = {}
    for parameter in reversed(trained):
        free.setdefault(tuple(parameter.shape), []).append(parameter)
    shapes = (moments.shape(saved.state.get(name, {})) for name in saved.names)
    slots = [free[shape].pop() if free.get(shape) else shape for shape in shapes]
    left = [parameter for parameters in free.values() for parameter in parameters]
    filled = (
        slot if isinstance(slot, torch.Tensor) else left.pop() if slot is None and left else _spare(slot, every[0])
        for slot in slots
    )
    return [list(islice(filled, len(group.names))) for group in saved.groups]


def _spare(shape: tuple[int, ...] | None, beside: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(torch.zeros(shape or (), device=beside.device))


class _AnyScheduler(torch.optim.lr_scheduler.LRScheduler):
    """It takes any scheduler's state, and holds the rate constant."""

    def get_lr(self) -> Any:
        return self.base_lrs


def scheduler(optimizer: Any, saved: State) -> Any:
    """The shape of a schedule is the script's, and no file has it."""
    return get_scheduler("constant", optimizer) if "lr_lambdas" in saved else _AnyScheduler(optimizer)
