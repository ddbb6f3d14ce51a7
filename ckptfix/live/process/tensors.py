"""Compare, hash and fill live tensors, using the tensors that ckptfix's readers see in the files."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ckptfix.core.tensor import Tensor
from ckptfix.formats.inert import Call, Global


def equals(live: Any, saved: Any) -> bool:
    """Return whether a live value equals a saved one exactly. A live dict may have more keys than the saved one.

    A saved tensor is first cast to the live tensor's dtype, as loading does.
    """
    if isinstance(saved, Tensor):
        return _equals_tensor(torch.as_tensor(live), saved) if isinstance(live, torch.Tensor | int | float) else False
    if isinstance(saved, dict):
        return isinstance(live, dict) and all(key in live and equals(live[key], item) for key, item in saved.items())
    if isinstance(saved, list | tuple):
        return isinstance(live, list | tuple) and len(live) == len(saved) and all(map(equals, live, saved))
    if isinstance(saved, Call | Global):
        return True  # Only its own class could compare such an object, for example a numpy number.
    if isinstance(live, torch.Tensor):
        return isinstance(saved, int | float) and live.numel() == 1 and live.item() == saved
    return bool(live == saved)


def _equals_tensor(live: torch.Tensor, saved: Tensor) -> bool:
    if live.shape != saved.shape or live.is_meta:
        return False
    flat, start = live.detach().reshape(-1), 0
    for chunk in saved.chunks():
        stop = start + len(chunk) // saved.dtype.size
        if live.dtype != getattr(torch, saved.dtype.name):
            chunk = _bytes(_tensor(chunk, saved).to(live.dtype))
        if _bytes(flat[start:stop]) != chunk:  # Bits are compared, so that NaN equals NaN.
            return False
        start = stop
    return True


def _bytes(numbers: torch.Tensor) -> bytes:
    """Return a flat tensor's raw bytes.

    DLPack is used because a storage that `numpy()` has seen can never be resized again.
    """
    dense = numbers.cpu() if numbers.stride() == (1,) else numbers.cpu().clone(memory_format=torch.contiguous_format)
    return np.from_dlpack(dense.view(torch.uint8)).tobytes()


def is_finite(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has no NaN or infinity. Both show in its extremes, which take no memory to find."""
    numbers = tensor.detach()
    if numbers.is_sparse:
        numbers = numbers.coalesce().values()
    if numbers.is_complex() or numbers.element_size() == 1:  # torch finds no extremes of those, or of fp8.
        numbers = numbers.abs() if numbers.is_complex() else numbers.bfloat16()
    return not numbers.numel() or all(map(math.isfinite, torch.aminmax(numbers)))


def is_plain(value: Any) -> bool:
    """Return whether it is a dense tensor of real numbers, with values that can be read as they are."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    has_own_operations = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return value.layout is torch.strided and not (has_own_operations or value.is_meta or value.is_complex())


def has_nan(tensor: torch.Tensor) -> bool:
    return has_numbers(tensor) and bool(tensor.detach().amax().isnan())


def has_numbers(tensor: torch.Tensor) -> bool:
    """Return whether this is an ordinary tensor of floats whose extremes torch can find."""
    is_float = is_plain(tensor) and tensor.is_floating_point()
    return is_float and tensor.element_size() > 1 and tensor.numel() > 0


def digest(tensors: Iterable[torch.Tensor], limit: int | None = None) -> str:
    """Return a SHA-256 hash of the first `limit` values of each tensor, or of all values if there is no limit."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        if not tensor.is_meta:
            # It is copied, since a storage that numpy has seen can never be resized again.
            numbers = tensor.detach().reshape(-1)[:limit]
            numbers = (torch.view_as_real(numbers) if numbers.is_complex() else numbers).to(
                "cpu", torch.float32, copy=True
            )
            hashed.update(numbers.numpy().tobytes())
    return hashed.hexdigest()


def fill(live: torch.Tensor, saved: Tensor) -> None:
    """Copy a saved tensor into a live one in place, so that whatever holds the live tensor goes on holding it."""
    dense, start = live.detach().contiguous(), 0
    for piece in pieces(saved):
        dense.view(-1)[start : start + len(piece)] = piece
        start += len(piece)
    if not live.is_contiguous():
        live.detach().copy_(dense)


def pieces(saved: Tensor) -> Iterator[torch.Tensor]:
    """Return an iterator over a saved tensor's values, in flat chunks."""
    return (_tensor(chunk, saved) for chunk in saved.chunks())


def _tensor(chunk: bytes, saved: Tensor) -> torch.Tensor:
    return torch.frombuffer(bytearray(chunk), dtype=getattr(torch, saved.dtype.name))
