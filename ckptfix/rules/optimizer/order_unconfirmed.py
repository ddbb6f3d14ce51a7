"""Nothing tells whether the optimizer's state is in the script's order, so the order is left alone.

Either several known orders fit, or the model, the optimizer or its choice of parameters is not one that ckptfix knows.
The order is right if the run resumes on the release that saved it, and the files were not edited. `--quick` skips the
numeric tests that usually decide. If a LoRA's model was not recognised, give `--base` or the command.
"""

from collections.abc import Iterator

from ckptfix.core.checkpoint import Certainty
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.rules.optimizer import state_fixes

CODE = "order-unconfirmed"


def check(resume: Resume) -> Iterator[Finding]:
    for saved, wanted in state_fixes.fitting_optimizers(resume):
        if saved.certainty is Certainty.ASSUMED:
            why = "its numbers don't tell" if resume.reads_values else "inspect without --quick to test it"
            message = f"the optimizer is assumed to be in the script's order; {why}"
        elif saved.certainty is Certainty.UNCHECKED and saved.state:
            message = f"the order of {wanted.file} is not checked, and is left alone: {saved.evidence}"
        else:
            continue
        yield Finding(CODE, Severity.INFO, message, wanted.file)
