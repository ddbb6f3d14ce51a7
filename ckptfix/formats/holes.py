"""Find a run of zero bytes inside a matrix, as a download in several parts leaves if one of them is not fetched."""

from collections.abc import Sequence

import numpy as np

from ckptfix.core.tensor import CHUNK, FileRange, Tensor

_FILE_PROBES, _PROBES, _PROBE_BYTES = 4096, 64, 64  # A file gets the first number of probes, and a matrix the second.
_FEWEST_IN_ROW = 4  # Fewer zeros than this may lie beside a row of padding by chance.
_SHORTEST = 256  # A hole has at least this many bytes, and is longer than two rows.


def with_zeros(places: Sequence[FileRange]) -> set[FileRange]:
    """Return those of a file's tensors in which evenly spaced probes find only zeros."""
    stride = max(sum(place.size for place in places) // _FILE_PROBES, _SHORTEST)
    found = set()
    with places[0].path.open("rb") as stream:
        for place in places:
            for probe in range(place.offset + -place.offset % stride, place.offset + place.size, stride):
                stream.seek(probe)
                if not any(stream.read(min(_PROBE_BYTES, place.offset + place.size - probe))):
                    found.add(place)
                    break
    return found


def has_hole(tensor: Tensor) -> bool:
    """Return whether a long run of zeros begins or ends in the middle of a row, amid numbers that are not zero.

    Padding, pruning and masks make whole rows of zeros, or leave zeros in the rows around them too.
    """
    place, item = tensor.in_file, tensor.dtype.size
    if place is None or len(tensor.shape) < 2 or place.size < _SHORTEST:
        return False
    row, stop, last = place.size // tensor.shape[0], 0, place.size - _PROBE_BYTES
    for probe in sorted({last * index // _PROBES for index in range(_PROBES + 1)}):
        if probe < stop or any(_read(place, probe, probe + _PROBE_BYTES)):
            continue
        start, stop = _run_around(place, probe)
        start, stop = start + -start % item, stop - stop % item
        if stop - start <= max(2 * row, _SHORTEST):
            continue
        before, after = _read(place, max(start - row, 0), start), _read(place, stop, min(stop + row, place.size))
        is_cut_before = -start % row >= _FEWEST_IN_ROW * item and len(before) == row and _has_no_zero(before, item)
        is_cut_after = stop % row >= _FEWEST_IN_ROW * item and len(after) == row and _has_no_zero(after, item)
        if is_cut_before or is_cut_after:
            return True
    return False


def _run_around(place: FileRange, position: int) -> tuple[int, int]:
    """Return where the zero bytes at this position begin and end."""
    start = stop = position
    while zeros := len(data := _read(place, max(start - CHUNK, 0), start)) - len(data.rstrip(b"\0")):
        start -= zeros
    while zeros := len(data := _read(place, stop, min(stop + CHUNK, place.size))) - len(data.lstrip(b"\0")):
        stop += zeros
    return start, stop


def _has_no_zero(data: bytes, item: int) -> bool:
    return bool(np.frombuffer(data, np.uint8).reshape(-1, item).any(axis=1).all())


def _read(place: FileRange, start: int, stop: int) -> bytes:
    return b"".join(place.chunks(start, stop))
