"""What going through gigabytes takes: a fast CRC, and a few threads that end with the call."""

import os
import threading
import zlib
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from importlib import import_module
from typing import Any

from ckptfix import progress

BLOCK = 4096  # Files can share bytes on disk only where those lie alike within the filesystem's blocks.
Job = Generator[int, None, None]  # It yields the number of bytes after each piece, and can be stopped there.

_MOST_THREADS = 4  # More would only wait for the disk, or for Python's lock.

crc32: Callable[[Any, int], int]
try:
    crc32 = import_module("isal.isal_zlib").crc32
except ImportError:  # The same numbers, several times slower.
    crc32 = zlib.crc32


def run(title: str, size: int, jobs: Sequence[Job]) -> None:
    """After an error in any job, or Ctrl-C, the others stop at their next piece."""
    pending = deque(jobs)
    errors: list[BaseException] = []

    def work(advance: progress.Advance) -> None:
        try:
            while not errors:
                try:
                    job = pending.popleft()
                except IndexError:
                    return
                with closing(job):
                    for count in job:
                        advance(count)
                        if errors:
                            return
        except BaseException as error:
            errors.append(error)

    with progress.task(title, size) as advance:
        threads = [threading.Thread(target=work, args=[advance]) for _ in range(min(len(jobs), _cores()) - 1)]
        try:
            with suppress(RuntimeError):  # The process may start no more threads.
                for thread in threads:
                    thread.start()
            work(advance)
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


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)
