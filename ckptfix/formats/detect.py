"""Open a tensor file by what it holds, whatever its name, or say what it is instead."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError, UnrecognisedFileError
from ckptfix.core.tensor import Tensor
from ckptfix.formats import archive, impostors, legacy, safetensors, torchzip
from ckptfix.formats.inert import Call

Content = safetensors.Safetensors | torchzip.TorchZip


def read(path: Path) -> Content:
    """Read a safetensors or `torch.save` file, choosing the format from its first bytes."""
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
    raise UnrecognisedFileError("is neither a safetensors file nor one that torch.save wrote")


def value_of(content: Content | None) -> Any:
    """Return what loading a file gives: what was saved with `torch.save`, or the dict of a safetensors file."""
    return content and (content.value if isinstance(content, torchzip.TorchZip) else dict(content.tensors))


def entries(content: Content | None) -> Mapping[str, Any] | None:
    """Return the dict with string keys that a file holds, whatever its values are."""
    value = value_of(content)
    return value if isinstance(value, dict) and all(isinstance(key, str) for key in value) else None


def state_dict(content: Content | None) -> Mapping[str, Tensor] | None:
    """Return a model's named tensors, or None if the file holds anything that a model's state dict would not."""
    all_entries, others = entries(content), other_entries(content)
    if all_entries is None or not others:
        return all_entries
    if len(others) == len(all_entries) or not all(_belongs_to_a_model(key, item) for key, item in others.items()):
        return None
    return {key: item for key, item in all_entries.items() if key not in others}


def _belongs_to_a_model(key: str, item: Any) -> bool:
    """Return whether this is None, a module's extra state, a quantized layer's state, or a special kind of tensor."""
    is_tensor = isinstance(item, Call) and getattr(item.function, "module", None) in ("torch._utils", "torch._tensor")
    return is_tensor or item is None or key.endswith("_extra_state") or "_packed_params" in key


def other_entries(content: Content | None) -> dict[str, Any]:
    """Return what a model's file holds besides plain tensors, such as `_extra_state` and sparse buffers."""
    return {key: item for key, item in (entries(content) or {}).items() if not isinstance(item, Tensor)}
