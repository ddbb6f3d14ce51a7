"""What the fuzzer and the property tests hold the readers to: any bytes are read, or refused with one of our errors.

    python -m tests.formats.fuzzing torch|safetensors CORPUS -max_total_time=600

That needs `pip install atheris`. An input that fails is saved as `crash-*`; make it a case in `test_damage.py`.
"""

import contextlib
import io
import sys
import tempfile
import zipfile
from pathlib import Path


def as_file(data):
    """A bare pickle goes into a sound zip, since no mutation would get past its CRC."""
    if not data.startswith(b"\x80") or b"\x8a\x0a" in data[:16]:
        return data
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("x/data.pkl", data)
        for key in range(4):
            archive.writestr(f"x/data/{key}", bytes(range(48)))
    return stream.getvalue()


def exercise(path, data):
    """What is read can be scanned and computed with, and is written as a file that reads the same."""
    from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
    from ckptfix.core.tensor import tensors_in
    from ckptfix.formats import detect, jsonfile, safetensors, scan, torchzip, values

    def described(content):
        tensors = tensors_in(content.value if is_torch else dict(sorted(content.tensors.items())))
        return [(t.dtype, t.shape, t.nbytes < 9999 and b"".join(t.chunks())) for t in tensors]

    def answers(content):
        tensors = tensors_in(content.value if is_torch else dict(content.tensors))
        small = [t for t in tensors if t.dtype.is_float and t.nbytes < 9999]
        return [(values.is_finite(t), values.has_zero(t), values.is_zero(t)) for t in small]

    path.write_bytes(as_file(data))
    with contextlib.suppress(DamagedFileError):
        jsonfile.read(path)
    copy = path.with_name("copy")
    try:
        content = detect.read(path)
        is_torch = isinstance(content, torchzip.TorchZip)
        unscanned = answers(content)
        scan.check(path, content)
        with copy.open("wb") as stream:
            torchzip.write(stream, content.value) if is_torch else safetensors.write(stream, content)
        expected = described(content)
    except (DamagedFileError, UnknownFormatError):
        return
    assert answers(content) == unscanned
    with contextlib.suppress(UnknownFormatError):  # Writing may take it past a limit.
        again = detect.read(copy)
        scan.check(copy, again)
        assert described(again) == expected


def seeds(kind):
    import safetensors.torch
    import torch

    first = torch.arange(12.0)
    if kind == "safetensors":
        tensors = {"a": first.reshape(3, 4), "b": first.half(), "c": first.long()[0], "d": torch.ones(0, 2).bfloat16()}
        return [safetensors.torch.save(tensors, {"format": "pt"}), safetensors.torch.save({"x": first.bool()})]
    value = {
        "state": torch.nn.Linear(12, 1, bias=False).state_dict(),
        "views": (first.reshape(3, 4).T, first[2::3], torch.nn.Parameter(torch.ones(24).half())),
        "plain": [1, -(2**40), 2.5, "x", b"y", None, True, {3}, {(1, 2): torch.ones(24).to(torch.uint16)}],
    }
    files = []
    for protocol in (2, 4):
        for is_zip in (True, False):
            torch.save(value, stream := io.BytesIO(), pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
            files += [stream.getvalue(), *([zipfile.ZipFile(stream).read("archive/data.pkl")] if is_zip else [])]
    stored = zipfile.ZipFile(io.BytesIO(files[0]))
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as deflated:
        for name in stored.namelist():
            deflated.writestr(name, stored.read(name))
    return [*files, stream.getvalue()]


def main():
    import atheris

    kind, corpus = sys.argv.pop(1), Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds(kind)):
        (corpus / f"seed-{number}").write_bytes(seed)
    with tempfile.TemporaryDirectory() as folder:
        with atheris.instrument_imports(include=["ckptfix"]):
            exercise(Path(folder, "file"), b"")
        atheris.Setup(sys.argv, lambda data: exercise(Path(folder, "file"), data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
