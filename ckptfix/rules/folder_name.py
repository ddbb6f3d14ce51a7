"""The folder's name doesn't give the script the right step.

The scripts take the step from the number after the first hyphen, and crash if there is none. `latest` only finds names
that start with `checkpoint`. transformers' Trainer needs the name only to find the newest checkpoint.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.rules import counters
from ckptfix.target import Method, Resume

CODE = "folder-name"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    name = checkpoint.path.name or checkpoint.path.resolve().name
    if (
        resume.loader.method is Method.TRAINER
        and checkpoint.step is not None
        and name != f"checkpoint-{checkpoint.step}"
    ):
        message = f"it is at step {checkpoint.step}, and resume_from_checkpoint=True goes by the name, so give its path"
        yield Finding(CODE, Severity.WARNING if name.startswith("checkpoint-") else Severity.INFO, message)
    if not (checkpoint.weights and resume.loader.counts_steps):
        return
    counted = max((counters.optimizer_steps(saved) or 0 for saved in checkpoint.optimizers.values()), default=0)
    needs = f"rename the folder to checkpoint-{counted or 'N, where N is the step that it was saved at'}"
    if checkpoint.step is None:
        yield Finding(CODE, Severity.WARNING, "the script takes the step from the name, which has none", needs=needs)
    elif counted > checkpoint.step:
        message = f"the script would count on from step {checkpoint.step}, but the optimizer has taken {counted}"
        yield Finding(CODE, Severity.WARNING, message, needs=needs, is_silent=True)
