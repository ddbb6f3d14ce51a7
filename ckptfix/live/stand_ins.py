"""Modules of the saved shapes, for when the real model is not to be had."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from ckptfix.formats import values
from ckptfix.formats.tensor import Tensor
from ckptfix.lora.keys import TEXT_MODEL, A, B
from ckptfix.target import Method, Resume

_CONVOLUTIONS: Mapping[int, Any] = {3: torch.nn.Conv1d, 4: torch.nn.Conv2d, 5: torch.nn.Conv3d}


def for_adapter(resume: Resume, dtype: torch.dtype) -> dict[str, torch.nn.Module]:
    """The adapted layers, in the order that ckptfix knows. Those of one shape share a weight, to save memory."""

    @cache
    def weight(shape: tuple[int, ...]) -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.randn(shape).div_(torch.Size(shape[1:]).numel() ** 0.5).to(dtype), False)

    tensors, places = resume.checkpoint.tensors, resume.loader.weights
    optimized = [name for wanted in resume.loader.optimizers for group in wanted.groups for name in group]
    models: dict[str, torch.nn.Module] = {}
    for name in dict.fromkeys([*filter(places.__contains__, optimized), *places]):
        model = models.setdefault(name.component, torch.nn.Module())
        is_nested = resume.loader.method is Method.LORA and TEXT_MODEL in places[name].key
        path, down, up = TEXT_MODEL * is_nested + name.module, tensors[name], tensors.get(name.sibling(B))
        if name.part == A and up:
            sizes = (down.shape[1], up.shape[0], *([down.shape[2:]] if down.shape[2:] else ()))
            kind: Any = _CONVOLUTIONS.get(len(down.shape), torch.nn.Linear)
            layer = kind(*sizes, bias=False, device="meta")
            layer.weight = weight(up.shape[:1] + down.shape[1:])
            _put(model, path, layer)
        elif "lora_" not in str(name):
            _put(model, f"{path}.{name.part}", torch.nn.Parameter(_unlike(down), False))
    return models


def for_models(resume: Resume, components: Iterable[str]) -> dict[str, torch.nn.Module]:
    """Each has just the keys that the loader wants."""
    tensors, places = resume.checkpoint.tensors, resume.loader.weights
    optimized = [name for wanted in resume.loader.optimizers for group in wanted.groups for name in group]
    models = {component: torch.nn.Module() for component in components}
    for name in dict.fromkeys([*filter(places.__contains__, optimized), *places]):
        if name.component in models:
            value = _unlike(tensors[name])
            is_parameter = name in resume.loader.trained and values.is_finite(tensors[name])  # Else it is a mask.
            _put(models[name.component], places[name].key, torch.nn.Parameter(value) if is_parameter else value)
    return models


def _unlike(saved: Tensor) -> torch.Tensor:
    if saved.dtype.is_float:
        return torch.full(saved.shape, 0.4321, dtype=torch.float64 if saved.dtype.size == 8 else torch.float32)
    return torch.ones(saved.shape, dtype=getattr(torch, saved.dtype.name))


def _put(model: torch.nn.Module, path: str, item: Any) -> None:
    """By the private tables, since a layer may have the name of one of a module's methods."""
    *parents, last = path.split(".")
    for word in parents:
        model = model._modules.setdefault(word, torch.nn.Module())  # type: ignore[assignment]
    if isinstance(item, torch.nn.Module):
        model._modules[last] = item
    elif isinstance(item, torch.nn.Parameter):
        model._parameters[last] = item
    else:
        model._buffers[last] = item


def loss(models: Mapping[str, torch.nn.Module], seed: int, dtype: torch.dtype) -> torch.Tensor:
    """Random inputs through each adapted layer. Any other trained parameter is multiplied by them, in `dtype`."""
    chance, terms = torch.Generator().manual_seed(seed), []

    def noise(like: torch.Tensor, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=chance).to(like.device, dtype)

    for model in models.values():
        layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, LoraLayer) and len(layer.lora_A)]
        for layer in layers:
            down = next(iter(layer.lora_A.values())).weight
            output = layer(noise(down, 2, *down.shape[1:]))
            terms.append((output.float() - noise(output, *output.shape)).square().mean())
        covered = {id(parameter) for layer in layers for parameter in layer.parameters()}
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.numel() and id(parameter) not in covered:
                terms.append((parameter.to(dtype) * noise(parameter, *parameter.shape[-1:])).float().mean())
    return torch.stack(terms).mean()
