"""Keep a change from altering which file is the newest. Many trainers resume from that one, and delete the oldest."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from ckptfix.core.errors import CkptfixError

_TICK = 0.01  # This is in seconds, and longer than a tick of the clock that local disks take their times from.
_PATIENCE = 300  # Some disks count in steps of two seconds.


def modification_time_for(path: Path) -> int | None:
    """Return a time for a new version of this file that keeps it before the newer files of its kind beside it.

    It is later than the old version's, so that tools which sync by time see the change. None means that now will do.
    """
    own = path.stat().st_mtime_ns
    times = (other.stat().st_mtime_ns for other in path.parent.glob(f"*{path.suffix}") if other.is_file())
    next_newer = min((other for other in times if other > own), default=None)
    return next_newer and (own + next_newer) // 2


def put_in_order(paths: Sequence[Path]) -> None:
    """Give these files rising change times (ctime), unless they have them. Their bytes and other times stay."""
    last = 0
    for path in paths:
        for _ in range(_PATIENCE):
            status = path.stat()
            if status.st_ctime_ns > last:
                break
            time.sleep(_TICK)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        else:
            raise CkptfixError(f"{path} can't be made the newest on this disk; move the other saves out of its folder")
        last = status.st_ctime_ns
