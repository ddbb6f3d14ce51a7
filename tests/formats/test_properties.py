"""Seeded properties of the readers, with torch as the reference."""

import io
from math import inf, nan

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfix.core.dtypes import FLOAT32
from ckptfix.core.file_errors import DamagedFileError
from ckptfix.formats import derived, detect, scan, values
from tests.formats import fuzzing

SEEDS = [*fuzzing.seeds("torch"), *fuzzing.seeds("safetensors")]
FLOATS = st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64])
EDGES = st.sampled_from(
    [sign * size for size in (0.0, 1e-40, 6e-8, 0.3, 1.0, 2.0, 2.5, 65504.0, 3e38, inf, nan) for sign in (1, -1)]
)


def saved(tensor, form):
    if form == "safetensors":
        return safetensors.torch.save({"x": tensor.contiguous()})
    torch.save({"x": tensor}, stream := io.BytesIO(), _use_new_zipfile_serialization=form == "zip")
    return stream.getvalue()


@settings(max_examples=300)
@given(
    seed=st.sampled_from(SEEDS),
    edits=st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 3), st.binary(max_size=3)), max_size=3),
)
def test_any_bytes_are_refused_or_are_read_and_written_back_the_same(tmp_path, seed, edits):
    data = bytearray(seed)
    for position, length, new in edits:
        data[position % len(data) : position % len(data) + length] = new
    fuzzing.exercise(tmp_path / "file", bytes(data))


@settings(max_examples=200)
@given(
    numbers=st.lists(EDGES, min_size=1, max_size=6),
    dtype=FLOATS,
    view=st.slices(6).filter(lambda view: (view.step or 1) > 0),
    form=st.sampled_from(["safetensors", "zip", "legacy"]),
)
def test_what_the_scan_says_of_a_tensor_is_what_torch_says(tmp_path, numbers, dtype, view, form):
    real = torch.tensor(numbers, dtype=torch.float64).to(dtype)[view]
    (tmp_path / "file").write_bytes(saved(real, form))
    scan.check(tmp_path / "file", content := detect.read(tmp_path / "file"))
    lazy = detect.state_dict(content)["x"]
    assert values.is_finite(lazy) == bool(real.isfinite().all())
    assert (values.has_zero(lazy), values.is_zero(lazy)) == (bool((real == 0).any()), bool((real == 0).all()))
    assert repr(values.number(lazy)) == repr(real.item() if real.numel() == 1 else None)


@settings(max_examples=200)
@given(
    tensors=st.lists(st.tuples(st.lists(EDGES, max_size=9), FLOATS | st.just(torch.bool)), min_size=1, max_size=8),
    piece=st.sampled_from([8, 24, 256, 4096]),
    few=st.sampled_from([0, 2, 8]),
    form=st.sampled_from(["safetensors", "zip", "legacy"]),
)
def test_tensors_that_are_read_together_keep_their_own_extremes(tmp_path, monkeypatch, tensors, piece, few, form):
    """In the format from before 1.6, a tensor may start at any byte."""
    real = {str(n): torch.tensor(numbers, dtype=torch.float64).to(dtype) for n, (numbers, dtype) in enumerate(tensors)}
    if form == "safetensors":
        safetensors.torch.save_file(real, tmp_path / "file")
    else:
        torch.save(real, tmp_path / "file", _use_new_zipfile_serialization=form == "zip")
    monkeypatch.setattr(scan, "_PIECE", piece)
    monkeypatch.setattr(scan, "_FEW", few)
    scan.check(tmp_path / "file", content := detect.read(tmp_path / "file"))
    for key, lazy in detect.state_dict(content).items():
        signed = [int.from_bytes(one[None].view(torch.uint8).tolist(), "little") for one in real[key]]
        bits = [pattern % (1 << 8 * lazy.dtype.size - 1) for pattern in signed]
        if not (bits and lazy.dtype.is_float):
            assert lazy.storage.extremes is None
            continue
        (smallest, largest), two = lazy.storage.extremes, 1 << 8 * lazy.dtype.size - 2
        assert smallest == min(bits) or (few and smallest == 0 and signed != bits)
        assert largest == max(bits) or (few and 0 < max(bits) < largest < two)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("beside", [0.0, 1.0, -1.0, -3.0])
def test_each_exponent_of_each_sign_is_judged_as_torch_does(tmp_path, monkeypatch, dtype, beside):
    patterns = torch.tensor([high + low for high in range(-(1 << 15), 1 << 15, 128) for low in (0, 1, 127)])
    real = {
        str(n): torch.stack([torch.tensor(beside, dtype=dtype), one])
        for n, one in enumerate(patterns.short().view(dtype))
    }
    safetensors.torch.save_file(real, tmp_path / "file")
    monkeypatch.setattr(scan, "_FEW", len(real))
    scan.check(tmp_path / "file", content := detect.read(tmp_path / "file"))
    said = {key: (values.is_finite(t), values.has_zero(t), values.is_zero(t)) for key, t in content.tensors.items()}
    assert said == {key: (t.isfinite().all(), (t == 0).any(), (t == 0).all()) for key, t in real.items()}


@pytest.mark.parametrize("form", ["safetensors", "zip", "legacy"])
def test_a_file_that_is_cut_anywhere_is_damaged(tmp_path, form):
    data = saved(torch.arange(1.0, 30.0), form)
    for length in range(0, len(data), 3):
        (tmp_path / "file").write_bytes(data[:length])
        with pytest.raises(DamagedFileError):
            detect.read(tmp_path / "file")


@pytest.mark.parametrize("position", [0, scan._PIECE // 2 - 1, scan._PIECE // 2, scan._JOB // 2 + 4])
def test_one_nan_is_found_in_any_piece_by_any_thread(tmp_path, position):
    tensors = {name: torch.ones(scan._JOB // 2 + 5, dtype=torch.float16) for name in "ab"}
    tensors["b"][position] = float("nan")
    torch.save(tensors, tmp_path / "file")
    scan.check(tmp_path / "file", content := detect.read(tmp_path / "file"))
    assert [values.is_finite(tensor) for tensor in content.value.values()] == [True, False]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_is_widened_as_torch_widens_it(tmp_path, dtype):
    real = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype).repeat(3)
    (tmp_path / "file").write_bytes(saved(real, "zip"))
    wide = torch.tensor(values.to_array(derived.widened(detect.read(tmp_path / "file").value["x"], FLOAT32)))
    assert torch.equal(wide.isnan(), real.isnan())
    assert torch.equal(wide.view(torch.int32)[~real.isnan()], real.float().view(torch.int32)[~real.isnan()])
