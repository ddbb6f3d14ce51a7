"""Write new files, and sync them to the disk."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from ckptfix.core import bulk, progress
from ckptfix.store.changes import NewFile
from ckptfix.store.stream import STRIDE, Stream


def create(
    path: Path,
    write: Callable[[IO[bytes]], object],
    like: Path | None = None,
    advance: progress.Advance = progress.ignore,
) -> None:
    """Write a file that doesn't exist yet, with the mode and owner of `like`, and sync it."""
    with _naming_file_in_errors(path), Stream(path, advance) as stream:
        if like is not None:
            _copy_permissions(like, path)
        write(stream)
        stream.sync()


def create_all(files: Sequence[tuple[Path, NewFile, Path]]) -> None:
    """Write each path, with the mode of another. Large files go side by side, since one core is slower than a disk."""
    largest_first = sorted(files, key=lambda file: -file[1].size)
    jobs = [partial(create, path, new_file.write, like) for path, new_file, like in largest_first]
    with progress.task("Writing", sum(new_file.size for _, new_file, _ in files)) as advance:
        bulk.run_on_threads(jobs, advance, most=sum(new_file.size >= STRIDE for _, new_file, _ in files))


def copy_of(path: Path) -> Callable[[IO[bytes]], None]:
    """Return a function that writes the bytes of this file to a stream."""

    def write(stream: IO[bytes]) -> None:
        done = stream.copy_from(path, 0, path.stat().st_size) if isinstance(stream, Stream) else 0
        with path.open("rb") as source:
            source.seek(done)
            shutil.copyfileobj(source, stream, 1 << 20)

    return write


def _copy_permissions(like: Path, path: Path) -> None:
    """Give `path` the mode, group and owner of `like`, as far as that is possible.

    Mounted drives often have no modes, and only root may change a file's owner.
    """
    with suppress(OSError):
        stat = like.stat()
        if hasattr(os, "chown"):
            with suppress(OSError):
                os.chown(path, stat.st_uid if os.geteuid() == 0 else -1, stat.st_gid)
        path.chmod(stat.st_mode & 0o777)


@contextmanager
def _naming_file_in_errors(path: Path | str) -> Iterator[None]:
    """Add the path to any `OSError` that lacks one, since a failed write doesn't say which file it was to."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
