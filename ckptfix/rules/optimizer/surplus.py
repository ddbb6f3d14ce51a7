"""Account for the states of an optimizer that belong to no saved weight, for `optimizer-mismatch`."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ckptfix.core.checkpoint import Name, Optimizer
from ckptfix.core.target import Resume
from ckptfix.core.tensor import Tensor, tensors_in
from ckptfix.formats.detect import value_of
from ckptfix.models.optimizers import moments
from ckptfix.saves import accelerate_state, siblings
from ckptfix.targets import choice
from ckptfix.targets.scripts import trained_parts
from ckptfix.targets.scripts.averaging import is_average


def count_states(resume: Resume, saved: Optimizer, names: list[Name]) -> int:
    """Return how many states have no saved weight. A buffer may have the shape of one, so the slots count too."""
    tensors = (weight.tensor for weight in resume.checkpoint.weights)
    unmatched = count_unmatched(saved, (tensor for tensor in tensors if tensor.dtype.is_float))
    return unmatched or (len(saved.names) - len(names) if shows_absent_weights(resume, saved, names) else 0)


def count_unmatched(saved: Optimizer, tensors: Iterable[Tensor]) -> int:
    """Return how many of the optimizer's states are left over when each is paired with a tensor of its shape."""
    return _unmatched_shapes(saved, tensors).total()


def _unmatched_shapes(saved: Optimizer, tensors: Iterable[Tensor]) -> Counter[tuple[int, ...]]:
    shapes = Counter(shape for state in saved.state.values() if (shape := moments.shape(state)) is not None)
    return shapes - Counter(tensor.shape for tensor in tensors)


def files_with_weights(resume: Resume, saved: Optimizer, names: list[Name]) -> list[str]:
    """Return the files in which a custom script may keep the few weights that only the optimizer shows."""
    checkpoint, weights = resume.checkpoint, [weight.tensor for weight in resume.checkpoint.weights]
    is_known = resume.loader.progress or resume.target.setup or choice.knows_script(resume.target)
    if is_known or not 0 < count_states(resume, saved, names) < len(saved.state):
        return []
    registered = list(tensors_in(checkpoint.custom_objects))
    if registered and not count_unmatched(saved, [*weights, *registered]):
        return list(checkpoint.custom_objects)
    numbers = sum(map(math.prod, _unmatched_shapes(saved, weights).elements()))
    files = [file for file in accelerate_state.unread(checkpoint) if _size(checkpoint.path / file)]
    has_room = sum(_size(checkpoint.path / file) for file in files) >= 2 * numbers  # No number takes fewer bytes.
    return files if has_room else []


def were_in_lost_files(resume: Resume, saved: Optimizer, lost: list[str]) -> bool:
    """Return whether these files, as the save before has them, hold a weight for each state that has none here."""
    previous = siblings.previous(resume.checkpoint, even_if_repaired=True) if lost else None
    if previous is None:
        return False
    held = tensors_in([value_of(siblings.content_of(previous.path, file)) for file in lost if not is_average(file)])
    tensors = (*held, *(weight.tensor for weight in resume.checkpoint.weights))
    return not count_unmatched(saved, (tensor for tensor in tensors if tensor.dtype.is_float))


def _size(file: Path) -> float:
    return file.stat().st_size if file.is_file() else math.inf  # It may be on the Hub.


def count_bare_parameters(resume: Resume, saved: Optimizer, names: list[Name]) -> int:
    """Return how many states may be of parameters that the script's source makes outside its models."""
    unmatched = count_states(resume, saved, names)
    is_own = not (resume.target.setup or choice.knows_script(resume.target))
    is_likely = is_own and 2 * unmatched < len(saved.state) and trained_parts.bare_parameters(resume.target.command)
    return unmatched if is_likely else 0


def count_embeddings(resume: Resume, saved: Optimizer, names: list[Name]) -> int:
    """Return how many slots the optimizer has beyond a LoRA's, if all of them look like token embeddings, or else 0."""
    tensors, surplus = resume.checkpoint.tensors, len(saved.names) - len(names)
    shapes = Counter(moments.shape(state) or () for state in saved.state.values())
    others = list((shapes - Counter(tensors[name].shape for name in names)).elements())
    are_tables = all(len(shape) == 2 and shape[0] > shape[1] for shape in others)
    is_diffusion_lora = resume.checkpoint.adapter and not resume.loader.behavior.runs_loop
    return surplus if is_diffusion_lora and len(others) == surplus <= 3 and are_tables else 0


def shows_absent_weights(resume: Resume, saved: Optimizer, names: list[Name]) -> bool:
    """Return whether the optimizer has a slot for each weight and more, and nothing shows the weights to be whole."""
    tensors = resume.checkpoint.tensors
    shapes = Counter(moments.shape(state) or () for state in saved.state.values())
    unplaced = Counter(tensors[name].shape for name in names) - shapes
    if not names or len(saved.names) <= len(names) or unplaced.total() > len(saved.names) - len(saved.state):
        return False
    return not is_whole_unet_lora(resume) or is_as_script_builds_it(resume, saved)


def is_as_script_builds_it(resume: Resume, saved: Optimizer) -> bool:
    """Return whether the script is one's own, or another save of these weights has an optimizer of this size too."""
    if resume.target.setup:
        return False
    file = next(name for name, each in resume.checkpoint.optimizers.items() if each is saved)
    other = next(siblings.of_same_run(resume.checkpoint), None)
    is_alike = other is not None and not siblings.has_more_weights(other, resume.checkpoint)
    earlier = other.read(file, accelerate_state.optimizer) if other and is_alike else None
    is_repeated = earlier is not None and len(earlier.slots) == len(saved.names)
    return is_repeated or (resume.target.script_text is not None and choice.is_own_script(resume.target))


def is_whole_unet_lora(resume: Resume) -> bool:
    """Return whether extra slots may be for a text encoder, which the run can do without."""
    sections = {name.module.partition(".")[0] for name in resume.checkpoint.tensors}
    is_unet_alone = list(resume.checkpoint.adapter.ranks if resume.checkpoint.adapter else ()) == ["unet"]
    return is_unet_alone and sections >= {"down_blocks", "mid_block", "up_blocks"}
