"""What an exception means: a known fault, a fault of the resume, or a limit of this machine."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptfix.proof import Proof, UnverifiableError
from ckptfix.targets.secrets import redacted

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


def summary(error: BaseException, redact: Callable[[str], str] = redacted) -> str:
    """Secrets are taken out before the text is shortened, since a part of one could not be recognised."""
    words = " ".join(redact(str(error)).splitlines()[:2]).split()
    return f"{type(error).__name__}: {' '.join(words)[:400]}"


def record(
    proof: Proof, error: BaseException, code: str | None, doing: str, redact: Callable[[str], str] = redacted
) -> None:
    """`code` is for an error that would stop any resume. Without one, an unknown error is no verdict."""
    text, told = redact(str(error)), summary(error, redact)
    known = next((message for message in _KNOWN if message in text), None)
    if isinstance(error, UnverifiableError):
        proof.obstacle = text
    elif isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", text):
        proof.obstacle = f"{proof.device or 'the machine'} ran out of memory; free some, or try another --device"
    elif known:
        code, cause, needs = _KNOWN[known]
        proof.findings[:] = [finding for finding in proof.findings if finding.code != code]
        proof.fail(code, f'the step stopped with "{known}": {cause}', needs=needs)
    elif "offline mode" in text and "weight_name" in text:
        proof.obstacle = "this diffusers can't load a LoRA folder offline; unset HF_HUB_OFFLINE"
    elif isinstance(error, ImportError) or "not implemented for" in text:
        proof.obstacle = f"{doing} can't be done with these libraries: {told}"
    elif code:
        proof.fail(code, f"{doing} stopped with {told}")
    else:
        proof.obstacle = f"{doing} stopped with {told}"


class StoppedError(Exception):
    """The proof has been told why."""


@contextmanager
def stage(proof: Proof, code: str | None, doing: str) -> Iterator[None]:
    try:
        yield
    except StoppedError:
        raise
    except Exception as error:  # The libraries raise all kinds.
        record(proof, error, code, doing)
        raise StoppedError from error
