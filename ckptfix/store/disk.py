"""File operations that survive a crash, on filesystems that may lack locks and directory syncs."""

import errno
import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ckptfix.core import progress, wording
from ckptfix.core.errors import BusyError, CkptfixError
from ckptfix.store import ages, claims, writing

HOME = ".ckptfix"


def listing(folder: Path) -> dict[str, Path]:
    """Return every file below the folder by its relative name, except those in `.ckptfix/`.

    Links to folders are not followed.
    """
    found: dict[str, Path] = {}
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() and not entry.is_symlink():
            if entry.name != HOME:
                found |= {f"{entry.name}/{name}": path for name, path in listing(entry).items()}
        else:
            found[entry.name] = entry
    return found


def exists(path: Path) -> bool:
    """Return whether the path exists. A link counts even when it dangles, as a relative one does in the backups."""
    return path.is_symlink() or path.exists()


def fingerprint(path: Path) -> str | None:
    """Return the SHA-256 of a file's bytes, the target of a link, or None if nothing is there.

    The `fingerprints` module has a cheaper kind.
    """
    if path.is_symlink():
        return f"link:{path.readlink()}"
    if not path.exists():
        return None
    if not path.is_file():
        raise CkptfixError(f"{path} is not a plain file")
    digest = hashlib.sha256()
    with path.open("rb") as stream, progress.task(f"Reading {path.name}", path.stat().st_size) as advance:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
            advance(len(chunk))
    return f"sha256:{digest.hexdigest()}"


def stamps(files: Mapping[str, Path]) -> dict[str, tuple[int, int]]:
    """Return each file's size and modification time. These are cheap to read, and change when a trainer writes."""
    return {name: (stat.st_size, stat.st_mtime_ns) for name, path in files.items() for stat in [path.lstat()]}


def create(
    path: Path,
    write: Callable[[IO[bytes]], object],
    like: Path | None = None,
    advance: progress.Advance = progress.ignore,
) -> None:
    """Write a new file with the mode and owner of `like`, making its folder if needed, and sync both."""
    make_folder(path.parent)
    writing.create(path, write, like, advance)
    sync_folder(path.parent)


def check_inside(folder: Path, path: Path) -> Path:
    """Return `path`, or raise if it resolves to a place outside the folder."""
    if not path.resolve().is_relative_to(folder.resolve()):
        raise CkptfixError(f"{path} is a link that leads out of the checkpoint; ckptfix won't move files through it")
    return path


def move(source: Path, destination: Path) -> None:
    """Rename a file or folder, making the destination's parent if needed, and sync both parents."""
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
    with suppress(OSError):  # Windows and some mounts can't sync a folder.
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


def require_renames(folder: Path) -> None:
    """Raise if files can't be renamed in this folder.

    Checking first keeps an object store's refusal from coming after gigabytes have been written to it.
    """
    (probe := folder / "probe").open("xb").close()
    try:
        probe.replace(folder / "probed").unlink()
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV):
            raise
        raise CkptfixError(
            f"this filesystem can't rename files ({error.strerror}), which a safe change in place needs. "
            "Write the result to a new folder with --output"
        ) from error


def home_of(folder: Path) -> Path:
    """Return the path of the folder's `.ckptfix/`, or raise if a link or a file is in its place."""
    root = folder / HOME
    if root.is_symlink() or root.is_file():
        raise CkptfixError(f"{root} is not a real folder, and ckptfix keeps its backups there; move it away")
    return root


@contextmanager
def locked(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """Keep other ckptfix processes out, or if `shared`, only those that would change the folder. It never waits.

    A shared lock writes nothing. So where `flock` doesn't reach, it yields to a change that has begun, and can't keep
    out one that begins later.
    """
    stem = _claim_stem(folder)
    with _flocked(folder, shared):
        if shared:
            claims.check_free(folder, stem)
            yield
        else:
            with ages.keeping_its_turn(folder), claims.claimed(folder, stem):
                yield


def check_still_locked(folder: Path) -> None:
    """Raise `BusyError` if this process has lost its lock on the folder."""
    claims.check_held(_claim_stem(folder))


def is_locked_by_another(folder: Path) -> bool:
    return claims.is_held_by_another(_claim_stem(folder))


def backup_owner(folder: Path) -> Path:
    """Return the folder whose `.ckptfix/` holds ckptfix's files for this folder.

    That is the folder itself, unless it is called `checkpoints`. accelerate's automatic naming takes everything in
    `checkpoints/` for a checkpoint, so the parent is used then.
    """
    real = folder.resolve()
    return real.parent if real.name == "checkpoints" else folder


def _claim_stem(folder: Path) -> Path:
    """Return the path that every claim file for this folder begins with."""
    real = folder.resolve()
    owner = backup_owner(real)
    return home_of(owner) / ("lock" if owner == real else "checkpoints-lock")


@contextmanager
def _flocked(folder: Path, shared: bool) -> Iterator[None]:
    """Hold a `flock` on the folder where the system supports it, or raise `BusyError` if it is taken."""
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


def entries(folder: Path, pattern: str) -> list[Path]:
    """Return a folder's entries that match, if it is there. `Path.glob` would take a read error for an empty folder."""
    try:
        return [entry for entry in folder.iterdir() if entry.match(pattern)]
    except (FileNotFoundError, NotADirectoryError):
        return []
