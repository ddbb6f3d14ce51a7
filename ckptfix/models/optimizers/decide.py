"""Weigh the evidence for an optimizer's order. docs/optimizer-order.md has the measurements behind the thresholds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from ckptfix.core.checkpoint import Basis, Certainty, Name
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count
from ckptfix.models.lora.keys import A, B
from ckptfix.models.optimizers.fit import RANKS, Fits, Slot
from ckptfix.models.optimizers.moments import shape

Order = tuple[Name, ...]
# This maps each order whose shapes fit, most trusted first, to the evidence for it.
Evidence = Mapping[Order, str | None]

FITS = 0.5  # From this mean fit up, layers hold their own states.
FOREIGN = 0.35  # A component whose mean fit is below this, by a standard error, holds the states of other weights.
MARGIN = 0.4  # By this much, and by two standard errors, one order must fit better than another where they differ.
FEWEST_LAYERS = 3  # A mean over fewer layers decides nothing.
STRAY = 0.6  # A single layer that fits worse than this may have its state elsewhere.
TRADE_FIT = 0.7  # To trade states, in an order that no release had, each layer must reach this fit,
TRADE_GAIN = 0.8  # and they must gain this on average.
DOUBT_GAIN = 0.4  # A swap that would gain this on average leaves the order in doubt.
LONGEST_SEARCH = 1 << 20  # If an optimizer seems to be of other weights, at most so many layer-slot pairs are tried.
_SHAPES = "the shapes, which fit no other known order"
_NUMBERS = "how the moments fit the weights"


@dataclass(frozen=True)
class Candidate:
    """An order that the optimizer's slots may be in."""

    order: Order
    evidence: str | None = None  # This is the evidence for it, apart from shapes and numbers.


@dataclass(frozen=True)
class SlotOrder:
    """The verdict on which parameter each slot belongs to, with its certainty and the evidence for it."""

    certainty: Certainty
    evidence: str
    order: Order = ()
    basis: Basis = Basis.OTHER


def identify(
    slots: Sequence[Slot],
    weights: Mapping[Name, Tensor],
    candidates: Sequence[Candidate],
    *,
    use_numbers: bool,
    may_trade: bool = True,
) -> SlotOrder:
    """Return which weight each slot belongs to, and how certain that is.

    `candidates` come most trusted first. With `use_numbers`, the values of the moments overrule that ranking where they
    are decisive. With `may_trade` they can also show an order that is not a candidate.
    """
    candidates = [c for c in candidates if len(c.order) == len(weights) and set(c.order) == weights.keys()]
    if len(slots) != len(weights):
        return SlotOrder(Certainty.UNKNOWN, f"it has {count(len(slots), 'slot')} for {count(len(weights), 'weight')}")
    if not any(slot.state for slot in slots):
        return SlotOrder(Certainty.DECIDED, "it holds no state", candidates[0].order)
    evidence = _orders_that_fit(candidates, slots, weights)
    identity = _by_shapes(evidence, candidates[0].order)
    if use_numbers and _has_pairs(identity.order):
        may_trade = may_trade and _has_high_ranks(weights)
        identity = _by_numbers(identity, evidence, Fits(weights, slots), may_trade=may_trade)
    if identity.certainty.has_names and not _shapes_fit(identity.order, slots, weights):
        return SlotOrder(Certainty.UNKNOWN, "the shapes of its moments fit the weights in no order found")
    return identity


def _orders_that_fit(
    candidates: Sequence[Candidate], slots: Sequence[Slot], weights: Mapping[Name, Tensor]
) -> Evidence:
    """Return the candidates' orders whose shapes fit the slots, each with the first evidence given for it."""
    evidence: dict[Order, str | None] = {}
    for candidate in candidates:
        if _shapes_fit(candidate.order, slots, weights):
            evidence[candidate.order] = evidence.get(candidate.order) or candidate.evidence
    return evidence


def _by_shapes(evidence: Evidence, default: Order) -> SlotOrder:
    """Return the most trusted order whose shapes fit. It is decided if something speaks for it, or no other fits."""
    order = next(iter(evidence), default)
    if reason := evidence.get(order):
        return SlotOrder(Certainty.DECIDED, reason, order)
    return SlotOrder(Certainty.DECIDED, _SHAPES, order, Basis.SHAPES) if len(evidence) == 1 else _assumed(order)


def _assumed(order: Order) -> SlotOrder:
    return SlotOrder(Certainty.ASSUMED, "nothing", order)


def _has_high_ranks(weights: Mapping[Name, Tensor]) -> bool:
    """Return whether single layers can be placed. At lower ranks they fit by chance too often."""
    return all(tensor.shape[:1] >= (RANKS,) for name, tensor in weights.items() if name.part == A)


def _by_numbers(prior: SlotOrder, evidence: Evidence, fits: Fits, *, may_trade: bool) -> SlotOrder:
    """Confirm, replace or reject the order that the shapes gave, by how the moments fit the weights."""
    order, is_doubtful = prior.order, False
    for rival in evidence:
        order = rival if _beats(fits, rival, order) else order
    if may_trade and not _is_too_long(fits, order):
        order = _after_trades(fits, order, evidence)
        is_doubtful = _is_doubtful(fits, order)
    if is_doubtful and order not in evidence:
        return SlotOrder(Certainty.UNKNOWN, "its states are out of order, and the numbers don't place them all")
    scores = scores_by_component(fits, order)
    if foreign := [component for component, layer_scores in scores.items() if _is_foreign(layer_scores)]:
        return SlotOrder(Certainty.UNKNOWN, f"its moments don't fit the {foreign[0]} weights in any order found")
    if order != prior.order:
        return SlotOrder(Certainty.DECIDED, _NUMBERS, order, Basis.NUMBERS)
    if is_doubtful and not evidence.get(order):
        return _assumed(order)
    fits_well = bool(scores) and min(map(fmean, scores.values())) >= FITS
    if not (fits_well and all(_beats(fits, order, rival) for rival in evidence if rival != order)):
        return prior
    reason = f"{prior.evidence}, and {_NUMBERS}" if evidence.get(order) else _NUMBERS
    return SlotOrder(Certainty.DECIDED, reason, order, Basis.NUMBERS)


def _after_trades(fits: Fits, order: Order, evidence: Evidence) -> Order:
    """Let ill-fitting layers trade states. Trades that are all part of a known order speak for the whole of it."""
    traded = _trade(fits, order)
    moved = [slot for slot, name in enumerate(traded) if name != order[slot]]
    return next((known for known in evidence if moved and all(known[slot] == traded[slot] for slot in moved)), traded)


def _is_foreign(scores: Sequence[float]) -> bool:
    """Return whether the layers with these scores hold the states of other weights."""
    return fmean(scores) + _standard_error(scores) < FOREIGN


def _shapes_fit(order: Order, slots: Sequence[Slot], weights: Mapping[Name, Tensor]) -> bool:
    return all(shape(slot.state) in (None, weights[name].shape) for name, slot in zip(order, slots, strict=True))


def _has_pairs(order: Order) -> bool:
    """Return whether each A is followed by its B, which is where `Fits` looks for B's state."""
    return all(order[slot + 1 : slot + 2] == (layer.sibling(B),) for layer, slot in _layer_slots(order).items())


def _layer_slots(order: Order) -> dict[Name, int]:
    return {name: slot for slot, name in enumerate(order) if name.part == A}


def _beats(fits: Fits, order: Order, rival: Order) -> bool:
    """Return whether `order` fits clearly better than `rival`.

    Single layers can mislead, so this judges all those on which the two orders differ.
    """
    rival_slots = _layer_slots(rival)
    scores = [
        (fits.score(layer, slot), fits.score(layer, rival_slots[layer]))
        for layer, slot in _layer_slots(order).items()
        if slot != rival_slots[layer]
    ]
    scored = [
        (score or 0.0, rival_score or 0.0) for score, rival_score in scores if (score, rival_score) != (None, None)
    ]
    if len(scored) < FEWEST_LAYERS:
        return False
    gains = [score - rival_score for score, rival_score in scored]
    return fmean([score for score, _ in scored]) >= FITS and fmean(gains) >= max(MARGIN, 2 * _standard_error(gains))


def _standard_error(sample: Sequence[float]) -> float:
    return float(np.std(sample, ddof=1)) / math.sqrt(len(sample))


def scores_by_component(fits: Fits, order: Order) -> dict[str, list[float]]:
    """Return the layers' scores under this order, for each component that has enough scored layers."""
    scores: dict[str, list[float]] = {}
    for layer, slot in _layer_slots(order).items():
        if (score := fits.score(layer, slot)) is not None:
            scores.setdefault(layer.component, []).append(score)
    return {component: layer_scores for component, layer_scores in scores.items() if len(layer_scores) >= FEWEST_LAYERS}


def _is_too_long(fits: Fits, order: Order) -> bool:
    """Return whether a search for traded states would have to try too many pairs of layer and slot.

    Only components that seem to hold other weights' states count, so that giving up the search always ends in an error,
    never in a pass.
    """
    foreign = filter(_is_foreign, scores_by_component(fits, order).values())
    return sum(map(len, foreign)) * len(_layer_slots(order)) > LONGEST_SEARCH


def _is_doubtful(fits: Fits, order: Order) -> bool:
    """Return whether some ill-fitting layer would gain by a swap, though too little to act on."""
    slots = _layer_slots(order)
    scores = {layer: score for layer, slot in slots.items() if (score := fits.score(layer, slot)) is not None}

    def is_better_swapped(layer: Name, other: Name) -> bool:
        swapped = fmean([fits.score(layer, slots[other]) or 0.0, fits.score(other, slots[layer]) or 0.0])
        return swapped >= max(FITS, fmean([scores[layer], scores[other]]) + DOUBT_GAIN)

    return any(is_better_swapped(layer, other) for layer in scores if scores[layer] < STRAY for other in scores)


def _trade(fits: Fits, order: Order) -> Order:
    """Return the order after ill-fitting layers have traded states.

    Each such layer is followed to the slot that fits it best, then that slot's layer likewise, and so on. If this leads
    back to the first layer and the gain is large enough, every layer in the ring takes its best slot.
    """
    slots = _layer_slots(order)
    holders = {slot: layer for layer, slot in slots.items()}
    if not slots or list(holders) != list(range(0, len(order), width := len(order) // len(slots))):
        return order
    best: dict[Name, int] = {}

    def best_slot(layer: Name) -> int:
        if layer not in best:
            best[layer] = max(holders, key=lambda slot: (fits.score(layer, slot) or 0.0, slot == slots[layer]))
        return best[layer]

    traded = list(order)
    for start, slot in slots.items():
        if (score := fits.score(start, slot)) is None or score >= STRAY:
            continue
        ring = [start]
        while (following := holders[best_slot(ring[-1])]) not in ring:
            ring.append(following)
        new_scores = [fits.score(layer, best_slot(layer)) or 0.0 for layer in ring]
        old_scores = [fits.score(layer, slots[layer]) or 0.0 for layer in ring]
        is_better = (
            fmean(old_scores) < STRAY
            and min(new_scores) >= TRADE_FIT
            and fmean(new_scores) - fmean(old_scores) >= TRADE_GAIN
        )
        if following == start and is_better:
            for layer in ring:
                traded[best[layer] : best[layer] + width] = order[slots[layer] : slots[layer] + width]
    return tuple(traded)
