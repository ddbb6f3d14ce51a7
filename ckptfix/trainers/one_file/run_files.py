"""List the saves of a run whose checkpoints are single files, in the order of their progress."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, groupby
from pathlib import Path

from ckptfix.core.errors import CkptfixError
from ckptfix.core.tensor import tensors_in
from ckptfix.formats import values
from ckptfix.saves.folder import Folder
from ckptfix.saves.run_names import Listing
from ckptfix.saves.save_order import COPY_SECONDS
from ckptfix.store import journal
from ckptfix.trainers.one_file import parts as in_file

SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar")
# A script may rename its last save to one of these before it writes the next.
BACKUPS = tuple(f"{suffix}.{mark}" for suffix in SUFFIXES for mark in ("bak", "backup", "old", "prev"))
_COUNTING = re.compile(r"(?i)step|iter|^itr?$|epoch|update|frames|seen|episode")
_COUNT_IN_NAME = re.compile(r"(?i)(?:step|iter|epoch)[-_=]?([0-9]+)")
_NAMED_LIKE_A_SAVE = re.compile(r"(?i)ckpt|checkpoint|last|latest|snapshot|epoch|step|iter")
_NAMED_LIKE_A_PART = re.compile(r"(?i)optim|sched|scaler|rng|(^|[-_.])ema|cache|latent|embed")
_NAMED_LIKE_AN_END = re.compile(r"(?i)^(?!.*pre.?train).*(ckpt.|checkpoint|last|latest|final|best|interrupt)")
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_SAMPLE = 3  # A folder may hold thousands of cached tensors, so only so many files of one name are opened to see.


@dataclass(frozen=True)
class _Header:
    """What a file's header tells."""

    is_damaged: bool = False
    is_state: bool = False
    counters: tuple[int | None, ...] = ()  # These are its epoch, its step and weaker signs, where it has them.
    shapes: frozenset[tuple[int, ...]] = frozenset()
    rate: float | None = None  # This is the learning rate that its first optimizer was set to.
    first_rate: float | None = None  # This is the same if a scheduler has marked it, so that it never changes.


def saves(run: Path) -> Listing | None:
    """List the files that hold a whole training state, and the damaged ones that are named like those."""
    files = sorted(file for file in run.glob("[!.]*") if file.name.endswith(SUFFIXES + BACKUPS) and file.is_file())
    targets = {file.resolve() for file in files if not file.is_symlink()}
    files = [file for file in files if not (file.is_symlink() and file.resolve() in targets)]  # `last` may be a link.
    found = [file for _, alike in groupby(sorted(files, key=_pattern), _pattern) for file in _among(list(alike))]
    progress = _progress([file for file in found if _header(file).is_state])
    sound = sorted(progress, key=lambda file: (progress[file], _preference(file), _time(file)))
    if not sound and any(run.glob("*.safetensors")):
        return None
    ordered = list(sound)
    for file in sorted(set(found) - set(sound), key=_time):
        ordered.insert(_place_of_damaged(file, ordered), file)
    ordered += _interrupted(run, ordered)
    if not ordered:
        return None
    return Listing(tuple(ordered), (ordered[-1],), (), is_automatic=False, has_latest=False, doubt=_doubt(sound))


def _preference(file: Path) -> int:
    """Rank saves with the same progress. One called `last` is meant for resuming, and one called `best` is not."""
    if file.name.endswith(BACKUPS):
        return -2
    return 1 if "last" in file.name or "latest" in file.name else -1 if "best" in file.name else 0


def is_further(file: Path, other: Path) -> bool:
    """Return whether a save has trained further than another, or the other can't be read."""
    progress = _progress([file, other])
    return not _header(other).is_state or progress[file] > progress[other]


def _progress(files: Sequence[Path]) -> dict[Path, tuple[int | None, ...]]:
    """Return the counters that all of these files have. A final save may lack the epoch that the others have."""
    is_shared = [None not in column for column in zip(*(_header(file).counters for file in files), strict=False)]
    return {file: tuple(compress(_header(file).counters, is_shared)) for file in files}


def is_damaged_save(file: Path) -> bool:
    """Return whether a file can't be read, and is named like a whole checkpoint."""
    is_named = _NAMED_LIKE_A_SAVE.search(file.name) and not _NAMED_LIKE_A_PART.search(file.name)
    return bool(is_named) and _header(file).is_damaged


def _among(alike: Sequence[Path]) -> Iterator[Path]:
    """Yield the saves among files whose names differ only in their numbers."""
    readable = [header for file in alike[:_SAMPLE] if not (header := _header(file)).is_damaged]
    if any(header.is_state for header in readable):
        yield from (file for file in alike if _header(file).is_state or _header(file).is_damaged)
    elif not readable:
        yield from (file for file in alike if _header(file).is_state or is_damaged_save(file))


def _place_of_damaged(file: Path, ordered: Sequence[Path]) -> int:
    """Return where a file goes whose counters can't be read: by the numbers in its name, or else by its time."""
    alike = [other for other in ordered if _pattern(other) == _pattern(file)]
    lower = [other for other in alike if _numbers(other) < _numbers(file)]
    if alike and len(lower) < len(alike):
        return ordered.index(next(other for other in alike if other not in lower))
    earlier = [other for other in ordered if other in lower or _time(other) <= _time(file) + COPY_SECONDS]
    return ordered.index(earlier[-1]) + 1 if earlier else 0


def _interrupted(run: Path, listed: Sequence[Path]) -> list[Path]:
    """Return the files that an interrupted repair has moved away. They count as the newest, so that none is missed."""
    gates = (run / record.gate for record in journal.read_all(run) if not record.is_done)
    return [file for file in gates if file.name.endswith(SUFFIXES) and not file.exists() and _is_alone(file, listed)]


def _is_alone(file: Path, listed: Sequence[Path]) -> bool:
    """Return whether a file is a checkpoint by itself, and not a part of the folder that it lies in."""
    return not _NAMED_LIKE_A_PART.search(file.name) and bool(listed or _NAMED_LIKE_A_SAVE.search(file.name))


def _doubt(sound: Sequence[Path]) -> str | None:
    """Return why the file that has trained furthest may not be the one to go on from."""
    if not sound:
        return None
    furthest, newest = sound[-1], max(sound, key=_time)
    if other := next((file for file in sound if _header(file).shapes != _header(furthest).shapes), None):
        return f"{furthest} and {other.name} hold different models; name the one to resume from"
    other = next((file for file in reversed(sound) if _is_other_stage(furthest, file)), None)
    if other:
        return f"{furthest} has trained furthest, but {other.name} has another rate; name the one to resume from"
    # Lightning adds a version to a name that an earlier attempt has taken.
    is_later = _time(newest) > _time(furthest) + COPY_SECONDS or bool(re.search(r"-v[0-9]+\.ckpt$", newest.name))
    is_later |= len({_header(newest).first_rate, _header(furthest).first_rate} - {None}) > 1  # It is no mere copy.
    if is_later and is_further(furthest, newest):
        return f"{furthest} has trained furthest, but {newest.name} was saved later; name the one to resume from"
    return None


def _is_other_stage(furthest: Path, file: Path) -> bool:
    """Return whether the furthest file may be the pretrained model of the run that saved the other."""
    is_of_run = _pattern(furthest) == _pattern(file) or _NAMED_LIKE_AN_END.search(furthest.name)
    return not is_of_run and _header(furthest).rate != _header(file).rate


def _pattern(file: Path) -> str:
    return _NUMBER.sub("0", file.name)


def _numbers(file: Path) -> list[float]:
    return [float(number) for number in _NUMBER.findall(file.name)]


def _time(file: Path) -> float:
    with suppress(OSError):  # The script may be rotating it away.
        return file.stat().st_mtime
    return 0


def _header(file: Path) -> _Header:
    with suppress(OSError, CkptfixError):
        status = file.stat()
        return _header_at(file.absolute(), status.st_ino, status.st_ctime_ns, status.st_size)
    return _Header()


@lru_cache(maxsize=4096)  # One command lists a run several times.
def _header_at(file: Path, *version: int) -> _Header:
    """Return what the header of this version of a file tells."""
    read = Folder(file.parent, {file.name: file}, reads_values=False).peek(file.name)
    parts = in_file.of(read.content)
    if not parts.is_whole_state:
        return _Header(is_damaged=bool(read.damage))
    # A step may count within its epoch, and an optimizer may have been started again.
    others = [count for key in parts.value if _COUNTING.search(str(key)) and (count := parts.count((key,))) is not None]
    in_name = next(map(int, _COUNT_IN_NAME.findall(file.name)), None)
    counters = (parts.count(parts.epoch), parts.steps, parts.optimizer_steps, sum(others) if others else None, in_name)
    shapes = frozenset(tensor.shape for tensor in tensors_in(parts.at(parts.models[0])) if tensor.shape[1:])
    group = parts.at((*parts.optimizers[0], "param_groups", 0))
    first_rate, rate = (
        values.number(group.get(key)) if isinstance(group, dict) else None for key in ("initial_lr", "lr")
    )
    return _Header(is_state=True, counters=counters, shapes=shapes, rate=first_rate or rate, first_rate=first_rate)
