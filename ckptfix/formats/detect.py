"""Open a tensor file by what it holds, whatever its name, or say what it is instead."""

from collections.abc import Mapping
from pathlib import Path

from ckptfix.formats import archive, impostors, legacy, safetensors, torchzip
from ckptfix.formats.errors import DamagedFileError, UnknownFormatError
from ckptfix.formats.tensor import Tensor

Content = safetensors.Safetensors | torchzip.TorchZip


def read(path: Path) -> Content:
    with path.open("rb") as stream:
        head = stream.read(256)
    if head.startswith(archive.LOCAL_SIGNATURE):
        return torchzip.read(path)
    if head[8:9] == b"{" and not any(head[4:8]):
        return safetensors.read(path)
    if legacy.is_legacy(head):
        return legacy.read(path)
    impostors.check(head)
    if len(head) <= 8 or legacy.MAGIC.startswith(head):
        raise DamagedFileError(f"is cut short after {len(head)} bytes")
    if head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        raise UnknownFormatError("is a bare pickle, not one that torch.save wrote, and ckptfix doesn't read those")
    raise DamagedFileError("is neither a safetensors file nor one that torch.save wrote")


def state_dict(content: Content | None) -> Mapping[str, Tensor] | None:
    """None unless it holds named tensors and nothing else."""
    value = content and (content.value if isinstance(content, torchzip.TorchZip) else content.tensors)
    if isinstance(value, dict) and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in value.items()):
        return value
    return None
