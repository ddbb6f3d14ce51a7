"""Find the other files of a save that a script writes side by side, as `g_500.pth` beside `do_500.pth`."""

import re
from collections import Counter
from pathlib import Path

from ckptfix.core.tensor import Tensor, tensors_in
from ckptfix.formats.detect import value_of
from ckptfix.saves import siblings
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.targets.scripts.averaging import is_average

Shapes = Counter[tuple[int, ...]]
_NUMBER = re.compile(r"[0-9]+")
_SAMPLE, _MOST_SERIES = 3, 16  # A folder may hold thousands of cached tensors.


def holding(file: Path, shapes: Shapes) -> list[Path]:
    """Return where this save has tensors of these shapes, as the series of files beside it show. They may be absent."""
    series: dict[str, list[Path]] = {}
    for other in sorted(file.parent.glob("[!.]*")):
        if other.name.endswith(TENSOR_SUFFIXES) and not is_average(other.name) and of_same_save(other, file):
            series.setdefault(_NUMBER.sub("0", other.name), []).append(other)
    found: list[Path] = []
    for files in list(series.values())[:_MOST_SERIES]:
        if any(shapes <= Counter(tensor.shape for tensor in tensors_of(other)) for other in files[-_SAMPLE:]):
            alike = [other for other in files if _number(other) == _number(file)]
            found += alike[:1] or filter(None, [of_same_save(files[-1], file)])
    return found


def of_same_save(other: Path, file: Path) -> Path | None:
    """Return the file of the series of `other` that has the number of `file`, or None if they are no such pair."""
    numbers, others = _NUMBER.findall(file.name), _NUMBER.findall(other.name)
    is_other_series = _NUMBER.sub("0", other.name) != _NUMBER.sub("0", file.name)
    if not (len(numbers) == len(others) == 1 and is_other_series and other.parent == file.parent):
        return None
    return other if _number(other) == _number(file) else other.with_name(_NUMBER.sub(numbers[0], other.name))


def tensors_of(file: Path) -> list[Tensor]:
    """Return a file's tensors, or none if it can't be read."""
    return list(tensors_in(value_of(siblings.content_of(file.parent, file.name))))


def _number(file: Path) -> list[int]:
    return list(map(int, _NUMBER.findall(file.name)))
