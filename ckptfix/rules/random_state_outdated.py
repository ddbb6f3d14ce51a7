"""The random states were saved under another major version of numpy than the target has.

numpy 2 renamed `numpy.core` to `numpy._core`, and accelerate's safe loading accepts only the installed name. It logs
the failure at INFO and goes on with other noise and another data order. The fix renames that one reference.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckptfix.edits import PutFile
from ckptfix.findings import Finding, Fix, Safety, Severity
from ckptfix.formats.inert import Call, Global
from ckptfix.target import Resume

CODE = "random-state-outdated"


def check(resume: Resume) -> Iterator[Finding]:
    is_numpy_2 = resume.target.libraries.at_least("numpy", 2)
    wanted = Global(f"numpy.{'_core' if is_numpy_2 else 'core'}.multiarray", "_reconstruct")

    def renamed(part: Any) -> Any:
        is_array = isinstance(part, Call) and isinstance(part.function, Global) and part.function.name == wanted.name
        return replace(part, function=wanted) if is_array and part.function != wanted else part

    edits = tuple(
        # `step` counts accumulated batches, and saves follow a full step. accelerate 0.33 can't do without it.
        PutFile(file, {"step": 0, **state, "numpy_random_seed": seed})
        for file, state in resume.checkpoint.random_states.items()
        if (seed := tuple(map(renamed, state["numpy_random_seed"]))) != state["numpy_random_seed"]
    )
    if edits:
        message = f"the random state is from numpy {1 if is_numpy_2 else 2}, and would be skipped without a word"
        yield Finding(CODE, Severity.WARNING, message, edits[0].file, Fix(Safety.EXACT, "convert it", edits))
