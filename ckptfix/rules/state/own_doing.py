"""Evidence that a file which looks like another save's is what the script itself wrote."""

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.target import Resume
from ckptfix.formats import values
from ckptfix.saves import file_times, siblings
from ckptfix.saves.siblings import Sibling
from ckptfix.targets import choice
from ckptfix.targets.scripts import averaging, prepared, reverting


def is_recorded(resume: Resume, file: str) -> bool:
    """Return whether the hook's record shows that this file and the training state are unchanged since one save."""
    checkpoint = resume.checkpoint
    weights = {weight.file for weight in checkpoint.weights}
    state = {*checkpoint.optimizers, *checkpoint.schedulers, *checkpoint.custom_objects}
    return checkpoint.as_recorded >= {file, *weights, *state}


def origin_of_weights(resume: Resume, file: str) -> Sibling | None:
    """Return the latest earlier save that has this very file, if the file holds weights or their average."""
    has_weights = _is_average(resume, file) or any(weight.file == file for weight in resume.checkpoint.weights)
    return _origin(resume.checkpoint, file) if has_weights else None


def _origin(checkpoint: Checkpoint, file: str) -> Sibling | None:
    number = siblings.number_in_name(checkpoint.path) or 0
    earlier = (sibling for sibling in siblings.named_alike(checkpoint) if sibling.number < number)
    return next((sibling for sibling in earlier if sibling.has_copy(checkpoint, file)), None)


def doubt(resume: Resume, file: str) -> str | None:
    """Return a note to give in place of an error, if the script may well have saved this file a second time."""
    path, is_held = resume.checkpoint.path, _may_be_held_scheduler(resume, file)
    origin = _origin(resume.checkpoint, file) if is_held else origin_of_weights(resume, file)
    if origin is None:
        return None
    if is_held:
        is_possible, reason = prepared.may_hold_scheduler(resume.target.command), "the script has not advanced it since"
    elif _is_average(resume, file):
        is_possible, reason = _has_decay_of_one(resume), "the average has stopped moving"
    else:
        is_possible, reason = reverting.may_revert(resume.target.command), "the script went back to those weights"
    if file_times.was_written_in_turn(path, origin.path, file) or (
        is_possible and not file_times.was_copied_in(path, origin.path, file)
    ):
        return f"{file} is the same as in {origin.path.name}, which is right only if {reason}"
    return None


def _may_be_held_scheduler(resume: Resume, file: str) -> bool:
    """Return whether this is a scheduler with its optimizer's rates, which a script may have stopped advancing."""
    checkpoint = resume.checkpoint
    if file not in checkpoint.schedulers or choice.knows_script(resume.target) or resume.loader.behavior.runs_loop:
        return False
    rates = [[group.settings.get("lr") for group in saved.groups] for saved in checkpoint.optimizers.values()]
    return checkpoint.schedulers[file].get("_last_lr") in rates


def _is_average(resume: Resume, file: str) -> bool:
    average = resume.checkpoint.average
    return averaging.is_average(file) or bool(average and file == average.file)


def _has_decay_of_one(resume: Resume) -> bool:
    average = resume.checkpoint.average
    saved = values.number(average.settings.get("decay")) if average else None
    return saved == 1 or averaging.is_frozen_by_flag(resume.target.command)
