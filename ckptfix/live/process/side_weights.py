"""Read the trained weights that a script keeps in files of its own beside its trainer's, as LLaVA's does."""

from collections.abc import Iterable, Iterator

import torch

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.tensor import Tensor, tensors_in
from ckptfix.formats.detect import Content, state_dict, value_of
from ckptfix.live.process.tensors import equals
from ckptfix.rules.state.stale_files import parsed_json
from ckptfix.saves import accelerate_state, siblings
from ckptfix.targets.scripts.averaging import is_average


def files_by_key(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the file that has each named weight, leaving averages out. It is empty if any file can't be read."""
    contents = _contents(checkpoint)
    if not all(contents.values()):
        return {}
    return {key: file for file, each in contents.items() if not is_average(file) for key in state_dict(each) or ()}


def tensors_of(checkpoint: Checkpoint, *, with_averages: bool = True) -> list[Tensor]:
    """Return every tensor of those files, in whatever form they hold them."""
    contents = (
        each for file, each in _contents(checkpoint).items() if each and (with_averages or not is_average(file))
    )
    return list(tensors_in(list(map(value_of, contents))))


def are_all_in_files(checkpoint: Checkpoint, weights: Iterable[torch.Tensor]) -> bool:
    """Return whether each of these live weights has the values of a tensor in those files that is no average."""
    saved = tensors_of(checkpoint, with_averages=False)
    return all(any(equals(weight, tensor) for tensor in saved) for weight in weights)


def file_meant_for(checkpoint: Checkpoint, weights: Iterable[torch.Tensor]) -> str | None:
    """Return a file with a tensor of the shape of one of these weights, which the trainer's own files don't hold."""
    contents, of_trainer = _contents(checkpoint), checkpoint.model_tensors.values()
    kept = {file: value_of(each) for file, each in contents.items() if all(contents.values()) and not is_average(file)}
    files = {tensor.shape: file for file, value in kept.items() for tensor in tensors_in(value)}
    for weight in (weight for weight in weights if tuple(weight.shape) in files):
        if not any(tensor.shape == tuple(weight.shape) and equals(weight, tensor) for tensor in of_trainer):
            return files[tuple(weight.shape)]
    return None


def other_values(checkpoint: Checkpoint) -> Iterator[object]:
    """Yield the state of each registered object, and what each file holds that the trainer doesn't read."""
    yield from checkpoint.custom_objects.values()
    for file in accelerate_state.unread(checkpoint):
        if file.endswith(".json"):
            yield parsed_json(checkpoint.path / file)
        else:
            yield value_of(siblings.content_of(checkpoint.path, file))


def _contents(checkpoint: Checkpoint) -> dict[str, Content | None]:
    return {file: siblings.content_of(checkpoint.path, file) for file in accelerate_state.unread_weights(checkpoint)}
