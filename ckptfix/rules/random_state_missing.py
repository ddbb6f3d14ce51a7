"""There is no saved random state.

Training goes on correctly, but with other noise and another data order than if it had not stopped. With a fixed
`--seed` it repeats those of the run's first steps. None is made up, since none would be the run's.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.target import Resume

CODE = "random-state-missing"


def check(resume: Resume) -> Iterator[Finding]:
    file = resume.loader.random_state_file
    if resume.checkpoint.weights and file and file not in resume.checkpoint.listing:
        yield Finding(CODE, Severity.INFO, f"there is no {file}, so noise and data order start afresh", file)
