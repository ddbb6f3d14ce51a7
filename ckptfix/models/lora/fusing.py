"""Convert between the layers of the original Flux and SD3 and those of diffusers, where more differs than the name.

The originals compute q, k and v (and in Flux's single blocks, the MLP's input) with one weight. Their last norms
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
from ckptfix.models.lora.layers import Layer


class MisfitError(Exception):
    """A layer has no counterpart in the other form. The message continues "it ..."."""


def split(layer: Layer, members: Sequence[str]) -> dict[str, Layer]:
    """Return one layer of the original model as the diffusers layers that `members` names."""
    if len(members) == 1:
        return {members[0]: _reordered(members[0], layer)}
    heights = _heights(members, layer.shape[1])
    if layer.shape != (sum(heights), layer.shape[1]):
        raise MisfitError("doesn't have the shape of a fused q, k and v")
    if layer.is_by_input:
        raise MisfitError("has DoRA magnitudes by input that span q, k and v, which can't be taken apart")
    used = values.to_array(layer.up) != 0
    parts = {}
    for member, height, end in zip(members, heights, accumulate(heights), strict=True):
        # Where separate layers were fused, each uses only its own ranks, and a layer that had no LoRA uses none.
        ranks = np.flatnonzero(used[end - height : end].any(axis=0))
        if len(ranks) or layer.magnitude or not used.any():
            first, stop = (int(ranks[0]), int(ranks[-1]) + 1) if len(ranks) else (0, layer.rank)
            parts[member] = replace(
                layer,
                down=assembled.cut(layer.down, 0, first, stop),
                up=assembled.cut(assembled.cut(layer.up, 0, end - height, end), 1, first, stop),
                magnitude=layer.magnitude and assembled.cut(layer.magnitude, 0, end - height, end),
            )
    return parts


def fuse(layers: Mapping[str, Layer], members: Sequence[str]) -> Layer:
    """Return the diffusers layers that `members` names as one layer of the original model, reversing `split`.

    The ranks add up, unless the layers share their `down`. Absent members get rows of zeros.
    """
    present = {member: layers[member] for member in members if member in layers}
    first = next(iter(present.values()))
    if len(members) == 1:
        return _reordered(members[0], first)
    width = first.shape[1]
    heights = dict(zip(members, _heights(members, width), strict=True))
    if any(layer.shape != (heights[member], width) for member, layer in present.items()):
        raise MisfitError("doesn't have the shape that its part of the fused q, k and v has")
    magnitudes = [layer.magnitude for layer in present.values() if layer.magnitude]
    if len(magnitudes) not in (0, len(members)) or any(layer.is_by_input for layer in present.values()):
        raise MisfitError("has DoRA magnitudes that don't cover the layer that kohya fuses it into (ComfyUI needn't)")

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


def has_swapped_halves(module: str, layer: Layer) -> bool:
    """Return whether this is a last norm, whose shift and scale the original and diffusers give in opposite order.

    Of the text's norms, only that of SD3's last block has just a shift and a scale.
    """
    is_last = module.endswith(".norm1_context.linear") and layer.shape[0] == 2 * layer.shape[1]
    return is_last or module == "norm_out.linear"


def _heights(members: Sequence[str], width: int) -> list[int]:
    """Return how many rows of the fused weight each member has."""
    return [4 * width if member.endswith("proj_mlp") else width for member in members]


def _reordered(module: str, layer: Layer) -> Layer:
    """Return the layer with the halves of its output swapped, if it is a norm that needs that."""
    if not has_swapped_halves(module, layer):
        return layer
    magnitude = layer.magnitude if layer.is_by_input else layer.magnitude and _swapped(layer.magnitude)
    return replace(layer, up=_swapped(layer.up), magnitude=magnitude)


def _swapped(tensor: Tensor) -> Tensor:
    """Return the tensor with the second half of its rows before the first."""
    rows = tensor.shape[0]
    return assembled.stacked([assembled.cut(tensor, 0, rows // 2, rows), assembled.cut(tensor, 0, 0, rows // 2)])
