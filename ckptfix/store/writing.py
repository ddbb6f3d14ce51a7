"""New files, written as fast as the disk takes them: side by side, and the disk starts at once."""

import ctypes
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import IO

from ckptfix.core import bulk, progress
from ckptfix.store.changes import NewFile
from ckptfix.store.stream import STRIDE, Stream

_MOST_OPEN = 64  # A process may have only so many files open.


class Writer:
    """Its files can be read as soon as they are written, and are on the disk when `writer` ends."""

    def __init__(self) -> None:
        self.streams: list[Stream] = []
        self._ranges: SimpleQueue[tuple[int, int, int] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting, self._is_stopping = threading.Lock(), False

    def create(
        self,
        path: Path,
        write: Callable[[IO[bytes]], object],
        like: Path | None = None,
        advance: progress.Advance = progress.unseen,
    ) -> None:
        self.streams.append(stream := Stream(io.FileIO(path, "xb"), advance, self._hasten))
        if like is not None:
            _take_access(like, path)
        with _naming(path):
            write(stream)
            stream.flush()

    def create_all(self, files: Sequence[tuple[Path, NewFile, Path]], spare: Iterable[bulk.Job] = ()) -> None:
        """Each with the file whose mode it takes. Large ones go side by side: one core is slower than a good disk.

        A file has only one writer, so a thread that is left without one takes `spare` jobs until the others are done.
        """
        files, jobs = sorted(files, key=lambda file: -file[1].size), iter(spare)
        with progress.task("Writing", sum(new.size for _, new, _ in files)) as advance:
            for first in range(0, len(files), _MOST_OPEN):
                self.sync()
                self._create_batch(files[first : first + _MOST_OPEN], jobs, advance)
        # A disk may take seconds to empty its own cache. Asked any earlier, it would hold up the files still to write.
        for stream in self.streams:
            with _naming(stream.name):
                stream.begin_sync()

    def _create_batch(
        self, files: Sequence[tuple[Path, NewFile, Path]], spare: Iterator[bulk.Job], advance: progress.Advance
    ) -> None:
        unfinished = {path for path, _, _ in files}

        def create(path: Path, new: NewFile, like: Path, advance: progress.Advance) -> None:
            self.create(path, new.write, like, advance)
            unfinished.remove(path)

        def fill_in(advance: progress.Advance) -> None:
            while unfinished and (job := next(spare, None)):
                bulk.drain(job, lambda _: advance(0))

        large = sum(new.size >= STRIDE for _, new, _ in files)
        bulk.share([*(partial(create, *file) for file in files), fill_in], advance, most=large and large + 1)

    def sync(self) -> None:
        self.stop()
        while self.streams:
            with _naming(self.streams[-1].name), self.streams.pop() as stream:
                stream.sync()

    def stop(self) -> None:
        if self._thread and self._thread.is_alive():
            self._is_stopping = True
            self._ranges.put(None)
            self._thread.join()
        self._thread, self._is_stopping = None, False

    def _hasten(self, descriptor: int, start: int, count: int) -> None:
        """Linux lets gigabytes wait in memory until the sync. Asking it to begin can block, so a thread asks."""
        if sys.platform == "linux":
            self._ranges.put((descriptor, start, count))
            with self._starting:
                if self._thread is None:
                    self._thread = threading.Thread(target=self._write_back)
                    with suppress(RuntimeError):  # The process may start no more threads.
                        self._thread.start()

    def _write_back(self) -> None:
        begin = getattr(ctypes.CDLL(None), "sync_file_range", None)
        while work := self._ranges.get():
            if begin and not self._is_stopping:  # Any error is the sync's to report.
                begin(work[0], ctypes.c_int64(work[1]), ctypes.c_int64(work[2]), 2)  # SYNC_FILE_RANGE_WRITE


@contextmanager
def writer() -> Iterator[Writer]:
    own = Writer()
    try:
        yield own
        own.sync()
    finally:
        own.stop()
        for stream in own.streams:
            with suppress(OSError):
                stream.close()


def copy_of(path: Path) -> Callable[[IO[bytes]], None]:
    def write(stream: IO[bytes]) -> None:
        done = stream.copy_from(path, 0, path.stat().st_size) if isinstance(stream, Stream) else 0
        with path.open("rb") as source:
            source.seek(done)
            shutil.copyfileobj(source, stream, 1 << 20)

    return write


def _take_access(like: Path, path: Path) -> None:
    """Mounted drives often have no modes, and only root may give a file away."""
    with suppress(OSError):
        stat = like.stat()
        if hasattr(os, "chown"):
            with suppress(OSError):
                os.chown(path, stat.st_uid if os.geteuid() == 0 else -1, stat.st_gid)
        path.chmod(stat.st_mode & 0o777)


@contextmanager
def _naming(path: Path | str) -> Iterator[None]:
    """A failed write doesn't say which file it was to."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
