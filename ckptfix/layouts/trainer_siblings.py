"""What the other checkpoints of a Trainer's run tell about this one. Only small files and headers are read."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptfix.checkpoint import Checkpoint, State, Weight
from ckptfix.errors import CkptfixError
from ckptfix.formats import detect, values
from ckptfix.formats.errors import DamagedFileError, UnknownFormatError
from ckptfix.formats.tensor import Tensor
from ckptfix.formats.torchzip import TorchZip
from ckptfix.layouts import trainer_state as files
from ckptfix.layouts.folder import Folder

_NEAREST = 3  # A run may have hundreds of checkpoints.
# A folder that differs in one of these was saved by another attempt in the same output folder.
_OF_THE_RUN = ("optim", "optim_args", "learning_rate", "weight_decay", "lr_scheduler_type", *files.ADAM_ARGUMENTS)


def of(checkpoint: Checkpoint) -> Iterator[Folder]:
    """Yield the nearest checkpoints beside this one that have its arguments and the shapes of its weights."""
    arguments = checkpoint.settings.get(files.ARGUMENTS, {})
    for path in _nearest(checkpoint.path.absolute(), checkpoint.step or 0):
        names = {files.ARGUMENTS, files.STATE, files.OPTIMIZER, files.SCHEDULER, *_weight_files(checkpoint)}
        folder = Folder(path, {name: path / name for name in names if (path / name).is_file()}, reads_values=False)
        theirs = files.arguments_in(folder).get(files.ARGUMENTS, {})
        if arguments and any(arguments.get(key) != theirs.get(key) for key in _OF_THE_RUN):
            continue
        tensors = _tensors(folder, checkpoint)
        if tensors.keys() == {w.key for w in checkpoint.weights} and all(
            tensors[weight.key].shape == weight.tensor.shape for weight in checkpoint.weights
        ):
            yield folder


def saved_value(folder: Folder, name: str) -> Any:
    """Return what `torch.save` wrote into this file, or None if it is absent or can't be read."""
    content = _content(folder, name)
    return content.value if isinstance(content, TorchZip) else None


def trainer_state(checkpoint: Checkpoint) -> State:
    """Return the nearest sibling's trainer_state.json, or nothing."""
    states = (folder.use_json(files.STATE) for folder in of(checkpoint))
    return next(filter(None, states), {})


def shows_frozen(checkpoint: Checkpoint, matrices: list[Weight]) -> bool:
    """Say whether training changed some of these weights since a sibling, and left others exactly as they were."""
    sibling = next(of(checkpoint), None)
    if sibling is None:
        return False
    theirs = _tensors(sibling, checkpoint)
    return {values.identical(weight.tensor, theirs[weight.key]) for weight in matrices} == {True, False}


def _nearest(path: Path, step: int) -> list[Path]:
    distances = {}
    for other in path.parent.glob("checkpoint-*"):
        match = re.fullmatch(r"checkpoint-([0-9]{1,18})", other.name)
        if match and other.name != path.name:
            distances[other] = abs(int(match[1]) - step), int(match[1])
    return sorted(distances, key=distances.__getitem__)[:_NEAREST]


def _weight_files(checkpoint: Checkpoint) -> set[str]:
    return {weight.file for weight in checkpoint.weights}


def _tensors(folder: Folder, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name in _weight_files(checkpoint):
        tensors.update(detect.state_dict(_content(folder, name)) or {})
    return tensors


def _content(folder: Folder, name: str) -> detect.Content | None:
    with suppress(CkptfixError, DamagedFileError, UnknownFormatError, OSError):
        return folder.peek(name).content
    return None
