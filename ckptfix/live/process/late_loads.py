"""Check the trained weights that only a script's own code can load.

It may load these before or after the rest, so only its first step is late enough to ask.
"""

import math
from typing import Any

import torch

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.proof import Proof
from ckptfix.core.target import Resume
from ckptfix.core.tensor import tensors_in
from ckptfix.core.wording import count, listed
from ckptfix.formats import values
from ckptfix.live.process import describing, naming, plain_values, side_weights
from ckptfix.live.process.objects import Process
from ckptfix.live.process.tensors import equals
from ckptfix.saves import accelerate_state, siblings


def compare(proof: Proof, process: Process, resume: Resume) -> list[str]:
    """Fail if the run has trained weights outside its trainer's files, and the script has not loaded them.

    Return a clause for an EMA or a schedule that may not go on as it was.
    """
    checkpoint = resume.checkpoint
    for clause in filter(None, map(describing.frozen_with_history, process.optimizers)):
        proof.guess("frozen weights", clause)
    doubts = {"the EMA": _restarted_ema(resume), "the schedule": _rebuilt_schedule(process, resume)}
    clauses = {subject: clause for subject, clause in doubts.items() if clause}
    for subject, clause in clauses.items():
        proof.guess(subject, f"that {subject} goes on: {clause}")
    _compare_side_weights(proof, process, checkpoint)
    return list(clauses.values())


def _compare_side_weights(proof: Proof, process: Process, checkpoint: Checkpoint) -> None:
    loaded = set(map(id, naming.match(process.models, checkpoint.model_tensors, process.held, searches=True).values()))
    left = {
        key: parameter
        for key, parameter in process.held.items()
        if key not in loaded and parameter.requires_grad and process.is_initial(parameter)
    }
    if not left:
        return
    saved = [*side_weights.tensors_of(checkpoint), *tensors_in(checkpoint.custom_objects)]
    left = {key: parameter for key, parameter in left.items() if not any(equals(parameter, each) for each in saved)}
    names = {id(parameter): name for model in process.models for name, parameter in model.named_parameters()}
    files = side_weights.files_by_key(checkpoint)
    if named := sorted(names[key] for key in left if names.get(key) in files):
        file = files[named[0]]
        message = f"{count(len(named), 'trained weight')} still have their initial values, and not those of {file}"
        proof.fail("weights-left-initial", message, listed(named, 1), f"have the script load {file} when it resumes")
    trained = {id(each) for optimizer in process.optimizers for each, state in optimizer.state.items() if state}
    if not named and (meant := side_weights.file_meant_for(checkpoint, [left[key] for key in left.keys() & trained])):
        message = f"some trained weights still have their initial values, and not those of {meant}"
        proof.fail("weights-left-initial", message, needs=f"have the script load {meant} when it resumes")
        return
    outside = [parameter for key, parameter in left.items() if key in trained and key not in names]
    others = list(side_weights.other_values(checkpoint)) if outside else []
    if lost := [each for each in outside if not plain_values.hold(others, each)]:
        _report_outside(proof, checkpoint, count(len(lost), "trained parameter"))


def _rebuilt_schedule(process: Process, resume: Resume) -> str | None:
    """Return a clause if a scheduler that has no file was wound forward to another rate than the saved one."""
    checkpoint = resume.checkpoint
    if (
        checkpoint.schedulers
        or checkpoint.custom_objects
        or not len(process.optimizers) == len(checkpoint.optimizers) == 1
    ):
        return None
    (optimizer,), (saved,) = process.optimizers, checkpoint.optimizers.values()
    now, then = float(optimizer.param_groups[0].get("lr") or 0), values.number(saved.groups[0].settings.get("lr"))
    if not (saved.state and then) or math.isclose(now, then, rel_tol=1e-3):
        return None
    if not schedulers_of(optimizer) or has_restarted_schedule(optimizer):
        return None
    return (
        f"the script has rebuilt its scheduler, and the learning rate is {now:.4g} where the save has {then:.4g}. "
        "That is right only if the scheduler was still to advance at the save"
    )


def _restarted_ema(resume: Resume) -> str | None:
    """Return a clause if the script has an EMA that has never stepped, although the run has."""
    has_stepped = any(saved.state for saved in resume.checkpoint.optimizers.values())
    ema = naming.find_ema() if has_stepped and not resume.checkpoint.average else None
    if ema is None or vars(ema).get("optimization_step", vars(ema).get("num_updates")) != 0:
        return None
    return "the script's EMA is at its step 0, so unless it begins later, it has started again"


def has_restarted_schedule(optimizer: Any) -> bool:
    """Return whether this optimizer has schedulers, and all of them are at their step 0."""
    own = schedulers_of(optimizer)
    return bool(own) and all(getattr(scheduler, "last_epoch", 0) <= 0 for scheduler in own)


def schedulers_of(optimizer: Any) -> list[Any]:
    schedulers = naming.instances(torch.optim.lr_scheduler.LRScheduler)
    return [scheduler for scheduler in schedulers if describing.bare(vars(scheduler).get("optimizer")) is optimizer]


def _report_outside(proof: Proof, checkpoint: Checkpoint, lost: str) -> None:
    others = [file for file in accelerate_state.unread(checkpoint) if not file.endswith(".json")]
    if unknown := [file for file in others if not siblings.content_of(checkpoint.path, file)]:
        proof.guess("some weights", f"that {lost} outside the model came from {listed(unknown, 1)}")
    else:
        message = f"the load has left {lost} outside the model unchanged, and no file of the save has those values"
        proof.fail("weights-left-initial", message, needs="have the script save and load all that it trains")
