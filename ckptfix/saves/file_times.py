"""Tell from the files' times whether one was written with its save, or was copied in. Often they show neither."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import median_low

from ckptfix.store import disk

SAME_TIME_SECONDS = 2  # Some file systems keep times no finer than this.
SLOWEST_WRITE = 10e6  # A file is copied or written again at no fewer bytes a second than this.
_FAR = 5  # One span of time is far longer than another if it is this many times as long.
_OF_OTHER_RANK = re.compile(r"(random_states|rng_state)_[1-9]")  # These ranks write whenever they are ready.


def was_written_in_turn(folder: Path, earlier: Path, file: str) -> bool:
    """Return whether a file was written with the rest of its save, as the same file of an earlier save was.

    Either the files that follow it there follow it here too, or it is close in time to its save and the saves are not.
    """
    now, then = _times(folder), _times(earlier)
    if file not in now or file not in then or now[file] <= max(then[file], median_low(then.values())):
        return False
    followers = [now[name] for name in now.keys() & then.keys() if then[name] > then[file]]
    if followers and min(followers) >= now[file] < max(followers):
        return True
    interval = median_low(now.values()) - median_low(then.values())
    return interval > _FAR * max(SAME_TIME_SECONDS, _gap(now, file)) and not is_far_from_its_save(folder, earlier, file)


def was_copied_in(folder: Path, other: Path, file: str) -> bool:
    """Return whether a file is far in time from its save, or has kept the time of the other save's file."""
    now, then = _times(folder), _times(other)
    has_kept_time = file in now and now[file] == then.get(file) and now[file] < median_low(now.values())
    return has_kept_time or is_far_from_its_save(folder, other, file)


def is_far_from_its_save(folder: Path, other: Path, file: str) -> bool:
    """Return whether a file's time is much further from those of its neighbours than it is in the other save."""
    return _gap(_times(folder), file) > max(SAME_TIME_SECONDS, _FAR * _gap(_times(other), file))


def _gap(times: Mapping[str, float], file: str) -> float:
    """Return the seconds between the time of a file and the middle one of the save's other top-level files."""
    others = [time for name, time in times.items() if name != file and "/" not in name]
    return abs(times[file] - median_low(others)) if others and file in times else 0


def _times(folder: Path) -> dict[str, float]:
    with suppress(OSError):
        files = disk.listing(folder).items()
        return {name: path.stat().st_mtime for name, path in files if path.is_file() and not _OF_OTHER_RANK.match(name)}
    return {}
