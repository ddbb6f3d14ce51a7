"""A `lora_A` is all zeros, or a weights file turns to zeros and stays so to its end. No run makes either.

The file was overwritten, as by a download or a copy that stopped after it had reserved its space. safetensors has no
checksum that would show it otherwise. Fetch the file again. It is only a warning where the zeros are whole layers that
may have begun at zero and never been trained.
"""

import re
from collections.abc import Iterator, Sequence

from ckptfix.checkpoint import Weight
from ckptfix.findings import Finding, Safety, Severity
from ckptfix.formats import values
from ckptfix.formats.tensor import FileRange
from ckptfix.formats.torchzip import TorchZip
from ckptfix.lora.keys import A
from ckptfix.rules import weight_fixes
from ckptfix.target import Resume
from ckptfix.wording import count, listed

CODE = "weights-zeroed"
_SHORTEST = 1024  # Bytes of zeros that are no accident.
_BEGINS_AT_ZERO = re.compile(r"lora.*(_B|up)\b|controlnet_|zero")


def check(resume: Resume) -> Iterator[Finding]:
    if not resume.reads_values:
        return
    checkpoint = resume.checkpoint
    downs = [w for w in checkpoint.weights if w.name and w.name.part == A and w.tensor.dtype.is_float]
    if zeroed := [w for w in downs if w.tensor.numel and values.is_zero(w.tensor)]:
        message = f"{len(zeroed):,} of {count(len(downs), 'lora_A tensor')} have been overwritten with zeros"
        found = listed((weight.key for weight in zeroed), 1)
        yield Finding(CODE, Severity.ERROR, message, zeroed[0].file, found=found, is_silent=True)
    placed: dict[str, list[tuple[FileRange, Weight]]] = {}
    for weight in checkpoint.weights:
        if (place := weight.tensor.in_file) and weight.tensor.dtype.is_float:
            placed.setdefault(weight.file, []).append((place, weight))
    for file in sorted(placed.keys() - {weight.file for weight in zeroed}):
        content = checkpoint.files[file].content if file in checkpoint.files else None
        if content and not (isinstance(content, TorchZip) and content.records):  # A zip has CRCs.
            yield from _zero_tail(resume, file, sorted(placed[file], key=lambda pair: -pair[0].offset))


def _zero_tail(resume: Resume, file: str, last_first: Sequence[tuple[FileRange, Weight]]) -> Iterator[Finding]:
    covered, total, is_torn = [], 0, False
    for place, weight in last_first:
        zeros = values.trailing_zeros(weight.tensor)
        total += zeros
        if zeros < place.size:
            # Rows of zeros may be padding, but not where they begin inside a row, or just at a disk's block.
            row = place.size // weight.tensor.shape[0] if weight.tensor.shape else place.size
            is_odd = bool(zeros % row) or (place.offset + place.size - zeros) % 4096 == 0
            is_torn = zeros >= max(_SHORTEST, row) and is_odd and "weight" in weight.key
            break
        covered.append(weight)
    layers = [w for w in covered if w.key.endswith("weight") and not _BEGINS_AT_ZERO.search(w.key)]
    has_matrix = any(len(w.tensor.shape) > 1 for w in layers)
    is_certain = is_torn or (has_matrix and any("norm" in w.key and len(w.tensor.shape) == 1 for w in layers))
    if total >= _SHORTEST and (is_certain or has_matrix):
        message = f"{file} ends in {total:,} bytes of zeros, as after a crash or a download that stopped"
        average = resume.checkpoint.average
        is_average = bool(average and weight.name and weight.name.component == average.component)
        fix = weight_fixes.new_average(resume, Safety.LOSSY) if is_average else None
        severity = Severity.ERROR if is_certain else Severity.WARNING
        yield Finding(CODE, severity, message, file, fix, f"zeros from {weight.key} on", is_silent=True)
