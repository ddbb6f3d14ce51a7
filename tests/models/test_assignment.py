"""The solver of the assignment problem, against trying every permutation."""

import itertools

import numpy as np
import pytest

from ckptfix.models.optimizers import assignment


@pytest.mark.parametrize("decimals", [0, 6], ids=["with ties", "without ties"])
def test_no_permutation_has_a_larger_sum(decimals):
    chance = np.random.default_rng(0)
    for size in list(range(1, 8)) * 10:
        gains, rows = chance.normal(size=(size, size)).round(decimals), list(range(size))
        columns = assignment.best_columns(gains)
        assert sorted(columns) == rows
        best = gains[rows, list(itertools.permutations(rows))].sum(axis=1).max()
        assert gains[rows, columns].sum() == pytest.approx(best)


def test_rings_leave_out_the_rows_that_stay():
    assert assignment.rings(np.array([2, 1, 3, 0, 5, 4])) == [[0, 2, 3], [4, 5]]
