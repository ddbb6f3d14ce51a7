"""Compare weights by parameter, and a LoRA's layers by their effect."""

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
    """Yield the differences in the two sides' LoRA layers, other weights and headers."""
    yield from _compare_layers(first.lora or Lora({}), second.lora or Lora({}))
    weights_a, weights_b = first.weights, second.weights
    pairs = {str(name): (weight, weights_b[name]) for name, weight in weights_a.items() if name in weights_b}
    gaps = [trees.between_tensors(name, a.tensor, b.tensor) for name, (a, b) in pairs.items()]
    frozen = first.frozen.keys() & second.frozen.keys()
    gaps += [trees.between_tensors(key, first.frozen[key], second.frozen[key]) for key in sorted(frozen)]
    gaps += _conflicts(first, "A") + _conflicts(second, "B") if _copies_differ(first, second) else []
    yield from in_numbers("weights-differ", "other values in {}", gaps, "weight")
    yield from _unmatched_weights(first, second)

    respelled = (Gap(name, f"{a.key} and {b.key}") for name, (a, b) in pairs.items() if a.key != b.key)
    yield from in_form("keys-differ", "other keys for {}", respelled, "weight")
    retyped = (gap for name, (a, b) in pairs.items() for gap in trees.retyped(a.tensor, b.tensor, name))
    yield from in_form("dtypes-differ", "other types for {}", retyped, "weight")
    yield from _compare_headers(first, second)


def _unmatched_weights(first: Side, second: Side) -> Iterator[Difference]:
    """Yield the differences for weights that only one side has. Those that hold nothing new differ only in form."""
    weights_a, weights_b = first.weights, second.weights
    unmatched = {
        name: (weights_a.get(name) or weights_b[name]).tensor
        for name in {**weights_a, **weights_b}
        if (name in weights_a) != (name in weights_b)
    }
    position_ids = {name for name, tensor in unmatched.items() if _is_position_ids(name, tensor)}
    restarted = (_restarted_ema(first) | _restarted_ema(second)) & unmatched.keys() if unmatched else set()
    fresh = [only_in(name, name in weights_a) for name in unmatched if name in restarted]
    yield from in_form("fresh-state", "an EMA on one side only, whose {} are those of its model", fresh, "weight")
    tied = {
        name for name in unmatched if _is_tied_head(name, *((first, second) if name in weights_a else (second, first)))
    }
    heads = [only_in(name, name in weights_a) for name in tied]
    yield from in_form("keys-differ", "a second key for the embeddings on one side only", heads)
    missing = [
        only_in(name, name in weights_a)
        for name in unmatched
        if not any(name in harmless for harmless in (position_ids, restarted, tied))
    ]
    yield from in_numbers("weights-unmatched", "{} on one side only", missing, "weight")
    untrained = [only_in(name, name in weights_a) for name in unmatched if name in position_ids]
    untrained += [only_in(key, key in first.frozen) for key in sorted(first.frozen.keys() ^ second.frozen.keys())]
    yield from in_form("untrained-unmatched", "{} that training doesn't change, on one side only", untrained, "tensor")


def _compare_headers(first: Side, second: Side) -> Iterator[Difference]:
    """Yield the differences in the LoRA adapters' settings and in the files' headers.

    Rank and alpha are left out if both LoRAs could be taken apart, since the comparison of layers covers them.
    """
    are_layers_compared = all(side.lora and not side.lora.strays for side in (first, second))
    names = [name for name in first.settings if name in second.settings]
    if are_layers_compared:
        names = [name for name in names if name.endswith("lora_dropout")]
    else:
        names = [name for name in {**first.settings, **second.settings} if name.endswith(_SCALE_SETTINGS)]
    settings_a, settings_b = ({name: side.settings.get(name) for name in names} for side in (first, second))
    gaps = trees.between(settings_a, settings_b)
    yield from in_numbers("hyperparameters-differ", "other values for {} of the adapter", gaps, "setting")
    yield from in_form(
        "headers-differ", "other text for {} in the header", trees.between(first.header, second.header), "key"
    )


def _restarted_ema(side: Side) -> set[Name]:
    """Return the names of the EMA's weights if it is a plain copy of its model, or else an empty set.

    `repair` makes such an EMA where none was saved.
    """
    if not (side.checkpoint and (average := side.checkpoint.average)):
        return set()
    ema_weights = {name: weight.tensor for name, weight in side.weights.items() if name.component == average.component}
    for component in {name.component for name in side.weights} - {average.component}:
        pairs = ((tensor, side.weights.get(name._replace(component=component))) for name, tensor in ema_weights.items())
        if all(weight and not trees.between_tensors("", tensor, weight.tensor) for tensor, weight in pairs):
            return set(ema_weights)
    return set()


def _is_tied_head(name: Name, side: Side, other: Side) -> bool:
    """Return whether this is an `lm_head` weight that is identical to a weight whose name both sides have.

    transformers saves a tied head only as the embeddings, while the sharding engines save it under both keys.
    """
    if (name.module, name.part) != ("lm_head", "weight"):
        return False
    head = side.weights[name].tensor
    return any(
        values.identical(head, weight.tensor)
        for weight_name, weight in side.weights.items()
        if weight_name in other.weights
    )


def _is_position_ids(name: Name, tensor: Tensor) -> bool:
    """Return whether this is the buffer of positions 0, 1, 2, ... that older transformers saved with CLIP."""
    return name.part == "position_ids" and not trees.between_tensors("", tensor, derived.positions(tensor.numel))


def _copies_differ(first: Side, second: Side) -> bool:
    copies_a, copies_b = ({weight.key: weight.tensor for weight in side.copies} for side in (first, second))
    return bool(trees.between(copies_a, copies_b))


def _conflicts(side: Side, label: str) -> list[Gap | None]:
    """Return the gap between each further copy of a parameter and the first copy, or None where they are equal."""
    return [
        trees.between_tensors(f"{copy.key}, a second copy in {label}", copy.tensor, held.tensor)
        for copy in side.copies
        for held in [side.weights[name_of(copy)]]
    ]


def _compare_layers(first: Lora, second: Lora) -> Iterator[Difference]:
    """Yield the differences between the layers of two LoRAs."""
    changed, rescaled, refactored, missing, idle, respelled, retyped = (list[Gap]() for _ in range(7))
    for site in {**first.layers, **second.layers}:
        name, layer_a, layer_b = ".".join(site), first.layers.get(site), second.layers.get(site)
        if layer_a is None or layer_b is None:
            (missing if distance(layer_a, layer_b) else idle).append(only_in(name, layer_b is None))
            continue
        has_same_tensors = (
            not trees.between(layer_a.tensors, layer_b.tensors) and layer_a.is_by_input == layer_b.is_by_input
        )
        if has_same_tensors and not math.isclose(layer_a.scale, layer_b.scale, rel_tol=TOLERANCE):
            rescaled.append(Gap(name, f"alpha {layer_a.scale * layer_a.rank:g} and {layer_b.scale * layer_b.rank:g}"))
        elif not has_same_tensors:
            gap = distance(layer_a, layer_b)
            # With the same rank and scale, this is not just another factoring, so even the smallest change counts.
            if gap > TOLERANCE or (layer_a.rank, layer_a.scale) == (layer_b.rank, layer_b.scale):
                changed.append(Gap(name, _describe_change(layer_a, layer_b, gap), gap))
            else:
                refactored.append(Gap(name, _describe_factors(layer_a, layer_b), gap))
        if set(layer_a.keys) != set(layer_b.keys):
            respelled.append(
                Gap(name, " and ".join(_distinct_key(*pair) for pair in ((layer_a, layer_b), (layer_b, layer_a))))
            )
        retyped += [Gap(name, gap.detail) for gap in trees.retyped(layer_a.tensors, layer_b.tensors)[:1]]
    yield from in_numbers("weights-differ", "other values in {}", changed, "LoRA layer")
    yield from in_numbers("scales-differ", "the same weights at another strength in {}", rescaled, "LoRA layer")
    yield from in_numbers("weights-unmatched", "{} on one side only", missing, "LoRA layer")
    yield from in_form("factors-differ", "the same scale x B x A from other factors in {}", refactored, "LoRA layer")
    yield from in_form("untrained-unmatched", "{} with no effect, on one side only", idle, "LoRA layer")
    yield from in_form("keys-differ", "other keys for {}", respelled, "LoRA layer")
    yield from in_form("dtypes-differ", "other types for {}", retyped, "LoRA layer")


def _distinct_key(layer: Layer, other: Layer) -> str:
    """Return one key of `layer` to show, preferring one that `other` lacks and that is not an alpha."""
    return min(set(layer.keys) - set(other.keys) or layer.keys, key=lambda key: (key.endswith(".alpha"), key))


def _describe_factors(first: Layer, second: Layer) -> str:
    return " and ".join(f"rank {layer.rank} at scale {layer.scale:g}" for layer in (first, second))


def _describe_change(first: Layer, second: Layer, gap: float) -> str:
    if first.shape != second.shape:
        return f"shape {first.shape} and {second.shape}"
    if (len(first.tensors), first.is_by_input) != (len(second.tensors), second.is_by_input):
        return "DoRA's magnitudes are on one side only, or on another axis"
    if not math.isfinite(gap):
        return "with NaN or infinity"
    amount = f"its effect differs by {100 * gap:.3g}%" if gap else "other numbers, with the same effect for now"
    return (
        amount
        if (first.rank, first.scale) == (second.rank, second.scale)
        else f"{amount}, with {_describe_factors(first, second)}"
    )
