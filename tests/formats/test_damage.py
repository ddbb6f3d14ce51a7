"""Each way a file can be wrong gets its own cause, and none runs code or raises anything else."""

import contextlib
import json
import os
import pickle
import zipfile

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.formats import detect, scan
from ckptfix.formats.inert import Call

SAFETENSORS = safetensors.torch.save({"a": torch.ones(25), "b": torch.ones(2)})


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(first, last, shape=(1,), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


def zipped(path, data):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x/data.pkl", data)
        archive.writestr("x/data/0", bytes(16))
    return path


@pytest.fixture
def saved(tmp_path):
    torch.save({"weight": torch.full((4,), 7.0), "settings": [1, 2.0, "x"]}, tmp_path / "saved.bin")
    return tmp_path / "saved.bin"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (bytes(500), "starts with zeros"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"some notes of mine", "neither"),
        (SAFETENSORS[:5], "cut short after 5 bytes"),
        (SAFETENSORS[:20], "inside its header"),
        (SAFETENSORS[:-10], f"10 of its {len(SAFETENSORS)} bytes are missing"),
        (SAFETENSORS + b"xyz", "3 stray bytes"),
        (SAFETENSORS.replace(b'"a"', b"'a'"), "not valid JSON"),
        (with_header({"a": entry(0, 1), "b": entry(0, 1)}, b"x"), "overlap"),
        (with_header({"a": entry(0, 1, shape=[2])}, b"x"), "doesn't match its shape"),
        (with_header({"a": entry(0, 1, shape=[-1, -1])}, b"x"), "malformed header entry for a"),
        (with_header({"__metadata__": {"a": 1}}), "not text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(tmp_path, data, cause):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(DamagedFileError, match=cause):
        detect.read(tmp_path / "file")


def test_a_zip_that_was_cut_short_is_damaged(saved):
    saved.write_bytes(saved.read_bytes()[:100])
    with pytest.raises(DamagedFileError, match=r"cut short.* 100 bytes"):
        detect.read(saved)


def test_a_flipped_bit_that_torch_loads_fails_the_crc(saved):
    seven = torch.tensor(7.0).numpy().tobytes()
    saved.write_bytes(saved.read_bytes().replace(seven, b"\x01" + seven[1:], 1))
    assert torch.load(saved)["weight"][0] != 7
    with pytest.raises(DamagedFileError, match="CRC fails for 1 "):
        scan.check(saved, detect.read(saved))


def test_a_file_saved_without_crcs_is_not_called_damaged(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(3), tmp_path / "file")
    finally:
        torch.serialization.set_crc32_options(True)
    content = detect.read(tmp_path / "file")
    scan.check(tmp_path / "file", content)
    assert content.records["data/0"].crc == 0


def test_a_sound_file_in_a_format_we_lack_is_not_called_damaged(tmp_path):
    (tmp_path / "bare").write_bytes(pickle.dumps({"step": 500}))
    (tmp_path / "future").write_bytes(with_header({"a": entry(0, 1, dtype="F3")}, b"x"))
    for name in ("bare", "future"):
        with pytest.raises(UnknownFormatError):
            detect.read(tmp_path / name)


def test_pickled_code_is_recorded_and_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(MakesAFolder(), tmp_path / "file")
    content = detect.read(tmp_path / "file")
    assert isinstance(content.value, Call)
    assert [name.name for name in content.globals] == ["mkdir"]
    assert not (tmp_path / "ran").exists()


def test_a_huge_memo_index_allocates_nothing(tmp_path):
    assert detect.read(zipped(tmp_path / "file", b"\x80\x02K\x07r\xff\xff\xff\xff.")).value == 7


@pytest.mark.parametrize("value", [torch.ones(2), torch.float16], ids=["a tensor", "a global"])
def test_state_that_could_not_be_written_back_is_refused(tmp_path, value):
    torch.save(value, tmp_path / "saved")
    with zipfile.ZipFile(tmp_path / "saved") as old, zipfile.ZipFile(tmp_path / "file", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[:-1] + b"}b." if name.endswith(".pkl") else old.read(name))
    with pytest.raises(DamagedFileError, match="malformed pickle"):
        detect.read(tmp_path / "file")


def test_a_deeply_nested_key_is_refused(tmp_path):
    with pytest.raises(UnknownFormatError, match="nested"):
        detect.read(zipped(tmp_path / "file", b"\x80\x02})" + b"\x85" * 500_000 + b"Ns."))


@settings(max_examples=400)
@given(
    kind=st.sampled_from(["zip", "pickle", "safetensors"]),
    edits=st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_changed_bytes_raise_only_our_errors(tmp_path, saved, kind, edits):
    with zipfile.ZipFile(saved) as archive:
        originals = {"zip": saved.read_bytes(), "pickle": archive.read("saved/data.pkl"), "safetensors": SAFETENSORS}
    data = bytearray(originals[kind])
    for position, byte in edits:
        data[position % len(data)] = byte
    path = tmp_path / "changed"
    zipped(path, bytes(data)) if kind == "pickle" else path.write_bytes(data)
    with contextlib.suppress(DamagedFileError, UnknownFormatError):
        assert isinstance(detect.read(path), detect.Content)
