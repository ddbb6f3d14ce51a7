"""The random states are in a form that the target's libraries can't load.

numpy 2 renamed `numpy.core` to `numpy._core`, and safe loading accepts only the installed name. Beside torch 2.6 or
later, accelerate before 1.1 and transformers before 4.48 can't load a numpy array at all. accelerate logs the failure
at INFO and goes on with other noise and another data order. Its 0.32 and 0.33, which old kohya installations have, stop
with `KeyError: 'step'` instead, as they do for any file of an earlier release. transformers' Trainer stops with
"Weights only load failed". CUDA's states were 816 bytes up to torch 2.0, of which later releases take only the
last 16. The fix writes the same numbers in a form that loads.
"""

import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckptfix.core.behavior import Reaction
from ckptfix.core.edits import PutFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.core.tensor import InMemory, Tensor
from ckptfix.formats.inert import Call, Global

CODE = "random-state-outdated"


def needs_step(resume: Resume) -> bool:
    """Return whether the loader stops unless it can read a `step` from the random states."""
    libraries = resume.target.libraries
    is_affected = libraries.at_least("accelerate", 0, 32) and not libraries.at_least("accelerate", 0, 34)
    return is_affected and resume.loader.behavior.random_states.has_step


def check(resume: Resume) -> Iterator[Finding]:
    libraries, form = resume.target.libraries, resume.loader.behavior.random_states
    is_numpy_2, requires_step = libraries.at_least("numpy", 2), needs_step(resume)
    takes_arrays = libraries.has(form.arrays_since) or not libraries.at_least("torch", 2, 6)
    wanted = Global(f"numpy.{'_core' if is_numpy_2 else 'core'}.multiarray", "_reconstruct")

    def converted(part: Any) -> Any:
        if not (isinstance(part, Call) and isinstance(part.function, Global) and part.function.name == wanted.name):
            return part
        if not takes_arrays and (words := _words(part)):
            return words
        return replace(part, function=wanted) if part.function != wanted else part

    # `step` counts accumulated batches, and saves follow a full step.
    counter = {"step": 0} if form.has_step else {}
    key, cuda_key = form.numpy_key, form.cuda_key
    edits, is_only_cuda = [], True
    for file, state in resume.checkpoint.random_states.items():
        seed = tuple(map(converted, state[key]))
        is_outdated = seed != state[key] or (requires_step and "step" not in state)
        cuda = _short_cuda_state(state.get(cuda_key)) if libraries.at_least("torch", 2, 1) else state.get(cuda_key)
        changes = {cuda_key: cuda} if cuda != state.get(cuda_key) else {}
        if is_outdated or changes:
            edits.append(PutFile(file, {**counter, **state, key: seed, **changes}))
            is_only_cuda = is_only_cuda and not is_outdated
    if not edits:
        return
    if is_only_cuda:
        cause = "of CUDA is from torch 2.0 or older"
    elif requires_step or not takes_arrays:
        cause = f"is in a form that {libraries.describe(resume.loader.behavior.library)} can't load"
    else:
        cause = f"is from numpy {1 if is_numpy_2 else 2}"
    stops = requires_step or (form.if_unreadable is Reaction.STOPS and not is_only_cuda)
    message = f"the random state {cause}, and would {'stop the load' if stops else 'be skipped without a word'}"
    fix = Fix(Safety.EXACT, "convert it", tuple(edits))
    yield Finding(CODE, Severity.ERROR if stops else Severity.WARNING, message, edits[0].file, fix)


def _short_cuda_state(state: Any) -> Any:
    """Return the seed and the offset alone, for one device or for a list of them."""
    if isinstance(state, list):
        return [_short_cuda_state(part) if isinstance(part, Tensor) else part for part in state]
    if isinstance(state, Tensor) and state.shape == (816,):
        return Tensor.dense(state.dtype, (16,), InMemory(b"".join(state.chunks())[-16 * state.dtype.size :]))
    return state


def _words(array: Call) -> list[int] | None:
    """Return the Mersenne Twister's state as 624 integers, or None for another array. numpy takes such a list too."""
    match array.state:
        case (_, (624,), Call(args=("u4", *_), state=(_, "<", *_)), _, Call(args=(str(text), "latin1"))):
            data = text.encode("latin1", "ignore")
            return list(struct.unpack("<624I", data)) if len(data) == 4 * 624 else None
    return None
