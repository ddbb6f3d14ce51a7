"""A progress bar on the terminal for long work. The work itself redraws it, so it has no thread to outlive it."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from ckptfix.cli.screen import printable
from ckptfix.core import progress

if TYPE_CHECKING:
    from rich.progress import Progress

DELAY, _REDRAW = 0.3, 0.1  # Both are in seconds.


def shown() -> AbstractContextManager[None]:
    """Return a context in which long work shows a progress bar, unless stderr is a pipe or a log."""
    began = time.monotonic()
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return progress.shown_by((lambda title, size: _task(title, size, began + DELAY)) if is_terminal else None)


@contextmanager
def _task(title: str, size: int, due: float) -> Iterator[progress.Advance]:
    """Yield the function that advances one task's bar. The bar is not drawn before the time `due`."""
    lock, done, bar = threading.Lock(), 0, None
    due = max(due, time.monotonic() + DELAY / 3)

    def advance(count: int) -> None:
        nonlocal done, due, bar
        with lock:
            done += count
            if time.monotonic() >= due:
                if bar is None:
                    bar = _bar()
                    bar.add_task(printable(title), total=size, completed=done)
                    bar.start()
                bar.update(bar.task_ids[0], completed=min(done, size), refresh=True)
                due = time.monotonic() + _REDRAW

    try:
        yield advance
    finally:
        if bar:
            bar.stop()


def _bar() -> "Progress":
    from rich import progress as rich
    from rich.console import Console

    title = rich.TextColumn("{task.description}", markup=False)
    columns = (title, rich.BarColumn(), rich.DownloadColumn(), rich.TransferSpeedColumn(), rich.TimeRemainingColumn())
    return rich.Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
