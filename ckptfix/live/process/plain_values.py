"""Look into the dicts and lists that a script saves. A small weight, such as a temperature, may be a number there."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

_DEPTH, _LONGEST_LIST = 3, 1024


def nested(value: Any, depth: int) -> Iterator[Any]:
    """Yield a value, and what is in its dicts, lists and tuples down to this depth."""
    yield value
    if depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from nested(item, depth - 1)


def hold(saved: Iterable[object], weight: torch.Tensor) -> bool:
    """Return whether some saved value has this weight in it, as a Python number or a list of those."""
    if weight.numel() > _LONGEST_LIST:
        return False
    plain = [item for value in saved for item in nested(value, _DEPTH) if type(item) in (float, list)]
    return weight.tolist() in plain or (weight.numel() == 1 and weight.item() in plain)
