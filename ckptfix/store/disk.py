"""File operations that survive a crash, on filesystems that may lack locks and directory syncs."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ckptfix import wording
from ckptfix.errors import BusyError, CkptfixError

HOME = ".ckptfix"


def listing(folder: Path) -> dict[str, Path]:
    """Every file below the folder but ckptfix's own, by its relative name. Links to folders are not followed."""
    found: dict[str, Path] = {}
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() and not entry.is_symlink():
            if entry.name != HOME:
                found |= {f"{entry.name}/{name}": path for name, path in listing(entry).items()}
        else:
            found[entry.name] = entry
    return found


def exists(path: Path) -> bool:
    """A link counts even when it dangles, as a relative one does in the backups."""
    return path.is_symlink() or path.exists()


def fingerprint(path: Path) -> str | None:
    if path.is_symlink():
        return f"link:{path.readlink()}"
    if not path.exists():
        return None
    if not path.is_file():
        raise CkptfixError(f"{path} is not a plain file")
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return f"sha256:{digest.hexdigest()}"


def stamps(files: Mapping[str, Path]) -> dict[str, tuple[int, int]]:
    """Cheap to take, and different once a trainer has written to the folder."""
    return {name: (stat.st_size, stat.st_mtime_ns) for name, path in files.items() for stat in [path.lstat()]}


def create(path: Path, write: Callable[[IO[bytes]], object], like: Path | None = None) -> None:
    make_folder(path.parent)
    with path.open("xb") as stream:
        if like is not None:
            with suppress(OSError):  # Mounted drives often have no modes.
                shutil.copymode(like, path)
        write(stream)
        stream.flush()
        os.fsync(stream.fileno())
    sync_folder(path.parent)


def move(source: Path, destination: Path) -> None:
    make_folder(destination.parent)
    source.replace(destination)
    sync_folder(destination.parent)
    sync_folder(source.parent)


def delete(path: Path) -> None:
    path.unlink()
    sync_folder(path.parent)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir()
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    with suppress(OSError):  # Windows and some mounts can't.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def require_space(folder: Path, needed: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < needed:  # Some mounts report no size at all.
        raise CkptfixError(
            f"{folder} has {wording.size(usage.free)} free, and the new files need {wording.size(needed)}. "
            "Free some space, or write the result to another disk with --output"
        )


@contextmanager
def locked(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """Keep other ckptfix processes out, or if `shared`, only those that would change the folder.

    The lock is on the folder itself, so it leaves no file and can't go stale.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BusyError(f"{folder} is in use by another ckptfix; try again when it ends") from None
        except OSError:
            pass  # The filesystem has no locks.
        yield
    finally:
        os.close(descriptor)
