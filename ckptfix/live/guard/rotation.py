"""Hold back the deletion of a run's last good checkpoint until the save that takes its place is whole.

Scripts delete their old checkpoints before they save, so with a limit of one, a kill in mid-save would leave none.
"""

import ast
import errno
import inspect
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType

from ckptfix.core import wording
from ckptfix.live.guard import messages
from ckptfix.live.guard.latest import CHOICE
from ckptfix.live.process import frames
from ckptfix.saves import run_names
from ckptfix.store import aside, disk
from ckptfix.trainers import recognition

Delete = Callable[[], None]
_MARGIN = 1.1  # The next checkpoint may be this much larger.
_OF_SCRIPT = (".json", ".pt", ".pth", ".txt", ".yaml", ".pkl", ".safetensors", ".bin")  # It may write these itself.
_PROBE = 4 << 20


class Rotation:
    """The deletions that one run has asked for, and that wait for its next save."""

    def __init__(self) -> None:
        self._in_place: set[Path] = set()
        self._set_aside: list[Path] = []  # The next save may take the names of these.
        self.is_awaiting_save = False
        self._new: Path | None = None  # This save has ended since they were held. The script may still add to it.
        self._has_trained = False  # This is about the time since the last save.
        self._training_at: tuple[CodeType, int] | None = None  # This line of the training loop leads to `backward`.
        self._has_told_of_room = self._has_told_of_aside = self._has_told_of_rm = False
        self._deleted: Path | None = None  # The script has last given this folder to `shutil.rmtree`.

    @property
    def is_holding(self) -> bool:
        return bool(self._in_place or self._set_aside)

    def training(self) -> None:
        """Note a backward pass."""
        if not self._has_trained:
            self._has_trained = True
            looping = (frame for frame in frames.of_script() if (found := frames.statement_of(frame)) and found.loops)
            self._training_at = next(((frame.f_code, frame.f_lineno) for frame in looping), None)

    def deleting(self, delete: Delete, folder: Path, *, is_saving: bool) -> None:
        """Delete a checkpoint now, or hold it if it is the last good one and a save is about to follow."""
        folder, self._deleted = folder.absolute(), folder.resolve()
        if not (_is_last_good(folder) and (is_saving or self._may_save_next()) and self._has_room(folder)):
            return delete()
        self.is_awaiting_save, self._new = not is_saving, None
        if folder in self._in_place or run_names.position(folder) is None:  # The script needs the name to be gone.
            self._in_place.discard(folder)
            return self._put_aside(folder)
        return self._in_place.add(folder)

    def saving(self, folder: Path | None) -> None:
        """Note that a save begins. From here on, what is held stays unless that save succeeds."""
        self._has_trained, self._training_at = False, None
        self.is_awaiting_save, self._new = False, None
        if folder and folder.absolute() in self._in_place:
            self._in_place.remove(folder.absolute())
            self._put_aside(folder)

    def warn_if_unguarded(self, last_good: Path | None, folder: Path) -> None:
        """At a save, say once if the script has deleted its last good checkpoint in a way that can't be held back."""
        if last_good in (None, self._deleted) or self.is_holding or self._has_told_of_rm:
            return
        run = folder.resolve().parent
        if last_good and last_good.parent == run and not last_good.exists() and not recognition.finished_saves(run):
            self._has_told_of_rm = True
            messages.say(
                f"warning: {last_good.name} is gone before this save, so a kill in mid-save would leave no checkpoint "
                "here. If the script deletes it, have it use shutil.rmtree, which the hook can delay"
            )

    def saved(self, folder: Path | None) -> None:
        """Do the held deletions if this save has all the files of those, and else wait for the script to write them."""
        self._new = folder and folder.absolute()
        if not (self._in_place and self._new and run_names.position(self._new) is None):  # It has yet to get its name.
            self.release_if_whole()
        self.is_awaiting_save = self.is_holding

    def release_if_whole(self) -> None:
        held = (folder for folder in (*self._in_place, *self._set_aside) if folder.is_dir())
        names = {entry.name for folder in held for entry in folder.iterdir() if entry.suffix in _OF_SCRIPT}
        if self._new is None:
            return
        renamed = recognition.finished_saves(self._new.parent) - {folder.resolve() for folder in self._in_place}
        saves = [self._new] if self._new.exists() else renamed
        if any(all((save / name).exists() for name in names) for save in saves):
            self.release()

    def release(self) -> None:
        """Do the deletions that were held."""
        self.is_awaiting_save = False
        while self._in_place:
            if (folder := self._in_place.pop()).exists():
                shutil.rmtree(folder)
        while self._set_aside:
            aside.discard(self._set_aside.pop())

    def _may_save_next(self) -> bool:
        """Return whether the script is in its training loop, or calls for a save further down.

        Neither holds for a last clean-up, or for a script that deletes each save once it has uploaded it.
        """
        for frame in (*frames.of_script(), *frames.of_main_thread()):  # It may hand its deletions to other threads.
            if statement := frames.statement_of(frame):
                line = self._training_at[1] if self._training_at and self._training_at[0] is frame.f_code else 0
                is_training = any(loop.lineno <= line <= (loop.end_lineno or 0) for loop in statement.loops)
                if is_training or _is_save_ahead(frame, statement.scope):
                    return True
        return False

    def _put_aside(self, folder: Path) -> None:
        self._set_aside.append(aside.put(folder))
        if not self._has_told_of_aside:
            self._has_told_of_aside = True
            undo = shlex.join(["ckptfix", "undo", os.path.relpath(folder.parent)])
            messages.say(f"{folder.name} is set aside during each save. If one is cut short, `{undo}` brings it back")

    def _has_room(self, folder: Path) -> bool:
        size = sum(file.lstat().st_size for file in disk.listing(folder).values())
        has_room = shutil.disk_usage(folder).free > size * _MARGIN
        if not (has_room or self._has_told_of_room):
            self._has_told_of_room = True
            messages.say(
                f"warning: the disk has no room for a second checkpoint of {wording.size(size)}, so {folder.name} is "
                "deleted before the next is saved"
            )
        return has_room


def is_out_of_quota(folder: Path) -> bool:
    """Return whether nothing more can be written beside this folder. A quota doesn't show in the free space."""
    try:
        with tempfile.TemporaryFile(dir=folder.parent) as probe:
            probe.write(bytes(_PROBE))
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return False


def _is_last_good(folder: Path) -> bool:
    good = recognition.finished_saves(folder.parent) - CHOICE.skipped.keys()
    return good == {folder.resolve()} and not folder.is_symlink()


def _is_save_ahead(frame: FrameType, scope: ast.AST) -> bool:
    """Return whether a function goes on to call `save_state`, or a function of the script's that does."""
    calls = [node for node in ast.walk(scope) if isinstance(node, ast.Call) and node.lineno >= frame.f_lineno]
    names = frames.variables(frame)
    called = (frames.value_of(call.func, names) for call in calls)
    return any(getattr(call.func, "attr", None) == "save_state" for call in calls) or any(
        inspect.isfunction(function)
        and "save_state" in function.__code__.co_names
        and not frames.running(function.__code__)
        for function in called
    )
