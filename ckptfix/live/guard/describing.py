"""An accelerator's objects, and the same as plain data."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ckptfix.live import naming
from ckptfix.live.compare import Process
from ckptfix.process import LiveGroup, LiveModel, LiveOptimizer, Parameter, Setup
from ckptfix.target import Precision, Target
from ckptfix.targets import running

_LORA_SETTINGS = ("r", "lora_alpha", "use_rslora", "use_dora", "target_modules", "rank_pattern", "alpha_pattern")


def bare(optimizer: Any) -> Any:
    return getattr(optimizer, "optimizer", optimizer)


def parameters(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    return [parameter for own in optimizers for group in own.param_groups for parameter in group["params"]]


def process(accelerator: Any, others: Sequence[torch.nn.Module] = ()) -> Process:
    """It includes models that are trained and were never prepared. `others` spares the search for those."""
    models = [*(naming.bare(model) for model in accelerator._models), *others]
    optimizers = [bare(optimizer) for optimizer in accelerator._optimizers]
    loose = set(map(id, parameters(optimizers))).difference(*(map(id, model.parameters()) for model in models))
    for root in naming.roots() if loose and not others else ():
        if own := loose.intersection(map(id, root.parameters())):
            models.append(root)
            loose -= own
    schedulers = [scheduler.scheduler for scheduler in accelerator._schedulers]
    return Process(models, optimizers, schedulers, accelerator.scaler, is_foreign=True)


def target(accelerator: Any, own: Process) -> Target:
    precision = Precision.BF16 if accelerator.mixed_precision == "bf16" else Precision.NO
    return running.target(
        setup(accelerator, own), Precision.FP16 if own.scaler else precision, accelerator.num_processes
    )


def setup(accelerator: Any, own: Process) -> Setup:
    held, described, models = own.held, dict[int, Parameter](), []
    # accelerate loads the keys of what it was given, wrappers and all.
    for index, model in enumerate([*accelerator._models, *own.models[len(accelerator._models) :]]):
        tensors = {}
        for key, tensor in naming.state(model).items():
            parameter = Parameter(index, key, tuple(tensor.shape), tensor.requires_grad and id(tensor) in held)
            first = described.setdefault(id(tensor), parameter)
            tensors[key] = first if first.model == index else parameter
        models.append(LiveModel(type(own.models[index]).__name__, tensors, *_adapter(own.models[index], held)))

    def group(settings: Mapping[str, Any]) -> LiveGroup:
        plain = {key: _plain(value) for key, value in settings.items() if key not in ("params", "param_names")}
        for tensor in settings["params"]:
            described.setdefault(id(tensor), Parameter(None, str(len(described)), tuple(tensor.shape), True))
        return LiveGroup(plain, tuple(described[id(tensor)] for tensor in settings["params"]))

    optimizers = tuple(
        LiveOptimizer(
            tuple(map(group, optimizer.param_groups)),
            next((i for i, scheduler in enumerate(own.schedulers) if bare(scheduler.optimizer) is optimizer), None),
        )
        for optimizer in own.optimizers
    )
    return Setup(
        tuple(models), optimizers, len(accelerator._custom_objects), bool(accelerator._load_model_state_pre_hook)
    )


def _adapter(model: torch.nn.Module, held: Mapping[int, torch.Tensor]) -> tuple[dict[str, Any], float | None]:
    layers = list(_trained_layers(model, held))
    if not layers:
        return {}, None
    name, alpha = layers[0]
    configs = (vars(module).get("peft_config") for module in model.modules())
    config = next((own[name] for own in configs if isinstance(own, dict) and name in own), None)
    settings = {key: _plain(getattr(config, key)) for key in _LORA_SETTINGS if hasattr(config, key)}
    return settings, alpha if all(math.isclose(alpha, other) for _, other in layers) else None


def _trained_layers(model: torch.nn.Module, held: Mapping[int, torch.Tensor]) -> Iterator[tuple[str, float]]:
    for name, down, scale in naming.lora_layers(model):
        if id(down) in held:
            yield name, scale * len(down)


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else None
    if isinstance(value, tuple | list | set):
        return tuple(map(_plain, sorted(value) if isinstance(value, set) else value))
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return value if isinstance(value, int | float | str) else None
