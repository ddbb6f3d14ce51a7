"""Order saves by how far they have trained, where their names may not tell.

accelerate's automatic names count from 0 again after a resume, and so do kohya's. So the highest name
can be an old save that rotation never reached.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ckptfix.core.errors import CkptfixError, UnsupportedError
from ckptfix.core.file_errors import DamagedFileError
from ckptfix.core.tensor import tensors_in
from ckptfix.core.wording import listed
from ckptfix.formats import values
from ckptfix.formats.torchzip import TorchZip
from ckptfix.saves import step_counts
from ckptfix.saves.folder import Folder

COPY_SECONDS = 60  # Copying a run gives its saves times in any order, but close together.


class UnorderedError(CkptfixError):
    """A folder has saves, and ckptfix can't tell which of them to go on from."""


class RestartedError(UnorderedError):
    """The highest name was left by an earlier run in the same folder."""


def by_progress(saves: Sequence[Path], *, names_tell: bool) -> tuple[Path, ...]:
    """Reorder saves that are sorted by name, so that the last has trained furthest.

    With `names_tell`, the names stand unless the files' times speak against them too.
    """
    if len(saves) < 2 or (names_tell and not later(saves)):
        return tuple(saves)
    by_optimizer = {save: steps for save in saves if (steps := optimizer_steps(save)) is not None}
    by_scheduler = {save: steps for save in saves if (steps := _scheduler_steps(save))}
    # An optimizer that was started again counts from 0, while the scheduler goes on.
    if _rises(list(by_scheduler.values())) and by_scheduler.keys() >= by_optimizer.keys():
        return _with_uncounted(list(by_scheduler), saves)
    counts = by_optimizer if len(set(by_optimizer.values())) > 1 else by_scheduler or by_optimizer
    if not counts:
        return _by_name_alone(saves, names_tell)
    counted = sorted(counts, key=counts.__getitem__)
    recent = [save for save in counts if time_written(save) > time_written(counted[-1]) + COPY_SECONDS]
    if recent and counted[-1] != list(counts)[-1] and counts[recent[-1]] < counts[counted[-1]]:
        raise UnorderedError(
            f"{counted[-1]} has trained furthest, but {recent[-1].name} was saved later; name the one to resume from"
        )
    return _with_uncounted(counted, saves)


def by_counters(saves: Sequence[Path]) -> tuple[tuple[Path, ...], str | None]:
    """Reorder saves that are sorted by time, so that the last has trained furthest. Also return any doubt."""
    by_optimizer = {save: steps for save in saves if (steps := optimizer_steps(save)) is not None}
    by_scheduler = {save: steps for save in saves if (steps := _scheduler_steps(save))}
    # An optimizer that was started again counts from 0, while the scheduler goes on.
    counts = by_scheduler if len(by_scheduler) >= len(by_optimizer) else by_optimizer
    if not counts:
        return tuple(saves), None
    ordered = sorted(counts, key=counts.__getitem__)
    furthest, newest = ordered[-1], list(counts)[-1]
    doubt = None
    if counts[newest] < counts[furthest] and time_written(newest) > time_written(furthest) + COPY_SECONDS:
        doubt = f"{furthest} has trained furthest, but {newest.name} was saved later; name the one to resume from"
    others = [save for save in saves if save not in counts]
    newer = [save for save in others if saves.index(save) > saves.index(furthest)]
    return (*(save for save in others if save not in newer), *ordered, *newer), doubt


def later(saves: Sequence[Path]) -> list[Path]:
    """Return the saves that were written after the one with the highest name."""
    last = time_written(saves[-1])
    return [save for save in saves[:-1] if time_written(save) > last]


def restarted(saves: Sequence[Path]) -> Path | None:
    """Return the newest save, if it is of a run that began again with other settings below the highest name."""
    newest = max(later(saves), key=time_written, default=None)
    if newest is None:
        return None
    newest_settings, highest_settings = _settings(newest), _settings(saves[-1])
    return newest if newest_settings and highest_settings and newest_settings != highest_settings else None


def _settings(save: Path) -> list[object]:
    """Return what stays the same in an optimizer throughout a run."""
    saved = _state_dict_of(save, "optimizer")
    groups, states = saved.get("param_groups"), saved.get("state")
    if not (isinstance(groups, list) and isinstance(states, dict) and states):
        return []
    keys = ("initial_lr", "weight_decay", "eps")
    settings = [values.number(group.get(key)) for group in groups if isinstance(group, dict) for key in keys]
    return [*settings, {tensor.shape for tensor in tensors_in(states) if len(tensor.shape) > 1}]


def optimizer_steps(save: Path) -> int | None:
    """Return the number of steps that a save's optimizer has taken, or None if its file doesn't tell."""
    saved = _state_dict_of(save, "optimizer")
    states, groups = saved.get("state"), saved.get("param_groups")
    slots = [slot for slot in states.values() if isinstance(slot, dict)] if isinstance(states, dict) else []
    settings = [group for group in groups if isinstance(group, dict)] if slots and isinstance(groups, list) else []
    with suppress(DamagedFileError):
        return step_counts.steps_in(slots, settings)
    return None


def _scheduler_steps(save: Path) -> int | None:
    position = _state_dict_of(save, "scheduler").get("last_epoch")
    return position if isinstance(position, int) else None


def _state_dict_of(save: Path, stem: str) -> dict[str, object]:
    """Return the dict in a save's optimizer or scheduler file, reading only the header.

    A file that is absent, damaged or unfamiliar gives an empty dict.
    """
    for name in (f"{stem}.bin", f"{stem}.pt"):
        with suppress(UnsupportedError):
            content = Folder(save, {name: save / name}, reads_values=False).peek(name).content
            if isinstance(content, TorchZip) and isinstance(content.value, dict):
                return content.value
    return {}


def _rises(counts: Sequence[int]) -> bool:
    """Return whether the counts never fall, and are not all equal."""
    return len(set(counts)) > 1 and list(counts) == sorted(counts)


def _with_uncounted(counted: Sequence[Path], saves: Sequence[Path]) -> tuple[Path, ...]:
    """Return the counted saves in their order, with the others placed before or after them.

    A save may have no counters, as after a kill. It goes after them if its name is higher than the last counted save's
    and those are in the order of their names, or if it was written clearly later than that save.
    """
    last = counted[-1]
    others = [save for save in saves if save not in counted]
    is_in_name_order = list(counted) == [save for save in saves if save in counted]
    newer = [
        save
        for save in others
        if (saves.index(save) > saves.index(last) and is_in_name_order)
        or time_written(save) > time_written(last) + COPY_SECONDS
    ]
    return (*(save for save in others if save not in newer), *counted, *newer)


def _by_name_alone(saves: Sequence[Path], names_tell: bool) -> tuple[Path, ...]:
    """Return the saves in the order of their names. Unless `names_tell`, raise if their times contradict that.

    Plain SGD without a scheduler counts nothing, so only the times can contradict the names.
    """
    newest = max(reversed(saves), key=time_written)
    if not names_tell and time_written(newest) > time_written(saves[-1]) + (0 if _has_gap(saves) else COPY_SECONDS):
        names = listed(save.name for save in (newest, saves[-1]))
        raise UnorderedError(f"{newest.parent} holds {names}, and their names and times disagree on the newest")
    return tuple(saves)


def _has_gap(saves: Sequence[Path]) -> bool:
    """Return whether the saves are not numbered consecutively.

    accelerate's rotation leaves consecutive numbers, unless the count started again.
    """
    numbers = [save.name.rpartition("_")[2] for save in saves]
    return not all(map(str.isdecimal, numbers)) or int(numbers[-1]) - int(numbers[0]) >= len(saves)


def time_written(save: Path) -> float:
    """Return the time at which a save was written, or 0 if it can't be read.

    A repair adds files and changes the folder's own time, so this takes the time of its oldest file.
    """
    try:
        files = [entry for entry in save.iterdir() if entry.is_file()]
        return min(entry.stat().st_mtime for entry in files or [save])
    except OSError:  # The trainer is rotating it away, or it may not be entered.
        return 0
