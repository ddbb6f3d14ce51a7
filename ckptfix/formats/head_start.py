"""While the program is still importing, a child process starts on the largest file, on a core that would be idle.

A thread can't: it would wait for Python's lock. The child reads the header and checks CRCs, which needs no numpy, and
notes each result in memory that both share. The parent ends it on coming to that file, and goes on from there. So
whatever becomes of the child, the outcome is the same.
"""

import atexit
import mmap
import os
import pickle
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from ckptfix.core import bulk

if TYPE_CHECKING:
    from ckptfix.formats.archive import Record
    from ckptfix.formats.detect import Content

SMALLEST = 1 << 26  # Bytes. With less, the child would cost more than it saves.
_LONGEST = 2  # Seconds, for a child whose parent is killed or has no use for the file.


class _Child(NamedTuple):
    pid: int
    stamp: tuple[int, ...]
    notes: IO[bytes]  # A pickle of the content, then a byte for each record that is intact, from the first on.
    is_late: mmap.mmap  # One byte, set once the parent has begun to read and needs every core.


_children: dict[Path, _Child] = {}


def begin(words: Sequence[str]) -> None:
    """In the first of these that is a folder. Only for a process that has no threads yet."""
    if sys.platform != "linux" or bulk.cores() < 2:
        return
    with suppress(OSError, AttributeError):  # Some builds of Python lack `memfd_create`.
        folder = next((Path(word).absolute() for word in words if Path(word).is_dir()), None)
        sizes = {file: file.stat().st_size for file in (folder.iterdir() if folder else ()) if file.is_file()}
        if sizes and sizes[path := max(sizes, key=sizes.__getitem__)] >= SMALLEST:
            stamp, notes, is_late = _stamp(path), os.fdopen(os.memfd_create("ckptfix"), "r+b"), mmap.mmap(-1, 1)
            if not (pid := os.fork()):
                _work(path, notes, is_late)
            _children[path] = _Child(pid, stamp, notes, is_late)
            atexit.register(_end, path)


def take(path: Path) -> "Content | None":
    """If a child got that far and the file hasn't changed since. The records that it checked are marked."""
    for running in _children.values():
        running.is_late[0] = 1
    if (child := _end(path)) is None:
        return None
    with child.notes as notes:
        notes.seek(0)
        try:
            content: Content = pickle.load(notes)  # It is the child's, and holds the checkpoint's only as inert data.
        except Exception:  # One that is cut short can raise almost any.
            return None
        for record in islice(_records(content), len(notes.read())):
            record.is_known_intact = True
    return content if _stamp(path) == child.stamp else None


def _work(path: Path, notes: IO[bytes], is_late: mmap.mmap) -> None:
    """It never returns and says nothing. The parent will meet any error again, and report it."""
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_LONGEST)
        from ckptfix.formats import detect

        pickle.dump(content := detect.read(path), notes)
        notes.flush()
        for record in _records(content):
            if is_late[0] or not record.is_intact():
                break
            os.write(notes.fileno(), b"1")
    finally:
        os._exit(0)


def _records(content: "Content") -> "list[Record]":
    return list(getattr(content, "records", {}).values())


def _end(path: Path) -> _Child | None:
    if child := _children.pop(path, None):
        with suppress(ChildProcessError, ProcessLookupError):  # It has ended, and SIGCHLD is ignored.
            if not os.waitpid(child.pid, os.WNOHANG)[0]:
                os.kill(child.pid, signal.SIGKILL)
                os.waitpid(child.pid, 0)
    return child


def _stamp(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
