"""A reader for the `.metadata` of torch.distributed.checkpoint.

That file is a bare pickle that says where each piece of each value is stored.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptfix.core import dtypes
from ckptfix.core.dtypes import DType
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.tensor import ByteSource
from ckptfix.formats import impostors, joined, limits, unpickling
from ckptfix.formats.inert import Call, Global
from ckptfix.formats.joined import Shape
from ckptfix.formats.rebuilding import Rebuilder

NAME = ".metadata"


@dataclass(frozen=True)
class Piece:
    """The part of one value that one rank wrote. It is a complete `torch.save` file inside a shard."""

    file: str
    offset: int
    length: int
    corner: Shape = ()
    shape: Shape = ()


@dataclass(frozen=True)
class IndexEntry:
    """One saved value, and the pieces that it is stored in."""

    path: tuple[str | int, ...]  # These keys lead to the value in the nested state dict that was saved.
    pieces: tuple[Piece, ...]
    dtype: DType | None = None  # This is None for a value that is not a tensor.
    shape: Shape = ()


@dataclass(frozen=True)
class ShardIndex:
    entries: tuple[IndexEntry, ...]
    globals: frozenset[Global]  # torch reads it with the plain unpickler, which would import all of these.


def read(path: Path) -> ShardIndex:
    limits.check(path.stat().st_size, limits.HEADER, "bytes of pickle")
    data = path.read_bytes()
    if not data.startswith(b"\x80"):
        impostors.check(data[:256])
        raise DamagedFileError("is not the index that torch.distributed.checkpoint writes")
    if not data.endswith(b"."):
        raise DamagedFileError("is cut short or overwritten at its end")
    pickle = unpickling.loads(data, Rebuilder(_no_storage))
    try:
        return ShardIndex(_entries(pickle.value.state), pickle.globals)
    except (AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
        raise DamagedFileError("is not a sound index of torch.distributed.checkpoint") from error


def size_of(value: Any) -> Shape:
    """Return the numbers of a pickled `torch.Size`, or of a tuple or list of sizes. Raise TypeError otherwise."""
    numbers = value.args[0] if isinstance(value, Call) and value.args else value
    if not (isinstance(numbers, tuple | list) and limits.are_sizes(numbers)):
        raise TypeError
    limits.check(len(numbers), limits.DIMENSIONS, "dimensions in a tensor")
    return tuple(numbers)


def _no_storage(key: str, size: int) -> ByteSource:
    raise DamagedFileError("holds a tensor, which no index does")


def _entries(state: Mapping[str, Any]) -> tuple[IndexEntry, ...]:
    places = {}
    for index, place in state["storage_data"].items():
        corner = index.state.get("offset")
        places[index.state["fqn"], None if corner is None else size_of(corner)] = _place(place.state)
    metadata_by_key = state["state_dict_metadata"]
    paths = state.get("planner_data") if isinstance(state.get("planner_data"), dict) else None
    entries = []
    # The keys in `paths` come first, because it has them in the saved order.
    for key in dict.fromkeys([*filter(metadata_by_key.__contains__, paths or ()), *metadata_by_key]):
        path, metadata = tuple((paths or {}).get(key) or (key,)), metadata_by_key[key].state
        if not all(type(part) is str or (type(part) is int and 0 <= part < limits.TENSORS) for part in path):
            raise TypeError
        limits.check(len(path), limits.NESTING, "levels of nesting")
        if not (metadata and "chunks" in metadata):
            entries.append(IndexEntry(path, (Piece(*places[key, None]),)))
            continue
        shape = size_of(metadata["size"])
        boxes = [(size_of(chunk.state["offsets"]), size_of(chunk.state["sizes"])) for chunk in metadata["chunks"]]
        if not joined.is_covered(shape, boxes):
            raise DamagedFileError(f"lists pieces of {key} that don't add up to the whole tensor")
        pieces = tuple(Piece(*places[key, corner], corner, sizes) for corner, sizes in boxes if 0 not in sizes)
        entries.append(IndexEntry(path, pieces, _dtype(metadata["properties"].state), shape))
    return tuple(entries)


def _place(state: Mapping[str, Any]) -> tuple[str, int, int]:
    """Return the shard file, the offset and the length of one piece."""
    file = state["relative_path"]
    if not re.fullmatch(r"\w[^/\\:\0]*", file):
        raise DamagedFileError("names a shard that is not in its own folder")
    if state.get("transform_descriptors") or file.endswith(".safetensors"):
        raise UnknownFormatError("lists shards that are compressed or in safetensors, which ckptfix doesn't read")
    offset, length = size_of((state["offset"], state["length"]))
    return file, offset, length


def _dtype(properties: Any) -> DType:
    name = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name
    if name not in dtypes.BY_NAME:
        raise UnknownFormatError(f"lists a tensor of {name}, a type that ckptfix doesn't know")
    return dtypes.BY_NAME[name]
