"""A lock made of files, for filesystems where `flock` is absent or holds on one machine only.

Each process creates a claim file and then looks for those of other processes, so if two overlap, at least one sees the
other. That needs no atomic operation, and clearing a dead process's claim can't remove a live one. The files are empty,
so a folder on a full disk can be claimed too.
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

LEASE = 60.0  # The claim of a process that can't be seen from here expires this many seconds after its last renewal.
_RENEWAL = 5.0
_TRIES = 4
_held: dict[Path, Path] = {}  # These are the claims that this process holds, by their stem.
_given_up: set[Path] = set()  # This process released these claims, but a failing disk kept it from removing them.


@contextmanager
def claimed(folder: Path, stem: Path) -> Iterator[None]:
    """Hold a claim on `folder` for the length of the block, or raise `BusyError` if another process has one.

    `stem` is the path that all claims to `folder` begin with.
    """
    our_claim = stem.with_name(f"{stem.name}.{_machine_id()}.{os.getpid()}.{os.urandom(4).hex()}")
    ended = threading.Event()
    renewer = threading.Thread(target=_renew, args=[our_claim, ended], daemon=True)
    with _leaving_no_trace(stem.parent):
        try:
            if _claim(folder, stem, our_claim):
                _held[stem] = our_claim
                with suppress(RuntimeError):  # The process may be unable to start more threads.
                    renewer.start()
            yield
        finally:
            ended.set()
            if _held.get(stem) == our_claim:
                del _held[stem]
            if renewer.is_alive():
                renewer.join()
            _given_up.add(our_claim)
            with suppress(OSError):
                our_claim.unlink(missing_ok=True)
                _given_up.remove(our_claim)


def check_free(folder: Path, stem: Path) -> None:
    """Raise `BusyError` if the folder has a live claim. This writes no claim, so it suits a reader."""
    if live := _live_claims(stem, time.time()):
        raise _busy_error(folder, live[0])


def check_held(stem: Path) -> None:
    """Raise `BusyError` if this process has lost its claim, and so must move no more files.

    That can happen to a process that was paused for longer than the lease.
    """
    if (our_claim := _held.get(stem)) and not our_claim.exists():
        raise BusyError(f"another ckptfix has taken {stem.parent} over while this one stood still; try again")


def is_held_by_another(stem: Path) -> bool:
    return any(claim != _held.get(stem) for claim in _live_claims(stem, time.time()))


def _claim(folder: Path, stem: Path, our_claim: Path) -> bool:
    """Create the claim and return True, or raise `BusyError` if another process holds one.

    Return False if no file can be created, in which case nothing in the folder can be changed either.
    """
    failures = 0
    while True:
        try:
            our_claim.parent.mkdir(exist_ok=True)
            our_claim.open("xb").close()
            now = our_claim.stat().st_mtime  # Use the file server's clock, which also dates the other claims.
        except OSError as error:
            failures += 1
            if isinstance(error, FileNotFoundError | FileExistsError) and failures < 10 * _TRIES:
                continue  # Another process has just removed the empty folder.
            check_free(folder, stem)
            return False
        others = {claim: _is_alive(claim, now) for claim in _claims(stem) if claim != our_claim}
        live = [claim for claim, is_alive in others.items() if is_alive]
        if not live:
            for claim in others:
                claim.unlink(missing_ok=True)
            return True
        our_claim.unlink(missing_ok=True)
        if (failures := failures + 1) >= _TRIES:
            raise _busy_error(folder, live[0])
        time.sleep(os.urandom(1)[0] / 5000)  # Two processes may have withdrawn at once, so each waits a random time.


def _claims(stem: Path) -> list[Path]:
    pattern = rf"{re.escape(stem.name)}\.[0-9a-f]+\.[1-9][0-9]{{0,8}}\.[0-9a-f]+"
    try:
        return [path for path in stem.parent.iterdir() if re.fullmatch(pattern, path.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _live_claims(stem: Path, now: float) -> list[Path]:
    return [claim for claim in _claims(stem) if _is_alive(claim, now)]


def _is_alive(claim: Path, now: float) -> bool:
    """Return whether a claim still holds: it is not released or expired, and its process is not known to be dead."""
    _, machine, pid, _ = claim.name.rsplit(".", 3)
    if claim in _given_up or (machine == _machine_id() and not _is_running(int(pid))):
        return False
    try:
        with suppress(PermissionError):
            claim.open("rb").close()  # NFS may answer from its cache until a file is opened.
        return now - claim.stat().st_mtime < LEASE
    except FileNotFoundError:
        return False


def _is_running(pid: int) -> bool:
    if sys.platform == "win32":  # On Windows, `os.kill` would end the process.
        import psutil

        return bool(psutil.pid_exists(pid))
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    with suppress(OSError):  # It may be a zombie, which is dead but not yet waited for.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    return True


def _machine_id() -> str:
    """Return an id that processes share if they see the same process ids. It differs across boots and containers."""
    facts = [platform.node()]
    with suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _renew(our_claim: Path, ended: threading.Event) -> None:
    while not ended.wait(_RENEWAL):
        with suppress(OSError):
            os.utime(our_claim)


def _busy_error(folder: Path, claim: Path) -> BusyError:
    message = f"{folder} is in use by another ckptfix; try again when it ends"
    if _machine_id() not in claim.name:
        message += f". It is on another machine; if it was killed, its hold ends within {LEASE:.0f} seconds"
    return BusyError(message)


@contextmanager
def _leaving_no_trace(home: Path) -> Iterator[None]:
    """On exit, remove `home` if it is empty, and restore its parent's times if the parent's entries are unchanged.

    Some trainers rotate checkpoints by the folder's modification time, so a claim alone must not change it.
    """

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
