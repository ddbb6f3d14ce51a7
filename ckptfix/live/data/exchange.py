"""Pass notes between the ranks through the process group's store, with no collective and no device sync.

Scripts save on rank 0 only, so every rank leaves its state in the store after each step.
"""

import marshal
import os
import time
from collections.abc import Callable
from typing import Any

import torch

_SLOTS = 16  # A rank's CPU may run this many steps ahead of rank 0.
_PAUSE = 0.002


class Exchange:
    """One run's keys in the store. Every rank gives its run the same number."""

    def __init__(self, number: int, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self._prefix = f"ckptfix/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/data/{number}"
        self._store: Any = torch.distributed.distributed_c10d._get_default_store() if ranks > 1 else None

    def leave(self, subject: str, serial: int, note: Any) -> None:
        """Leave a note of plain values. This doesn't wait for an answer."""
        self._store.set(f"{self._prefix}/{subject}/{self.rank}/{serial % _SLOTS}", marshal.dumps((serial, note)))

    def collect(self, subject: str, serial: int, rank: int, patience: float) -> Any:
        """Return a rank's note with this serial number, or None if it doesn't come within `patience` seconds."""
        key = f"{self._prefix}/{subject}/{rank}/{serial % _SLOTS}"

        def read() -> Any:
            found, note = marshal.loads(self._store.get(key)) if self._store.check([key]) else (None, None)
            return note if found == serial else None

        return _awaited(read, patience)

    def vote(self, serial: int, objection: str | None, patience: float) -> str | None:
        """Return the first objection of any rank, or None if every rank agrees. All ranks get the same answer."""
        if self.ranks == 1:
            return objection
        store, key = self._store, f"{self._prefix}/vote/{serial}"
        if objection is None and store.add(f"{key}/ayes", 1) < self.ranks:
            _awaited(lambda: store.check([key]) or None, patience)
            objection = "another rank didn't come to its data loader"  # This counts only if nothing was decided.
        decision: str = store.compare_set(key, "", f"no {objection}" if objection else "yes").decode()
        return decision.partition(" ")[2] or None


def _awaited(read: Callable[[], Any], patience: float) -> Any:
    """Poll until `read` gives something. A wait inside the store would block the other threads that use it."""
    deadline, pause = time.monotonic() + patience, _PAUSE
    while (found := read()) is None and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 50 * _PAUSE)
    return found
