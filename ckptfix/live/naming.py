"""Finding a process's objects, and which live tensor each saved name stands for."""

import gc
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from ckptfix.checkpoint import Name
from ckptfix.formats.tensor import Tensor
from ckptfix.identity import matching
from ckptfix.identity.matching import Local, Wanted
from ckptfix.live.tensors import equals
from ckptfix.lora.keys import A


def match(
    models: Sequence[torch.nn.Module],
    saved: Mapping[Name, Tensor],
    held: Collection[int] = (),
    *,
    searches: bool = False,
) -> dict[Name, torch.Tensor]:
    """`held` has the ids of the optimizers' parameters. With `searches`, any model in the process may be used."""
    live = matching.match([aliases(model, held) for model in models], saved, _agrees)
    placed = {name.component for name in live}
    rest = {c: wanted for c, wanted in matching.by_component(saved).items() if searches and c not in placed}
    others = [aliases(model, held) for model in (roots() if rest else ()) if all(model is not own for own in models)]
    for component, wanted in rest.items():  # Of a teacher and its copies, only the values tell which was meant.
        best = max(others, key=lambda own: (matching.overlap(own, wanted), _agrees(own, wanted)), default={})
        live |= {Name(component, *local): best[local] for local in wanted if local in best}
    return live


def aliases(model: torch.nn.Module, held: Collection[int] = ()) -> dict[Local, torch.Tensor]:
    return matching.aliases(state(model), lambda tensor: id(tensor) in held)


def state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, torch.Tensor)}


def instances(kind: type) -> list[Any]:
    """Without running any code of the process's objects, some of which are lazy."""
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]


def roots() -> list[torch.nn.Module]:
    """Every model in the process that is no part of another."""
    modules = instances(torch.nn.Module)
    children = {id(child) for module in modules for child in vars(module).get("_modules", {}).values()}
    return [bare(module) for module in modules if id(module) not in children and "_modules" in vars(module)]


def bare(model: torch.nn.Module) -> torch.nn.Module:
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


def lora_layers(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor, float]]:
    """For each of PEFT's adapters on each layer: its name, its A, and its scale."""
    for layer in model.modules():
        downs, scales = getattr(layer, A, None), getattr(layer, "scaling", None)
        if isinstance(downs, torch.nn.ModuleDict) and isinstance(scales, dict):
            yield from ((name, down.get_parameter("weight"), scales[name]) for name, down in downs.items())


def average() -> Any:
    """The process's EMA, if it has one with `shadow_params`."""
    named = (item for item in gc.get_objects() if "EMA" in type(item).__name__.upper() and type(item).__dictoffset__)
    return next((item for item in named if "shadow_params" in object.__getattribute__(item, "__dict__")), None)


def _agrees(own: Mapping[Local, torch.Tensor], wanted: Wanted) -> bool:
    return all(equals(own[local], wanted[local]) for local in list(wanted)[:8] if local in own)
