"""Handle a Trainer subclass with its own loader, such as sentence-transformers', which saves a part of its model."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckptfix.core.checkpoint import Name
from ckptfix.core.tensor import Tensor
from ckptfix.live.process import naming, tensors

_DEPTH = 3  # How far inside the model the saved one is looked for.


def overrides(trainer: Any, method: str) -> bool:
    """Return whether a subclass, or the script, has put code of its own in place of the Trainer's method."""
    subclasses = (kind for kind in type(trainer).__mro__ if kind.__module__ != "transformers.trainer")
    return method in vars(trainer) or any(method in vars(kind) for kind in subclasses)


def saved_part(model: torch.nn.Module, saved: Mapping[Name, Tensor]) -> torch.nn.Module | None:
    """Return the part of the model that has a place for every saved tensor, if only one can be meant."""
    fitting: dict[frozenset[int], tuple[torch.nn.Module, dict[Name, torch.Tensor]]] = {}
    for part in _parts(model, _DEPTH, len(saved)):
        live = naming.match([part], saved)
        if live.keys() == saved.keys() and all(tensor.shape == saved[name].shape for name, tensor in live.items()):
            fitting.setdefault(frozenset(map(id, live.values())), (part, live))
    for part, live in fitting.values():
        if len(fitting) == 1 or all(tensors.equals(tensor, saved[name]) for name, tensor in live.items()):
            return part
    return None


def _parts(module: torch.nn.Module, depth: int, fewest_tensors: int) -> Iterator[torch.nn.Module]:
    """Yield the module and its descendants, down to `depth`, that have at least `fewest_tensors` tensors."""
    if len(naming.state(module)) >= fewest_tensors:
        yield module
        for child in module.children() if depth else ():
            yield from _parts(child, depth - 1, fewest_tensors)
