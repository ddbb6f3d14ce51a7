"""Trained weights have been overwritten with zeros.

That is what a download or a copy leaves if it stops after it has reserved its space. safetensors has no checksum that
would show it otherwise. Fetch the file again. Some layers start at zero, and so does `lora_A` under some
initializations. So zeros are an error only with evidence: they start in the middle of a row, or cover both halves of a
LoRA at the file's end, or the optimizer or the save before shows that those weights had moved. A file is probed in
about 4,000 places, so a hole that is smaller than the gap between two of them may be missed.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile

from ckptfix.core.checkpoint import Checkpoint, Weight
from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.core.tensor import FileRange
from ckptfix.core.wording import count, listed
from ckptfix.formats import holes, values
from ckptfix.formats.torchzip import TorchZip
from ckptfix.models.lora.keys import A, B
from ckptfix.rules import unchecked
from ckptfix.rules.optimizer import optimizer_evidence
from ckptfix.rules.weights import weight_fixes
from ckptfix.saves import siblings

CODE = "weights-zeroed"
_SHORTEST_ZERO_RUN = 1024  # A run of this many zero bytes is no accident.
_BEGINS_AT_ZERO = re.compile(r"lora.*(_B|up)\b|controlnet_|zero")


def check(resume: Resume) -> Iterator[Finding]:
    if not resume.reads_values:
        return
    checkpoint = resume.checkpoint
    if file := _emptied_file(checkpoint):
        yield Finding(CODE, Severity.ERROR, f"every number in {file} is zero", file, is_silent=True)
        return
    lora_a_weights = [w for w in checkpoint.weights if w.name and w.name.part == A and w.tensor.dtype.is_float]
    zeros = [w for w in lora_a_weights if w.tensor.numel and values.is_zero(w.tensor)] if checkpoint.adapter else []
    zeroed = zeros if zeros and (_were_trained(checkpoint, zeros) or _are_torn(checkpoint, zeros)) else []
    if zeroed:
        message = f"{len(zeroed):,} of {count(len(lora_a_weights), 'lora_A tensor')} have been overwritten with zeros"
        found = listed((weight.key for weight in zeroed), 1)
        yield Finding(CODE, Severity.ERROR, message, zeroed[0].file, found=found, is_silent=True)
    elif zeros:
        message = f"{len(zeros):,} of {count(len(lora_a_weights), 'lora_A tensor')} are all zeros"
        yield unchecked.finding(f"{message}, which is right only if they started so or were pruned", zeros[0].file)
    placed: dict[str, list[tuple[FileRange, Weight]]] = {}
    for weight in checkpoint.weights:
        if (place := weight.tensor.in_file) and weight.tensor.dtype.is_float:
            placed.setdefault(weight.file, []).append((place, weight))
    for file in sorted(placed.keys() - {weight.file for weight in zeroed}):
        if _lacks_checksums(checkpoint, file):
            last_first = sorted(placed[file], key=lambda pair: -pair[0].offset)
            yield from [*_zero_tail(resume, file, last_first)] or _zeros_inside(checkpoint, file, last_first)


def _zeros_inside(checkpoint: Checkpoint, file: str, placed: Sequence[tuple[FileRange, Weight]]) -> Iterator[Finding]:
    """Yield a finding if zeros cut through a matrix, or cover layers that had numbers in the save before."""
    hit = holes.with_zeros([place for place, _ in placed])
    suspects = [weight for place, weight in placed if place in hit and weight.key.endswith("weight")]
    message = f"a part of {file} has been overwritten with zeros, as after a crash or a download that stopped"
    if torn := next((weight for weight in suspects if holes.has_hole(weight.tensor)), None):
        yield Finding(CODE, Severity.ERROR, message, file, found=f"zeros in {torn.key}", is_silent=True)
        return
    layers = [weight for _, weight in placed if weight.key.endswith("weight")] if suspects else []
    zeros = [weight for weight in layers if not _BEGINS_AT_ZERO.search(weight.key) and values.is_zero(weight.tensor)]
    previous = siblings.previous(checkpoint) if zeros else None
    earlier = previous.tensors_in(file) if previous else {}
    emptied = [weight for weight in zeros if weight.key in earlier and not values.is_zero(earlier[weight.key])]
    if _has_matrix_and_norm(emptied):
        yield Finding(CODE, Severity.ERROR, message, file, found=f"zeros in {emptied[0].key}", is_silent=True)
    elif emptied and previous:
        message = f"{listed((weight.key for weight in emptied), 1)} had numbers in {previous.path.name}"
        yield unchecked.finding(
            f"{message}, and only zeros now. That is right only if the script prunes or resets it", file
        )


def _has_matrix_and_norm(zeros: Sequence[Weight]) -> bool:
    """Return whether these include both kinds of weight. Neither a start nor pruning makes both of them zero."""
    has_matrix = any(len(weight.tensor.shape) > 1 for weight in zeros)
    return has_matrix and any("norm" in weight.key and len(weight.tensor.shape) == 1 for weight in zeros)


def _emptied_file(checkpoint: Checkpoint) -> str | None:
    """Return a model's file that holds only zeros, if the run has trained. Some adapters start with only zeros."""
    average = checkpoint.average.component if checkpoint.average else None
    files: dict[str, list[Weight]] = {}
    for weight in checkpoint.weights:
        if weight.tensor.dtype.is_float and not (weight.name and weight.name.component == average):
            files.setdefault(weight.file, []).append(weight)
    for file, weights in files.items():
        if not all(values.is_zero(weight.tensor) for weight in weights):
            continue
        previous = siblings.previous(checkpoint)
        earlier = previous.tensors_in(file).values() if previous else ()
        had_numbers = any(tensor.dtype.is_float and not values.is_zero(tensor) for tensor in earlier)
        if had_numbers or (len(files) == 1 and _were_trained(checkpoint, weights)):
            return file
    return None


def _lacks_checksums(checkpoint: Checkpoint, file: str) -> bool:
    content = checkpoint.files[file].content if file in checkpoint.files else None
    return content is not None and not (isinstance(content, TorchZip) and content.records)


def _were_trained(checkpoint: Checkpoint, zeros: Sequence[Weight]) -> bool:
    """Return whether the optimizer has moved more tensors of some shape than the weights have that are not zero."""
    for shape in {weight.tensor.shape for weight in zeros}:
        alike = [tensor for tensor in checkpoint.model_tensors.values() if tensor.shape == shape]
        if optimizer_evidence.count_moved(checkpoint, shape) > sum(not values.is_zero(tensor) for tensor in alike):
            return True
    return False


def _are_torn(checkpoint: Checkpoint, zeros: Sequence[Weight]) -> bool:
    """Return whether zeros run into a `lora_A` from the tensor before it, or over a whole pair to the file's end."""
    for file in {weight.file for weight in zeros if _lacks_checksums(checkpoint, weight.file)}:
        places = {w: place for w in checkpoint.weights if w.file == file and (place := w.tensor.in_file)}
        in_order = sorted(places, key=lambda weight: places[weight].offset)
        suspects = set(zeros)
        if any(after in suspects and _ends_inside_a_row(before) for before, after in pairwise(in_order)):
            return True
        tail = {w.name for w in takewhile(lambda weight: values.is_zero(weight.tensor), reversed(in_order))}
        if any(w.name and {w.name, w.name.sibling(B)} <= tail for w in zeros):
            return True
    return False


def _ends_inside_a_row(weight: Weight) -> bool:
    """Return whether a tensor ends in a long run of zeros that begins in the middle of a row."""
    tensor = weight.tensor
    row = tensor.nbytes // tensor.shape[0] if tensor.numel and len(tensor.shape) > 1 else 0
    zeros = values.trailing_zeros(tensor)
    return bool(row and zeros > min(row, _SHORTEST_ZERO_RUN) and zeros % row)


def _zero_tail(resume: Resume, file: str, last_first: Sequence[tuple[FileRange, Weight]]) -> Iterator[Finding]:
    """Yield a finding if a file ends in zeros that cover weights.

    `last_first` has its tensors from the end backwards.
    """
    covered, total, is_torn = [], 0, False
    for place, weight in last_first:
        zeros = values.trailing_zeros(weight.tensor)
        total += zeros
        if zeros < place.size:
            # Rows of zeros may be padding, but not where they begin inside a row, or just at a disk's block.
            row = place.size // weight.tensor.shape[0] if weight.tensor.shape else place.size
            is_odd = bool(zeros % row) or (place.offset + place.size - zeros) % 4096 == 0
            is_torn = zeros >= max(_SHORTEST_ZERO_RUN, row) and is_odd and "weight" in weight.key
            break
        covered.append(weight)
    layers = [w for w in covered if w.key.endswith("weight") and not _BEGINS_AT_ZERO.search(w.key)]
    has_matrix = any(len(w.tensor.shape) > 1 for w in layers)
    is_certain = is_torn or _has_matrix_and_norm(layers)
    if total < _SHORTEST_ZERO_RUN or not (is_certain or has_matrix):
        return
    is_certain = is_certain or _were_trained(resume.checkpoint, layers)
    if not is_certain and total - sum(w.tensor.nbytes for w in covered) < 8:  # The zeros start where a tensor does.
        message = f"{file} ends in {count(len(layers), 'layer')} of zeros, which may have started so"
        yield unchecked.finding(message, file)
    else:
        message = f"{file} ends in {total:,} bytes of zeros, as after a crash or a download that stopped"
        average = resume.checkpoint.average
        is_average = bool(average and weight.name and weight.name.component == average.component)
        fix = weight_fixes.new_ema(resume, Safety.LOSSY) if is_average else None
        severity = Severity.ERROR if is_certain else Severity.WARNING
        yield Finding(CODE, severity, message, file, fix, f"zeros from {weight.key} on", is_silent=True)
