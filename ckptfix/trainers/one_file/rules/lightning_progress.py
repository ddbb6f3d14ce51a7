"""A Lightning checkpoint lacks the progress of its loops, or that disagrees with its `global_step`.

Lightning takes its epoch and its step from `loops`, so a change to `global_step` does nothing. Without `loops` it
trains all its epochs again, and says nothing. `ckptfix set FILE --step N` moves both. A file without optimizers, as
`save_weights_only` writes, is reported as `optimizer-missing`.
"""

import re
from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.rules.command import settings_changed
from ckptfix.rules.optimizer import optimizer_missing
from ckptfix.rules.state import scheduler_missing
from ckptfix.trainers.one_file import parts as in_file
from ckptfix.trainers.one_file.parts import Parts

CODE = "loops-differ"
_NEEDS = "resume from a whole checkpoint, or start a new run from these weights with `load_from_checkpoint`"


def check(resume: Resume) -> Iterator[Finding]:
    file = resume.checkpoint.files.get(resume.loader.gate)
    parts = in_file.of(file.content) if file and resume.checkpoint.is_one_file else Parts()
    if not (file and parts.is_lightning):
        return
    if "optimizer_states" not in parts.value:
        message = "it holds only weights, and `fit` stops on that"
        yield Finding(optimizer_missing.CODE, Severity.ERROR, message, file.name, needs=_NEEDS)
        return
    if not parts.value["optimizer_states"] and parts.steps:
        message = "`optimizer_states` is empty, so the optimizer would start again"
        yield Finding(optimizer_missing.CODE, Severity.ERROR, message, file.name, needs=_NEEDS, is_silent=True)
    if "lr_schedulers" not in parts.value:
        message = "it has no `lr_schedulers`, and `fit` stops on that"
        yield Finding(scheduler_missing.CODE, Severity.ERROR, message, file.name, needs=_NEEDS)
    # Lightning makes the loops of a file from before 1.6 out of its `global_step` and `epoch`.
    if "loops" not in parts.value and not re.match(r"0\.|1\.[0-5]\.", str(parts.value[in_file.LIGHTNING])):
        message = "it has no `loops`, so Lightning would train all its epochs again"
        yield Finding(CODE, Severity.ERROR, message, file.name, needs=_NEEDS, is_silent=True)
    elif (stated := parts.count(("global_step",))) not in (None, parts.steps):
        message = f"`global_step` is {stated}, but Lightning goes on from step {parts.steps}, which `loops` has"
        offer = settings_changed.command(resume, "--step", stated or 0)
        yield Finding(CODE, Severity.WARNING, message, file.name, command=offer)
