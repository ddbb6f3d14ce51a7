"""Weigh the evidence for an optimizer's order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ckptfix.core.checkpoint import Basis, Certainty, Name
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count
from ckptfix.models.lora.keys import A, B
from ckptfix.models.optimizers import placement
from ckptfix.models.optimizers.fit import Fits, Slot
from ckptfix.models.optimizers.moments import shape
from ckptfix.models.optimizers.thresholds import FEWEST_LAYERS, FITS, FOREIGN, is_clear_gain, standard_error

Order = tuple[Name, ...]
# This maps each order whose shapes fit, most trusted first, to the evidence for it.
Evidence = Mapping[Order, str | None]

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


def _by_numbers(prior: SlotOrder, evidence: Evidence, fits: Fits, *, may_trade: bool) -> SlotOrder:
    """Confirm, replace or reject the order that the shapes gave, by how the moments fit the weights."""
    order, is_doubtful = prior.order, False
    for rival in evidence:
        order = rival if _beats(fits, rival, order) else order
    if may_trade:
        order, is_doubtful = _after_trades(fits, order, evidence)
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


def _after_trades(fits: Fits, order: Order, evidence: Evidence) -> tuple[Order, bool]:
    """Return the order after ill-fitting layers have traded states, and whether it is in doubt.

    Trades that are all part of a known order speak for the whole of it, so the search starts again from there.
    """
    traded, is_doubtful = placement.place(fits, order)
    moved = [slot for slot, name in enumerate(traded) if name != order[slot]]
    for known in evidence:
        if moved and known != traded and all(known[slot] == traded[slot] for slot in moved):
            return placement.place(fits, known)
    return traded, is_doubtful


def _is_foreign(scores: Sequence[float]) -> bool:
    """Return whether the layers with these scores hold the states of other weights."""
    return fmean(scores) + standard_error(scores) < FOREIGN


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
    return is_clear_gain([score for score, _ in scored], [rival_score for _, rival_score in scored])


def scores_by_component(fits: Fits, order: Order) -> dict[str, list[float]]:
    """Return the layers' scores under this order, for each component that has enough scored layers."""
    scores: dict[str, list[float]] = {}
    for layer, slot in _layer_slots(order).items():
        if (score := fits.score(layer, slot)) is not None:
            scores.setdefault(layer.component, []).append(score)
    return {component: layer_scores for component, layer_scores in scores.items() if len(layer_scores) >= FEWEST_LAYERS}
