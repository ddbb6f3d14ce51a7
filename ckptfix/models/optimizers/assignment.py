"""Solve the assignment problem, by the Hungarian method with shortest augmenting paths.

scipy has this too, but its import takes 50 MiB. And wherever it is installed, diffusers and transformers import it,
which slows the start of every training process.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]
_FREE = -1


def best_columns(gains: NDArray[Any]) -> Indices:
    """Return a different column for each row of a square, finite matrix, so that their entries have the largest sum."""
    size = len(gains)
    # Columns have prices, and every placed row holds the column that leaves it the largest profit.
    prices, holders = np.zeros(size), np.full(size, _FREE)
    for row in range(size):
        _place(row, gains, prices, holders)
    return np.argsort(holders)


def _place(row: int, gains: NDArray[Any], prices: NDArray[Any], holders: Indices) -> None:
    """Give the row a column, by the chain of moves that loses least, and raise the prices of the contested columns.

    This is Dijkstra's search. It ends at once if the row's best column is free.
    """
    losses = prices - gains[row]  # This is the least loss with which a chain reaches each column.
    previous = np.full(len(gains), _FREE)  # The holder of this column is the one that would move to each column.
    is_open = np.ones(len(gains), bool)
    while True:
        column = int(np.where(is_open, losses, np.inf).argmin())
        if holders[column] == _FREE:
            break
        is_open[column] = False
        profits = gains[holders[column]] - prices
        onward = losses[column] + profits[column] - profits
        is_shorter = is_open & (onward < losses)
        losses[is_shorter], previous[is_shorter] = onward[is_shorter], column
    prices[~is_open] += losses[column] - losses[~is_open]
    while previous[column] != _FREE:
        holders[column] = holders[previous[column]]
        column = previous[column]
    holders[column] = row


def rings(columns: Indices) -> list[list[int]]:
    """Return the rows that move, as rings in which each row takes the column of the next, and the last the first's."""
    found, seen = [], set()
    for start in range(len(columns)):
        ring, row = [], start
        while row not in seen:
            seen.add(row)
            ring.append(row)
            row = int(columns[row])
        if len(ring) > 1:
            found.append(ring)
    return found
