"""A file that asks for too much is refused within a memory cap, and one at a limit is read."""

import json
import struct
import subprocess
import sys
import zipfile

import pytest
import torch

from ckptfix.core.file_errors import UnknownFormatError
from ckptfix.formats import detect, limits
from tests.formats.fuzzing import as_file
from tests.support import ROOT

CAP = 400 << 20
READ_UNDER_A_CAP = f"""
import resource, sys
from pathlib import Path
from ckptfix.core import file_errors
from ckptfix.formats import detect
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + {CAP},) * 2)
for path in sys.argv[1:]:
    try:
        detect.read(Path(path))
    except (file_errors.DamagedFileError, file_errors.UnknownFormatError) as error:
        print(error)
"""


def with_header(text):
    return len(text).to_bytes(8, "little") + text


def empty_tensors(count, dimensions=1):
    entry = json.dumps({"dtype": "U8", "shape": [0] * dimensions, "data_offsets": [0, 0]}).encode()
    return with_header(b"{" + b",".join(b'"%d":%s' % (number, entry) for number in range(count)) + b"}")


def pickled(body):
    return as_file(b"\x80\x02" + body + b".")


def hostile(tmp_path):
    yield (limits.HEADER + 1).to_bytes(8, "little") + b"{}", "more than safetensors allows"
    yield with_header(b'{"a":' + b"[" * 100_000), "levels of nesting"
    yield with_header(b'{"a":[' + b"{}," * 4_000_000), "values in its JSON"
    yield empty_tensors(limits.TENSORS + 1), "200,000 tensors"
    yield empty_tensors(1, limits.DIMENSIONS + 1), "dimensions"
    yield pickled(b"]" * 10_000 + b"a" * 9_999), "levels of nesting"
    yield pickled(b"(" * 20_000_000), "loose values"
    yield pickled(b"}" * 20_000_000), "loose values"
    yield pickled(b"X\xff\xff\xff\xff"), "cut short"
    yield pickled(b"\x8b" + struct.pack("<I", 5000) + bytes(5000)), "bytes in an integer"
    yield pickled(b")q\x00" + b"h\x00h\x00\x86q\x00" * 60), "values in its pickle"  # It unfolds to 2 ** 60.
    torch.save(torch.ones(1).expand(1 << 40), tmp_path / "made")
    yield (tmp_path / "made").read_bytes(), "only repeat its storage"
    with zipfile.ZipFile(tmp_path / "made", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("x/data.pkl", bytes(limits.HEADER + 1))
    yield (tmp_path / "made").read_bytes(), "bytes of pickle"


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_a_file_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    causes = {}
    for number, (data, cause) in enumerate(hostile(tmp_path)):
        (path := tmp_path / str(number)).write_bytes(data)
        causes[path] = cause
    done = subprocess.run([sys.executable, "-c", READ_UNDER_A_CAP, *causes], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for cause, line in zip(causes.values(), done.stdout.splitlines(), strict=True):
        assert cause in line


@pytest.mark.parametrize(
    ("limit", "value", "file"),
    [
        ("NESTING", limits.NESTING, lambda n: pickled(b"]" * n + b"a" * (n - 1))),
        ("DIMENSIONS", limits.DIMENSIONS, lambda n: empty_tensors(1, n)),
        ("TENSORS", 50, empty_tensors),
        ("PICKLE_STEPS", 50, lambda n: pickled(b"N" * (n - 2))),
    ],
)
def test_a_file_at_a_limit_is_read_and_one_past_it_is_not_called_damaged(tmp_path, monkeypatch, limit, value, file):
    monkeypatch.setattr(limits, limit, value)
    (tmp_path / "at").write_bytes(file(value))
    (tmp_path / "past").write_bytes(file(value + 1))
    assert detect.read(tmp_path / "at")
    with pytest.raises(UnknownFormatError, match=f"more than {value} "):
        detect.read(tmp_path / "past")


@pytest.mark.parametrize("opcode", [b"\x85", b"\x94"], ids=["tuples", "memo"])
def test_a_pickle_cannot_make_objects_without_end(tmp_path, monkeypatch, opcode):
    monkeypatch.setattr(limits, "PICKLE_OBJECTS", 5000)
    (tmp_path / "file").write_bytes(pickled(b")" + opcode * 10_000))
    with pytest.raises(UnknownFormatError, match="objects in its pickle"):
        detect.read(tmp_path / "file")


def test_the_manual_states_each_limit():
    manual = (ROOT / "docs/safety.md").read_text()
    stated = [value for name, value in vars(limits).items() if name.isupper() and isinstance(value, int)]
    assert [value for value in stated if f"| {value:,} |" not in manual] == []
