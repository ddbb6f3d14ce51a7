"""Tell what an exception means: a known fault, a fault of the resume, or a limit of this machine."""

import errno
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptfix.core.proof import OutOfRoomError, Proof, UnverifiableError
from ckptfix.targets.secrets import redacted, summary

_KNOWN = {
    "Attempting to unscale FP16 gradients": (
        "fp16-gradients",
        "the live trained parameters are fp16, whatever the file's are",
        "keep the trained parameters in fp32: give the script its own --mixed_precision fp16, or if it has, update it",
    ),
    "No inf checks were recorded": (
        "optimizer-detached",
        "none of the optimizer's parameters got a gradient, because loading replaced them in the model",
        "load by copying into the existing parameters",
    ),
}

# torch, bitsandbytes and the libraries under them raise most of these as a plain RuntimeError.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED")
_OF_DEVICE = re.compile(
    r"\b(CUDA|HIP|cuDNN|cuFFT|cusolver|cusparse|CUDA driver|Triton) (error|failure)|\bCU[A-Z]+_STATUS_"
    r"|unable to find (an engine|a valid cuDNN)|no kernel image|invalid device ordinal|No CUDA GPUs|NVIDIA driver|NVML"
    r"|not compiled with CUDA|on (a )?CUDA device|CUDA call failed lazily|MPS backend|No GPU found"
    r"|CPU-only version of bitsandbytes",
    re.IGNORECASE,
)
# A lack of some resource, or a failing disk or mount. An absent or forbidden file is not among them.
_OF_SYSTEM = {
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EAGAIN),
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN),
}
_OF_RANKS = re.compile(r"\bNCCL |gloo/transport/|Gloo connect")


def is_out_of_memory(error: BaseException) -> bool:
    return any(isinstance(cause, MemoryError) or _OUT_OF_MEMORY.search(str(cause)) for cause in _with_causes(error))


def is_of_machine(error: BaseException) -> bool:
    """Return whether the device, the system or another rank has failed. That says nothing about a checkpoint."""
    return is_out_of_memory(error) or _is_of_device(error) or _is_of_ranks(error) or _is_of_system(error)


def _is_of_system(error: BaseException) -> bool:
    return any(isinstance(cause, OSError) and cause.errno in _OF_SYSTEM for cause in _with_causes(error))


def _is_of_device(error: BaseException) -> bool:
    return any(
        type(cause).__name__ == "AcceleratorError" or _OF_DEVICE.search(str(cause)) for cause in _with_causes(error)
    )


def _is_of_ranks(error: BaseException) -> bool:
    return any(
        type(cause).__module__ == "torch.distributed" or _OF_RANKS.search(str(cause)) for cause in _with_causes(error)
    )


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and its chain of causes, since a library may raise its own error from the device's."""
    while error is not None:
        yield error
        error = error.__cause__


def record(
    proof: Proof, error: BaseException, code: str | None, doing: str, redact: Callable[[str], str] = redacted
) -> None:
    """Record an exception in the proof, as a failure of the resume or as an obstacle to verifying it.

    An unknown error is a failure under `code`, which is given where it would stop any resume. Without a code, it is
    only an obstacle. `doing` names the activity that raised it.
    """
    text, error_summary = redact(str(error)), summary(error, redact)
    known = next((message for message in _KNOWN if message in text), None)
    if isinstance(error, UnverifiableError):
        proof.obstacle, proof.is_out_of_memory = text, isinstance(error, OutOfRoomError)
    elif is_out_of_memory(error):
        proof.obstacle = f"{proof.device or 'the machine'} ran out of memory; free some, or try another --device"
        proof.is_out_of_memory = True
    elif _is_of_ranks(error):
        proof.obstacle, proof.has_lost_ranks = f"{doing} lost touch with the other processes: {error_summary}", True
    elif _is_of_device(error):
        proof.obstacle = f"{doing} stopped with an error of the device; try again, or another --device: {error_summary}"
    elif _is_of_system(error):
        proof.obstacle = f"{doing} stopped with an error of this machine or its disk: {error_summary}"
    elif known:
        code, cause, needs = _KNOWN[known]
        proof.findings[:] = [finding for finding in proof.findings if finding.code != code]
        proof.fail(code, f'the step stopped with "{known}": {cause}', needs=needs)
    elif "offline mode" in text and "weight_name" in text:
        proof.obstacle = "this diffusers can't load a LoRA folder offline; unset HF_HUB_OFFLINE"
    elif isinstance(error, ImportError) or "not implemented for" in text:
        proof.obstacle = f"{doing} can't be done with these libraries: {error_summary}"
    elif code:
        proof.fail(code, f"{doing} stopped with {error_summary}")
    else:
        proof.obstacle = f"{doing} stopped with {error_summary}"


class StoppedError(Exception):
    """An exception that ends a proof early, once the reason has been recorded in the proof."""


@contextmanager
def stage(proof: Proof, code: str | None, doing: str) -> Iterator[None]:
    """Pass any exception of the block to `record`, and raise `StoppedError` from it."""
    try:
        yield
    except StoppedError:
        raise
    except Exception as error:  # The libraries raise all kinds.
        # In a run that verify builds, a tensor on the wrong device is verify's fault, and not the checkpoint's.
        record(proof, error, None if "on the same device" in str(error) else code, doing)
        raise StoppedError from error
