"""kohya's or musubi's `--optimizer_type` is not the kind of optimizer that the state was saved with.

The load puts the saved settings in place of the new optimizer's, and its first step then stops with a `KeyError`, such
as `'use_bias_correction'`. Pass the type of the original run. To change it, delete `optimizer.bin` and resume under
`ckptfix run`, which makes a warm start.
"""

from collections.abc import Iterator

from ckptfix.core.behavior import ResumePoint
from ckptfix.core.checkpoint import OptimizerKind
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.trainers.kohya import optimizers

CODE = "optimizer-type-differs"
_NAMES = {OptimizerKind.ADAMW_8BIT: "AdamW8bit"}


def check(resume: Resume) -> Iterator[Finding]:
    command = resume.target.command
    if resume.loader.behavior.resumes_at is ResumePoint.STEP or command is None or resume.target.setup:
        return
    # A command that names its network is whole, so it has the default type if it names none.
    default = OptimizerKind.ADAMW if "network_module" in command.flags else None
    stated = optimizers.stated_kind(command) or default
    for file, saved in resume.checkpoint.optimizers.items():
        if (
            saved.state
            and stated not in (None, OptimizerKind.OTHER, saved.kind)
            and saved.kind in optimizers.KINDS.values()
        ):
            assert stated
            message = f"it was trained with {saved.kind.value}, and the command has {stated.value}"
            needs = f"pass --optimizer_type {_NAMES.get(saved.kind, saved.kind.value)}"
            yield Finding(CODE, Severity.WARNING, message, file, needs=needs)
