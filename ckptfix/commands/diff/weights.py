"""Weights by parameter, and a LoRA's layers by what they do."""

import math
from collections.abc import Iterator

from ckptfix.commands.diff import trees
from ckptfix.commands.diff.report import Difference, in_form, in_numbers, only_in
from ckptfix.commands.diff.side import Side, name_of
from ckptfix.commands.diff.trees import Gap
from ckptfix.core.checkpoint import Name
from ckptfix.core.tensor import Tensor
from ckptfix.formats import derived, values
from ckptfix.models.lora.layers import TOLERANCE, Layer, Lora, distance

_SCALE_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout")


def compare(first: Side, second: Side) -> Iterator[Difference]:
    yield from _layers(first.lora or Lora({}), second.lora or Lora({}))
    one, other = first.weights, second.weights
    pairs = {str(name): (weight, other[name]) for name, weight in one.items() if name in other}
    gaps = [trees.between_tensors(name, a.tensor, b.tensor) for name, (a, b) in pairs.items()]
    frozen = first.frozen.keys() & second.frozen.keys()
    gaps += [trees.between_tensors(key, first.frozen[key], second.frozen[key]) for key in sorted(frozen)]
    gaps += _conflicts(first, "A") + _conflicts(second, "B") if _copies_differ(first, second) else []
    yield from in_numbers("weights-differ", "other values in {}", gaps, "weight")

    lone = {
        name: (one.get(name) or other[name]).tensor for name in {**one, **other} if (name in one) != (name in other)
    }
    counters = {name for name, tensor in lone.items() if _only_counts(name, tensor)}
    restarted = (_restarted_average(first) | _restarted_average(second)) & lone.keys() if lone else set()
    fresh = [only_in(name, name in one) for name in lone if name in restarted]
    yield from in_form("fresh-state", "an EMA on one side only, whose {} are those of its model", fresh, "weight")
    tied = {name for name in lone if _is_tied_head(name, *((first, second) if name in one else (second, first)))}
    heads = [only_in(name, name in one) for name in tied]
    yield from in_form("keys-differ", "a second key for the embeddings on one side only", heads)
    missing = [
        only_in(name, name in one) for name in lone if not any(name in own for own in (counters, restarted, tied))
    ]
    yield from in_numbers("weights-unmatched", "{} on one side only", missing, "weight")
    spare = [only_in(name, name in one) for name in lone if name in counters]
    spare += [only_in(key, key in first.frozen) for key in sorted(first.frozen.keys() ^ second.frozen.keys())]
    yield from in_form("untrained-unmatched", "{} that training doesn't change, on one side only", spare, "tensor")

    respelled = (Gap(name, f"{a.key} and {b.key}") for name, (a, b) in pairs.items() if a.key != b.key)
    yield from in_form("keys-differ", "other keys for {}", respelled, "weight")
    retyped = (gap for name, (a, b) in pairs.items() for gap in trees.retyped(a.tensor, b.tensor, name))
    yield from in_form("dtypes-differ", "other types for {}", retyped, "weight")
    yield from _headers(first, second)


def _headers(first: Side, second: Side) -> Iterator[Difference]:
    """Rank and alpha have had their say in the layers, if the LoRAs could be taken apart."""
    is_read = all(side.lora and not side.lora.strays for side in (first, second))
    names = [name for name in first.settings if name in second.settings]
    if is_read:
        names = [name for name in names if name.endswith("lora_dropout")]
    else:
        names = [name for name in {**first.settings, **second.settings} if name.endswith(_SCALE_SETTINGS)]
    one, other = ({name: side.settings.get(name) for name in names} for side in (first, second))
    gaps = trees.between(one, other)
    yield from in_numbers("hyperparameters-differ", "other values for {} of the adapter", gaps, "setting")
    yield from in_form(
        "headers-differ", "other text for {} in the header", trees.between(first.header, second.header), "key"
    )


def _restarted_average(side: Side) -> set[Name]:
    """The weights of an EMA that is a plain copy of its model, as `repair` makes one where none was saved."""
    if not (side.checkpoint and (average := side.checkpoint.average)):
        return set()
    own = {name: weight.tensor for name, weight in side.weights.items() if name.component == average.component}
    for component in {name.component for name in side.weights} - {average.component}:
        pairs = ((tensor, side.weights.get(name._replace(component=component))) for name, tensor in own.items())
        if all(weight and not trees.between_tensors("", tensor, weight.tensor) for tensor, weight in pairs):
            return set(own)
    return set()


def _is_tied_head(name: Name, side: Side, other: Side) -> bool:
    """transformers saves it only as the embeddings, and the engines under both keys."""
    if (name.module, name.part) != ("lm_head", "weight"):
        return False
    head = side.weights[name].tensor
    return any(values.identical(head, weight.tensor) for own, weight in side.weights.items() if own in other.weights)


def _only_counts(name: Name, tensor: Tensor) -> bool:
    """Older transformers saved the positions 0, 1, 2, ... with CLIP."""
    return name.part == "position_ids" and not trees.between_tensors("", tensor, derived.positions(tensor.numel))


def _copies_differ(first: Side, second: Side) -> bool:
    one, other = ({weight.key: weight.tensor for weight in side.copies} for side in (first, second))
    return bool(trees.between(one, other))


def _conflicts(side: Side, label: str) -> list[Gap | None]:
    return [
        trees.between_tensors(f"{copy.key}, a second copy in {label}", copy.tensor, held.tensor)
        for copy in side.copies
        for held in [side.weights[name_of(copy)]]
    ]


def _layers(first: Lora, second: Lora) -> Iterator[Difference]:
    changed, rescaled, refactored, missing, idle, respelled, retyped = (list[Gap]() for _ in range(7))
    for site in {**first.layers, **second.layers}:
        name, one, other = ".".join(site), first.layers.get(site), second.layers.get(site)
        if one is None or other is None:
            (missing if distance(one, other) else idle).append(only_in(name, other is None))
            continue
        is_held_alike = not trees.between(one.tensors, other.tensors) and one.is_by_input == other.is_by_input
        if is_held_alike and not math.isclose(one.scale, other.scale, rel_tol=TOLERANCE):
            rescaled.append(Gap(name, f"alpha {one.scale * one.rank:g} and {other.scale * other.rank:g}"))
        elif not is_held_alike:
            gap = distance(one, other)
            # With the same rank and scale it is no other factoring, and the least change of a number counts.
            if gap > TOLERANCE or (one.rank, one.scale) == (other.rank, other.scale):
                changed.append(Gap(name, _how(one, other, gap), gap))
            else:
                refactored.append(Gap(name, _factors(one, other), gap))
        if set(one.keys) != set(other.keys):
            respelled.append(Gap(name, " and ".join(_own_key(*pair) for pair in ((one, other), (other, one)))))
        retyped += [Gap(name, gap.detail) for gap in trees.retyped(one.tensors, other.tensors)[:1]]
    yield from in_numbers("weights-differ", "other values in {}", changed, "LoRA layer")
    yield from in_numbers("scales-differ", "the same weights at another strength in {}", rescaled, "LoRA layer")
    yield from in_numbers("weights-unmatched", "{} on one side only", missing, "LoRA layer")
    yield from in_form("factors-differ", "the same scale x B x A from other factors in {}", refactored, "LoRA layer")
    yield from in_form("untrained-unmatched", "{} with no effect, on one side only", idle, "LoRA layer")
    yield from in_form("keys-differ", "other keys for {}", respelled, "LoRA layer")
    yield from in_form("dtypes-differ", "other types for {}", retyped, "LoRA layer")


def _own_key(layer: Layer, other: Layer) -> str:
    return min(set(layer.keys) - set(other.keys) or layer.keys, key=lambda key: (key.endswith(".alpha"), key))


def _factors(one: Layer, other: Layer) -> str:
    return " and ".join(f"rank {layer.rank} at scale {layer.scale:g}" for layer in (one, other))


def _how(one: Layer, other: Layer, gap: float) -> str:
    if one.shape != other.shape:
        return f"shape {one.shape} and {other.shape}"
    if (len(one.tensors), one.is_by_input) != (len(other.tensors), other.is_by_input):
        return "DoRA's magnitudes are on one side only, or on another axis"
    if not math.isfinite(gap):
        return "with NaN or infinity"
    amount = f"its effect differs by {100 * gap:.3g}%" if gap else "other numbers, with the same effect for now"
    return amount if (one.rank, one.scale) == (other.rank, other.scale) else f"{amount}, with {_factors(one, other)}"
