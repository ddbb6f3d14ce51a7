"""More than one known order fits the optimizer, and nothing in the folder tells them apart.

The order is left alone. It is right for any run begun with diffusers 0.25.0 or later, unless the files were edited.
`--quick` skips the numeric tests that usually decide.
"""

from collections.abc import Iterator

from ckptfix.checkpoint import Certainty
from ckptfix.findings import Finding, Severity
from ckptfix.rules import fixes
from ckptfix.target import Resume

CODE = "order-unconfirmed"


def check(resume: Resume) -> Iterator[Finding]:
    for saved, wanted in fixes.named_optimizers(resume):
        if saved.certainty is Certainty.ASSUMED:
            why = "its numbers don't tell" if resume.reads_values else "inspect without --quick to test it"
            yield Finding(
                CODE, Severity.WARNING, f"the optimizer is assumed to be in today's order; {why}", wanted.file
            )
