"""One new file's bytes on their way out: the kernel copies what it can, and the rest is written while more is made."""

import errno
import io
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ckptfix.core import bulk, progress

STRIDE = 1 << 24
_BATCH = 1 << 22
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


class Stream(io.BufferedWriter):
    """It is written from start to end, with no seek, which is all that some mounts allow.

    What fails behind the caller raises from a later call, and nothing is written after it.
    """

    def __init__(self, raw: io.FileIO, advance: progress.Advance, hasten: Callable[[int, int, int], None]) -> None:
        super().__init__(raw, 1 << 18)
        self._advance, self._hasten = advance, hasten
        self._size = self._hastened = self._waiting = 0
        self._batch: list[bytes] = []
        self._behind: threading.Thread | None = None
        self._error: Exception | None = None

    def write(self, data: Any, /) -> int:
        self._batch.append(own := bytes(data))  # The caller may reuse anything but `bytes`, which is not copied.
        self._waiting += len(own)
        if self._waiting >= _BATCH:
            self._begin(partial(self._write_all, self._next_batch()))
        self._count(len(own))
        return len(own)

    def flush(self) -> None:
        self._write_all(self._next_batch())
        if self._error:
            raise self._error
        super().flush()

    def begin_sync(self) -> None:
        """For a large file, after its last byte: on an object store, a sync ends the upload."""
        self.flush()
        if self._size >= STRIDE:
            self._begin(self._sync)

    def sync(self) -> None:
        self.flush()
        self._sync()
        if self._error:
            raise self._error

    def _begin(self, work: Callable[[], None]) -> None:
        self._behind = threading.Thread(target=work)
        try:
            self._behind.start()
        except RuntimeError:  # The process may start no more threads.
            work()

    def _sync(self) -> None:
        """The error is kept, since Linux reports it only once: the next sync would succeed."""
        try:
            os.fsync(self.fileno())
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                self._error = error

    def _next_batch(self) -> list[bytes]:
        """Once the one before it is written."""
        if self._behind and self._behind.is_alive():
            self._behind.join()
        if self._error:
            raise self._error
        batch, self._batch, self._waiting = self._batch, [], 0
        return batch

    def _write_all(self, batch: list[bytes]) -> None:
        try:
            for data in batch:
                super().write(data)
        except Exception as error:
            self._error = error

    def copy_from(self, path: Path, start: int, count: int) -> int:
        """How many of the bytes it took. Where the filesystem has reflinks, whole blocks are shared and not copied."""
        if not hasattr(os, "copy_file_range") or not isinstance(path, Path):
            return 0
        self.flush()
        done = 0
        with path.open("rb", buffering=0) as source, suppress(OSError):  # A plain write says if the trouble is real.
            while done < count:
                left = count - done
                length = min(-(start + done) % bulk.BLOCK or min(left - left % bulk.BLOCK, STRIDE) or left, left)
                if not (taken := os.copy_file_range(source.fileno(), self.fileno(), length, start + done)):
                    break
                done += taken
                self._count(taken)
        return done

    def _count(self, count: int) -> None:
        self._size += count
        self._advance(count)
        if self._size - self._hastened >= 2 * STRIDE:  # The last part is left, since its pages may not be full.
            self._hasten(self.fileno(), self._hastened, STRIDE)
            self._hastened += STRIDE
