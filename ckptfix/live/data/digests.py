"""Short digests that tell whether a batch, or a sampler's indices, are the ones that were recorded."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ckptfix.live.data import samplers

_VALUES, _ITEMS = 1024, 64  # A digest covers about this many values of a tensor, and items of a list.


def of_text(text: str) -> str:
    return _of_pieces([text.encode(errors="replace")])


def of_state(state: bytes) -> str:
    return _of_pieces([state])


def of_indices(batches: list[Any]) -> str:
    return of_text(samplers.as_json(batches))


def of_batch(batch: Any) -> str:
    """Return a digest of a batch's numbers and shapes.

    Text is left out, since it may be paths that move with the dataset. So are the values on a device, since reading
    them would sync it.
    """
    return _of_pieces(_pieces(batch))


def _of_pieces(pieces: Iterable[bytes]) -> str:
    hashed = hashlib.sha256()
    for piece in pieces:
        hashed.update(piece)
    return hashed.hexdigest()[:16]


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        yield str(tuple(value.shape)).encode()
        if value.device.type == "cpu" and not value.is_complex():
            sample = value.detach().reshape(-1)[:: value.numel() // _VALUES | 1]
            yield sample.to(torch.float64, copy=True).numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield value.reshape(-1)[:: value.size // _VALUES | 1].tobytes()
    elif isinstance(value, int | float):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str)[:_ITEMS]:  # A collate function may build its dict from a set.
            yield from _pieces(value[key])
    elif isinstance(value, list | tuple):
        for item in value[:_ITEMS]:
            yield from _pieces(item)
