"""Find the owners of states that are in an order that no release had.

Changes that repeat in every block come first. What is left is solved as one assignment of all layers to all slots.
"""

import numpy as np

from ckptfix.core.checkpoint import Name
from ckptfix.models.lora.keys import A
from ckptfix.models.optimizers import repeats
from ckptfix.models.optimizers.fit import RANKS, Fits
from ckptfix.models.optimizers.fit_table import FitTable, Table, fit_table
from ckptfix.models.optimizers.thresholds import (
    DIRECTION_WEIGHT,
    DOUBT_GAIN,
    FITS,
    MARGIN,
    STRAY,
    TRADE_FIT,
    TRADE_GAIN,
)
from ckptfix.models.optimizers.trades import Owners, Placement, Trades, after_ring, following

PROBES = 32  # So many of the worst layers are tried against every slot, to see if all must be.


def place(fits: Fits, order: tuple[Name, ...]) -> tuple[tuple[Name, ...], bool]:
    """Return the order after ill-fitting layers have traded states, and whether it is in doubt."""
    owners = {slot: name for slot, name in enumerate(order) if name.part == A}
    found = repeats.place(fits, owners)
    # At lower ranks, single layers fit by chance too often to be placed.
    if all(fits.rank(layer) == RANKS for layer in owners.values()):
        found = _place_single_layers(fits, found, owners)
    if found.owners == owners:
        return order, found.is_doubtful
    width = len(order) // len(owners)
    if list(owners) != list(range(0, len(order), width)):  # Then it is not clear which states move with a layer.
        return order, True
    slots = {layer: slot for slot, layer in owners.items()}
    traded = tuple(name for layer in found.owners.values() for name in order[slots[layer] : slots[layer] + width])
    return traded, found.is_doubtful or np.nanmean(_present_scores(fits, found.owners)).item() < TRADE_FIT


def _place_single_layers(fits: Fits, by_blocks: Placement, original: Owners) -> Placement:
    """Solve the whole assignment if anything still seems out of place."""
    owners = original if by_blocks.is_doubtful else by_blocks.owners
    if not (by_blocks.is_doubtful or _has_claim(fits, owners)):
        return by_blocks
    found = _assign(fits, owners)
    return by_blocks if found == Placement(owners) and by_blocks.owners != original else found


def _present_scores(fits: Fits, owners: Owners) -> Table:
    """Return each layer's fit with its present slot, which is NaN where there is nothing to compare."""
    return np.array([fits.score(layer, slot) for slot, layer in owners.items()], np.float32)


def _has_claim(fits: Fits, owners: Owners) -> bool:
    """Return whether one of the worst layers fits another slot clearly better than both it and that slot fit now.

    This takes linear time, and keeps a healthy optimizer with some noisy layers from the quadratic search.
    """
    layers, scores = list(owners.values()), _present_scores(fits, owners)
    worst = [row for row in np.argsort(scores)[:PROBES] if scores[row] < STRAY]
    if not worst:
        return False
    table = fit_table(fits, [layers[row] for row in worst], list(owners))
    best = _sharpened(table).argmax(axis=1)
    claims = table.fit[range(len(worst)), best]
    present = np.maximum(scores[worst], np.nan_to_num(scores[best]))
    return bool(((claims >= FITS) & (claims >= present + DOUBT_GAIN)).any())


def _sharpened(table: FitTable) -> Table:
    """Return the fits with more weight on the direction, as far as the run is young enough for that to tell.

    Among a thousand states, some balance a layer better than its own does, but few point its way by chance.
    """
    fit = np.nan_to_num(table.fit)
    typical = np.median(table.direction[range(len(fit)), fit.argmax(axis=1)])
    fit += DIRECTION_WEIGHT * typical * table.direction
    return fit


def _chance_fit(fit: Table) -> float:
    """Return the fit that a ring must reach to mean anything. Among more slots, higher fits occur by chance."""
    second, best = np.median([np.sort(row)[-2:] for row in fit], axis=0)
    return float(min(second, best - MARGIN))


def _assign(fits: Fits, owners: Owners) -> Placement:
    """Return the best assignment of all layers to all slots. It is taken whole or not at all."""
    slots = list(owners)
    table = fit_table(fits, list(owners.values()), slots)
    trades, fit = Trades(_sharpened(table)), np.nan_to_num(table.fit, copy=False)
    scores = [(fit[ring, following(ring)], fit[ring, ring]) for ring in trades.rings]
    chance_fit = _chance_fit(fit)
    telling = [(after, before) for after, before in scores if after.mean() >= chance_fit]
    if not any(_is_decisive(after, before) for after, before in telling):
        return Placement(owners, any(_is_hint(after, before) for after, before in telling))
    traded = dict(owners)
    for ring in trades.rings:
        traded |= after_ring(owners, [slots[row] for row in ring])
    is_sure = all(_fit_well(after) and after.mean() - before.mean() >= DOUBT_GAIN for after, before in scores)
    return Placement(traded, not (is_sure and trades.has_clear_lead([row for ring in trades.rings for row in ring])))


def _fit_well(scores: Table) -> bool:
    """Return whether three in four layers of a ring fit well. The others are placed by having no other slot left."""
    return bool((scores >= TRADE_FIT).mean() >= 0.75)


def _is_decisive(after: Table, before: Table) -> bool:
    """Return whether a ring with these fits proves that states are out of place."""
    return _fit_well(after) and bool(before.mean() < STRAY and after.mean() - before.mean() >= TRADE_GAIN)


def _is_hint(after: Table, before: Table) -> bool:
    """Return whether a ring with these fits casts doubt on the order."""
    return bool(before.min() < STRAY and after.mean() >= max(FITS, before.mean() + DOUBT_GAIN))
