"""The optimizer or the scheduler is from another save than the rest of the folder.

It loads without a word, and the run goes on with another step's momentum or learning rate. Either it is the very file
of a checkpoint beside this one, whose weights are different, or the two disagree on both the step and the learning
rate. Put the right file back. If it is gone, resume from another checkpoint, or delete the wrong file and repair.
"""

import filecmp
import math
from collections.abc import Iterator
from contextlib import suppress

from ckptfix.checkpoint import Checkpoint, Optimizer, State
from ckptfix.findings import Finding, Severity
from ckptfix.formats import values
from ckptfix.layouts import siblings
from ckptfix.layouts.siblings import Sibling
from ckptfix.rules import counters
from ckptfix.target import Resume, WantedOptimizer

CODE = "state-mixed"
_NEEDS = "put back the files of one save, or resume from another checkpoint"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, loader = resume.checkpoint, resume.loader
    if loader.progress or checkpoint.sharding or len(loader.optimizers) != 1:
        return  # A trainer that records its step has `step-disputed`, and several optimizers may take turns.
    wanted = loader.optimizers[0]
    saved = checkpoint.optimizers.get(wanted.file)
    if saved is None or not checkpoint.weights:
        return
    if sign := _copied_file(checkpoint, saved, wanted) or _other_rate(checkpoint, saved, wanted):
        file, message = sign
        yield Finding(CODE, Severity.ERROR, message, file, needs=_NEEDS, is_silent=True)


def _copied_file(checkpoint: Checkpoint, saved: Optimizer, wanted: WantedOptimizer) -> tuple[str, str] | None:
    """Of two checkpoints with the same file, the one whose name fits the file's count is in the right."""
    taken, number = counters.optimizer_steps(saved), siblings.number_in_name(checkpoint.path)
    scheduler = checkpoint.schedulers.get(wanted.scheduler_file or "", {})
    position = scheduler.get("last_epoch")
    if taken == number and position in (None, number):
        return None
    for sibling in siblings.named_alike(checkpoint):
        if saved.state and _is_copy(checkpoint, sibling, wanted.file):
            file, count = wanted.file, taken if taken is not None else position
            is_ours = count == number and (taken is not None or not _rates_differ(saved, scheduler))
        # A scheduler that advances once an epoch is the same in several checkpoints.
        elif wanted.scheduler_file and position == sibling.number and taken in (None, number):
            file, is_ours = wanted.scheduler_file, False
            if not _is_copy(checkpoint, sibling, file):
                continue
        else:
            continue
        if not is_ours and _has_other_weights(checkpoint, sibling):
            return file, f"{file} is the same file as that of {sibling.path.name}, whose weights are different"
    return None


def _is_copy(checkpoint: Checkpoint, sibling: Sibling, file: str) -> bool:
    with suppress(OSError):
        return filecmp.cmp(checkpoint.path / file, sibling.path / file, shallow=False)
    return False


def _has_other_weights(checkpoint: Checkpoint, sibling: Sibling) -> bool:
    """A run that has stalled saves the same optimizer again, but then the same weights too."""
    trained = {weight.file for weight in checkpoint.weights if not _is_average(checkpoint, weight.file)}
    return bool(filecmp.cmpfiles(checkpoint.path, sibling.path, sorted(trained), shallow=False)[1])


def _is_average(checkpoint: Checkpoint, file: str) -> bool:
    return checkpoint.average is not None and file.startswith(f"{checkpoint.average.component}/")


def _other_rate(checkpoint: Checkpoint, saved: Optimizer, wanted: WantedOptimizer) -> tuple[str, str] | None:
    """A script may set the rate by hand as well, so the rate alone proves nothing."""
    scheduler = checkpoint.schedulers.get(wanted.scheduler_file or "", {})
    taken, position = counters.optimizer_steps(saved), scheduler.get("last_epoch")
    if not (taken and isinstance(position, int)) or position == taken or len(checkpoint.schedulers) > 1:
        return None
    # One that waits for a plateau, or that has not begun during a warm-up by hand, says nothing of the step.
    is_waiting = "patience" in scheduler or (
        position < taken and scheduler.get("_last_lr") == scheduler.get("base_lrs")
    )
    if is_waiting or not _rates_differ(saved, scheduler):
        return None
    rate, scheduled = values.number(saved.groups[0].settings["lr"]), values.number(scheduler["_last_lr"][0])
    message = f"the optimizer has taken {taken} steps and has the rate {rate:g}, "
    return wanted.file, f"{message}but the scheduler is at {position} with the rate {scheduled:g}"


def _rates_differ(saved: Optimizer, scheduler: State) -> bool:
    """A scheduler puts the rate that it records into the optimizer of the same save."""
    rates = scheduler.get("_last_lr")
    if not (isinstance(rates, list) and len(rates) == len(saved.groups)):
        return False
    rate, scheduled = values.number(saved.groups[0].settings.get("lr")), values.number(rates[0])
    return rate is not None and scheduled is not None and not math.isclose(rate, scheduled, rel_tol=1e-6)
