"""Keep a watched script from leaving traces: its writes to the user's folders go elsewhere, and nothing is pushed.

This guards against what training scripts do, not against a script that means harm.
"""

import builtins
import io
import os
import pathlib
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

NO_TRACKERS = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "NEPTUNE_MODE": "debug",
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# For each audit event that changes files, this is how many of its first arguments are paths.
_CHANGES = {"os.mkdir": 1, "os.remove": 1, "os.rmdir": 1, "os.truncate": 1, "shutil.rmtree": 1, "os.rename": 2}


class Confinement:
    """A redirection of this process's writes from the protected folders into a shadow folder."""

    def __init__(self, protected: Sequence[Path], shadow: Path) -> None:
        self._protected, self._shadow = protected, shadow.resolve()

    def enforce(self) -> None:
        """Patch Python's file functions for the rest of the process, and refuse writes that get past them."""
        real_open, real_mkdir = io.open, os.mkdir

        def opened(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            is_moved = set(mode) & set("wax+") or self._was_written(file)
            keeps_contents = set(mode) & set("a+") and not set(mode) & set("wx")
            if keeps_contents and (real := self._inside(file)) and real.is_file() and not self._was_written(file):
                shutil.copyfile(real, self._moved(file))
            return real_open(self._moved(file) if is_moved else file, mode, *args, **kwargs)

        def mkdir(path: Any, *args: Any, **kwargs: Any) -> None:
            if self._inside(path) is None:
                real_mkdir(path, *args, **kwargs)
            elif Path(os.fsdecode(path)).exists():
                raise FileExistsError(path)

        builtins.open = io.open = opened
        os.mkdir = mkdir
        for module, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
            setattr(module, name, self._sparing(getattr(module, name)))
        for name in ("rename", "replace"):
            setattr(os, name, self._renaming(getattr(os, name)))
        for name in ("chmod", "utime"):
            setattr(os, name, self._amending(getattr(os, name)))
        for name in ("link", "symlink"):
            self.redirect(os, name, 1, "dst")
        os.stat = self._finding(os.stat)
        if sys.version_info < (3, 11):  # Its pathlib has taken the functions at import.
            taken = {name: getattr(os, name) for name in ("mkdir", "unlink", "rmdir", "rename", "replace", "chmod")}
            vars(vars(pathlib)["_normal_accessor"]).update(taken, open=opened)
        sys.addaudithook(self._audit)

    def _sparing(self, delete: Callable[..., None]) -> Callable[..., None]:
        """Wrap a function that deletes, so that it skips protected paths."""

        @wraps(delete)
        def spared(path: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("dir_fd") is not None or not self._inside(path, follows=False):
                delete(path, *args, **kwargs)

        return spared

    def _amending(self, amend: Callable[..., None]) -> Callable[..., None]:
        """Wrap a function that sets a file's mode or times, so that it changes only the shadow's files."""

        def amended(path: Any, *args: Any, **kwargs: Any) -> None:
            if self._was_written(path) or not self._inside(path):
                amend(self._moved(path), *args, **kwargs)

        return amended

    def _finding(self, stat: Callable[..., os.stat_result]) -> Callable[..., os.stat_result]:
        """Wrap `os.stat`, so that a script finds the new files that it has written."""

        def found(path: Any, **kwargs: Any) -> os.stat_result:
            try:
                return stat(path, **kwargs)
            except FileNotFoundError:
                real = Path(os.path.realpath(os.fsdecode(path)))
                moved = self._shadow / real.relative_to(real.anchor)
                if real.is_relative_to(self._shadow) or not moved.is_file():
                    raise
                return stat(moved, **kwargs)

        return found

    def _renaming(self, rename: Callable[..., None]) -> Callable[..., None]:
        """Wrap a function that renames, so that it works on shadow paths and leaves protected files in place."""

        def renamed(src: Any, dst: Any, **kwargs: Any) -> None:
            if self._was_written(src) or not self._inside(src, follows=False):
                rename(self._moved(src), self._moved(dst), **kwargs)

        return renamed

    def _was_written(self, path: Any) -> bool:
        """Return whether a protected path has a file in the shadow folder."""
        real = self._inside(path) if self._shadow.exists() else None
        return real is not None and (self._shadow / real.relative_to(real.anchor)).is_file()

    def redirect(self, module: ModuleType, function: str, position: int, keyword: str) -> None:
        """Redirect the path argument of a function that writes in native code, where Python doesn't see it."""
        real: Callable[..., Any] = getattr(module, function)

        def redirected(*args: Any, **kwargs: Any) -> Any:
            moved = [self._moved(arg) if index == position else arg for index, arg in enumerate(args)]
            return real(*moved, **{key: self._moved(arg) if key == keyword else arg for key, arg in kwargs.items()})

        setattr(module, function, redirected)

    def _inside(self, path: Any, *, follows: bool = True) -> Path | None:
        """Return the real path if it is in a protected folder, and otherwise None."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        given = Path(os.fsdecode(path))
        # A checkpoint's file may itself be a link to elsewhere, and is then protected under its own name.
        candidates = [given.parent.resolve() / given.name]
        resolved = given.resolve()
        if follows:
            candidates.append(resolved)
        if follows and given.is_symlink():
            candidates.append(given.parent / given.readlink())
        return next((real for real in candidates if any(map(real.is_relative_to, self._protected))), None)

    def _moved(self, path: Any) -> Any:
        """Return a protected path's place in the shadow folder, and create its parents. Other paths are unchanged."""
        if (real := self._inside(path)) is None:
            return path
        moved = self._shadow / real.relative_to(real.anchor)
        moved.parent.mkdir(parents=True, exist_ok=True)
        return str(moved)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Raise if an audit event would change a protected path. This stops whatever gets past the redirection."""
        is_write = event == "open" and bool(args[2] & _WRITING)
        # With a `dir_fd`, the path is relative to an open folder.
        is_relative = event in ("os.remove", "os.rmdir") and args[1] not in (None, -1)
        for path in args[:1] if is_write else args[: 0 if is_relative else _CHANGES.get(event, 0)]:
            if self._inside(path, follows=is_write or event == "os.truncate"):
                raise PermissionError(f"ckptfix verify lets the script change nothing in {os.fsdecode(path)}")


def divert_events(writer: ModuleType, shadow: Path) -> None:
    """Send TensorBoard's event files to `shadow`, for a script that opens its writer without accelerate."""
    real_init = writer.FileWriter.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        real_init(self, str(shadow), *args[1:], **{key: value for key, value in kwargs.items() if key != "log_dir"})

    writer.FileWriter.__init__ = init


def forbid_pushing(api: ModuleType) -> None:
    """Make huggingface_hub's functions that create, upload, update or delete do nothing.

    The module's own functions are replaced too, since they are methods of one instance, bound when it was imported.
    """

    def nothing(*args: Any, **kwargs: Any) -> Any:
        return SimpleNamespace(repo_id=kwargs.get("repo_id") or next((arg for arg in args if isinstance(arg, str)), ""))

    for name in dir(api.HfApi):
        if name.startswith(("create_", "upload_", "delete_", "update_", "preupload_")):
            setattr(api.HfApi, name, nothing)
            if hasattr(api, name):
                setattr(api, name, nothing)
