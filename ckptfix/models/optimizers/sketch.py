"""Shrink a LoRA's B, or the step that moves it, to a sketch of a few KiB that keeps the angles between such matrices.

Sketches of all layers and states stay in memory, so comparing their directions needs no file to be read again.
"""

import random
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Sketch = NDArray[np.float32]  # This has a row for each rank, and length 1.

WIDTH = 256  # At rank 4, a cosine between sketches is off by about 0.03. Narrower layers are kept exactly.
_FLOOR = 0.01  # Whitening does not raise directions with less than about this share of the mean energy.


def sketch(rows: NDArray[np.float32]) -> Sketch:
    """Return the count sketch of these rows: their columns get fixed random signs, and are added up in WIDTH bins."""
    rows = rows / (np.abs(rows).max() or 1)  # The squares of the values themselves may underflow.
    ranks, width = rows.shape
    if width > WIDTH:
        padded = np.zeros((ranks, width + -width % WIDTH), np.float32)
        padded[:, :width] = rows * _signs(width)
        rows = padded.reshape(ranks, -1, WIDTH).sum(axis=1)
    return np.asarray(rows / (np.linalg.norm(rows) or 1))


@lru_cache(maxsize=16)
def _signs(width: int) -> NDArray[np.float32]:
    return np.where(np.frombuffer(random.Random(0).randbytes(width), np.int8) < 0, -1, 1).astype(np.float32)


def alignments(layers: Sequence[Sketch | None], steps: Sequence[Sketch | None]) -> NDArray[np.float32]:
    """Return the cosine of each layer with each step after whitening, or 0 where it is negative or one is missing.

    Neighbouring layers share the strongest direction of their gradients, which decides the plain cosine. Whitening
    gives the weaker directions as much say, and those tell neighbours apart.
    """
    shapes = [known.shape for known in (*layers, *steps) if known is not None]
    ranks, width = np.max([(1, 1), *shapes], axis=0)
    cosines = _whitened(layers, ranks, width) @ _whitened(steps, ranks, width).T
    return np.asarray(cosines.clip(min=0, out=cosines))


def _whitened(sketches: Sequence[Sketch | None], ranks: int, width: int) -> NDArray[np.float32]:
    """Return a row of length 1 for each sketch, which is its polar factor: all its singular values are made equal."""
    stack = np.zeros((len(sketches), ranks, width), np.float32)
    for index, known in enumerate(sketches):
        if known is not None:
            stack[index, : known.shape[0], : known.shape[1]] = known
    energies, axes = np.linalg.eigh(stack @ stack.swapaxes(1, 2))
    whitening = axes / np.sqrt(energies[:, None] + _FLOOR / ranks) @ axes.swapaxes(1, 2)
    rows = (whitening @ stack).reshape(len(stack), ranks * width)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-30)
    return np.asarray(rows)
