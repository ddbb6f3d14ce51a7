"""A lock made of files, for where `flock` is absent or holds on one machine only.

Each process makes a file of its own, then looks for those of others, so of two that overlap at least one sees the
other. That takes no atomic operation, and clearing a dead process's claim can't remove a live one. The files are
empty, so a full disk can be claimed too.
"""

import hashlib
import os
import platform
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptfix.core.errors import BusyError

LEASE = 60.0  # Seconds for which the claim of a process that can't be seen outlasts its last sign of life.
_RENEWAL = 5.0
_TRIES = 4
_held: dict[Path, Path] = {}  # This process's claims, by their stem.
_given_up: set[Path] = set()  # Its earlier ones, where a failing disk kept them from being removed.


@contextmanager
def claimed(folder: Path, stem: Path) -> Iterator[None]:
    """`stem` is the path that all claims to `folder` begin with."""
    mine = stem.with_name(f"{stem.name}.{_machine()}.{os.getpid()}.{os.urandom(4).hex()}")
    ended = threading.Event()
    renewer = threading.Thread(target=_renew, args=[mine, ended], daemon=True)
    with _leaving_no_trace(stem.parent):
        try:
            if _claim(folder, stem, mine):
                _held[stem] = mine
                with suppress(RuntimeError):  # The process may start no more threads.
                    renewer.start()
            yield
        finally:
            ended.set()
            if _held.get(stem) == mine:
                del _held[stem]
            if renewer.is_alive():
                renewer.join()
            _given_up.add(mine)
            with suppress(OSError):
                mine.unlink(missing_ok=True)
                _given_up.remove(mine)


def check_free(folder: Path, stem: Path) -> None:
    """For a reader, which writes no claim."""
    if live := _live(stem, time.time()):
        raise _busy(folder, live[0])


def check_held(stem: Path) -> None:
    """A process that stood still for longer than the lease may have lost its claim, and must move nothing more."""
    if (mine := _held.get(stem)) and not mine.exists():
        raise BusyError(f"another ckptfix has taken {stem.parent} over while this one stood still; try again")


def is_held_by_another(stem: Path) -> bool:
    return any(claim != _held.get(stem) for claim in _live(stem, time.time()))


def _claim(folder: Path, stem: Path, mine: Path) -> bool:
    """False where no file can be made, and so nothing can be changed either."""
    failures = 0
    while True:
        try:
            mine.parent.mkdir(exist_ok=True)
            mine.open("xb").close()
            now = mine.stat().st_mtime  # The file server's clock, which is the one that dates the other claims.
        except OSError as error:
            failures += 1
            if isinstance(error, FileNotFoundError | FileExistsError) and failures < 10 * _TRIES:
                continue  # Another has just removed the empty folder.
            check_free(folder, stem)
            return False
        others = {claim: _is_alive(claim, now) for claim in _claims(stem) if claim != mine}
        live = [claim for claim, is_alive in others.items() if is_alive]
        if not live:
            for claim in others:
                claim.unlink(missing_ok=True)
            return True
        mine.unlink(missing_ok=True)
        if (failures := failures + 1) >= _TRIES:
            raise _busy(folder, live[0])
        time.sleep(os.urandom(1)[0] / 5000)  # Two that came at the same instant have both stepped back.


def _claims(stem: Path) -> list[Path]:
    pattern = rf"{re.escape(stem.name)}\.[0-9a-f]+\.[1-9][0-9]{{0,8}}\.[0-9a-f]+"
    try:
        return [path for path in stem.parent.iterdir() if re.fullmatch(pattern, path.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _live(stem: Path, now: float) -> list[Path]:
    return [claim for claim in _claims(stem) if _is_alive(claim, now)]


def _is_alive(claim: Path, now: float) -> bool:
    _, machine, process, _ = claim.name.rsplit(".", 3)
    if claim in _given_up or (machine == _machine() and not _is_running(int(process))):
        return False
    try:
        with suppress(PermissionError):
            claim.open("rb").close()  # NFS may answer from its cache until a file is opened.
        return now - claim.stat().st_mtime < LEASE
    except FileNotFoundError:
        return False


def _is_running(process: int) -> bool:
    if sys.platform == "win32":  # There `os.kill` would end it.
        import psutil

        return bool(psutil.pid_exists(process))
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    with suppress(OSError):  # It may be dead and not yet waited for.
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    return True


def _machine() -> str:
    """The same wherever process ids mean the same, which they don't across boots or containers."""
    facts = [platform.node()]
    with suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _renew(mine: Path, ended: threading.Event) -> None:
    while not ended.wait(_RENEWAL):
        with suppress(OSError):
            os.utime(mine)


def _busy(folder: Path, claim: Path) -> BusyError:
    message = f"{folder} is in use by another ckptfix; try again when it ends"
    if _machine() not in claim.name:
        message += f". It is on another machine; if it was killed, its hold ends within {LEASE:.0f} seconds"
    return BusyError(message)


@contextmanager
def _leaving_no_trace(home: Path) -> Iterator[None]:
    """Some trainers rotate checkpoints by the folder's time, so a claim that came to nothing puts that back."""

    def entries() -> dict[str, int]:
        return {entry.name: entry.inode() for entry in os.scandir(home.parent)}

    stat, before = home.parent.stat(), entries()
    try:
        yield
    finally:
        with suppress(OSError):
            home.rmdir()
            if entries() == before:
                os.utime(home.parent, ns=(stat.st_atime_ns, stat.st_mtime_ns))
