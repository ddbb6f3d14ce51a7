"""Find NaN in the tensors that a script saves by hand. Only some of those are weights, and the rest are records."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePath

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.tensor import Tensor, tensors_in
from ckptfix.core.wording import count
from ckptfix.formats import values
from ckptfix.formats.detect import Content, value_of
from ckptfix.models.optimizers import moments
from ckptfix.rules import unchecked
from ckptfix.rules.optimizer import optimizer_evidence
from ckptfix.rules.weights import not_finite
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import siblings
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.targets.scripts import averaging, by_hand, script_text

RECORD = re.compile(r"(^|_)(loss(es)?|hist(ory)?|recent|metrics?|accuracy|best|scores?)(_|$)")

# A script's own file may keep statistics under the names of the weights.
_STATISTICS = re.compile(r"(^|_)(grads?|gradients?|stats|statistics|hist(ory)?|metrics?)(_|$)")

_OF_TORCH_LAYER = re.compile(
    r"bias|in_proj_(weight|bias)|(weight|bias)_([guv]|orig|[ih][hr]_l\d+\w*)|running_(mean|var)"
)

_DEEPEST = 6  # Tensors that are nested deeper than this in a script's own file are not looked at.


def in_files(resume: Resume, code: str) -> Iterator[Finding]:
    """Yield a finding for each registered object, and each file of the script's own, that has diverged weights."""
    checkpoint, command, text = resume.checkpoint, resume.target.command, resume.target.script_text
    registered = checkpoint.custom_objects.keys() - {weight.file for weight in checkpoint.weights}
    by_script = {file for file in state.unread(checkpoint) if PurePath(file).suffix in TENSOR_SUFFIXES}
    for file in sorted(registered | (by_script - resume.loader.unread)):
        subfolder = PurePath(file).parent.name
        is_loaded = file in registered or by_hand.loads(command, file)
        is_in_named_folder = bool(subfolder) and script_text.names_file(command, subfolder)  # A library may read it.
        if text and not (is_loaded or is_in_named_folder or by_hand.may_load(command, file)):
            continue
        tensors = named(checkpoint.path, file)
        may_be_weights = tensors if _trains_every_scalar(tensors, checkpoint) else _without_scalars(tensors)
        bad = [key for key, tensor in may_be_weights.items() if _is_spoiled_weight(file, key, tensor, checkpoint)]
        if not bad:
            continue
        message = f"there is NaN or infinity in {len(bad):,} of {count(len(tensors), 'tensor')} of {file}"
        if not is_loaded:
            yield unchecked.finding(f"{message}; ckptfix can't tell whether the script loads it", file)
        elif (text and "nan_to_num" in text.names) or _has_trained_past(checkpoint, file, bad):
            yield unchecked.finding(f"{message}, which is right only if the script doesn't compute with them", file)
        else:
            message, found = f"{message}, which the script loads", not_finite.named(bad, tensors[bad[0]])
            needs = "put back a sound copy, or resume from an earlier checkpoint"
            yield Finding(code, Severity.ERROR, message, file, found=found, needs=needs, is_silent=True)


def named(folder: Path, file: str) -> dict[str, Tensor]:
    """Return the tensors of a file by their dotted paths. There are none if it can't be read."""
    return _named_in(siblings.content_of(folder, file), file)


def _named_in(content: Content | None, file: str) -> dict[str, Tensor]:
    def walk(value: object, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Tensor):
            yield path.removeprefix(".") or file, value
        elif isinstance(value, dict | list | tuple) and depth < _DEEPEST and id(value) not in seen:
            seen.add(id(value))
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk(item, f"{path}.{key}", depth + 1)

    seen: set[int] = set()
    return dict(walk(value_of(content), "", 0))


def beside_models(resume: Resume, code: str) -> Iterator[Finding]:
    """Yield a finding for NaN in a tensor that a plain loop saves beside its state dicts, such as a learned prompt."""
    checkpoint = resume.checkpoint
    known = {id(weight.tensor) for weight in checkpoint.weights}
    known.update(id(tensor) for saved in checkpoint.optimizers.values() for tensor in tensors_in(saved.state))
    for file in sorted(checkpoint.files.keys() & checkpoint.listing):
        for key, tensor in _named_in(checkpoint.files[file].content, file).items():
            words = key.split(".")
            if id(tensor) in known or any(RECORD.search(word) or _STATISTICS.search(word) for word in words):
                continue
            is_weight = tensor.requires_grad or (tensor.shape and _is_spoiled_weight(file, key, tensor, checkpoint))
            is_weight = is_weight or _has_own_optimizer(tensor, checkpoint)
            message = f"there is NaN in {key} of {file}"
            if is_weight and values.has_nan(tensor):
                yield Finding(code, Severity.ERROR, f"{message}, which is trained", file, is_silent=True)
            elif tensor.shape and tensor.dtype.is_float and values.has_nan(tensor):
                yield unchecked.finding(f"{message}, which is right only if the script doesn't compute with it", file)


def _has_own_optimizer(tensor: Tensor, checkpoint: Checkpoint) -> bool:
    """Return whether some optimizer trains just one tensor, and one of this shape, as for a learned temperature."""
    states = (saved.state.values() for saved in checkpoint.optimizers.values())
    return any(list(map(moments.shape, each)) == [tensor.shape] for each in states)


def _without_scalars(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in tensors.items() if tensor.shape}


def _trains_every_scalar(tensors: dict[str, Tensor], checkpoint: Checkpoint) -> bool:
    """Return whether the optimizers train enough scalars outside the models for these. Most scalars are statistics."""
    both = (*tensors.values(), *checkpoint.model_tensors.values())
    return optimizer_evidence.held_shapes(checkpoint)[()] >= sum(not t.shape and t.dtype.is_float for t in both)


def _is_spoiled_weight(file: str, key: str, tensor: Tensor, checkpoint: Checkpoint) -> bool:
    """Return whether a tensor of a script's own file is a weight, by its name or its shape, and has diverged."""
    words = [PurePath(file).stem, *key.split(".")]
    if RECORD.search(words[-1]) or any(map(_STATISTICS.search, words)) or values.is_finite(tensor):
        return False
    if words[-1] == "weight" or re.search(r"lora_[AB]|shadow_params", key):
        return "mask" not in key or values.has_nan(tensor)
    trained = optimizer_evidence.held_shapes(checkpoint)[tensor.shape]
    in_model = sum(other.shape == tensor.shape for other in checkpoint.model_tensors.values())
    is_listed_average = averaging.is_average(file) and words[-1].isdigit() and trained > 0
    is_of_layer = bool(_OF_TORCH_LAYER.fullmatch(words[-1]))
    return (is_of_layer or is_listed_average or trained > in_model) and values.has_nan(tensor)


def _has_trained_past(checkpoint: Checkpoint, file: str, keys: list[str]) -> bool:
    """Return whether the save before had the same fault, which then did training no harm. An EMA is still spoiled."""
    previous = None if averaging.is_average(file) else siblings.previous(checkpoint)
    earlier = named(previous.path, file) if previous else {}
    return all(key in earlier and not values.is_finite(earlier[key]) for key in keys)
