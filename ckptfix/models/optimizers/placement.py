"""Find the owners of states that are in an order that no release had.

Changes that repeat in every block come first. What is left is solved as one assignment of all layers to all slots.
Among many layers, the pairs that leave no doubt are settled first, so that the full table is needed only for the rest.
"""

import numpy as np

from ckptfix.core.checkpoint import Name
from ckptfix.models.lora.keys import A
from ckptfix.models.optimizers import repeats
from ckptfix.models.optimizers.assignment import Indices
from ckptfix.models.optimizers.fit import MISFIT, RANKS, Fits
from ckptfix.models.optimizers.fit_table import FitTable, Table, alignment_table, fit_table, pair_scores, sharp_table
from ckptfix.models.optimizers.thresholds import (
    DOUBT_GAIN,
    FITS,
    FOREIGN,
    MARGIN,
    SETTLED_CLOSENESS,
    SETTLED_LEAD,
    STAY,
    STRAY,
    TRADE_FIT,
    TRADE_GAIN,
)
from ckptfix.models.optimizers.trades import Owners, Placement, Trades, after_ring, following

PROBES = 32  # So many of the worst states are tried against every layer, to see if all must be.
FULL_TABLE = 256  # So many layers are never settled early. Their table is cheap, and shows what fits occur by chance.


def place(fits: Fits, order: tuple[Name, ...]) -> tuple[tuple[Name, ...], bool]:
    """Return the order after ill-fitting layers have traded states, and whether it is in doubt."""
    owners = {slot: name for slot, name in enumerate(order) if name.part == A}
    found = repeats.place(fits, owners)
    # At lower ranks, single layers fit by chance too often to be placed.
    if len(owners) > 1 and all(fits.rank(layer) == RANKS for layer in owners.values()):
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
    """Solve the whole assignment if anything still seems out of place. A doubtful change by blocks is not built on."""
    if by_blocks.is_doubtful:
        found = _assign(fits, original)
        return by_blocks if found.owners == original else found
    owners = by_blocks.owners
    return _assign(fits, owners) if _is_astray(_present_scores(fits, owners)) or _has_claim(fits, owners) else by_blocks


def _is_astray(scores: Table) -> bool:
    """Return whether the layers fit their present slots so badly that the present order means nothing."""
    scored = scores[~np.isnan(scores)]
    return bool(scored.size and scored.mean() < FOREIGN)


def _present_scores(fits: Fits, owners: Owners) -> Table:
    """Return each layer's fit with its present slot, which is NaN where there is nothing to compare."""
    return np.array([fits.score(layer, slot) for slot, layer in owners.items()], np.float32)


def _has_claim(fits: Fits, owners: Owners) -> bool:
    """Return whether one of the worst states fits another layer clearly better, and a swap of the two would gain.

    This takes linear time, and keeps a healthy optimizer with some noisy layers from the whole assignment.
    """
    layers, slots, scores = list(owners.values()), np.array(list(owners)), _present_scores(fits, owners)
    worst = [row for row in np.argsort(scores)[:PROBES] if scores[row] < STRAY]
    if not worst:
        return False
    fit, sharp = sharp_table(fits, layers, slots[worst].tolist())
    for column, (holder, rival) in enumerate(zip(worst, sharp.argmax(axis=0), strict=True)):
        if fit[rival, column] >= max(FITS, scores[holder] + DOUBT_GAIN):
            _, swap = sharp_table(fits, [layers[holder], layers[rival]], slots[[holder, rival]].tolist())
            if swap[0, 1] + swap[1, 0] > swap[0, 0] + swap[1, 1]:
                return True
    return False


def _assign(fits: Fits, owners: Owners) -> Placement:
    """Return the best assignment of all layers to all slots, by the sharp scores."""
    layers, slots, present = list(owners.values()), list(owners), _present_scores(fits, owners)
    alignment = alignment_table(fits, layers, slots)
    rows, columns, settled = _settle(fits, owners, alignment)
    open_rows, open_columns = (np.setdiff1d(range(len(owners)), taken) for taken in (rows, columns))
    rest = fit_table(fits, [layers[row] for row in open_rows], [slots[column] for column in open_columns])
    # A settled layer or state is closed to all others, as if their shapes differed.
    fit, sharp = np.full((2, *alignment.shape), MISFIT, np.float32)
    np.fill_diagonal(fit, present)  # A trade is judged by what it gains over these.
    for cells, table in (((rows, columns), settled), (np.ix_(open_rows, open_columns), rest)):
        fit[cells], sharp[cells] = table.fit, table.closeness + alignment[cells]
    trades = Trades(sharp, 0 if _is_astray(present) else STAY)
    for ring in trades.rings:
        for row, column in zip(ring, following(ring), strict=True):
            fits.remember(layers[row], slots[column], float(fit[row, column]))
    found = _judge(trades, np.nan_to_num(fit, copy=False), _chance_fit(np.nan_to_num(rest.fit)), owners)
    if rows.size and found.owners != owners and not found.is_doubtful:
        # A layer that was settled wrongly leaves its own state to a layer that it fits badly.
        return Placement(found.owners, _has_claim(fits, found.owners))
    return found


def _settle(fits: Fits, owners: Owners, alignment: Table) -> tuple[Indices, Indices, FitTable]:
    """Return the rows, columns and scores of the pairs that two separate tests agree on.

    The alignment proposes a layer and a state that are clearly each other's best. Only that pair is read, and its
    closeness must confirm it.
    """
    layers, slots = list(owners.values()), list(owners)
    columns = alignment.argmax(axis=1)
    # A lead is positive only if the pair is the best of its column too.
    second_in_row, second_in_column = (np.partition(table, -2)[:, -2] for table in (alignment, alignment.T))
    leads = alignment.max(axis=1) - np.maximum(second_in_row, second_in_column[columns])
    rows = np.argsort(leads)[FULL_TABLE:]
    rows = rows[leads[rows] >= SETTLED_LEAD]
    fit, closeness = pair_scores(fits, [layers[row] for row in rows], [slots[column] for column in columns[rows]])
    is_close = closeness >= SETTLED_CLOSENESS
    return rows[is_close], columns[rows[is_close]], FitTable(fit[is_close], closeness[is_close])


def _judge(trades: Trades, fit: Table, chance_fit: float, owners: Owners) -> Placement:
    """Return the owners after all these trades or none, by the plain fits of the layers that would move."""
    scores = [(fit[ring, following(ring)], fit[ring, ring]) for ring in trades.rings]
    if scores and not trades.stay:  # If the present order means nothing, neither do the rings, so all count as one.
        afters, befores = zip(*scores, strict=True)
        scores = [(np.concatenate(afters), np.concatenate(befores))]
    telling = [(after, before) for after, before in scores if after.mean() >= chance_fit]
    if not any(_is_decisive(after, before) for after, before in telling):
        return Placement(owners, any(_is_hint(after, before) for after, before in telling))
    slots, traded = list(owners), dict(owners)
    for ring in trades.rings:
        traded |= after_ring(owners, [slots[row] for row in ring])
    is_sure = all(_fit_well(after) and after.mean() - before.mean() >= DOUBT_GAIN for after, before in scores)
    return Placement(traded, not (is_sure and trades.has_clear_lead([row for ring in trades.rings for row in ring])))


def _chance_fit(fit: Table) -> float:
    """Return the fit that a ring must reach to mean anything. Among more slots, higher fits occur by chance."""
    second, best = np.median([np.sort(row)[-2:].tolist() for row in fit], axis=0)
    return float(min(second, best - MARGIN))


def _fit_well(scores: Table) -> bool:
    """Return whether three in four layers of a ring fit well. The others are placed by having no other slot left."""
    return bool((scores >= TRADE_FIT).mean() >= 0.75)


def _is_decisive(after: Table, before: Table) -> bool:
    """Return whether a ring with these fits proves that states are out of place.

    Two layers with the same input may fit each other's states by chance. So in a swap, neither may fit its own.
    """
    if len(before) == 2 and before.max() >= TRADE_FIT:
        return False
    return _fit_well(after) and bool(before.mean() < STRAY and after.mean() - before.mean() >= TRADE_GAIN)


def _is_hint(after: Table, before: Table) -> bool:
    """Return whether a ring with these fits casts doubt on the order."""
    return bool(before.min() < STRAY and after.mean() >= max(FITS, before.mean() + DOUBT_GAIN))
