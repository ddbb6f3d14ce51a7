"""The random states are in a form that the target's libraries can't load.

numpy 2 renamed `numpy.core` to `numpy._core`, and safe loading accepts only the installed name. Beside torch 2.6 or
later, accelerate before 1.1 and transformers before 4.48 can't load a numpy array at all. accelerate logs the failure
at INFO and goes on with other noise and another data order. Its 0.32 and 0.33, which old kohya installations have, stop
with `KeyError: 'step'` instead, as they do for any file of an earlier release. transformers' Trainer stops with
"Weights only load failed". The fix writes the same numbers in a form that loads.
"""

import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckptfix.edits import PutFile
from ckptfix.findings import Finding, Fix, Safety, Severity
from ckptfix.formats.inert import Call, Global
from ckptfix.target import Libraries, Method, Resume

CODE = "random-state-outdated"


def needs_step(libraries: Libraries) -> bool:
    return libraries.at_least("accelerate", 0, 32) and not libraries.at_least("accelerate", 0, 34)


def check(resume: Resume) -> Iterator[Finding]:
    libraries, is_trainer = resume.target.libraries, resume.loader.method is Method.TRAINER
    is_numpy_2, is_fragile = libraries.at_least("numpy", 2), needs_step(libraries) and not is_trainer
    takes_arrays = libraries.at_least("transformers", 4, 48) if is_trainer else libraries.at_least("accelerate", 1, 1)
    takes_arrays |= not libraries.at_least("torch", 2, 6)
    wanted = Global(f"numpy.{'_core' if is_numpy_2 else 'core'}.multiarray", "_reconstruct")

    def converted(part: Any) -> Any:
        if not (isinstance(part, Call) and isinstance(part.function, Global) and part.function.name == wanted.name):
            return part
        if not takes_arrays and (words := _words(part)):
            return words
        return replace(part, function=wanted) if part.function != wanted else part

    # `step` counts accumulated batches, and saves follow a full step.
    key, counter = ("numpy", {}) if is_trainer else ("numpy_random_seed", {"step": 0})
    edits = tuple(
        PutFile(file, {**counter, **state, key: seed})
        for file, state in resume.checkpoint.random_states.items()
        if (seed := tuple(map(converted, state[key]))) != state[key] or (is_fragile and "step" not in state)
    )
    if not edits:
        return
    if is_fragile or not takes_arrays:
        cause = f"is in a form that {libraries.describe('transformers' if is_trainer else 'accelerate')} can't load"
    else:
        cause = f"is from numpy {1 if is_numpy_2 else 2}"
    stops = is_trainer or is_fragile
    message = f"the random state {cause}, and would {'stop the load' if stops else 'be skipped without a word'}"
    fix = Fix(Safety.EXACT, "convert it", edits)
    yield Finding(CODE, Severity.ERROR if stops else Severity.WARNING, message, edits[0].file, fix)


def _words(array: Call) -> list[int] | None:
    """The Mersenne Twister's state, which numpy takes as a list too."""
    match array.state:
        case (_, (624,), Call(args=("u4", *_), state=(_, "<", *_)), _, Call(args=(str(text), "latin1"))):
            data = text.encode("latin1", "ignore")
            return list(struct.unpack("<624I", data)) if len(data) == 4 * 624 else None
    return None
