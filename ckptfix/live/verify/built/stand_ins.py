"""Build modules of the saved shapes, for when the real model is not available."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from ckptfix.core.checkpoint import Name
from ckptfix.core.target import Method, Reception, Resume
from ckptfix.core.tensor import Tensor
from ckptfix.formats import values
from ckptfix.live.process import naming
from ckptfix.live.process.tensors import fill
from ckptfix.models.lora import peft_settings
from ckptfix.models.lora.keys import PARTS, TEXT_MODEL, A, B
from ckptfix.saves import peft_files

_LARGEST = 1000.0  # A counter or a mask may be taken for a parameter, and would overflow in fp16.
_VARIANTS = {*peft_settings.VARIANTS, "trainable_token_indices"} - {"fan_in_fan_out"}
_CONVOLUTIONS: Mapping[int, Any] = {3: torch.nn.Conv1d, 4: torch.nn.Conv2d, 5: torch.nn.Conv3d}


def for_adapter(resume: Resume, dtype: torch.dtype) -> dict[str, torch.nn.Module]:
    """Return stand-ins for the layers under a LoRA adapter, by component, in the order that ckptfix knows.

    Layers of one shape share a weight, to save memory.
    """

    @cache
    def weight(shape: tuple[int, ...]) -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.randn(shape).div_(torch.Size(shape[1:]).numel() ** 0.5).to(dtype), False)

    tensors, places = resume.checkpoint.tensors, resume.loader.weights
    optimized = [name for wanted in resume.loader.optimizers for group in wanted.groups for name in group]
    models: dict[str, torch.nn.Module] = {}
    for name in dict.fromkeys([*filter(places.__contains__, optimized), *places]):
        model = models.setdefault(name.component, torch.nn.Module())
        is_nested = resume.loader.method is Method.LORA and TEXT_MODEL in places[name].key
        path = TEXT_MODEL + name.module if is_nested else name.module
        down, up = tensors[name], tensors.get(name.sibling(B))
        if name.part == A and up:
            sizes = (down.shape[1], up.shape[0], *([down.shape[2:]] if down.shape[2:] else ()))
            kind: Any = _CONVOLUTIONS.get(len(down.shape), torch.nn.Linear)
            layer = kind(*sizes, bias=False, device="meta")
            layer.weight = weight(up.shape[:1] + down.shape[1:])
            _put(model, path, layer)
        elif "lora_" not in str(name):
            _put(model, f"{path}.{name.part}", torch.nn.Parameter(_placeholder(down), False))
    return models


def for_models(resume: Resume, components: Iterable[str]) -> dict[str, torch.nn.Module]:
    """Return a stand-in for each component, with just the keys that the loader wants.

    If the saved keys show a wrapper, the stand-ins get those keys instead.
    """
    keys = {name: place.key for name, place in resume.loader.weights.items()}
    if has_wrapped_keys(resume):
        keys |= {weight.name: weight.key for weight, _ in resume.placed() if weight.name}
    return _modules_with_keys(resume, components, keys)


def for_copying(resume: Resume) -> dict[str, torch.nn.Module]:
    """Return stand-ins that hold the saved tensors' names. No library can load these, so `copy_into` does."""
    keys = {name: ".".join(filter(None, (name.module, name.part))) for name in resume.checkpoint.model_tensors}
    return _modules_with_keys(resume, dict.fromkeys(name.component for name in keys), keys)


def copy_into(models: Iterable[torch.nn.Module], resume: Resume) -> None:
    """Copy each saved tensor into the matching tensor of the models."""
    saved = resume.checkpoint.model_tensors
    for name, tensor in naming.match(list(models), saved).items():
        fill(tensor, saved[name])


def has_wrapped_keys(resume: Resume) -> bool:
    """Return whether the keys load only into a model that the script compiles, or wraps in DDP."""
    return Reception.LEAKED in resume.loader.reception.values()


def is_plain_lora(resume: Resume) -> bool:
    """Return whether the saved tensors alone tell how PEFT would add this adapter to linear and convolution layers."""
    checkpoint = resume.checkpoint
    config = peft_files.config_of(checkpoint)[1]
    if checkpoint.adapter is None or config.get("peft_type", "LORA") != "LORA" or any(map(config.get, _VARIANTS)):
        return False
    others = (name for name in checkpoint.model_tensors if name.part not in PARTS and not name.module.endswith(B))
    return not any("lora_" in str(name) for name in others)


def _modules_with_keys(
    resume: Resume, components: Iterable[str], keys: Mapping[Name, str]
) -> dict[str, torch.nn.Module]:
    """Return a module for each component, with a placeholder for each tensor under its key in `keys`."""
    tensors = resume.checkpoint.tensors
    optimized = [name for wanted in resume.loader.optimizers for group in wanted.groups for name in group]
    models = {component: torch.nn.Module() for component in components}
    for name in dict.fromkeys([*filter(keys.__contains__, optimized), *keys]):
        if name.component in models:
            value = _placeholder(tensors[name])
            is_parameter = name in resume.loader.trained and value.is_floating_point()
            is_parameter = is_parameter and values.is_finite(tensors[name])  # Else it is a mask.
            _put(models[name.component], keys[name], torch.nn.Parameter(value) if is_parameter else value)
    return models


def _placeholder(saved: Tensor) -> torch.Tensor:
    """Return a tensor of the saved shape that is filled with a constant, so that it shows if it is not loaded."""
    if saved.dtype.is_float:
        return torch.full(saved.shape, 0.4321, dtype=torch.float64 if saved.dtype.size == 8 else torch.float32)
    return torch.ones(saved.shape, dtype=getattr(torch, saved.dtype.name))


def _put(model: torch.nn.Module, path: str, item: Any) -> None:
    """Put a module, a parameter or a buffer at a dotted path, and create any missing parent modules.

    This uses torch's private tables, since a layer may have the name of one of a module's methods.
    """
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
    """Return a loss that reaches every trained parameter.

    Random inputs go through each adapted layer. Any other trained parameter is multiplied by noise, in `dtype`.
    """
    generator, terms = torch.Generator().manual_seed(seed), []

    def noise(like: torch.Tensor, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(like.device, dtype)

    for model in models.values():
        layers: list[Any] = [layer for layer in model.modules() if _takes_noise(layer)]
        for layer in layers:
            down = next(iter(layer.lora_A.values())).weight
            output = layer(noise(down, 2, *down.shape[1:]))
            terms.append((output.float() - noise(output, *output.shape)).square().mean())
        covered = {id(parameter) for layer in layers for parameter in layer.parameters()}
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.numel() and id(parameter) not in covered:
                bounded = parameter.clamp(-_LARGEST, _LARGEST).to(dtype)
                terms.append((bounded * noise(parameter, *parameter.shape[-1:])).float().mean())
    return torch.stack(terms).mean()


def loss_of_spares(
    models: Iterable[torch.nn.Module], optimizer: Any, seed: int, dtype: torch.dtype
) -> torch.Tensor | float:
    """Give a gradient to the parameters that the optimizer trains and that are in none of the models."""
    known = {id(parameter) for model in models for parameter in model.parameters()}
    held = (parameter for group in optimizer.param_groups for parameter in group["params"])
    spares = [parameter for parameter in held if parameter.requires_grad and id(parameter) not in known]
    return loss({"": torch.nn.ParameterList(spares)}, seed, dtype) if any(map(torch.numel, spares)) else 0.0


def _takes_noise(layer: Any) -> bool:
    """Return whether this is a LoRA layer on a linear layer or an ungrouped convolution, which can be fed noise."""
    if not (isinstance(layer, LoraLayer) and len(layer.lora_A)) or hasattr(layer, "parameter_name"):
        return False
    base = layer.get_base_layer()
    return isinstance(base, (torch.nn.Linear, *_CONVOLUTIONS.values())) and getattr(base, "groups", 1) == 1
