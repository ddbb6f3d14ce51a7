"""The random state is the very file of the checkpoint before, in a run whose earlier saves each had their own.

Training goes on correctly, but draws the noise of those steps once more. That is as it should be if the script sets its
seed before each save, as some do for validation. Otherwise put the right file back.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.saves import siblings

CODE = "random-state-repeated"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    previous = siblings.previous(checkpoint)
    before_that = previous and siblings.before(checkpoint, previous)
    if not (previous and before_that):
        return
    for file in checkpoint.random_states:
        has_drawn_before = (before_that.path / file).is_file() and not before_that.has_copy(checkpoint, file)
        if previous.has_copy(checkpoint, file) and has_drawn_before:
            message = f"{file} is that of {previous.path.name}, so the noise since then is drawn once more"
            yield Finding(CODE, Severity.INFO, message, file)
            return
