"""What a file from another save would look like, where a script may also have meant it. These are only notes."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.target import Resume
from ckptfix.core.tensor import Tensor
from ckptfix.formats import values
from ckptfix.models.optimizers import lineage
from ckptfix.rules.optimizer import state_fixes
from ckptfix.saves import accelerate_state, siblings
from ckptfix.saves.siblings import Sibling
from ckptfix.saves.step_counts import steps_of

_MATRICES = 8  # At most so many matrices of a file are compared.
_UNRELATED, _RELATED = 0.3, 0.8  # These are cosines between a matrix's first values in two saves.


def sentences(resume: Resume) -> Iterator[str]:
    """Yield a sentence for each way in which the checkpoint doesn't follow from the one before it."""
    checkpoint, previous = resume.checkpoint, siblings.previous(resume.checkpoint)
    if previous is None:
        return
    for saved, wanted in state_fixes.fitting_optimizers(resume):
        file = wanted.scheduler_file or ""
        scheduler, earlier = checkpoint.schedulers.get(file, {}), previous.read(file, accelerate_state.scheduler) or {}
        position, was_at = scheduler.get("last_epoch"), earlier.get("last_epoch")
        is_behind = isinstance(position, int) and isinstance(was_at, int) and position <= was_at and was_at > 0
        if is_behind and position != steps_of(saved):  # If both were started again, `counters-differ` says so.
            name = previous.path.name
            yield f"{file} has not advanced since {name}, which is right only if the script paused or reset it"
        elif len(checkpoint.schedulers) == 1 and isinstance(rates := scheduler.get("_last_lr"), list) and rates:
            rate, scheduled = values.number(saved.groups[0].settings.get("lr")), values.number(rates[0])
            if rate and scheduled and not math.isclose(rate, scheduled, rel_tol=1e-6):
                yield f"the optimizer's learning rate is not {file}'s, which is right only if the script set it by hand"
    yield from _unrelated_weights(checkpoint, previous)


def _unrelated_weights(checkpoint: Checkpoint, previous: Sibling) -> Iterator[str]:
    """Yield a sentence for each file whose weights are unlike those before, which were like their own predecessors."""
    if (before_that := siblings.before(checkpoint, previous)) is None:
        return
    for file in sorted({weight.file for weight in checkpoint.weights}):
        now, then = {w.key: w.tensor for w in checkpoint.weights if w.file == file}, previous.tensors_in(file)
        if _likeness(now, then) < _UNRELATED and _likeness(then, before_that.tensors_in(file)) > _RELATED:
            yield f"{file} is unlike that of {previous.path.name}, which is right only if the script reset its weights"


def _likeness(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    """Return the median cosine between some matrices of two files, or NaN if they have none in common."""
    keys = [key for key, tensor in first.items() if len(tensor.shape) > 1 and key in second]
    cosines = []
    for key in keys[:: len(keys) // _MATRICES + 1]:
        one, other = lineage.sample(first[key]), lineage.sample(second[key])
        if one is not None and other is not None and one.shape == other.shape:
            one, other = one.astype("f8"), other.astype("f8")
            if np.isfinite(one + other).all() and (length := float(np.linalg.norm(one) * np.linalg.norm(other))):
                cosines.append(float(one @ other) / length)
    return float(np.median(cosines)) if cosines else math.nan
