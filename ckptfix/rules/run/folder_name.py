"""The folder's name doesn't give the script the right step.

The scripts take the step from the number after the first hyphen, and crash if there is none. `latest` only finds names
that start with `checkpoint`. transformers' Trainer needs the name only to find the newest checkpoint.
A script of your own may keep its step elsewhere, so for one this is listed as unchecked unless its source shows it.
"""

from collections.abc import Iterator
from pathlib import Path

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.rules import unchecked
from ckptfix.saves import run_names, save_order, siblings
from ckptfix.saves.step_counts import steps_of
from ckptfix.targets.scripts import resuming

CODE = "folder-name"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    name = checkpoint.path.name or checkpoint.path.resolve().name
    newest = resume.loader.behavior.how_to_resume.newest
    if newest and checkpoint.step is not None and name != f"checkpoint-{checkpoint.step}":
        message = f"it is at step {checkpoint.step}, and {newest} goes by the name, so give its path"
        yield Finding(CODE, Severity.WARNING if name.startswith("checkpoint-") else Severity.INFO, message)
    if not (checkpoint.weights and resume.loader.counts_steps):
        return
    counted = max((steps_of(saved) or 0 for saved in checkpoint.optimizers.values()), default=0)
    needs = f"rename the folder to checkpoint-{counted or 'N, where N is the step that it was saved at'}"
    if checkpoint.step is not None and counted <= checkpoint.step:
        return
    if not _may_read_name(resume, name, counted):
        yield unchecked.finding(f"the step that the script counts on from is not checked; the optimizer's is {counted}")
    elif checkpoint.step is None:
        yield Finding(CODE, Severity.WARNING, "the script takes the step from the name, which has none", needs=needs)
    else:
        message = f"the script would count on from step {checkpoint.step}, but the optimizer has taken {counted}"
        yield Finding(CODE, Severity.WARNING, message, needs=needs, is_silent=True)


def _may_read_name(resume: Resume, name: str, counted: int) -> bool:
    """Return whether the script may take its step from the folder's name.

    Without a command, a numbered name that no stock script writes, such as `epoch-3`, shows another script. So
    does a neighbour with as many steps for each count in its name, since the names then count epochs.
    """
    if resume.target.command:
        return resuming.takes_step_from_name(resume.target.command)
    for other in siblings.named_alike(resume.checkpoint)[:1]:
        if (save_order.optimizer_steps(other.path) or 0) * (resume.checkpoint.step or 0) == counted * other.number > 0:
            return False
    return name.startswith("checkpoint-") or run_names.position(Path(name)) is None
