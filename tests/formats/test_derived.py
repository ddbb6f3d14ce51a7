import numpy as np
import pytest
import torch

from ckptfix.core.dtypes import FLOAT32
from ckptfix.core.tensor import CHUNK
from ckptfix.formats import derived, detect, values


def lazy(tmp_path, *tensors):
    torch.save(tensors, tmp_path / "tensors.bin")
    return detect.read(tmp_path / "tensors.bin").value


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_number_is_widened_and_scaled_as_torch_does(tmp_path, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    every = every[every.isfinite()]
    (saved,) = lazy(tmp_path, every)
    np.testing.assert_array_equal(values.to_array(derived.widened(saved, FLOAT32)), every.float())
    np.testing.assert_array_equal(values.to_array(derived.scaled(saved, 1.5)), (every.float() * 1.5).to(dtype).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_edges_of_each_type_are_told_apart(tmp_path, dtype):
    limits = torch.finfo(dtype)
    numbers = [limits.max, limits.min, limits.tiny / 4, 0.0, -0.0, torch.inf, -torch.inf, torch.nan]
    saved = lazy(tmp_path, *(torch.tensor([1, number], dtype=dtype) for number in numbers))
    assert list(map(values.is_finite, saved)) == [True] * 5 + [False] * 3
    assert list(map(values.has_zero, saved)) == [number == 0 for number in numbers]


def test_large_tensors_are_converted_compared_and_searched_in_bounded_pieces(tmp_path):
    dense = torch.randn(3000, 1100).half()
    dense[[0, 2999], 7] = torch.inf
    first, second = lazy(tmp_path, dense, dense.T.contiguous().T)
    wide = derived.widened(second, FLOAT32)
    assert max(map(len, wide.chunks())) <= CHUNK
    pairs = list(values.paired(first, wide))
    assert sum(len(one) for one, _ in pairs) == dense.numel()
    assert all(np.array_equal(one, other) for one, other in pairs)
    assert values.rows_not_finite(second) == [0, 2999]
