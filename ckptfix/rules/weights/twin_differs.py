"""accelerate's own copy of the weights has NaN, or no longer agrees with the adapter or the model saved beside it.

Some scripts let accelerate save the model, and also export it into the checkpoint. Which of the two is loaded depends
on the script's load hook, so both must be sound. Put the right file back. If the script never loads accelerate's copy,
move that out of the folder.
"""

import re
from collections.abc import Iterable, Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Method, Resume
from ckptfix.core.tensor import Tensor
from ckptfix.formats import values
from ckptfix.models.optimizers import lineage
from ckptfix.rules.weights import weights_not_finite
from ckptfix.saves import model_files, siblings
from ckptfix.saves.siblings import Sibling
from ckptfix.targets import choice

CODE = "twin-differs"
_NEEDS = "put back the files of one save. If the script doesn't load this file, move it out of the folder"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    if resume.loader.method not in (Method.LORA, Method.PEFT, Method.FOLDERS) or not resume.reads_values:
        return
    if checkpoint.sharding or choice.knows_script(resume.target):
        return  # A stock script's hook keeps accelerate from loading its own files.
    exported = {weight.file for weight in checkpoint.weights}
    for file in sorted(checkpoint.listing - exported):
        if re.fullmatch(model_files.BY_ACCELERATE, file) and (fault := _fault(resume, file)):
            yield Finding(CODE, Severity.ERROR, f"{file} {fault}", file, needs=_NEEDS, is_silent=True)


def _fault(resume: Resume, file: str) -> str | None:
    """Return what is wrong with accelerate's copy of the weights in this file, or None."""
    checkpoint = resume.checkpoint
    exports = checkpoint.model_tensors.values()
    shapes = {tensor.shape for tensor in exports}
    held = Sibling(checkpoint.path, 0).tensors_in(file)
    twins = {key: tensor for key, tensor in held.items() if tensor.shape in shapes}
    if any(weights_not_finite.is_part_of_layer(key) and values.has_nan(tensor) for key, tensor in twins.items()):
        return "has NaN in its weights"
    previous = siblings.previous(checkpoint)
    if not (previous and twins) or _samples(exports) <= _samples(twins.values()):
        return None
    files = {weight.file for weight in checkpoint.weights if weight.name in checkpoint.model_tensors}
    exported_before = _samples(tensor for name in files for tensor in previous.tensors_in(name).values())
    held_before = _samples(tensor for tensor in previous.tensors_in(file).values() if tensor.shape in shapes)
    if exported_before and exported_before <= held_before:
        return f"has other weights than {min(files)}, although the two agree in {previous.path.name}"
    return None


def _samples(tensors: Iterable[Tensor]) -> set[bytes]:
    """Return the first numbers of each tensor, by which the two files are compared whatever their keys are."""
    return {numbers.tobytes() for tensor in tensors if (numbers := lineage.sample(tensor)) is not None}
