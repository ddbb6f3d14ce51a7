"""Keep a change from altering which save is the newest. Many trainers resume from that one, and delete the oldest."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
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


@contextmanager
def keeping_its_turn(folder: Path) -> Iterator[None]:
    """Keep a folder as old, among those that are named like it, as it was before the block changed it.

    Scripts such as transformers' `*_no_trainer.py` resume from the folder with the newest time.
    """
    folder, before, series = folder.resolve(), None, []
    with suppress(OSError):
        before, pattern = folder.stat(), re.sub(r"[0-9]+", "#", folder.name)
        alike = (other for other in folder.parent.iterdir() if re.sub(r"[0-9]+", "#", other.name) == pattern)
        series = _by_change_time(alike) if pattern != folder.name else []
    try:
        yield
    finally:
        if before and folder in series and len(series) > 1:
            with suppress(OSError, CkptfixError):  # Only a folder's owner may set its times.
                os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
                put_in_order(series[series.index(folder) :])


def make_oldest(folder: Path, saves: Sequence[Path]) -> None:
    """Make a folder older than these saves beside it, so that no script takes it for the newest."""
    with suppress(OSError, CkptfixError):
        if series := _by_change_time(saves):
            oldest = min(save.stat().st_mtime_ns for save in series) - 2 * 10**9
            os.utime(folder, ns=(oldest, oldest))
            put_in_order([folder, *series])


def make_newest(saves: Sequence[Path], others: Iterable[Path]) -> None:
    """Give saves that have just been moved later change times than the others. A move may fall in the same tick."""
    with suppress(OSError, CkptfixError):
        put_in_order([*_by_change_time(set(others) - set(saves))[-1:], *filter(Path.is_dir, saves)])


def _by_change_time(paths: Iterable[Path]) -> list[Path]:
    """Return the folders among these paths, the one that changed last at the end."""
    return sorted(filter(Path.is_dir, paths), key=lambda path: (path.stat().st_ctime_ns, len(path.name), path.name))
