"""Choose a proof's device, and read its memory and RNG state. Each kind of device has its module in torch."""

import sys
from typing import Any

import psutil
import torch

from ckptfix.core import wording
from ckptfix.core.proof import OutOfRoomError, UnverifiableError
from ckptfix.core.target import Precision

DTYPES = {Precision.NO: torch.float32, Precision.FP16: torch.float16, Precision.BF16: torch.bfloat16}


def is_plug_in(kind: str) -> bool:
    """Return whether a package has added this kind of device to torch."""
    return kind == torch._C._get_privateuse1_backend_name() and hasattr(torch, kind)


def choose(name: str | None) -> torch.device:
    """Return the named device, and make it torch's current one. CUDA counts within CUDA_VISIBLE_DEVICES."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "mps" and not (torch.backends.mps.is_available() and torch.amp.is_autocast_available("mps")):
        raise UnverifiableError("this torch has no mps device with autocast; try --device cpu")
    if device.type in ("cpu", "mps"):
        return device
    device = torch.device(device.type, device.index or 0)
    if not backend(device).is_available() or device.index >= backend(device).device_count():
        raise UnverifiableError(f"torch finds no {device} on this machine; try --device cpu")
    backend(device).set_device(device)
    return device


def backend(device: torch.device) -> Any:
    """Return `torch.cuda`, or its like for another kind of device."""
    return getattr(torch, device.type)


def describe(device: torch.device) -> str:
    """Return the device's name for a report, with its model if torch knows that."""
    name_of = getattr(backend(device), "get_device_name", None)
    return f"{device} ({name_of(device)})" if name_of else device.type


def peak_memory(device: torch.device) -> int:
    """Return the most that was allocated on the device, or the process's resident size if the device doesn't count."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if hasattr(backend(device), "max_memory_allocated"):
        return int(backend(device).max_memory_allocated(device))
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def require_memory(needed: int) -> None:
    """Raise if fewer than `needed` bytes of main memory are free.

    A GPU raises an error when it is full, but Linux kills a process that fills the main memory.
    """
    if (free := psutil.virtual_memory().available) < needed:
        raise OutOfRoomError(
            f"it needs at least {wording.size(needed)} of memory, and {wording.size(free)} is free; "
            "try a larger machine, or a GPU"
        )


def saved_random_state(states: Any, device: torch.device) -> Any:
    """Return this device's RNG state from a file of accelerate's or the Trainer's, or None if it has none.

    The file holds one state, or a list with one for each device that the run could see.
    """
    saved = states.get(f"torch_{device.type}_manual_seed", states.get(device.type))
    if isinstance(saved, list):
        index = device.index or 0
        return saved[index] if index < len(saved) else None
    return saved


def require_generators(device: torch.device) -> None:
    """Raise the device's error if its RNG state can't be set. accelerate hides such an error while it loads."""
    torch.set_rng_state(torch.get_rng_state())
    if device.type != "cpu":
        backend(device).set_rng_state(backend(device).get_rng_state(device), device)
