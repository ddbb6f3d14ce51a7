"""Read and set what a data loader's samplers keep: their generators, counters and lists of indices."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import count, cycle
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from ckptfix.live.data import generators
from ckptfix.live.data.generators import Handle

_MOST_BUCKETS = 1024
as_json = json.JSONEncoder(default=lambda value: value.tolist(), separators=(",", ":")).encode


def chain(loader: Any) -> dict[str, Any]:
    """Return the loader's samplers and the samplers inside them, by their paths."""
    found: dict[str, Any] = {}
    waiting = [("sampler", loader.sampler if loader.batch_sampler is None else loader.batch_sampler)]
    for path, sampler in waiting:
        if not any(sampler is known for known in found.values()):
            found[path] = sampler
            waiting += [(f"{path}.{name}", part) for name, part in _inner_samplers(sampler)]
    return found


def _inner_samplers(sampler: Any) -> Iterator[tuple[str, Any]]:
    for name, value in generators.attributes(sampler).items():
        if name.endswith("samplers") and type(value) in (list, tuple):
            yield from ((f"{name}.{index}", part) for index, part in enumerate(value))
        elif issubclass(type(value), Sampler) or name.endswith("sampler"):
            yield name, value


def generators_of(loader: Any) -> dict[str, Handle]:
    """Return the generators of the loader and its samplers."""
    held = {"loader.generator": loader.generator}
    for path, sampler in chain(loader).items():
        held |= {f"{path}.{name}": value for name, value in generators.attributes(sampler).items()}
    return generators.among(held)


def numbers_of(loader: Any) -> dict[str, Handle]:
    """Return the samplers' attributes that are whole numbers, or lists or arrays of them, or dicts of those."""
    handles = {}
    for path, sampler in chain(loader).items():
        attributes = generators.attributes(sampler)
        for name, value in attributes.items():
            if value is loader.dataset:
                continue
            if type(value) is not torch.Generator and isinstance(value, dict) and len(value) <= _MOST_BUCKETS:
                places = {f"{path}.{name}.{index}": (value, key) for index, key in enumerate(value)}
            else:
                places = {f"{path}.{name}": (attributes, name)}
            for place, (owner, key) in places.items():
                if _holds_indices(owner[key]):
                    handles[place] = Handle(partial(_get, owner, key), partial(_set, owner, key))
                elif _next_of_count(owner[key]):
                    handles[place] = Handle(partial(_get_count, owner, key), partial(_set_count, owner, key))
    return handles


def has_iterator(loader: Any) -> bool:
    """Return whether a sampler holds an iterator that can't be wound back, such as a generator or a `cycle`."""
    held = (value for sampler in chain(loader).values() for value in generators.attributes(sampler).values())
    return any(type(value) in (GeneratorType, cycle) for value in held)


def _next_of_count(value: Any) -> bytes:
    """Return the next number of an `itertools.count` that goes up by one, which only its `repr` shows, or no bytes."""
    match = re.fullmatch(r"count\((\d+)\)", repr(value)) if type(value) is count else None
    return match[1].encode() if match else b""


def _get_count(owner: dict[Any, Any], key: Any) -> bytes:
    return _next_of_count(owner.get(key))


def _set_count(owner: dict[Any, Any], key: Any, state: bytes) -> None:
    if state:
        owner[key] = count(int(state))


def _holds_indices(value: Any) -> bool:
    if type(value) in (list, tuple):
        return not value or _holds_indices(value[0])
    if type(value) is torch.Tensor:
        return value.device.type == "cpu" and not value.is_floating_point()
    return value.dtype.kind in "iu" if type(value) is np.ndarray else isinstance(value, int | np.integer)


def _get(owner: dict[Any, Any], key: Any) -> bytes:
    """Return the value as JSON, or nothing if it holds text, which may be a path or a caption, or other objects."""
    try:
        text = as_json(owner[key])
    except (AttributeError, KeyError, TypeError):
        return b""
    return b"" if '"' in text else text.encode()


def _set(owner: dict[Any, Any], key: Any, state: bytes) -> None:
    if not state:
        return
    value = _like(json.loads(state), owner[key])
    if type(owner[key]) is list:
        owner[key][:] = value  # Another object may hold the same list.
    else:
        owner[key] = value


def _like(value: Any, model: Any) -> Any:
    """Return a JSON value with the tuples and arrays that `model` has in place of lists."""
    if type(model) is torch.Tensor:
        return torch.tensor(value, dtype=model.dtype, device="cpu")
    if type(model) is np.ndarray:
        return np.array(value, dtype=model.dtype)
    if type(model) is tuple:
        return tuple(map(_like, value, model)) if len(value) == len(model) else tuple(value)
    if type(model) is list and model and not isinstance(model[0], int):
        return [_like(item, model[0]) for item in value]
    return value
