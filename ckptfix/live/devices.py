"""The device that a proof runs on, and its memory."""

import sys

import psutil
import torch

from ckptfix import wording
from ckptfix.proof import UnverifiableError
from ckptfix.target import Precision

DTYPES = {Precision.NO: torch.float32, Precision.FP16: torch.float16, Precision.BF16: torch.bfloat16}


def choose(name: str | None) -> torch.device:
    if name == "cpu" or not (name or torch.cuda.is_available()):
        return torch.device("cpu")
    if name == "mps":
        if not (torch.backends.mps.is_available() and torch.amp.autocast_mode.is_autocast_available("mps")):
            raise UnverifiableError("this torch has no mps device with autocast; try --device cpu")
        return torch.device("mps")
    device = torch.device("cuda", int((name or "").partition(":")[2] or 0))
    if not torch.cuda.is_available() or device.index >= torch.cuda.device_count():
        raise UnverifiableError(f"torch finds no {device} on this machine; try --device cpu")
    torch.cuda.set_device(device)
    return device


def describe(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def require_memory(needed: int) -> None:
    """A GPU raises an error when it is full, but Linux kills a process that fills the main memory."""
    if (free := psutil.virtual_memory().available) < needed:
        raise UnverifiableError(
            f"it needs at least {wording.size(needed)} of memory, and {wording.size(free)} is free; "
            "try a larger machine, or a GPU"
        )
