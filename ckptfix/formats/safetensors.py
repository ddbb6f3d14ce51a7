"""The safetensors format: an 8-byte length, a JSON header, then the tensors back to back."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ckptfix.core import bulk
from ckptfix.core.dtypes import BY_SAFETENSORS, FLOAT4_PAIR
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.tensor import LARGE, FileRange, Tensor
from ckptfix.formats import impostors, limits


@dataclass(frozen=True)
class Safetensors:
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, str] | None


def read(path: Path) -> Safetensors:
    """Read and check a file's header, and return its tensors without reading their data."""
    size = path.stat().st_size
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > limits.HEADER:
            raise DamagedFileError(f"claims a header of {length:,} bytes, more than safetensors allows")
        if 8 + length > size:
            raise DamagedFileError(f"is cut short inside its header, after {size:,} bytes")
        data = stream.read(length)
        if data.endswith(b"\0") and (zeros_error := impostors.zero_tail(stream, size)):
            raise zeros_error
    header = _parse_header(data)
    metadata = header.pop("__metadata__", None)
    if metadata is not None and not (isinstance(metadata, dict) and all(type(v) is str for v in metadata.values())):
        raise DamagedFileError("has header metadata that is not text")

    limits.check(len(header), limits.TENSORS, "tensors")
    start = 8 + length
    tensors = {key: _tensor(path, start, key, entry) for key, entry in header.items()}
    end = 0
    for first, last in sorted(entry["data_offsets"] for entry in header.values()):
        if first != end:
            raise DamagedFileError("has tensors that overlap or leave gaps")
        end = last
    if start + end > size:
        raise impostors.cut_short(size, start + end)
    if start + end < size:
        raise DamagedFileError(f"has {size - start - end:,} stray bytes after its last tensor")
    return Safetensors(tensors, metadata)


def _parse_header(data: bytes) -> dict[str, Any]:
    try:
        header = limits.parse_json(data)
    except ValueError as error:
        raise DamagedFileError("has a header that is not valid JSON") from error
    if not isinstance(header, dict):
        raise DamagedFileError("has a header that is not a table of tensors")
    return header


def _tensor(path: Path, start: int, key: str, entry: Any) -> Tensor:
    match entry:
        case {"dtype": code, "shape": shape, "data_offsets": [first, last]} if (
            type(code) is str and type(shape) is list and limits.are_sizes((*shape, first, last))
        ):
            pass
        case _:
            raise DamagedFileError(f"has a malformed header entry for {key}")
    limits.check(len(shape), limits.DIMENSIONS, "dimensions in a tensor")
    dtype = BY_SAFETENSORS.get(code)
    if dtype is None or (dtype == FLOAT4_PAIR and (not shape or shape[-1] % 2)):
        raise UnknownFormatError(f"stores {key} as {code}, a type that torch doesn't have")
    if dtype == FLOAT4_PAIR:  # safetensors counts the nibbles, and torch the bytes.
        shape = [*shape[:-1], shape[-1] // 2]
    if math.prod(shape) * dtype.size != last - first:
        raise DamagedFileError(f"gives {key} a size that doesn't match its shape")
    return Tensor.dense(dtype, tuple(shape), FileRange(path, start + first, last - first))


def write(stream: IO[bytes], content: Safetensors) -> None:
    """Write the content as a safetensors file.

    Tensors that are only copied keep their order and their offset within a filesystem block, so that the old and the
    new file can share their bytes on disk.
    """
    places = {key: tensor.in_file for key, tensor in content.tensors.items()}

    def position(key: str) -> tuple[int, str, int, str]:
        # The widest type comes first, so that every tensor is aligned for a loader that maps the file.
        place = places[key]
        return -content.tensors[key].dtype.size, place.path.name if place else "", place.offset if place else 0, key

    starts, end = {}, 0
    for key in sorted(places, key=position):
        starts[key], end = end, end + content.tensors[key].nbytes
    header: dict[str, Any] = {} if content.metadata is None else {"__metadata__": dict(content.metadata)}
    for key in sorted(starts, key=lambda key: (-content.tensors[key].dtype.size, key)):
        header[key] = _entry(key, content.tensors[key], starts[key])
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * _header_padding(len(text), starts, places)
    stream.write(len(text).to_bytes(8, "little") + text)
    for key in starts:
        if place := places[key]:
            place.copy_to(stream, 0, place.size)
        else:
            stream.writelines(content.tensors[key].chunks())


def _header_padding(length: int, starts: Mapping[str, int], places: Mapping[str, FileRange | None]) -> int:
    """Return how many spaces to add to a header of `length` bytes, so that the data starts at a multiple of 8.

    The first large copied tensor that can do so also keeps its offset within a filesystem block.
    """
    shifts = (place.offset - start for key, start in starts.items() if (place := places[key]) and place.size >= LARGE)
    shift = next((shift for shift in shifts if shift % 8 == 0), None)
    return -length % 8 if shift is None else (shift - 8 - length) % bulk.BLOCK


def _entry(key: str, tensor: Tensor, start: int) -> dict[str, Any]:
    shape = list(tensor.shape)
    if tensor.dtype.safetensors is None or (tensor.dtype == FLOAT4_PAIR and not shape):
        raise UnknownFormatError(f"can't hold {key}: safetensors has no {tensor.dtype}")
    if tensor.dtype == FLOAT4_PAIR:
        shape[-1] *= 2
    return {"dtype": tensor.dtype.safetensors, "shape": shape, "data_offsets": [start, start + tensor.nbytes]}
