"""Find in a table of fits which layers would gain by trading states."""

from dataclasses import dataclass

import numpy as np

from ckptfix.core.checkpoint import Name
from ckptfix.models.optimizers import assignment
from ckptfix.models.optimizers.fit_table import Table
from ckptfix.models.optimizers.thresholds import LEAD, STAY

# This gives the layer that each slot is taken to belong to. The keys are the slots of the As, in order.
Owners = dict[int, Name]


@dataclass(frozen=True)
class Placement:
    """The owners of the slots after a search, and whether the numbers leave them in doubt."""

    owners: Owners
    is_doubtful: bool = False


class Trades:
    """The best assignment for a square table of fits, whose diagonal is the order so far."""

    def __init__(self, table: Table, stay: float = STAY) -> None:
        self.stay = stay  # This is the bonus for keeping one's slot.
        self._gains = np.nan_to_num(table, nan=0.0)
        self._gains[np.diag_indices(len(table))] += stay
        self._columns = assignment.best_columns(self._gains)
        self.rings = assignment.rings(self._columns)

    def has_clear_lead(self, rows: list[int]) -> bool:
        """Return whether these rows would still get their columns if each of those fits were worse by LEAD."""
        handicapped = self._gains.copy()
        handicapped[rows, self._columns[rows]] -= LEAD
        return bool((assignment.best_columns(handicapped)[rows] == self._columns[rows]).all())


def following(ring: list[int]) -> list[int]:
    """Return the place that each member of the ring moves to."""
    return ring[1:] + ring[:1]


def after_ring(owners: Owners, slots: list[int]) -> Owners:
    """Return the new owners of these slots, when the layer at each has moved to the next."""
    return {target: owners[slot] for slot, target in zip(slots, following(slots), strict=True)}
