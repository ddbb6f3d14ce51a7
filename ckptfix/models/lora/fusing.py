"""Convert between the layers of an original model and those of diffusers, where more differs than the name.

Many originals compute q, k and v (and in Flux's single blocks, the MLP's input) with one weight. Their last norms
give the shift before the scale, where diffusers' give it after.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfix.core.tensor import Tensor
from ckptfix.formats import assembled, values
from ckptfix.models.architectures import unnumbered
from ckptfix.models.lora.known_models import KnownModel
from ckptfix.models.lora.layers import Layer
from ckptfix.models.lora.paths import Table


class MisfitError(Exception):
    """A layer has no counterpart in the other form. The message continues "it ..."."""


def member_shapes(shape: tuple[int, ...], members: Sequence[str], model: KnownModel) -> dict[str, tuple[int, ...]]:
    """Return the shape of each member of an original layer that has this shape, or nothing if they don't add up."""
    if len(members) == 1:
        return {members[0]: shape}
    listed = sum(model.proportion(member) is not None for member in members)
    remainder = (shape[0] - (len(members) - listed) * shape[1]) // listed if listed else None
    heights = _heights(members, shape[1], model, remainder)
    if shape != (sum(heights.values()), shape[1]) or min(heights.values()) < 1:
        return {}
    return {member: (height, shape[1]) for member, height in heights.items()}


def split(layer: Layer, members: Sequence[str], table: Table, model: KnownModel) -> dict[str, Layer]:
    """Return one layer of the original model as the diffusers layers that `members` names."""
    if len(members) == 1:
        return {members[0]: _reordered(members[0], layer, table)}
    if not (heights := [shape[0] for shape in member_shapes(layer.shape, members, model).values()]):
        raise MisfitError("doesn't have the shape of a fused q, k and v")
    if layer.is_by_input:
        raise MisfitError("has DoRA magnitudes by input that span q, k and v, which can't be taken apart")
    used = values.to_array(layer.up) != 0
    parts, ends = {}, list(accumulate(heights))
    # Where separate layers were fused, each uses only its own ranks, and a layer that had no LoRA uses none.
    spans = _spans([used[end - height : end].any(axis=0) for height, end in zip(heights, ends, strict=True)])
    for member, height, end, span in zip(members, heights, ends, spans, strict=True):
        if span or layer.magnitude or not used.any():
            first, stop = span or (0, layer.rank)
            parts[member] = replace(
                layer,
                down=assembled.cut(layer.down, 0, first, stop),
                up=assembled.cut(assembled.cut(layer.up, 0, end - height, end), 1, first, stop),
                magnitude=layer.magnitude and assembled.cut(layer.magnitude, 0, end - height, end),
            )
    return parts


def _spans(used: Sequence[NDArray[Any]]) -> list[tuple[int, int] | None]:
    """Return the first and the end of each member's ranks, given which ranks it uses, or None if it has none.

    A member whose `up` is still zero has ranks that none uses. They are known where each member has an equal share.
    """
    found = [(int(ranks[0]), int(ranks[-1]) + 1) if len(ranks) else None for ranks in map(np.flatnonzero, used)]
    share, rest = divmod(len(used[0]), len(used))
    shares: list[tuple[int, int] | None] = [(index * share, (index + 1) * share) for index in range(len(used))]
    is_shared_out = (
        not rest and any(found) and all(span in (None, own) for span, own in zip(found, shares, strict=True))
    )
    return shares if is_shared_out else found


def fuse(layers: Mapping[str, Layer], members: Sequence[str], table: Table, model: KnownModel) -> Layer:
    """Return the diffusers layers that `members` names as one layer of the original model, reversing `split`.

    The ranks add up, unless the layers share their `down`. Absent members get rows of zeros.
    """
    present = {member: layers[member] for member in members if member in layers}
    first = next(iter(present.values()))
    if len(members) == 1:
        return _reordered(members[0], first, table)
    width = first.shape[1]
    seen = next((layer.shape[0] for member, layer in present.items() if model.proportion(member)), None)
    heights = _heights(members, width, model, seen)
    if any(layer.shape != (heights[member], width) for member, layer in present.items()):
        raise MisfitError("doesn't have the shape that its part of the fused q, k and v has")
    magnitudes = [layer.magnitude for layer in present.values() if layer.magnitude]
    if len(magnitudes) not in (0, len(members)) or any(layer.is_by_input for layer in present.values()):
        raise MisfitError("has DoRA magnitudes that don't cover the layer that the tool fuses it into")

    is_shared = all(values.identical(layer.down, first.down) for layer in present.values())
    down = first.down if is_shared else assembled.stacked([layer.down for layer in present.values()])
    ups = {member: layer.with_scale(first.scale).up for member, layer in present.items()}
    shape = sum(heights.values()), down.shape[0]

    def up() -> NDArray[Any]:
        whole, row, rank = np.zeros(shape), 0, 0
        for member, height in heights.items():
            if member_up := ups.get(member):
                whole[row : row + height, rank : rank + member_up.shape[1]] = values.to_array(member_up)
                rank += 0 if is_shared else member_up.shape[1]
            row += height
        return whole

    return Layer(
        down=down,
        up=assembled.computed(assembled.holding(tensor.dtype for tensor in ups.values()), shape, up),
        scale=first.scale,
        keys=tuple(key for layer in present.values() for key in layer.keys),
        magnitude=assembled.stacked(magnitudes) if magnitudes else None,
    )


def has_swapped_halves(module: str, layer: Layer, table: Table) -> bool:
    """Return whether the original and diffusers give the halves of this layer's output in opposite order.

    Of the text's norms, only that of SD3's last block has just a shift and a scale.
    """
    has_halves = not module.endswith(".norm1_context.linear") or layer.shape[0] == 2 * layer.shape[1]
    return has_halves and unnumbered(module) in table.swapped


def _heights(members: Sequence[str], width: int, model: KnownModel, seen: int | None) -> dict[str, int]:
    """Return how many rows of the fused weight each member has.

    `seen` is the height that the LoRA shows for the members that have a proportion, if it shows one.
    """
    heights = {}
    for member in members:
        proportion = model.proportion(member)
        if proportion and seen is not None and not model.has_fixed_proportions:
            heights[member] = seen
        else:
            heights[member] = round(width * (proportion or 1))
    return heights


def _reordered(module: str, layer: Layer, table: Table) -> Layer:
    """Return the layer with the halves of its output swapped, if it needs that."""
    if not has_swapped_halves(module, layer, table):
        return layer
    magnitude = layer.magnitude if layer.is_by_input else layer.magnitude and _swapped(layer.magnitude)
    return replace(layer, up=_swapped(layer.up), magnitude=magnitude)


def _swapped(tensor: Tensor) -> Tensor:
    """Return the tensor with the second half of its rows before the first."""
    rows = tensor.shape[0]
    return assembled.stacked([assembled.cut(tensor, 0, rows // 2, rows), assembled.cut(tensor, 0, 0, rows // 2)])
