"""Score many LoRA layers against many slots at once, by matrix products. The fits are those of `Fits.score`.

Among a thousand states, some fit a layer as well as its own does: they balance it by chance, or point its way because
neighbouring layers get similar gradients. But hardly any balance it almost exactly. So an assignment goes by a sharper
score, the direction minus half the logarithm of what the balance lacks of 1. That logarithm is the mean of two: with
the last step taken back, and with as many steps as the gradients are old, which is right while they are steady.

The work is done in tiles of float32, so that only the table itself grows with the number of layers.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptfix.core.checkpoint import Name
from ckptfix.models.optimizers.fit import MISFIT, RANKS, Fits, Motion, Shapes
from ckptfix.models.optimizers.thresholds import BALANCE_NOISE

Table = NDArray[np.float32]

_LAYER_VALUES = 10 << 20  # So many values of weights are held at once. The states are read once for each such batch.
_SLOT_VALUES = 1 << 20  # So many values of first moments are held at once.
_MOST_LAYERS, _MOST_SLOTS = 512, 64  # However narrow the layers are, the products of a tile then take a few MiB.


class FitTable(NamedTuple):
    """The scores of layers, by row, with slots, by column."""

    fit: Table  # This is MISFIT wherever the shapes differ, and otherwise NaN where there is nothing to compare.
    sharp: Table  # This is MISFIT wherever the shapes differ, and otherwise 0 where there is nothing to compare.


class _Weights(NamedTuple):
    """The weights of layers of the same shapes, indexed by layer, rank and width."""

    a: Table
    b: Table
    b_lengths: Table  # This is the norm of each layer's B, and NaN for a layer that can't be scored.


class _Motions(NamedTuple):
    """The fields of `Motion` for slots of the same shapes. The first moments are indexed by rank, slot and width."""

    first_a: Table
    first_b: Table
    uphill: Table  # Each slot's values are one column, of length 1.
    rewind_a: Table  # These two are indexed by rank, rank and slot.
    rewind_b: Table
    lag: Table


def fit_table(fits: Fits, layers: Sequence[Name], slots: Sequence[int]) -> FitTable:
    """Return the score of every layer with every slot."""
    size = len(layers), len(slots)
    table = FitTable(np.full(size, MISFIT, np.float32), np.full(size, MISFIT, np.float32))
    columns_by_shapes = _indices_by_shapes([fits.shapes_of_slot(slot) for slot in slots])
    empty = columns_by_shapes.pop((), [])
    table.fit[:, empty], table.sharp[:, empty] = np.nan, 0
    for shapes, rows in _indices_by_shapes([fits.shapes_of_layer(layer) for layer in layers]).items():
        if columns := columns_by_shapes.get(shapes):
            values = RANKS * max(math.prod(shapes[0][1:]) + math.prod(shapes[1][:1]), 1)
            for batch in _in_parts(rows, min(_LAYER_VALUES // values, _MOST_LAYERS)):
                tile = np.ix_(batch, columns)
                table.fit[tile], table.sharp[tile] = np.nan, 0
                with np.errstate(all="ignore"):  # Absurdly large values overflow, and end as NaN.
                    _fill(table, fits, {row: layers[row] for row in batch}, slots, columns, _SLOT_VALUES // values)
    return table


def _fill(
    table: FitTable, fits: Fits, layers: dict[int, Name], slots: Sequence[int], columns: list[int], most_slots: int
) -> None:
    """Write the scores of one batch of layers, given by row, into these columns."""
    weights = _stack_weights(fits, list(layers.values()))
    if weights is None:
        return
    for part in _in_parts(columns, min(most_slots, _MOST_SLOTS)):
        motions = {column: motion for column in part if (motion := fits.motion(slots[column]))}
        if motions:
            fit, sharp = _scores(weights, _stack_motions(list(motions.values())))
            tile, is_scored = np.ix_(list(layers), list(motions)), np.isfinite(fit + sharp)
            table.fit[tile], table.sharp[tile] = np.where(is_scored, fit, np.nan), np.where(is_scored, sharp, 0)


def _indices_by_shapes(shapes: Sequence[Shapes]) -> dict[Shapes, list[int]]:
    indices: dict[Shapes, list[int]] = {}
    for index, pair in enumerate(shapes):
        indices.setdefault(pair, []).append(index)
    return indices


def _in_parts(indices: list[int], most: int) -> Iterator[list[int]]:
    size = max(most, 1)
    return (indices[start : start + size] for start in range(0, len(indices), size))


def _stack_weights(fits: Fits, layers: Sequence[Name]) -> _Weights | None:
    """Return the layers' weights, or None if none can be scored."""
    stack = None
    for index, layer in enumerate(map(fits.layer, layers)):
        if layer is None:
            continue
        if stack is None:
            a, b = (np.zeros((len(layers), *part.shape), np.float32) for part in (layer.a, layer.b))
            stack = _Weights(a, b, np.full(len(layers), np.nan, np.float32))
        stack.a[index], stack.b[index] = layer.a, layer.b
        stack.b_lengths[index] = np.linalg.norm(stack.b[index])
    return stack


def _stack_motions(motions: Sequence[Motion]) -> _Motions:
    first_a = np.stack([motion.first.a for motion in motions], axis=1)
    first_b = np.stack([motion.first.b for motion in motions], axis=1)
    uphill = np.stack([motion.uphill.ravel() for motion in motions])
    rewind_a, rewind_b = np.stack([motion.rewind for motion in motions], axis=-1)
    lag = np.array([motion.lag for motion in motions], np.float32)
    return _Motions(first_a, first_b, uphill.T, rewind_a, rewind_b, lag)


def _scores(weights: _Weights, motions: _Motions) -> FitTable:
    a_side = _products(weights.a, motions.first_a).swapaxes(1, 2) + motions.rewind_a
    b_side = _products(weights.b, motions.first_b) + motions.rewind_b
    # Earlier steps only close the gap between the sides. Added to both, they would make any layer seem to balance.
    earlier = motions.lag * (motions.rewind_a - motions.rewind_b) / 2
    balance, lagged = _balance(a_side, b_side), _balance(a_side + earlier, b_side - earlier)
    direction = _direction(weights, motions)
    lack = (1 + BALANCE_NOISE - balance) * (1 + BALANCE_NOISE - lagged)
    return FitTable(balance + direction, direction - np.log(lack) / 4)


def _balance(a_side: Table, b_side: Table) -> Table:
    squares = _inner(a_side, a_side) + _inner(b_side, b_side)
    return np.asarray(2 * _inner(a_side, b_side) / np.where(squares == 0, 1, squares))


def _direction(weights: _Weights, motions: _Motions) -> Table:
    cosines = -(weights.b.reshape(len(weights.b), -1) @ motions.uphill) / weights.b_lengths[:, None]
    return np.asarray(np.maximum(cosines, 0))


def _products(weights: Table, moments: Table) -> Table:
    """Return each layer's rows times each slot's, indexed by layer, the layer's rank, the slot's rank and slot."""
    layers, ranks, width = weights.shape
    return (weights.reshape(-1, width) @ moments.reshape(-1, width).T).reshape(layers, ranks, ranks, -1)


def _inner(left: Table, right: Table) -> Table:
    """Return the inner product of the two sides' matrices, for each layer and slot."""
    return np.asarray(np.einsum("lrcs,lrcs->ls", left, right))
