"""Tensors that are put together from pieces, against numpy."""

from itertools import pairwise, product

import numpy as np
import pytest

from ckptfix.core.dtypes import FLOAT32
from ckptfix.core.tensor import CHUNK, InMemory, Tensor
from ckptfix.formats import joined, values


@pytest.mark.parametrize(
    "cuts",
    [[(0, 3, 7), (0, 5)], [(0, 7), (0, 2, 5)], [(0, 1, 4), (0, 2, 3), (0, 4, 9)], [(0, 1, 2), (0, 700_000, 1_500_000)]],
)
def test_a_tensor_that_is_split_along_any_axes_comes_back_whole(cuts):
    shape = tuple(edges[-1] for edges in cuts)
    whole, boxes = np.arange(np.prod(shape), dtype="f4").reshape(shape), []
    for spans in product(*map(pairwise, cuts)):
        part = whole[tuple(slice(*span) for span in spans)]
        boxes.append(
            joined.Box(tuple(at for at, _ in spans), Tensor.dense(FLOAT32, part.shape, InMemory(part.tobytes())))
        )
    assert joined.is_covered(shape, [(box.corner, box.tensor.shape) for box in boxes])
    tensor = joined.tiled(FLOAT32, shape, boxes[::-1])
    assert np.array_equal(values.to_array(tensor), whole)
    assert max(map(len, tensor.chunks())) <= CHUNK
    assert b"".join(tensor.storage.source.chunks(12, 100)) == whole.tobytes()[12:100]


@pytest.mark.parametrize(
    "boxes",
    [
        [((0, 0), (2, 4))],
        [((0, 0), (2, 4)), ((1, 0), (2, 4))],
        [((0, 0), (2, 4)), ((3, 0), (2, 4))],
        [((0,), (4,))],
        [],
    ],
)
def test_gaps_and_overlaps_cover_nothing(boxes):
    assert not joined.is_covered((4, 4), boxes)
