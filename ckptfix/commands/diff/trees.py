"""Comparing tensors in bounded memory, and the nested values that `torch.save` and JSON hold."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfix.core.dtypes import BFLOAT16
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.tensor import Tensor
from ckptfix.formats import values
from ckptfix.formats.inert import Call, Global

_MOST_LEAVES = 5_000_000  # A small pickle can hold one list in itself many times over.
_LONGEST = 60


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent()


@dataclass(frozen=True)
class Gap:
    """One thing that differs."""

    name: str
    detail: str
    size: float = math.inf  # Relative to the larger of the two, where they can be subtracted.


def between_tensors(name: str, first: Tensor, second: Tensor) -> Gap | None:
    """By value, so the type doesn't count, and NaN equals NaN."""
    if first.shape != second.shape:
        return Gap(name, f"shape {first.shape} and {second.shape}")
    if not all(tensor.dtype.numpy or tensor.dtype == BFLOAT16 for tensor in (first, second)):
        return (
            None if values.identical(first, second) else Gap(name, f"other bits, as {first.dtype} and {second.dtype}")
        )
    unequal, largest, squares = 0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for one, other in values.paired(first, second):
            differs = one != other
            if not differs.any():
                continue
            differs &= (one == one) | (other == other)
            unequal += int(np.count_nonzero(differs))
            gap = np.abs(one[differs].astype(np.result_type(one, np.float64)) - other[differs])
            largest = float(np.max(gap, initial=largest))
            squares += _squares(gap)
        if not unequal:
            return None
        whole = max(sum(map(_squares, values.pieces(tensor))) for tensor in (first, second))
    size = math.sqrt(squares / whole) if whole else math.inf
    amount = f"by up to {largest:.3g}" if math.isfinite(largest) else "with NaN or infinity on one side"
    return Gap(name, f"{unequal:,} of {first.numel:,} values, {amount}", math.inf if math.isnan(size) else size)


def _squares(numbers: NDArray[Any]) -> float:
    return float(np.sum(np.square(np.abs(numbers), dtype=np.float64)))


def between(first: Any, second: Any, name: str = "") -> list[Gap]:
    one, other = leaves(first, name), leaves(second, name)
    gaps = (_between_leaves(path, one.get(path, ABSENT), other.get(path, ABSENT)) for path in {**one, **other})
    return [gap for gap in gaps if gap]


def retyped(first: Any, second: Any, name: str = "") -> list[Gap]:
    one, other = leaves(first, name), leaves(second, name)
    return [
        Gap(path, f"{own.dtype} and {theirs.dtype}")
        for path, own in one.items()
        if isinstance(own, Tensor) and isinstance(theirs := other.get(path), Tensor) and own.dtype != theirs.dtype
    ]


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}

    def walk(item: Any, path: str, ancestors: frozenset[int]) -> None:
        if len(found) > _MOST_LEAVES:
            raise UnsupportedError(f"{name or 'a file'} holds too many values to compare")
        children = [] if id(item) in ancestors else list(_children(item))
        for key, child in children:
            walk(child, f"{path}.{key}" if path else str(key), ancestors | {id(item)})
        if not children and not isinstance(item, Mapping | list | tuple | Call):
            found[path] = item

    walk(value, name, frozenset())
    return found


def _children(item: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(item, Mapping):
        yield from item.items()
    elif isinstance(item, list | tuple):
        yield from enumerate(item)
    elif isinstance(item, Call):
        yield from vars(item).items()


def _between_leaves(path: str, one: Any, other: Any) -> Gap | None:
    """torch has saved a step both as a number and as a tensor, and numpy 2 renamed its own module."""
    if isinstance(one, Tensor) and isinstance(other, Tensor) and (one.shape or other.shape):
        return between_tensors(path, one, other)
    one, other = _plain(one), _plain(other)
    if one == other or (one != one and other != other):
        return None
    return Gap(path, f"{_shown(one)} and {_shown(other)}")


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, Global):
        return str(leaf).replace("numpy._core.", "numpy.core.")
    if isinstance(leaf, Tensor) and not leaf.shape and (leaf.dtype.numpy or leaf.dtype == BFLOAT16):
        return values.to_array(leaf).item()
    return leaf


def _shown(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"a tensor of shape {leaf.shape}"
    text = "a huge number" if isinstance(leaf, int) and leaf.bit_length() > 256 else repr(leaf)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
