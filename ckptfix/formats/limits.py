"""Limits on how much one file may ask for.

Each limit is far above real use. A file that exceeds one is refused, and not called damaged.
"""

import json
import re
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from ckptfix.core.file_errors import UnknownFormatError
from ckptfix.formats.inert import Call

HEADER = 100_000_000  # This counts bytes of JSON, pickle or zip directory. The safetensors library has the same limit.
TENSORS = 200_000
DIMENSIONS = 64
NESTING = 100
JSON_VALUES = 3_000_000
PICKLE_STEPS = 8_000_000
PICKLE_PENDING = 1_000_000  # This counts the values that are not yet in a container.
PICKLE_OBJECTS = 3_000_000  # This counts containers, or entries in the memo. A tensor takes up to twelve.
REPEATED = 1 << 28  # A view, such as one made by `expand`, may exceed its storage by this many bytes.

_DEPTH_CHANGES = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_ALL_BUT_BRACKETS = bytes(byte for byte in range(256) if byte not in _DEPTH_CHANGES)
_CONTAINERS = (dict, list, tuple, Call)


def check(number: int, limit: int, what: str) -> None:
    """Raise UnknownFormatError if `number` exceeds `limit`. `what` names the things that were counted."""
    if number > limit:
        raise exceeded(limit, what)


def exceeded(limit: int, what: str) -> UnknownFormatError:
    """Return the error for a file that exceeds a limit."""
    return UnknownFormatError(f"has more than {limit:,} {what}, which is past what ckptfix reads")


def are_sizes(numbers: Iterable[Any]) -> bool:
    """Return whether torch could hold every one of the numbers as a size, a stride or an offset."""
    for number in numbers:  # noqa: SIM110  A generator would take three times as long, for each tensor.
        if type(number) is not int or number >> 63:
            return False
    return True


def parse_json(data: bytes) -> Any:
    """Return the parsed JSON, or raise ValueError if the data is not JSON.

    The limits are checked first, because parsing can take 30 times the data's size in memory.
    """
    check(data.count(b",") + data.count(b"[") + data.count(b"{"), JSON_VALUES, "values in its JSON")
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    check(unescaped.count(b'"') // 4, JSON_VALUES, "values in its JSON")
    brackets = re.sub(rb'"[^"]*"', b"", unescaped).translate(None, _ALL_BUT_BRACKETS)
    check(max(accumulate(map(_DEPTH_CHANGES.__getitem__, brackets)), default=0), NESTING, "levels of nesting")
    return json.loads(data.decode())


def check_structure(value: Any) -> None:
    """Raise UnknownFormatError if an unpickled value is nested too deeply, or unfolds to too many values.

    A pickle can hold one list many times over, so a few bytes may stand for more values than could be visited.
    """
    seen: dict[int, tuple[int, int]] = {}

    def measure(item: Any, depth: int) -> tuple[int, int]:
        """Return how many levels deep the item is nested, and how many values it unfolds to."""
        check(depth, NESTING, "levels of nesting")
        if id(item) not in seen:
            seen[id(item)] = (1, 1)  # This placeholder ends the recursion for a container that holds itself.
            parts = _children(item)
            inner = [measure(part, depth + 1) for part in parts if isinstance(part, _CONTAINERS)]
            seen[id(item)] = (1 + max(inner, default=(0, 0))[0], len(parts) + sum(size for _, size in inner))
        height, size = seen[id(item)]
        check(depth + height - 1, NESTING, "levels of nesting")
        check(size, PICKLE_STEPS, "values in its pickle")
        return height, size

    if isinstance(value, _CONTAINERS):
        measure(value, 1)


def _children(item: Any) -> Any:
    if isinstance(item, Call):
        return [item.function, *item.args, item.state, *item.elements, *item.entries, *item.entries.values()]
    if isinstance(item, dict):
        return [*item, *item.values(), getattr(item, "state", None)]
    return item
