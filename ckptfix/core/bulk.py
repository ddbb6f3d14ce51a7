"""What going through gigabytes takes: a fast CRC, and a few threads that end with the call."""

import os
import threading
import zlib
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from importlib import import_module
from typing import Any

from ckptfix.core import progress

BLOCK = 4096  # Files can share bytes on disk only where those lie alike within the filesystem's blocks.
Job = Generator[int, None, None]  # It yields the number of bytes after each piece, and can be stopped there.

_MOST_THREADS = 4  # More would only wait for the disk, or for Python's lock.

crc32: Callable[[Any, int], int]
try:
    crc32 = import_module("isal.isal_zlib").crc32
except ImportError:  # The same numbers, several times slower.
    crc32 = zlib.crc32


class _StoppedError(Exception):
    """Other work has failed."""


def run(title: str, size: int, jobs: Sequence[Job]) -> None:
    with progress.task(title, size) as advance:
        share([partial(drain, job) for job in jobs], advance, len(jobs))


def drain(job: Job, advance: progress.Advance) -> None:
    with closing(job):
        for count in job:
            advance(count)


def share(works: Sequence[Callable[[progress.Advance], None]], advance: progress.Advance, most: int) -> None:
    """Among at most so many threads. After an error in any, or Ctrl-C, the others stop when they next advance."""
    pending = deque(works)
    errors: list[BaseException] = []

    def advance_or_stop(count: int) -> None:
        if errors:
            raise _StoppedError
        advance(count)

    def work() -> None:
        try:
            while not errors:
                try:
                    own = pending.popleft()
                except IndexError:
                    return
                own(advance_or_stop)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=work) for _ in range(min(most, cores()) - 1)]
    try:
        with suppress(RuntimeError):  # The process may start no more threads.
            for thread in threads:
                thread.start()
        work()
        _join(threads)
    except BaseException as error:
        errors.insert(0, error)
        _join(threads)
    if errors:
        raise errors[0]


def _join(threads: Sequence[threading.Thread]) -> None:
    for thread in threads:
        if thread.is_alive():
            thread.join()


def cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)
