"""Make RNG states for a new rank, in the same form as the first rank's, without importing torch."""

import hashlib
import random
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from ckptfix.commands.set_command.draft import RefusedError
from ckptfix.core.checkpoint import State
from ckptfix.core.tensor import InMemory, Tensor, tensors_in
from ckptfix.formats.inert import Call

_PYTHON, _NUMPY, _TORCH = ("random_state", "python"), ("numpy_random_seed", "numpy"), ("torch_manual_seed", "cpu")
_CPU_BYTES = 5056  # The seed, three counters, the Mersenne Twister's 624 words, and spare normal samples.
_DEVICE_BYTES = (16, 816)  # Philox's seed and offset. Before torch 2.1, 800 bytes of filler came first.


def for_rank(first: State, rank: int) -> State:
    """Return RNG states for `rank`, seeded from those of the first rank.

    The same checkpoint always gives the same states, and no two ranks get the same seed.
    """
    digest = hashlib.sha256(b"".join(chunk for tensor in tensors_in(dict(first)) for chunk in tensor.chunks()))
    seed = (int.from_bytes(digest.digest()[:4], "little") + rank) % 2**32

    def seeded(key: str, value: Any) -> Any:
        if key in _PYTHON:
            return random.Random(seed).getstate()
        if key in _NUMPY:
            return _numpy_state(value, seed)
        if key in _TORCH:
            return _cpu_state(value, seed)
        # A list has one state for each device of the machine. The new rank may be on a device beyond its end.
        if isinstance(value, list) and value:
            return [_device_state(value[0], seed)] * max(len(value), rank + 1)
        return _device_state(value, seed) if isinstance(value, Tensor) else value

    return {key: seeded(key, value) for key, value in first.items()}


def for_trainer(first: State, *, is_distributed: bool) -> State:
    """Return the RNG states in the form that transformers' Trainer loads.

    It keeps its own device's state when there is one process, and a list of all devices' states when there are several.
    """

    def shaped(key: str, value: Any) -> Any:
        if is_distributed and isinstance(value, Tensor) and key not in _TORCH:
            return [value]
        return value[0] if not is_distributed and isinstance(value, list) and value else value

    return {key: shaped(key, value) for key, value in first.items()}


def _twister_words(seed: int) -> Any:
    """Return the 624 words of a Mersenne Twister that has just been given this seed."""
    return np.random.RandomState(seed).get_state(legacy=False)["state"]["key"]


def _numpy_state(state: Any, seed: int) -> tuple[Any, ...]:
    """Return a newly seeded numpy RNG state, in the same form as `state`.

    The seed's bits are flipped, since torch uses the same generator and would otherwise get the same words.
    """
    words = _twister_words(seed ^ 0xFFFFFFFF)
    match state:
        case ("MT19937", list(), *_):  # `repair` writes this form for old libraries.
            return "MT19937", words.tolist(), 624, 0, 0.0
        case ("MT19937", Call(state=(version, (624,), dtype, is_fortran, saved)) as array, *_):
            data = words.astype("<u4").tobytes()
            held = replace(saved, args=(data.decode("latin1"), "latin1")) if isinstance(saved, Call) else data
            return "MT19937", replace(array, state=(version, (624,), dtype, is_fortran, held)), 624, 0, 0.0
    raise _unknown_form_error("numpy's")


def _cpu_state(state: Any, seed: int) -> Tensor:
    """Return the CPU RNG state that `torch.manual_seed(seed)` leaves."""
    if not (isinstance(state, Tensor) and state.shape == (_CPU_BYTES,) and state.nbytes == _CPU_BYTES):
        raise _unknown_form_error("torch's")
    data = struct.pack("<QiiQ", seed, 1, 1, 0) + _twister_words(seed).astype("<u8").tobytes()
    return Tensor.dense(state.dtype, state.shape, InMemory(data.ljust(_CPU_BYTES, b"\0")))


def _device_state(state: Any, seed: int) -> Tensor:
    """Return a copy of a device's RNG state with this seed and an offset of 0."""
    if not (isinstance(state, Tensor) and state.nbytes in _DEVICE_BYTES):
        raise _unknown_form_error("the device's")
    return Tensor.dense(
        state.dtype, state.shape, InMemory(b"".join(state.chunks())[:-16] + struct.pack("<QQ", seed, 0))
    )


def _unknown_form_error(whose: str) -> RefusedError:
    message = f"{whose} random state is in a form that ckptfix can't make another of"
    return RefusedError(message, "move the random states' files away; each process then starts from the script's seed")
