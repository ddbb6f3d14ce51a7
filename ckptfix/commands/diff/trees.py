"""Compare tensors in bounded memory, and compare the nested values that `torch.save` and JSON files hold."""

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
    """One thing that differs between the two sides."""

    name: str
    detail: str
    size: float = math.inf  # The difference relative to the larger of the two, where they can be subtracted.


def between_tensors(name: str, first: Tensor, second: Tensor) -> Gap | None:
    """Return how two tensors differ, or None if they don't. The dtype doesn't count, and NaN equals NaN."""
    if first.shape != second.shape:
        return Gap(name, f"shape {first.shape} and {second.shape}")
    if not all(tensor.dtype.numpy or tensor.dtype == BFLOAT16 for tensor in (first, second)):
        return (
            None if values.identical(first, second) else Gap(name, f"other bits, as {first.dtype} and {second.dtype}")
        )
    unequal, largest, squares = 0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for piece_a, piece_b in values.paired(first, second):
            differs = piece_a != piece_b
            if not differs.any():
                continue
            differs &= (piece_a == piece_a) | (piece_b == piece_b)
            unequal += int(np.count_nonzero(differs))
            gap = np.abs(piece_a[differs].astype(np.result_type(piece_a, np.float64)) - piece_b[differs])
            largest = float(np.max(gap, initial=largest))
            squares += _squares(gap)
        if not unequal:
            return None
        larger_squares = max(sum(map(_squares, values.pieces(tensor))) for tensor in (first, second))
    size = math.sqrt(squares / larger_squares) if larger_squares else math.inf
    amount = f"by up to {largest:.3g}" if math.isfinite(largest) else "with NaN or infinity on one side"
    return Gap(name, f"{unequal:,} of {first.numel:,} values, {amount}", math.inf if math.isnan(size) else size)


def _squares(numbers: NDArray[Any]) -> float:
    return float(np.sum(np.square(np.abs(numbers), dtype=np.float64)))


def between(first: Any, second: Any, name: str = "") -> list[Gap]:
    """Return a gap for each leaf in which two nested values differ."""
    leaves_a, leaves_b = leaves(first, name), leaves(second, name)
    gaps = (
        _between_leaves(path, leaves_a.get(path, ABSENT), leaves_b.get(path, ABSENT))
        for path in {**leaves_a, **leaves_b}
    )
    return [gap for gap in gaps if gap]


def retyped(first: Any, second: Any, name: str = "") -> list[Gap]:
    """Return a gap for each tensor that both nested values have, but in different dtypes."""
    leaves_a, leaves_b = leaves(first, name), leaves(second, name)
    return [
        Gap(path, f"{leaf_a.dtype} and {leaf_b.dtype}")
        for path, leaf_a in leaves_a.items()
        if isinstance(leaf_a, Tensor)
        and isinstance(leaf_b := leaves_b.get(path), Tensor)
        and leaf_a.dtype != leaf_b.dtype
    ]


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    """Return the leaves of a nested value by their dotted paths, which start with `name`."""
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


def _between_leaves(path: str, first: Any, second: Any) -> Gap | None:
    """Return how two leaves differ, or None if they don't."""
    if isinstance(first, Tensor) and isinstance(second, Tensor) and (first.shape or second.shape):
        return between_tensors(path, first, second)
    first, second = _plain(first), _plain(second)
    if first == second or (first != first and second != second):
        return None
    return Gap(path, f"{_shown(first)} and {_shown(second)}")


def _plain(leaf: Any) -> Any:
    """Return a leaf in a form that doesn't depend on library versions.

    torch has saved a step both as a number and as a tensor, and numpy 2 renamed its own module.
    """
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
