"""Find a change of order that repeats in every block, such as `to_k` and `to_v` having swapped.

A model lists its parameters by the same code in each block, so a real change of order is of this sort. It is judged on
the mean over the blocks, which is steady where single layers are noisy, and takes time linear in the number of blocks.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from ckptfix.models.optimizers.fit import RANKS, Fits
from ckptfix.models.optimizers.fit_table import Table, fit_table
from ckptfix.models.optimizers.thresholds import (
    DOUBT_GAIN,
    FITS,
    LOW_RANK_LAYERS,
    STRAY,
    TRADE_FIT,
    TRADE_GAIN,
    is_clear_gain,
)
from ckptfix.models.optimizers.trades import Owners, Placement, Trades, after_ring, following

# A block's path ends at the last index, and a layer's kind is the rest. The indices in `to_out.0` and `ff.net.0.proj`
# are part of the kind. kohya writes underscores for the dots.
_BLOCK_AND_KIND = re.compile(r"(.*(?<![._]net)[._][0-9]+)[._](.+)")
_MOST_KINDS = 64  # More layers than this are not one block.
_SAMPLE = 64  # The mean over at most so many blocks shows whether a kind fits badly.


@dataclass
class _Blocks:
    """The blocks of one component that have the same kinds of layer in the same order."""

    fits: Fits
    owners: Owners
    kinds: tuple[str, ...]
    slots: list[list[int]]  # These are indexed by block and kind.

    @cached_property
    def tables(self) -> Table:
        """The fits within each block, indexed by block, the kind of the layer and the kind of the slot."""
        tables = []
        for block in self.slots:
            layers = [self.owners[slot] for slot in block]
            tables.append(fit_table(self.fits, layers, block).fit)
            for (row, column), score in np.ndenumerate(tables[-1]):
                self.fits.remember(layers[row], block[column], float(score))
        return np.stack(tables)

    @cached_property
    def trades(self) -> Trades:
        """The best trades between kinds, by their mean fits over the blocks."""
        counts = np.isfinite(self.tables).sum(axis=0, dtype=np.float32)
        return Trades(np.nansum(self.tables, axis=0) / counts.clip(min=1))

    def has_stray_kind(self) -> bool:
        """Return whether some kind of layer fits its present slots badly. This needs no table."""
        for slots in zip(*self.slots[:: len(self.slots) // _SAMPLE + 1], strict=True):
            scores = [score for slot in slots if (score := self.fits.score(self.owners[slot], slot)) is not None]
            if scores and fmean(scores) < STRAY:
                return True
        return False

    def scores(self, ring: list[int]) -> tuple[Table, Table]:
        """Return the fits after and before this trade, by block and kind, for the blocks that have any."""
        after, before = self.tables[:, ring, following(ring)], self.tables[:, ring, ring]
        is_scored = np.isfinite(after).any(axis=1) | np.isfinite(before).any(axis=1)
        return np.nan_to_num(after[is_scored]), np.nan_to_num(before[is_scored])


def place(fits: Fits, owners: Owners) -> Placement:
    """Return the owners after the trades that repeat in every block."""
    groups = _groups(fits, owners)
    changes, has_hint = [], False
    for blocks in filter(_Blocks.has_stray_kind, groups):
        for ring in blocks.trades.rings:
            if _is_decisive(blocks, ring):
                changes.append([blocks.kinds[kind] for kind in ring])
            else:
                has_hint |= _is_hint(blocks, ring)
    if not changes:
        return Placement(owners, has_hint)
    traded, is_doubtful = dict(owners), False
    for blocks in groups:
        rings = _rings_to_take(blocks, changes)
        is_doubtful |= rings is None
        for ring in rings or []:
            for block in blocks.slots:
                traded |= after_ring(owners, [block[kind] for kind in ring])
    return Placement(traded, is_doubtful)


def _groups(fits: Fits, owners: Owners) -> list[_Blocks]:
    """Return the blocks, grouped by component and by the kinds of layer that they have."""
    blocks: dict[tuple[str, str], dict[str, int]] = {}
    for slot, layer in owners.items():
        if match := _BLOCK_AND_KIND.fullmatch(layer.module):
            blocks.setdefault((layer.component, match[1]), {})[match[2]] = slot
    alike: dict[tuple[str, tuple[str, ...]], list[list[int]]] = {}
    for (component, _), slots in blocks.items():
        if 1 < len(slots) <= _MOST_KINDS:
            alike.setdefault((component, tuple(slots)), []).append(list(slots.values()))
    return [_Blocks(fits, owners, kinds, slots) for (_, kinds), slots in alike.items()]


def _is_hint(blocks: _Blocks, ring: list[int]) -> bool:
    """Return whether these kinds fit badly in several blocks, and would clearly gain by the trade."""
    after, before = blocks.scores(ring)
    if len(after) < 2 or before.mean() >= STRAY:
        return False
    return is_clear_gain(after.ravel().tolist(), before.ravel().tolist())


def _is_decisive(blocks: _Blocks, ring: list[int]) -> bool:
    """Return whether the numbers prove this trade, with no help from other blocks."""
    after, _ = blocks.scores(ring)
    has_low_rank = any(blocks.fits.rank(blocks.owners[blocks.slots[0][kind]]) < RANKS for kind in ring)
    if not _is_hint(blocks, ring) or (has_low_rank and after.size < LOW_RANK_LAYERS):
        return False
    return bool(after.mean(axis=0).min() >= TRADE_FIT) and blocks.trades.has_clear_lead(ring)


def _rings_to_take(blocks: _Blocks, changes: list[list[str]]) -> list[list[int]] | None:
    """Return which of the proven changes these blocks share, or None if that can't be told.

    A change that is proven in some blocks is likely in others with these kinds, so less evidence will do for it. It
    takes as much evidence to leave them as they are.
    """
    taken: list[list[int]] = []
    for kinds in changes:
        if not set(kinds) <= set(blocks.kinds):
            continue
        ring = [blocks.kinds.index(kind) for kind in kinds]
        after, before = blocks.scores(ring)
        gains = (after - before).mean(axis=1)
        if not gains.size or (gains.mean() <= -DOUBT_GAIN and gains.max() < TRADE_GAIN):
            continue
        if gains.mean() < DOUBT_GAIN or after.mean() < FITS or gains.min() <= -TRADE_GAIN:
            return None
        taken.append(ring)
    best = blocks.trades.rings
    return best if {_moves(ring) for ring in taken} == {_moves(ring) for ring in best} else None


def _moves(ring: list[int]) -> frozenset[tuple[int, int]]:
    """Return the ring in a form that does not depend on where it starts."""
    return frozenset(zip(ring, following(ring), strict=True))
