"""Both formats in both directions, with torch and safetensors as the reference."""

import collections
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfix.core import dtypes
from ckptfix.core import tensor as tensor_module
from ckptfix.core.tensor import FileRange, Tensor
from ckptfix.formats import detect, scan, torchzip, values
from ckptfix.formats import safetensors as our_safetensors

TORCH_DTYPES = [d for d in dtypes.ALL if not d.name.startswith("q") and hasattr(torch, d.name)]
SAFETENSORS_DTYPES = [d for d in TORCH_DTYPES if d.safetensors]
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def random_bytes(count, seed, dtype):
    top = 2 if dtype.name == "bool" else 256
    return np.random.default_rng(seed).integers(0, top, count * dtype.size, dtype=np.uint8)


def flat_tensor(count, seed, dtype):
    padded = torch.from_numpy(random_bytes(count + 1, seed, dtype))  # torch can't reinterpret an empty tensor.
    return padded.view(getattr(torch, dtype.name))


def raw(tensor):
    """Row-major bytes by numpy's own striding, since torch can't copy every dtype."""
    size = tensor.element_size()
    if not tensor.numel():
        return b""
    data = bytes(tensor.untyped_storage())
    strides = [stride * size for stride in tensor.stride()]
    return np.ndarray(tuple(tensor.shape), f"V{size}", data, tensor.storage_offset() * size, strides).tobytes()


def described(tensor):
    if isinstance(tensor, Tensor):
        return tensor.dtype.name, tensor.shape, b"".join(tensor.chunks())
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), raw(tensor)


@st.composite
def views_of_one_storage(draw, dtype):
    storage = flat_tensor(400, draw(st.integers(0, 99)), dtype)
    views = []
    for _ in range(draw(st.integers(1, 3))):
        shape = draw(st.lists(st.integers(0, 5), max_size=4))
        strides = [draw(st.integers(0, 20)) for _ in shape]
        views.append(storage.as_strided(shape, strides, draw(st.integers(0, 50))))
    return views


@st.composite
def dense_tensors(draw, dtype):
    is_packed = dtype == dtypes.FLOAT4_PAIR
    shape = draw(st.lists(st.integers(int(is_packed), 4), min_size=int(is_packed), max_size=3))
    count = int(np.prod(shape))
    return flat_tensor(count, draw(st.integers(0, 99)), dtype)[:count].view(shape)


def rewritten(folder, value, **options):
    torch.save(value, folder / "theirs.bin", **options)
    with (folder / "ours.bin").open("wb") as stream:
        torchzip.write(stream, detect.read(folder / "theirs.bin").value)
    return folder / "ours.bin"


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
@settings(max_examples=15)
@given(data=st.data())
def test_strided_views_of_a_shared_storage_survive_in_both_directions(tmp_path, dtype, data):
    views = data.draw(views_of_one_storage(dtype))
    ours = rewritten(tmp_path, views)
    assert [described(t) for t in detect.read(tmp_path / "theirs.bin").value] == [described(t) for t in views]
    loaded = torch.load(ours, weights_only=True)
    assert [(described(t), t.stride()) for t in loaded] == [(described(t), t.stride()) for t in views]
    assert len({t.untyped_storage().data_ptr() for t in loaded}) == 1
    scan.check(ours, detect.read(ours))
    assert zipfile.ZipFile(ours).testzip() is None


@given(views=views_of_one_storage(dtypes.FLOAT32), chunk=st.sampled_from([4, 16, 64]))
def test_a_strided_view_is_read_in_bounded_pieces(tmp_path, monkeypatch, views, chunk):
    torch.save(views, tmp_path / "views.bin")
    lazy = detect.read(tmp_path / "views.bin").value
    with monkeypatch.context() as patch:
        patch.setattr(tensor_module, "CHUNK", chunk)
        for ours, theirs in zip(lazy, views, strict=True):
            pieces = list(ours.chunks())
            assert b"".join(pieces) == raw(theirs)
            assert all(len(piece) <= chunk for piece in pieces)


plain_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**80), 2**80) | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(st.integers() | st.text(max_size=3), inner, max_size=4)
    ),
)


@given(value=plain_values, protocol=st.sampled_from([2, 3, 4, 5]))
def test_plain_values_keep_their_types_from_any_protocol(tmp_path, value, protocol):
    ours = rewritten(tmp_path, value, pickle_protocol=protocol)
    assert repr(detect.read(tmp_path / "theirs.bin").value) == repr(value)
    assert repr(torch.load(ours, weights_only=True)) == repr(value)


@pytest.mark.parametrize("protocol", [2, 4])
def test_objects_that_we_do_not_interpret_are_carried_along(tmp_path, protocol):
    shared = [1]
    state = torch.nn.BatchNorm1d(2).state_dict(keep_vars=True)
    others = [{1, 2}, b"\xff\0", collections.Counter([3, 3]), torch.Size([2]), torch.float16, torch.device("cpu")]
    value = [state, others, shared, shared, torch.eye(2).to_sparse(), torch.tensor([1j]).conj()]
    loaded = torch.load(rewritten(tmp_path, value, pickle_protocol=protocol), weights_only=True)
    assert list(loaded[0]) == list(state)
    assert loaded[0]._metadata == state._metadata
    assert isinstance(loaded[0]["weight"], torch.nn.Parameter)
    assert loaded[0]["weight"].requires_grad
    assert loaded[1] == others
    assert loaded[2] is loaded[3]
    assert torch.equal(loaded[4].to_dense(), torch.eye(2))
    assert loaded[5].item() == -1j


@pytest.mark.filterwarnings("ignore")
def test_quantized_tensors_are_carried_along(tmp_path):
    quantized = torch.quantize_per_tensor(torch.arange(4.0), 0.5, 1, torch.qint8)
    assert torch.equal(torch.load(rewritten(tmp_path, quantized), weights_only=True), quantized)


@pytest.mark.parametrize("dtype", SAFETENSORS_DTYPES, ids=str)
@settings(max_examples=10)
@given(data=st.data(), metadata=st.none() | st.dictionaries(st.text(), st.text(), min_size=1, max_size=2))
def test_safetensors_survive_in_both_directions_with_their_metadata(tmp_path, dtype, data, metadata):
    tensors = {"é.weight": data.draw(dense_tensors(dtype)), "odd": data.draw(dense_tensors(dtypes.UINT8))}
    safetensors.torch.save_file(tensors, tmp_path / "theirs.safetensors", metadata)
    content = detect.read(tmp_path / "theirs.safetensors")
    expected = {key: described(tensor) for key, tensor in tensors.items()}
    assert {key: described(tensor) for key, tensor in content.tensors.items()} == expected
    with (tmp_path / "ours.safetensors").open("wb") as stream:
        our_safetensors.write(stream, content)
    with safetensors.safe_open(tmp_path / "ours.safetensors", "pt") as loaded:
        assert {key: described(loaded.get_tensor(key).clone()) for key in expected} == expected
        assert loaded.metadata() == metadata
    with (tmp_path / "ours.bin").open("wb") as stream:
        torchzip.write(stream, dict(content.tensors))
    assert {key: described(t) for key, t in torch.load(tmp_path / "ours.bin", weights_only=True).items()} == expected


@given(views=views_of_one_storage(dtypes.BFLOAT16))
def test_strided_views_become_dense_safetensors(tmp_path, views):
    torch.save({str(i): view for i, view in enumerate(views)}, tmp_path / "views.bin")
    with (tmp_path / "ours.safetensors").open("wb") as stream:
        our_safetensors.write(stream, our_safetensors.Safetensors(detect.read(tmp_path / "views.bin").value, None))
    loaded = safetensors.torch.load((tmp_path / "ours.safetensors").read_bytes())
    assert [described(loaded[str(i)]) for i in range(len(views))] == [described(view) for view in views]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_decodes_as_torch_has_it(tmp_path, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    torch.save(every, tmp_path / "every.bin")
    np.testing.assert_array_equal(values.to_array(detect.read(tmp_path / "every.bin").value), every.float().numpy())


def test_records_are_aligned_so_that_torch_can_map_them(tmp_path):
    loaded = torch.load(rewritten(tmp_path, [torch.ones(3), torch.arange(5)]), mmap=True, weights_only=True)
    assert [t.data_ptr() % 64 for t in loaded] == [0, 0]
    assert loaded[1].tolist() == [0, 1, 2, 3, 4]


def test_a_file_that_was_zipped_again_with_compression_is_read(tmp_path):
    torch.save(torch.arange(9.0)[2:], tmp_path / "stored.bin")
    with (
        zipfile.ZipFile(tmp_path / "stored.bin") as stored,
        zipfile.ZipFile(tmp_path / "deflated.bin", "w", zipfile.ZIP_DEFLATED) as deflated,
    ):
        for name in stored.namelist():
            deflated.writestr(name, stored.read(name))
    assert values.to_array(detect.read(tmp_path / "deflated.bin").value).tolist() == [2, 3, 4, 5, 6, 7, 8]


def test_more_records_than_a_plain_zip_can_count(tmp_path):
    loaded = torch.load(rewritten(tmp_path, [torch.tensor(i) for i in range(66_000)]), weights_only=True)
    assert torch.equal(torch.stack(loaded), torch.arange(66_000))


def test_a_tensor_of_over_4_gib_streams_through_both_formats_in_little_memory(tmp_path):
    size = 2**32 + 64
    with (tmp_path / "sparse").open("wb") as stream:
        stream.seek(size - 3)
        stream.write(b"end")
    source = FileRange(tmp_path / "sparse", 0, size)
    tail = Tensor.dense(dtypes.UINT8, (3,), FileRange(source.path, size - 3, 3))
    try:
        tracemalloc.start()
        with (tmp_path / "big.bin").open("wb") as stream:
            torchzip.write(stream, {"big": Tensor.dense(dtypes.UINT8, (size,), source), "tail": tail})
        with (tmp_path / "big.safetensors").open("wb") as stream:
            our_safetensors.write(stream, our_safetensors.Safetensors(detect.read(tmp_path / "big.bin").value, None))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 32 << 20
        mapped = torch.load(tmp_path / "big.bin", mmap=True, weights_only=True)
        assert bytes(mapped["big"][-3:].tolist()) == bytes(mapped["tail"].tolist()) == b"end"
        with safetensors.safe_open(tmp_path / "big.safetensors", "pt") as loaded:
            assert bytes(loaded.get_slice("big")[size - 3 :].tolist()) == b"end"
        (tmp_path / "big.safetensors").unlink()
        torch.save(mapped, tmp_path / "theirs.bin")
        assert b"".join(detect.read(tmp_path / "theirs.bin").value["tail"].chunks()) == b"end"
    finally:
        for path in tmp_path.iterdir():
            path.unlink()
