"""Find out what the other checkpoints of a Trainer's run tell about this one."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from ckptfix.core.checkpoint import Checkpoint, State, Weight
from ckptfix.formats import detect, values
from ckptfix.saves import siblings
from ckptfix.saves.folder import Folder
from ckptfix.saves.siblings import Sibling
from ckptfix.trainers.transformers import trainer_state as files

_NEAREST = 3  # A run may have hundreds of checkpoints.
# A folder that differs in one of these was saved by another attempt in the same output folder.
_OF_THE_RUN = ("optim", "optim_args", "learning_rate", "weight_decay", "lr_scheduler_type", *files.ADAM_ARGUMENTS)


def of(checkpoint: Checkpoint) -> Iterator[Sibling]:
    """Yield the nearest checkpoints beside this one that have its arguments and the shapes of its weights."""
    nearest = islice(siblings.of_same_run(checkpoint), _NEAREST)
    return (sibling for sibling in nearest if is_same_attempt(checkpoint, sibling.path))


def is_same_attempt(checkpoint: Checkpoint, other: Path) -> bool:
    """Return whether the other folder was saved with this checkpoint's arguments, as far as those are known."""
    arguments = checkpoint.settings.get(files.ARGUMENTS, {})
    others = files.arguments_in(_folder(other, files.ARGUMENTS)).get(files.ARGUMENTS, {})
    return not arguments or all(arguments.get(key) == others.get(key) for key in _OF_THE_RUN)


def trainer_state(checkpoint: Checkpoint) -> State:
    """Return the nearest sibling's trainer_state.json, or nothing."""
    states = (_folder(sibling.path, files.STATE).use_json(files.STATE) for sibling in of(checkpoint))
    return next(filter(None, states), {})


def arguments_before(checkpoint: Checkpoint) -> State:
    """Return the arguments of the save before this one, or nothing."""
    previous = siblings.previous(checkpoint)
    if previous is None or not siblings.is_of_same_run(previous, checkpoint):
        return {}
    return files.arguments_in(_folder(previous.path, files.ARGUMENTS)).get(files.ARGUMENTS, {})


def shows_frozen(checkpoint: Checkpoint, matrices: Sequence[Weight]) -> bool:
    """Return whether training changed some of these weights since a sibling, and left others exactly as they were."""
    sibling = next(of(checkpoint), None)
    if sibling is None:
        return False
    names = {weight.file for weight in matrices}
    sibling_tensors = {name: detect.state_dict(_folder(sibling.path, name).peek(name).content) or {} for name in names}
    shared = [weight for weight in matrices if weight.key in sibling_tensors[weight.file]]
    return {values.identical(weight.tensor, sibling_tensors[weight.file][weight.key]) for weight in shared} == {
        True,
        False,
    }


def _folder(path: Path, name: str) -> Folder:
    return Folder(path, {name: path / name}, reads_values=False)
