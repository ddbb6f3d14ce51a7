"""Open a tensor file by what it holds, whatever its name, or say what it is instead."""

from pathlib import Path

from ckptfix.formats import safetensors, torchzip
from ckptfix.formats.errors import DamagedFileError, UnknownFormatError

Content = safetensors.Safetensors | torchzip.TorchZip


def read(path: Path) -> Content:
    with path.open("rb") as stream:
        head = stream.read(256)
    if head.startswith(b"PK\x03\x04"):
        return torchzip.read(path)
    if head[8:9] == b"{" and not any(head[4:8]):
        return safetensors.read(path)
    if not head:
        raise DamagedFileError("is empty")
    if not any(head):
        raise DamagedFileError("starts with zeros where its header should be, as after a crash in mid-save")
    if head.startswith(b"version https://git-lfs"):
        raise DamagedFileError("is a Git LFS pointer, not the file itself (`git lfs pull` fetches that)")
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise DamagedFileError("is a web page, probably from a failed download")
    if head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        raise UnknownFormatError("is a bare pickle or in torch's format from before 1.6, which ckptfix doesn't read")
    if len(head) <= 8:
        raise DamagedFileError(f"is cut short after {len(head)} bytes")
    raise DamagedFileError("is neither a safetensors file nor one that torch.save wrote")
