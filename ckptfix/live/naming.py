"""Which live tensor each saved name stands for, in models that ckptfix may never have seen."""

import gc
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from ckptfix.checkpoint import Name
from ckptfix.formats.tensor import Tensor
from ckptfix.identity import model_keys
from ckptfix.live.tensors import equals
from ckptfix.lora import keys, leaks

Local = tuple[str, str]  # A name without its component.


def match(
    models: Sequence[torch.nn.Module],
    saved: Mapping[Name, Tensor],
    held: Collection[int] = (),
    *,
    searches: bool = False,
) -> dict[Name, torch.Tensor]:
    """Each component goes to the model with most of its names, and the first of equals.

    `held` has the ids of the optimizers' parameters. With `searches`, any model in the process may be used.
    """
    components: dict[str, dict[Local, Tensor]] = {}
    for name, tensor in saved.items():
        components.setdefault(name.component, {})[name.module, name.part] = tensor
    free = [_aliases(model, held) for model in models]
    live: dict[Name, torch.Tensor] = {}
    for component, wanted in components.items():
        best = max(free, key=lambda own: _overlap(own, wanted), default={})
        if _overlap(best, wanted):
            free = [own for own in free if own is not best]
        elif searches:  # Of a teacher and its copies, only the values tell which was meant.
            others = [_aliases(model, held) for model in roots() if not any(model is known for known in models)]
            best = max(others, key=lambda own: (_overlap(own, wanted), _agrees(own, wanted)), default={})
        live |= {Name(component, *local): best[local] for local in wanted if local in best}
    return live


def roots() -> list[torch.nn.Module]:
    """Every model in the process that is no part of another."""
    modules = [item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module)]
    children = {id(child) for module in modules for child in vars(module).get("_modules", {}).values()}
    return [module for module in modules if id(module) not in children and "_modules" in vars(module)]


def _aliases(model: torch.nn.Module, held: Collection[int]) -> dict[Local, torch.Tensor]:
    state: Mapping[str, Any] = model.state_dict(keep_vars=True)
    names = model_keys.names("", state)
    aliases: dict[Local, torch.Tensor] = {}
    for key, tensor in state.items():
        for local in _locals(key, names[key]) if isinstance(tensor, torch.Tensor) else ():
            if local not in aliases or id(tensor) in held:  # Of two adapters on a layer, the one that trains.
                aliases[local] = tensor
    return aliases


def _locals(key: str, whole: Name) -> Iterator[Local]:
    yield whole.module, whole.part
    bare = leaks.stripped(key, adapter_name=True).removeprefix("base_model.model.")
    yield bare.rpartition(".")[::2]
    if parsed := keys.parse(key, "unet"):
        yield parsed.name.module, parsed.name.part
    if parsed := keys.parse(f"unet.x.{bare}"):  # As PEFT's own files have it.
        yield parsed.name.module.removeprefix("x."), parsed.name.part


def _overlap(own: Mapping[Local, torch.Tensor], wanted: Mapping[Local, Tensor]) -> int:
    return sum(1 + (own[local].shape == tensor.shape) for local, tensor in wanted.items() if local in own)


def _agrees(own: Mapping[Local, torch.Tensor], wanted: Mapping[Local, Tensor]) -> bool:
    return all(equals(own[local], wanted[local]) for local in list(wanted)[:8] if local in own)
