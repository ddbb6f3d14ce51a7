"""The safetensors format: an 8-byte length, a JSON header, then the tensors back to back."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ckptfix.formats.dtypes import BY_SAFETENSORS, FLOAT4_PAIR
from ckptfix.formats.errors import DamagedFileError, UnknownFormatError
from ckptfix.formats.tensor import FileRange, Tensor

MAX_HEADER = 100_000_000  # The safetensors library's own limit.


@dataclass(frozen=True)
class Safetensors:
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, str] | None


def read(path: Path) -> Safetensors:
    size = path.stat().st_size
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > MAX_HEADER:
            raise DamagedFileError(f"claims a header of {length:,} bytes, more than safetensors allows")
        if 8 + length > size:
            raise DamagedFileError(f"is cut short inside its header, after {size:,} bytes")
        header = _parse_header(stream.read(length))
    metadata = header.pop("__metadata__", None)
    if metadata is not None and not (isinstance(metadata, dict) and all(type(v) is str for v in metadata.values())):
        raise DamagedFileError("has header metadata that is not text")

    start = 8 + length
    tensors = {key: _tensor(path, start, key, entry) for key, entry in header.items()}
    end = 0
    for first, last in sorted(entry["data_offsets"] for entry in header.values()):
        if first != end:
            raise DamagedFileError("has tensors that overlap or leave gaps")
        end = last
    if start + end > size:
        raise DamagedFileError(f"is cut short: {start + end - size:,} of its {start + end:,} bytes are missing")
    if start + end < size:
        raise DamagedFileError(f"has {size - start - end:,} stray bytes after its last tensor")
    return Safetensors(tensors, metadata)


def _parse_header(data: bytes) -> dict[str, Any]:
    try:
        header = json.loads(data.decode())
    except (ValueError, RecursionError) as error:
        raise DamagedFileError("has a header that is not valid JSON") from error
    if not isinstance(header, dict):
        raise DamagedFileError("has a header that is not a table of tensors")
    return header


def _tensor(path: Path, start: int, key: str, entry: Any) -> Tensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(first), int(last)]} if all(
            type(n) is int and n >= 0 for n in shape
        ):
            pass
        case _:
            raise DamagedFileError(f"has a malformed header entry for {key}")
    dtype = BY_SAFETENSORS.get(code)
    if dtype is None or (dtype == FLOAT4_PAIR and (not shape or shape[-1] % 2)):
        raise UnknownFormatError(f"stores {key} as {code}, a type that torch doesn't have")
    if dtype == FLOAT4_PAIR:  # safetensors counts the nibbles, and torch the bytes.
        shape = [*shape[:-1], shape[-1] // 2]
    if math.prod(shape) * dtype.size != last - first:
        raise DamagedFileError(f"gives {key} a size that doesn't match its shape")
    return Tensor.dense(dtype, tuple(shape), FileRange(path, start + first, last - first))


def write(stream: IO[bytes], content: Safetensors) -> None:
    # Widest type first, so that every tensor is aligned for a loader that maps the file.
    tensors = sorted(content.tensors.items(), key=lambda item: (-item[1].dtype.size, item[0]))
    header: dict[str, Any] = {} if content.metadata is None else {"__metadata__": dict(content.metadata)}
    end = 0
    for key, tensor in tensors:
        shape = list(tensor.shape)
        if tensor.dtype.safetensors is None or (tensor.dtype == FLOAT4_PAIR and not shape):
            raise UnknownFormatError(f"can't hold {key}: safetensors has no {tensor.dtype}")
        if tensor.dtype == FLOAT4_PAIR:
            shape[-1] *= 2
        header[key] = {"dtype": tensor.dtype.safetensors, "shape": shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for _, tensor in tensors:
        stream.writelines(tensor.chunks())
