"""Keep a run's checkpoints from being deleted because the hook has stopped it.

Scripts take an exception from a load for a sign of a bad checkpoint: they delete it, and try the one before. If the
flags were at fault, every checkpoint would go that way. So after a stop the sound checkpoints stay where they are,
and a damaged one is set aside in place of being deleted, so that such a script goes on as it would alone.
"""

import os
import shlex
import shutil
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

from ckptfix.core.errors import CkptfixError, ResumeError
from ckptfix.live.frameworks import aliases
from ckptfix.live.guard import messages
from ckptfix.store import aside, disk
from ckptfix.trainers import recognition

Delete = Callable[[], None]


@dataclass
class Kept:
    """The stop that is in force in this process, and the checkpoints that it protects. All paths are resolved."""

    stop: str | None = None  # This is the message of the stop that is in force.
    sound: set[Path] = field(default_factory=set)  # These stay in place during the stop.
    refused: set[Path] = field(default_factory=set)  # These are set aside, in place of being deleted or overwritten.
    damaged: set[Path] = field(default_factory=set)  # These were refused because their files are at fault.
    may_be_spared: bool = False  # A deletion is skipped, so that the script can go on to another load.
    spared: set[Path] = field(default_factory=set)
    lift: Callable[[], None] | None = None  # Calling this lets the stopped run go on.
    last_shown: BaseException | None = None  # An interactive session showed this error last before the stop.


KEPT = Kept()
# The last of these decides on a deletion that no stop forbids. The guards put their check of the run's health here.
reviewers: list[Callable[[Delete, Path], None]] = []


def keep(
    stop: ResumeError,
    folder: Path,
    *,
    is_refused: bool,
    damaged: Iterable[Path] = (),
    lift: Callable[[], None] | None = None,
) -> None:
    """Protect `folder` and the checkpoints beside it. `is_refused` says that the stop came from loading it."""
    folder, damaged = folder.resolve(), {path.resolve() for path in damaged}
    KEPT.stop, KEPT.may_be_spared, KEPT.lift = str(stop), is_refused, lift
    KEPT.last_shown = getattr(sys, "last_value", None)
    KEPT.refused |= damaged | ({folder} if is_refused else set())
    KEPT.damaged = (KEPT.damaged & KEPT.refused) - ({folder} if is_refused else set()) | damaged
    KEPT.sound = (KEPT.sound | {folder, *recognition.finished_saves(folder.parent)}) - KEPT.damaged
    watch_deletions()
    _audit_deletions()


def release(loaded: Path | None = None) -> None:
    """End the stop, because a checkpoint has been loaded or the run has recovered in another way."""
    KEPT.stop, KEPT.lift = None, None
    KEPT.sound.clear()
    KEPT.spared.clear()
    if loaded:
        KEPT.refused.discard(loaded.resolve())


def was_shown() -> bool:
    """Return whether the stop has reached the user of a notebook or prompt, who then decides what happens next."""
    shown = getattr(sys, "last_value", None)
    return isinstance(shown, ResumeError) and shown is not KEPT.last_shown


def refuse_saving_beside(folder: Path) -> None:
    """Raise if `folder` would be saved among the checkpoints that a stop protects.

    A script that catches a stop may start again with a new Accelerator, and would save over the run.
    """
    if _is_stop_in_force() and any(path.parent == folder.resolve().parent and path.exists() for path in KEPT.sound):
        message = f"{KEPT.stop}\nThe script has gone on without resuming, so it may not save among those checkpoints."
        raise messages.stopping(ResumeError(message))


def take_refused(folder: Path) -> bool:
    """Return whether the hook had refused this folder, and forget that."""
    was_refused = folder.resolve() in KEPT.refused
    KEPT.refused.discard(folder.resolve())
    return was_refused


@cache
def watch_deletions() -> None:
    """Replace `shutil.rmtree`, once, with a version that protects checkpoints."""
    real = shutil.rmtree

    @wraps(real)
    def rmtree(path: Any, *args: Any, **kwargs: Any) -> None:
        delete, folder = partial(real, path, *args, **kwargs), _as_path(path)
        if folder is None or kwargs.get("dir_fd") is not None or _is_called_from("tempfile", "ckptfix.store"):
            return delete()
        return _review_deletion(delete, folder)

    aliases.replace_everywhere({real: rmtree})


def _review_deletion(delete: Delete, folder: Path) -> None:
    """Refuse or skip the deletion of `folder`, set the folder aside instead, or let the deletion go on."""
    resolved = folder.resolve()
    if _is_stop_in_force() and (_touches(resolved, KEPT.sound) or _is_output_folder(resolved, KEPT.refused)):
        if not KEPT.may_be_spared or resolved in KEPT.spared:  # The script would try the same load for ever.
            raise ResumeError(KEPT.stop)
        KEPT.spared.add(resolved)
        messages.say(f"{folder} was NOT deleted: the stop is no sign that it is damaged", on_any_rank=True)
    elif resolved in KEPT.refused and not folder.is_symlink():
        _set_aside(resolved)
    elif reviewers and not (_is_stop_in_force() and resolved.parent in {path.parent for path in KEPT.refused}):
        reviewers[-1](delete, folder)
    else:
        delete()


def _set_aside(folder: Path) -> None:
    with suppress(FileNotFoundError):  # Another rank was first.
        try:
            messages.say(f"{folder.name}, which the script deletes, is kept in {aside.put(folder)}", on_any_rank=True)
        except CkptfixError as error:
            raise messages.stopping(error) from None
    KEPT.refused.discard(folder)
    if KEPT.lift and not any(path.exists() for path in KEPT.sound | KEPT.refused):
        messages.say(f"{folder.parent} has no checkpoint left, so the script may start at step 0")
        KEPT.lift()
        release()


@cache
def _audit_deletions() -> None:
    """Install an audit hook that keeps `os.remove` and `rm` commands from deleting protected checkpoints.

    Python reports these calls before they happen. They can be refused, but not skipped.
    """

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event not in ("os.remove", "os.system", "subprocess.Popen") or not _is_stop_in_force():
            return
        if event == "os.remove":
            file = _as_path(args[0]) if args[1] in (None, -1) else None  # Else it is a part of an allowed `rmtree`.
            is_marker = file is None or file.name.startswith(".") or file.suffix in (".lock", ".tmp")
            paths = [] if is_marker else [str(file)]
        else:
            paths = _removed_by(args[0] if event == "os.system" else args[1])
        is_kept = any((path := _as_path(word)) and _touches(path.resolve(), KEPT.sound) for word in paths)
        if is_kept and not _is_called_from("ckptfix.store", anywhere=True):
            raise ResumeError(KEPT.stop)

    sys.addaudithook(audit)


def _removed_by(command: Any) -> list[str]:
    """Return the arguments of a command that runs `rm`."""
    words: list[str] = []
    for part in [command] if isinstance(command, str | bytes | os.PathLike) else command:
        with suppress(ValueError, TypeError):
            words += [os.fsdecode(part), *shlex.split(os.fsdecode(part))]
    return words if any(Path(word).name == "rm" for word in words) else []


def _is_stop_in_force() -> bool:
    return KEPT.stop is not None and not was_shown()


def _touches(path: Path, checkpoints: set[Path]) -> bool:
    """Return whether `path` is one of these checkpoints, is inside one, or is the output folder of one."""
    return _is_output_folder(path, checkpoints) or any(
        path.is_relative_to(folder) and folder.exists() for folder in checkpoints
    )


def _is_output_folder(path: Path, checkpoints: set[Path]) -> bool:
    """Return whether `path` is the output folder of one of these."""
    return any(path in (folder.parent, disk.backup_owner(folder.parent)) and folder.exists() for folder in checkpoints)


def _as_path(path: Any) -> Path | None:
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    return Path(text) if text and "\0" not in text else None


def _is_called_from(*packages: str, anywhere: bool = False) -> bool:
    """Return whether this module's direct caller, or with `anywhere` any caller, is in one of these packages."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = [str(name) for name in modules if name != __name__]
    callers = callers if anywhere else callers[:1]
    return any(name == package or name.startswith(f"{package}.") for name in callers for package in packages)
