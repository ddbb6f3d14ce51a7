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
    advance: progress.Advance = progress.unseen,
) -> None:
    """Write a file that doesn't exist yet, with the mode and owner of `like`, and sync it."""
    with _naming(path), Stream(path, advance) as stream:
        if like is not None:
            _take_access(like, path)
        write(stream)
        stream.sync()


def create_all(files: Sequence[tuple[Path, NewFile, Path]]) -> None:
    """Write each path, with the mode of another. Large files go side by side, since one core is slower than a disk."""
    largest_first = sorted(files, key=lambda file: -file[1].size)
    works = [partial(create, path, new.write, like) for path, new, like in largest_first]
    with progress.task("Writing", sum(new.size for _, new, _ in files)) as advance:
        bulk.share(works, advance, most=sum(new.size >= STRIDE for _, new, _ in files))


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
