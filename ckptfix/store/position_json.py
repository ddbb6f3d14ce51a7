"""The data position as it is written in the hook's record. docs/exact-resume.md describes the format."""

import base64
import zlib
from dataclasses import fields
from typing import Any, TypeVar, get_args, get_type_hints

from ckptfix.core.position import LoopState, Place, Position, Rank

T = TypeVar("T")
_LARGEST_STATE = 1 << 30


def encoded(value: Position) -> Any:
    """Return the position as a JSON value."""
    return _encoded(value)


def _encoded(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(zlib.compress(value, 1)).decode()
    if isinstance(value, Position | Rank | Place | LoopState):
        return {field.name: _encoded(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {key: _encoded(item) for key, item in value.items()}
    return list(map(_encoded, value)) if isinstance(value, tuple) else value


def decoded(value: Any) -> Position | None:
    """Return the position that a JSON value describes, or None if it is malformed."""
    try:
        ranks = tuple(
            _built(Rank, rank, place=None if rank["place"] is None else _built(Place, rank["place"]))
            for rank in value["ranks"]
        )
        loop = None if value["loop"] is None else _built(LoopState, value["loop"])
        position = _built(Position, value, ranks=ranks, loop=loop)
    except (AttributeError, KeyError, TypeError, ValueError, zlib.error):
        return None
    is_whole = ranks and all(rank.place and 0 < rank.place.taken <= rank.place.fetched for rank in ranks)
    return position if loop is None or is_whole else None


def _built(kind: type[T], value: Any, **given: Any) -> T:
    """Return an instance of a dataclass whose other fields are plain values, or mappings of names to those."""
    for name, hint in get_type_hints(kind).items():
        if name not in given and (item_types := get_args(hint)):
            given[name] = {key: _as(item_types[1], item) for key, item in value[name].items()}
        elif name not in given:
            given[name] = _as(hint, value[name])
    return kind(**given)


def _as(kind: type, value: Any) -> Any:
    if kind is bytes:
        return zlib.decompressobj().decompress(base64.b64decode(value), _LARGEST_STATE)
    if type(value) is not kind:
        raise TypeError(value)
    return value
