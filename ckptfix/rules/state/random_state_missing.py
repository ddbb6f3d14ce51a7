"""There is no saved random state.

Training goes on correctly, but with other noise and another data order than if it had not stopped. With a fixed
`--seed` it repeats those of the run's first steps. None is made up, since none would be the run's. accelerate 0.32
and 0.33 alone stop without one, with `KeyError: 'step'`.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.rules.state import random_state_outdated

CODE = "random-state-missing"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, libraries, file = resume.checkpoint, resume.target.libraries, resume.loader.random_state_file
    if not (checkpoint.weights and file):
        return
    if random_state_outdated.needs_step(resume) and file not in checkpoint.random_states:
        message = f"{libraries.describe('accelerate')} can't load {file}, and would stop with KeyError: 'step'"
        yield Finding(CODE, Severity.WARNING, message, file, needs="upgrade accelerate to 0.34 or later")
    elif file not in checkpoint.listing:
        yield Finding(CODE, Severity.INFO, f"there is no {file}, so noise and data order start afresh", file)
