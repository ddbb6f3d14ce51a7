"""There is no saved random state.

Training goes on correctly, but with other noise and another data order than if it had not stopped. With a fixed
`--seed` it repeats those of the run's first steps. None is made up, since none would be the run's. accelerate 0.33
alone stops with `KeyError: 'step'` whenever it can't load one, which beside torch 2.6 or later is always.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.target import Resume

CODE = "random-state-missing"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, libraries, file = resume.checkpoint, resume.target.libraries, resume.loader.random_state_file
    if not (checkpoint.weights and file):
        return
    is_fragile = libraries.at_least("accelerate", 0, 33) and not libraries.at_least("accelerate", 0, 34)
    if is_fragile and (file not in checkpoint.random_states or libraries.at_least("torch", 2, 6)):
        message = f"accelerate 0.33 can't load {file}, and would stop with KeyError: 'step'"
        yield Finding(CODE, Severity.WARNING, message, file, needs="upgrade accelerate to 0.34 or later")
    elif file not in checkpoint.listing:
        yield Finding(CODE, Severity.INFO, f"there is no {file}, so noise and data order start afresh", file)
