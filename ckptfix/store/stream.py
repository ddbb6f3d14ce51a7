"""The stream that a new file is written through. It reports progress, and lets the kernel copy what it can."""

import errno
import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptfix.core import bulk, progress

STRIDE = 1 << 24  # The kernel copies at most so many bytes between two reports of progress.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


class Stream(io.BufferedWriter):
    """A new file. It is written from start to end with no seek, which is all that some mounts allow."""

    def __init__(self, path: Path, advance: progress.Advance) -> None:
        super().__init__(io.FileIO(path, "xb"), 1 << 18)
        self._advance = advance

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self._advance(count)
        return count

    def sync(self) -> None:
        self.flush()
        try:
            os.fsync(self.fileno())
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                raise

    def copy_from(self, path: Path, start: int, count: int) -> int:
        """Return how many of these bytes the kernel copied. A filesystem with reflinks shares whole blocks instead."""
        if not hasattr(os, "copy_file_range") or not isinstance(path, Path):
            return 0
        self.flush()
        done = 0
        with path.open("rb", buffering=0) as source, suppress(OSError):  # A real fault recurs in the plain write.
            while done < count:
                length = _next_length(start + done, count - done)
                if not (taken := os.copy_file_range(source.fileno(), self.fileno(), length, start + done)):
                    break
                done += taken
                self._advance(taken)
        return done


def _next_length(offset: int, left: int) -> int:
    """Return the length of the next copy: up to the start of a block, then whole blocks, and then the rest."""
    to_next_block, whole_blocks = -offset % bulk.BLOCK, left - left % bulk.BLOCK
    return min(to_next_block or min(whole_blocks, STRIDE) or left, left)
