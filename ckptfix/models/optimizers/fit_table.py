"""Score many LoRA layers against many slots at once, by matrix products. The fits are those of `Fits.score`.

Among a thousand states, some fit a layer as well as its own does. So an assignment goes by a sharper score, the sum of
the layer's alignment with the state (see `sketch.alignments`) and their closeness.

Closeness. The two sides of the balance differ by exactly a moving sum of what each step added to them. The last step's
part is known, and earlier ones are much like it, so the gap is nearly a multiple of that part. The closeness grows with
the logarithm of how little is left after the best multiple is taken back. Hardly any other state leaves as little.

The work is done in tiles of float32, so that only the table itself grows with the number of layers.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptfix.core.checkpoint import Name
from ckptfix.models.optimizers.fit import MISFIT, RANKS, Fits, Shapes
from ckptfix.models.optimizers.sketch import alignments
from ckptfix.models.optimizers.thresholds import BALANCE_NOISE

Table = NDArray[np.float32]

# A batch of states is held while all the layers pass by, so each state is read once.
_BATCH_VALUES = 7_500_000  # A batch has so many values of first moments,
_TILE_VALUES = 1_600_000  # and meets so many values of weights at once.
_MOST_SLOTS, _MOST_LAYERS = 512, 64  # However narrow the layers are, their products then take a few MiB.


class FitTable(NamedTuple):
    """The scores of layers, by row, with slots, by column."""

    fit: Table  # This is MISFIT wherever the shapes differ, and otherwise NaN where there is nothing to compare.
    closeness: Table  # This is MISFIT wherever the shapes differ, and otherwise 0 where there is nothing to compare.


class _Weights(NamedTuple):
    """The weights of layers of the same shapes, indexed by layer, rank and width."""

    a: Table
    b: Table
    sketches: Table  # Each layer's values are one row, which is NaN if it can't be scored.


class _Steps(NamedTuple):
    """The last steps of several slots."""

    rewind_a: Table  # These two are indexed by rank, rank and slot.
    rewind_b: Table
    lag: Table  # This is NaN for a slot that can't be scored.


class _Motions(NamedTuple):
    """The motions of slots of the same shapes. The first moments are indexed by rank, slot and width."""

    first_a: Table
    first_b: Table
    headings: Table  # Each slot's values are one row.
    steps: _Steps


def fit_table(fits: Fits, layers: Sequence[Name], slots: Sequence[int]) -> FitTable:
    """Return the score of every layer with every slot."""
    size = len(layers), len(slots)
    table = FitTable(np.full(size, MISFIT, np.float32), np.full(size, MISFIT, np.float32))
    columns_by_shapes = _indices_by_shapes([fits.shapes_of_slot(slot) for slot in slots])
    empty = columns_by_shapes.pop((), [])
    table.fit[:, empty], table.closeness[:, empty] = np.nan, 0
    for shapes, rows in _indices_by_shapes([fits.shapes_of_layer(layer) for layer in layers]).items():
        if columns := columns_by_shapes.get(shapes):
            values = RANKS * max(math.prod(shapes[0][1:]) + math.prod(shapes[1][:1]), 1)
            tiles = list(_in_parts(rows, min(_TILE_VALUES // values, _MOST_LAYERS)))
            for batch in _in_parts(columns, min(_BATCH_VALUES // values, _MOST_SLOTS)):
                _fill(table, fits, layers, tiles, {column: slots[column] for column in batch})
    return table


def alignment_table(fits: Fits, layers: Sequence[Name], slots: Sequence[int]) -> Table:
    """Return the alignment of every layer with every slot, which takes only their sketches."""
    return alignments([fits.sketch(layer) for layer in layers], [fits.heading(slot) for slot in slots])


def sharp_table(fits: Fits, layers: Sequence[Name], slots: Sequence[int]) -> tuple[Table, Table]:
    """Return the fit and the sharp score of every layer with every slot."""
    fit, closeness = fit_table(fits, layers, slots)
    return fit, closeness + alignment_table(fits, layers, slots)


@np.errstate(all="ignore")
def pair_scores(fits: Fits, layers: Sequence[Name], slots: Sequence[int]) -> FitTable:
    """Return the score of each layer with the slot at the same index. All must have RANKS ranks."""
    a_side, b_side, rewind_a, rewind_b = np.zeros((4, 1, RANKS, RANKS, len(slots)), np.float32)
    direction, lag = np.full((2, len(slots)), np.nan, np.float32)
    for index, (layer, slot) in enumerate(zip(layers, slots, strict=True)):
        weights, sketch, motion = fits.layer(layer), fits.sketch(layer), fits.motion(slot)
        if weights and sketch is not None and motion and weights.shapes == motion.first.shapes:
            a_side[..., index], b_side[..., index] = motion.first.a @ weights.a.T, weights.b @ motion.first.b.T
            rewind_a[..., index], rewind_b[..., index] = motion.step.rewind
            direction[index], lag[index] = np.vdot(sketch, motion.step.heading), motion.step.lag
    fit, closeness = _scores(a_side, b_side, direction, _Steps(rewind_a[0], rewind_b[0], lag))
    return FitTable(fit[0], closeness[0])


@np.errstate(all="ignore")  # Absurdly large values overflow, and end as NaN.
def _fill(table: FitTable, fits: Fits, layers: Sequence[Name], tiles: list[list[int]], slots: dict[int, int]) -> None:
    """Write the scores of one batch of slots, given by column, into the rows of each tile."""
    motions = _stack_motions(fits, list(slots.values()))
    for rows in tiles:
        weights, tile = _stack_weights(fits, [layers[row] for row in rows]), np.ix_(rows, list(slots))
        table.fit[tile], table.closeness[tile] = _tile(weights, motions) if weights and motions else (np.nan, 0)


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
    for index, name in enumerate(layers):
        layer, sketch = fits.layer(name), fits.sketch(name)
        if layer is None or sketch is None:
            continue
        if stack is None:
            a, b = (np.zeros((len(layers), *part.shape), np.float32) for part in (layer.a, layer.b))
            stack = _Weights(a, b, np.full((len(layers), sketch.size), np.nan, np.float32))
        stack.a[index], stack.b[index], stack.sketches[index] = layer.a, layer.b, sketch.ravel()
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
            headings = np.zeros((count, motion.step.heading.size), np.float32)
            rewind_a, rewind_b = np.zeros((2, ranks, ranks, count), np.float32)
            stack = _Motions(a, b, headings, _Steps(rewind_a, rewind_b, np.full(count, np.nan, np.float32)))
        stack.first_a[:, index], stack.first_b[:, index] = motion.first.a, motion.first.b
        stack.steps.rewind_a[..., index], stack.steps.rewind_b[..., index] = motion.step.rewind
        stack.headings[index], stack.steps.lag[index] = motion.step.heading.ravel(), motion.step.lag
    return stack


def _tile(weights: _Weights, motions: _Motions) -> FitTable:
    a_side, b_side = _products(weights.a, motions.first_a).swapaxes(1, 2), _products(weights.b, motions.first_b)
    return _scores(a_side, b_side, weights.sketches @ motions.headings.T, motions.steps)


def _scores(a_side: Table, b_side: Table, direction: Table, steps: _Steps) -> FitTable:
    """Return the scores for these sides of the balance, from which no step has been taken back yet."""
    fit = _balance(a_side + steps.rewind_a, b_side + steps.rewind_b) + np.maximum(direction, 0)
    closeness = -np.log(_lack(a_side, b_side, steps) + BALANCE_NOISE) / 3
    is_scored = np.isfinite(fit + closeness)
    return FitTable(np.where(is_scored, fit, np.nan), np.where(is_scored, closeness, 0))


def _lack(a_side: Table, b_side: Table, steps: _Steps) -> Table:
    """Return the squared gap between the sides, as a share of their squares, after the best number of steps back.

    That number is 1 + lag if the gradients are steady, and more if they were larger before.
    """
    gap, step = b_side - a_side, (steps.rewind_a - steps.rewind_b)[None]
    best = _ratio(_inner(gap, step), _inner(step, step))
    gap -= best.clip(1, 1 + 3 * steps.lag)[:, None, None] * step
    return _ratio(_inner(gap, gap), _inner(a_side, a_side) + _inner(b_side, b_side))


def _balance(a_side: Table, b_side: Table) -> Table:
    return _ratio(2 * _inner(a_side, b_side), _inner(a_side, a_side) + _inner(b_side, b_side))


def _ratio(numerators: Table, squares: Table) -> Table:
    return np.asarray(numerators / np.where(squares == 0, 1, squares))


def _products(weights: Table, moments: Table) -> Table:
    """Return each layer's rows times each slot's, indexed by layer, the layer's rank, the slot's rank and slot."""
    layers, ranks, width = weights.shape
    return (weights.reshape(-1, width) @ moments.reshape(-1, width).T).reshape(layers, ranks, ranks, -1)


def _inner(left: Table, right: Table) -> Table:
    """Return the inner product of the two sides' matrices, for each layer and slot."""
    return np.asarray(np.einsum("lrcs,lrcs->ls", left, right))
