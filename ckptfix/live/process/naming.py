"""Find a process's objects, and which live tensor each saved name stands for."""

import gc
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import torch

from ckptfix.core.checkpoint import Name
from ckptfix.core.tensor import Tensor
from ckptfix.live.process.tensors import equals
from ckptfix.models import matching
from ckptfix.models.lora import leaks
from ckptfix.models.lora.keys import A
from ckptfix.models.matching import Local, Wanted
from ckptfix.targets import running
from ckptfix.targets.scripts import rescaling, script_text


def match(
    models: Sequence[torch.nn.Module],
    saved: Mapping[Name, Tensor],
    held: Collection[int] = (),
    *,
    searches: bool = False,
) -> dict[Name, torch.Tensor]:
    """Return the live tensor that each saved name stands for. Names without one are left out.

    `held` has the ids of the optimizers' parameters. With `searches`, any model in the process may be used.
    """
    live = _of_named_adapters(models, saved)
    unnamed = {name: tensor for name, tensor in saved.items() if name not in live}
    live |= matching.match([aliases(model, held) for model in models], unnamed, _agrees) if unnamed else {}
    placed = {name.component for name in live}
    rest = {
        component: wanted
        for component, wanted in matching.by_component(saved).items()
        if searches and component not in placed
    }
    others = [
        aliases(model, held) for model in (roots() if rest else ()) if all(model is not given for given in models)
    ]
    for component, wanted in rest.items():  # Only the values tell a teacher model from its copies.
        inner = [part for model in models for part in _inner(model, wanted, held) if _agrees(part, wanted)]
        best = max(
            [*inner, *others], key=lambda live: (matching.overlap(live, wanted), _agrees(live, wanted)), default={}
        )
        live |= {Name(component, *local): best[local] for local in wanted if local in best}
    return live


def _of_named_adapters(models: Sequence[torch.nn.Module], saved: Mapping[Name, Tensor]) -> dict[Name, torch.Tensor]:
    """Match the components that are named after one of a model's several adapters, as PEFT names their folders."""
    live: dict[Name, torch.Tensor] = {}
    for model, (component, wanted) in product(models, matching.by_component(saved).items()):
        if component in (names := getattr(model, "peft_config", ())) and len(names) > 1:
            own = {key: tensor for key, tensor in state(model).items() if f".{component}." in f"{key}."}
            found = matching.aliases(_as_peft_saves(own, component), lambda _: False)
            live |= {Name(component, *local): found[local] for local in wanted if local in found}
    return live


def _inner(model: torch.nn.Module, wanted: Wanted, held: Collection[int]) -> Iterator[dict[Local, torch.Tensor]]:
    """Yield the parts of a model that may have been saved by themselves, as sentence-transformers saves its encoder."""
    ending = "." + ".".join(filter(None, next(iter(wanted))))
    tensors = state(model)
    for key in tensors:
        plain = leaks.unnamed(key)
        if plain.endswith(ending):
            prefix = plain.removesuffix(ending) + "."
            part = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
            yield matching.aliases(part, lambda tensor: id(tensor) in held)


def aliases(model: torch.nn.Module, held: Collection[int] = ()) -> dict[Local, torch.Tensor]:
    """Return a model's tensors under every name that they may have been saved with."""
    tensors = state(model)
    found = matching.aliases(tensors, lambda tensor: id(tensor) in held)
    active = getattr(model, "active_adapter", None) if hasattr(model, "peft_config") else None
    as_saved = _as_peft_saves(tensors, active) if isinstance(active, str) else {}
    return matching.aliases(as_saved, lambda tensor: id(tensor) in held) | found


def _as_peft_saves(tensors: Mapping[str, torch.Tensor], name: str) -> dict[str, torch.Tensor]:
    """Return an adapter's tensors under the keys that PEFT writes, which lack the adapter's name."""
    keys = (f"prompt_encoder.{name}.{part}_embedding" for part in ("frozen", "trainable"))
    if parts := [tensors[key] for key in keys if key in tensors]:  # A cartridge's two parts are saved as one tensor.
        return {"prompt_embeddings": parts[0] if len(parts) == 1 else torch.cat(parts).detach()}
    # `matching` already knows the default name, except in the second copy that PEFT saves of resized embeddings.
    marker = f".modules_to_save.{name}." if name == "default" else f".{name}."
    return {f"{key}.".replace(f".{name}.", ".")[:-1]: value for key, value in tensors.items() if marker in f"{key}."}


def state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors of a model's state dict. They are the live objects, and not detached ones."""
    return {key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, torch.Tensor)}


def instances(kind: type) -> list[Any]:
    """Return every instance of a class in the process, without running any object's code, since some are lazy."""
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]


def roots() -> list[torch.nn.Module]:
    """Return every model in the process that is not a part of another."""
    modules = instances(torch.nn.Module)
    children = {id(child) for module in modules for child in vars(module).get("_modules", {}).values()}
    return [bare(module) for module in modules if id(module) not in children and "_modules" in vars(module)]


def bare(model: torch.nn.Module) -> torch.nn.Module:
    """Return the model without its DistributedDataParallel wrapper."""
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


def lora_layers(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor, float]]:
    """Yield the name, the A weight and the scale of each LoRA adapter on each layer, PEFT's or kohya's.

    If the script sets the scale as it trains, this gives the one that the layer was built with.
    """
    is_rescaled = rescaling.is_in_training_loop(script_text.source(running.typed_command()) or "")
    for layer in model.modules():
        downs, scales = getattr(layer, A, None), getattr(layer, "scaling", None)
        if isinstance(downs, torch.nn.ModuleDict) and isinstance(scales, dict):
            for name, down in downs.items():
                yield name, down.get_parameter("weight"), _built_scale(layer, name) if is_rescaled else scales[name]
        # kohya's scale follows from this buffer as it is built. A load then overwrites the buffer, and not the scale.
        weight = getattr(dict(layer.named_children()).get("lora_down"), "weight", None)
        alpha = None if weight is None else dict(layer.named_buffers(recurse=False)).get("alpha")
        if isinstance(weight, torch.Tensor) and alpha is not None and alpha.numel() == 1 and len(weight):
            yield "", weight, float(alpha) / len(weight)


def _built_scale(layer: Any, name: str) -> float:
    is_stabilized = getattr(layer, "use_rslora", {}).get(name)
    return float(layer.lora_alpha[name] / layer.r[name] ** (0.5 if is_stabilized else 1))


def find_ema() -> Any:
    """Return the process's EMA object if it has one with `shadow_params`, and otherwise None."""
    return next((item for item, attributes in of_class_named("(?i)ema") if "shadow_params" in attributes), None)


def of_class_named(pattern: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each of the process's objects that has this pattern in its class's name, with its attributes."""
    search = re.compile(pattern).search
    named = (item for item in gc.get_objects() if search(type(item).__name__) and type(item).__dictoffset__)
    return ((item, object.__getattribute__(item, "__dict__")) for item in named)


def _agrees(live: Mapping[Local, torch.Tensor], wanted: Wanted) -> bool:
    """Return whether the first eight saved tensors equal their live ones, where there are live ones."""
    return all(equals(live[local], wanted[local]) for local in list(wanted)[:8] if local in live)
