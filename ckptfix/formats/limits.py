"""How much one file may ask for. Each limit is far above real use. A file past one is refused, not called damaged."""

import json
import re
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from ckptfix.core.file_errors import UnknownFormatError
from ckptfix.formats.inert import Call

HEADER = 100_000_000  # Bytes of JSON, pickle or zip directory. It is the safetensors library's own limit.
TENSORS = 200_000
DIMENSIONS = 64
NESTING = 100
JSON_VALUES = 3_000_000
PICKLE_STEPS = 8_000_000
PICKLE_PENDING = 1_000_000  # Values that are not yet in a container.
PICKLE_OBJECTS = 3_000_000  # Containers, or entries in its memo. A tensor takes up to twelve.
REPEATED = 1 << 28  # Bytes by which a view may exceed its storage, as one made by `expand` does.

_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NO_BRACKETS = bytes(byte for byte in range(256) if byte not in _STEPS)
_CONTAINERS = (dict, list, tuple, Call)


def check(number: int, limit: int, what: str) -> None:
    if number > limit:
        raise exceeded(limit, what)


def exceeded(limit: int, what: str) -> UnknownFormatError:
    return UnknownFormatError(f"has more than {limit:,} {what}, which is past what ckptfix reads")


def are_sizes(numbers: Iterable[Any]) -> bool:
    """Whether torch could hold each as a size, a stride or an offset."""
    for number in numbers:  # noqa: SIM110  A generator would take three times as long, for each tensor.
        if type(number) is not int or number >> 63:
            return False
    return True


def parse_json(data: bytes) -> Any:
    """Raises ValueError unless it is JSON. The limits are checked first, since parsing can take 30 times the size."""
    check(data.count(b",") + data.count(b"[") + data.count(b"{"), JSON_VALUES, "values in its JSON")
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    check(unescaped.count(b'"') // 4, JSON_VALUES, "values in its JSON")
    brackets = re.sub(rb'"[^"]*"', b"", unescaped).translate(None, _NO_BRACKETS)
    check(max(accumulate(map(_STEPS.__getitem__, brackets)), default=0), NESTING, "levels of nesting")
    return json.loads(data.decode())


def check_structure(value: Any) -> None:
    """A pickle can hold one list many times over, so a few bytes may stand for more than could be walked."""
    seen: dict[int, tuple[int, int]] = {}

    def measure(item: Any, depth: int) -> tuple[int, int]:
        """Its height, and how many values it unfolds to."""
        check(depth, NESTING, "levels of nesting")
        if id(item) not in seen:
            seen[id(item)] = (1, 1)  # For a container that holds itself.
            parts = _parts(item)
            inner = [measure(part, depth + 1) for part in parts if isinstance(part, _CONTAINERS)]
            seen[id(item)] = (1 + max(inner, default=(0, 0))[0], len(parts) + sum(size for _, size in inner))
        height, size = seen[id(item)]
        check(depth + height - 1, NESTING, "levels of nesting")
        check(size, PICKLE_STEPS, "values in its pickle")
        return height, size

    if isinstance(value, _CONTAINERS):
        measure(value, 1)


def _parts(item: Any) -> Any:
    if isinstance(item, Call):
        return [item.function, *item.args, item.state, *item.elements, *item.entries, *item.entries.values()]
    if isinstance(item, dict):
        return [*item, *item.values(), getattr(item, "state", None)]
    return item
