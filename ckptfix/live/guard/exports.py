"""Tell the weights that a script with a load hook has loaded from those that it only exports beside them."""

import re
from dataclasses import replace

from ckptfix.core.target import Resume
from ckptfix.live.guard import preparation
from ckptfix.live.guard.preparation import ReadyCheckpoint
from ckptfix.live.process import naming, tensors
from ckptfix.live.process.objects import Process
from ckptfix.saves.model_files import BY_ACCELERATE


def left_out(ready: ReadyCheckpoint, process: Process) -> ReadyCheckpoint:
    """Read the folder again without the other weights, if the load has left the process equal to accelerate's files."""
    resume = ready.resume
    if resume is None or not (resume.target.setup and resume.target.setup.has_load_hook):
        return ready
    unused = resume.checkpoint.listing - {weight.file for weight in resume.checkpoint.weights}
    if not any(re.fullmatch(BY_ACCELERATE, file) for file in unused) or _are_weights_loaded(resume, process):
        return ready
    without_hook = replace(resume.target, setup=replace(resume.target.setup, has_load_hook=False))
    inspection = preparation.inspect_if_understood(ready.folder, without_hook)
    plain = inspection.resume if inspection else None
    if plain is None or not _are_weights_loaded(plain, process):
        return ready
    # accelerate's files may hold only some of the models. The other weights are then no export.
    if not _live_tensor_ids(resume, process) <= _live_tensor_ids(plain, process):
        return ready
    return replace(ready, inspection=inspection)


def _are_weights_loaded(resume: Resume, process: Process) -> bool:
    saved = resume.checkpoint.model_tensors
    live = naming.match(process.models, saved, process.held)
    return bool(saved) and all(name in live and tensors.equals(live[name], saved[name]) for name in saved)


def _live_tensor_ids(resume: Resume, process: Process) -> set[int]:
    """Return the ids of the live tensors that the weights stand for."""
    return set(map(id, naming.match(process.models, resume.checkpoint.model_tensors, process.held).values()))
