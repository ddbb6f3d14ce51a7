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
from ckptfix.models.optimizers.fit import MISFIT, RANKS, Fits, Shapes
from ckptfix.models.optimizers.thresholds import BALANCE_NOISE

Table = NDArray[np.float32]

# A batch of states is held while all the layers pass by, because a state takes four times as long to read as a layer.
_BATCH_VALUES = 7_500_000  # A batch has so many values of first moments,
_TILE_VALUES = 1_600_000  # and meets so many values of weights at once.
_MOST_SLOTS, _MOST_LAYERS = 512, 64  # However narrow the layers are, their products then take a few MiB.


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
    uphill: Table  # Each slot's values are one row.
    rewind_a: Table  # These two are indexed by rank, rank and slot.
    rewind_b: Table
    lag: Table  # This is NaN for a slot that can't be scored.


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
            tiles = list(_in_parts(rows, min(_TILE_VALUES // values, _MOST_LAYERS)))
            for batch in _in_parts(columns, min(_BATCH_VALUES // values, _MOST_SLOTS)):
                _fill(table, fits, layers, tiles, {column: slots[column] for column in batch})
    return table


@np.errstate(all="ignore")  # Absurdly large values overflow, and end as NaN.
def _fill(table: FitTable, fits: Fits, layers: Sequence[Name], tiles: list[list[int]], slots: dict[int, int]) -> None:
    """Write the scores of one batch of slots, given by column, into the rows of each tile."""
    motions = _stack_motions(fits, list(slots.values()))
    for rows in tiles:
        weights, tile = _stack_weights(fits, [layers[row] for row in rows]), np.ix_(rows, list(slots))
        table.fit[tile], table.sharp[tile] = _scores(weights, motions) if weights and motions else (np.nan, 0)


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


def _stack_motions(fits: Fits, slots: Sequence[int]) -> _Motions | None:
    """Return the slots' motions, or None if none can be scored."""
    stack, count = None, len(slots)
    for index, motion in enumerate(map(fits.motion, slots)):
        if motion is None:
            continue
        if stack is None:
            ranks = len(motion.first.a)
            a, b = (np.zeros((ranks, count, part.shape[1]), np.float32) for part in (motion.first.a, motion.first.b))
            uphill = np.zeros((count, motion.uphill.size), np.float32)
            rewind_a, rewind_b = np.zeros((2, ranks, ranks, count), np.float32)
            stack = _Motions(a, b, uphill, rewind_a, rewind_b, np.full(count, np.nan, np.float32))
        stack.first_a[:, index], stack.first_b[:, index] = motion.first.a, motion.first.b
        stack.rewind_a[..., index], stack.rewind_b[..., index] = motion.rewind
        stack.uphill[index], stack.lag[index] = motion.uphill.ravel(), motion.lag
    return stack


def _scores(weights: _Weights, motions: _Motions) -> FitTable:
    a_side = _products(weights.a, motions.first_a).swapaxes(1, 2) + motions.rewind_a
    b_side = _products(weights.b, motions.first_b) + motions.rewind_b
    # Earlier steps only close the gap between the sides. Added to both, they would make any layer seem to balance.
    earlier = motions.lag * (motions.rewind_a - motions.rewind_b) / 2
    balance, lagged = _balance(a_side, b_side), _balance(a_side + earlier, b_side - earlier)
    direction = _direction(weights, motions)
    lack = (1 + BALANCE_NOISE - balance) * (1 + BALANCE_NOISE - lagged)
    sharp = direction - np.log(lack) / 4
    is_scored = np.isfinite(sharp)
    return FitTable(np.where(is_scored, balance + direction, np.nan), np.where(is_scored, sharp, 0))


def _balance(a_side: Table, b_side: Table) -> Table:
    squares = _inner(a_side, a_side) + _inner(b_side, b_side)
    return np.asarray(2 * _inner(a_side, b_side) / np.where(squares == 0, 1, squares))


def _direction(weights: _Weights, motions: _Motions) -> Table:
    cosines = -(weights.b.reshape(len(weights.b), -1) @ motions.uphill.T) / weights.b_lengths[:, None]
    return np.asarray(np.maximum(cosines, 0))


def _products(weights: Table, moments: Table) -> Table:
    """Return each layer's rows times each slot's, indexed by layer, the layer's rank, the slot's rank and slot."""
    layers, ranks, width = weights.shape
    return (weights.reshape(-1, width) @ moments.reshape(-1, width).T).reshape(layers, ranks, ranks, -1)


def _inner(left: Table, right: Table) -> Table:
    """Return the inner product of the two sides' matrices, for each layer and slot."""
    return np.asarray(np.einsum("lrcs,lrcs->ls", left, right))
