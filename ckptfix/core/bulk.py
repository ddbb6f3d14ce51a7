"""Tools for processing gigabytes: a fast CRC, and a few threads that end when the call returns."""

import os
import threading
import zlib
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from importlib import import_module
from typing import Any

from ckptfix.core import progress

BLOCK = 4096  # Files can share bytes on disk only if those bytes have the same offset within a filesystem block.
Job = Generator[int, None, None]  # A job yields the size in bytes of each finished piece, and can be stopped there.

_MOST_THREADS = 4  # More threads would only wait for the disk, or for the GIL.

crc32: Callable[[Any, int], int]
try:
    crc32 = import_module("isal.isal_zlib").crc32
except ImportError:  # zlib gives the same checksums, but is several times slower.
    crc32 = zlib.crc32


def run(title: str, size: int, jobs: Sequence[Job]) -> None:
    """Run the jobs on a few threads, and report their progress as one task of `size` bytes."""
    with progress.task(title, size) as advance:
        run_on_threads([partial(_run_job, job) for job in jobs], advance, len(jobs))


def _run_job(job: Job, advance: progress.Advance) -> None:
    with closing(job):
        for count in job:
            advance(count)


def run_on_threads(works: Sequence[Callable[[progress.Advance], None]], advance: progress.Advance, most: int) -> None:
    """Run the functions on at most `most` threads.

    After an error in any of them, or Ctrl-C, the others stop when they next report progress.
    """
    if most <= 1:
        for work in works:
            work(advance)
        return
    stop = threading.Event()

    def advance_or_stop(count: int) -> None:
        if stop.is_set():
            raise CancelledError
        advance(count)

    pool = ThreadPoolExecutor(min(most, cores()))
    try:
        for future in as_completed([pool.submit(work, advance_or_stop) for work in works]):
            future.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def cores() -> int:
    """Return how many threads to use: one for each core, up to a small limit."""
    return min(os.cpu_count() or 1, _MOST_THREADS)
