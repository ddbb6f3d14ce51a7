"""Collect an accelerator's objects, and describe them as plain data."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ckptfix.core.process import LiveGroup, LiveModel, LiveOptimizer, Parameter
from ckptfix.core.target import Precision, Target
from ckptfix.core.wording import count
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.process import naming, schedules
from ckptfix.live.process.objects import Process
from ckptfix.targets import running
from ckptfix.targets.live_setup import LiveSetup

_LORA_SETTINGS = ("r", "lora_alpha", "use_rslora", "use_dora", "target_modules", "rank_pattern", "alpha_pattern")


def bare(optimizer: Any) -> Any:
    """Return the optimizer without accelerate's wrapper."""
    return getattr(optimizer, "optimizer", optimizer)


def parameters(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def process(accelerator: Any, others: Sequence[torch.nn.Module] = ()) -> Process:
    """Return an accelerator's objects, including models that are trained and were never prepared.

    If those models are already known, pass them as `others` to spare the search for them.
    """
    models = [*(naming.bare(model) for model in accelerate_api.models(accelerator)), *others]
    optimizers = [bare(optimizer) for optimizer in accelerate_api.optimizers(accelerator)]
    without_model = set(map(id, parameters(optimizers))).difference(*(map(id, model.parameters()) for model in models))
    for root in naming.roots() if without_model and not others else ():
        if in_root := without_model.intersection(map(id, root.parameters())):
            models.append(root)
            without_model -= in_root
    schedulers = [scheduler.scheduler for scheduler in accelerate_api.schedulers(accelerator)]
    return Process(models, optimizers, schedulers, accelerator.scaler, is_from_script=True)


def target(accelerator: Any, live: Process, masks: Collection[int] = ()) -> Target:
    """Return the `Target` that describes this running process."""
    precision = Precision.BF16 if accelerator.mixed_precision == "bf16" else Precision.NO
    described = replace(setup(accelerator, live, masks), batches=accelerate_api.batches_per_epoch(accelerator))
    return running.target(described, Precision.FP16 if live.scaler else precision, accelerator.num_processes)


def setup(accelerator: Any, live: Process, masks: Collection[int] = ()) -> LiveSetup:
    """Describe the live models, optimizers and schedulers as a `LiveSetup`.

    `masks` has the ids of the tensors that were built with NaN or infinity.
    """
    held, described, models = live.held, dict[int, Parameter](), []
    buffers = set()
    # accelerate loads the keys of what it was given, wrappers and all.
    for index, model in enumerate(
        [*accelerate_api.models(accelerator), *live.models[len(accelerate_api.models(accelerator)) :]]
    ):
        tensors = {}
        for key, tensor in naming.state(model).items():
            parameter = Parameter(index, key, tuple(tensor.shape), tensor.requires_grad and id(tensor) in held)
            first = described.setdefault(id(tensor), parameter)
            tensors[key] = first if first.model == index else parameter
            if not isinstance(tensor, torch.nn.Parameter) and id(tensor) not in held:
                buffers.add(tensors[key])
        models.append(LiveModel(type(live.models[index]).__name__, tensors, *_adapter(live.models[index], held)))

    def group(settings: Mapping[str, Any]) -> LiveGroup:
        plain = {key: _plain(value) for key, value in settings.items() if key not in ("params", "param_names")}
        for tensor in settings["params"]:
            described.setdefault(id(tensor), Parameter(None, str(len(described)), tuple(tensor.shape), True))
        return LiveGroup(plain, tuple(described[id(tensor)] for tensor in settings["params"]))

    optimizers, replays = [], []
    for optimizer in live.optimizers:
        drives = [bare(getattr(scheduler, "optimizer", None)) is optimizer for scheduler in live.schedulers]
        scheduler_index = drives.index(True) if any(drives) else None
        optimizers.append(LiveOptimizer(tuple(map(group, optimizer.param_groups)), scheduler_index))
        replays.append(
            None
            if scheduler_index is None
            else schedules.replay(live.schedulers[scheduler_index], _pace(accelerator, scheduler_index))
        )
    return LiveSetup(
        tuple(models),
        tuple(optimizers),
        registered=len(accelerate_api.registered(accelerator)),
        has_load_hook=bool(accelerate_api.load_hooks(accelerator)),
        prepared=len(accelerate_api.models(accelerator)),
        non_finite=frozenset(described[key] for key in masks if key in described),
        buffers=frozenset(buffers),
        replays=tuple(replays),
        compounds_rate=any(map(schedules.compounds_rate, live.schedulers[:1])),
        from_torch=tuple(type(optimizer).__module__.startswith("torch.") for optimizer in live.optimizers),
    )


def _pace(accelerator: Any, index: int) -> int:
    """Return how far one call advances the prepared scheduler at this position."""
    if index >= len(accelerate_api.schedulers(accelerator)):  # transformers' Trainer doesn't prepare its own.
        return 1
    wrapper = accelerate_api.schedulers(accelerator)[index]
    return int(accelerator.num_processes) if wrapper.step_with_optimizer and not wrapper.split_batches else 1


def _adapter(model: torch.nn.Module, held: Mapping[int, torch.Tensor]) -> tuple[dict[str, Any], float | None]:
    """Return the settings of the model's trained LoRA adapter, and its effective alpha if all layers share one."""
    layers = list(_trained_layers(model, held))
    if not layers:
        return {}, None
    name, alpha = layers[0]
    configs = (vars(module).get("peft_config") for module in model.modules())
    config = next(
        (peft_config[name] for peft_config in configs if isinstance(peft_config, dict) and name in peft_config), None
    )
    settings = {key: _plain(getattr(config, key)) for key in _LORA_SETTINGS if hasattr(config, key)}
    return settings, alpha if all(math.isclose(alpha, other) for _, other in layers) else None


def _trained_layers(model: torch.nn.Module, held: Mapping[int, torch.Tensor]) -> Iterator[tuple[str, float]]:
    """Yield the adapter's name and the effective alpha (scale times rank) of each trained LoRA layer."""
    for name, down, scale in naming.lora_layers(model):
        if id(down) in held:
            yield name, scale * len(down)


def _plain(value: Any) -> Any:
    """Return the value as plain Python data, or None if it has no such form."""
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else None
    if isinstance(value, tuple | list | set):
        return tuple(map(_plain, sorted(value) if isinstance(value, set) else value))
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, int | float | str) else None


def frozen_with_history(optimizer: Any) -> str | None:
    """Return a clause on the parameters that the run had trained and that are frozen now, or None if there are none."""
    frozen = sum(bool(optimizer.state.get(each)) and not each.requires_grad for each in parameters([optimizer]))
    if not frozen:
        return None
    return f"{count(frozen, 'weight')} that the run had trained, and that are frozen now: check that you mean that"
