"""Progress reports for long work. Nothing is shown unless the caller has set a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]  # It takes the number of bytes done since the last call. Any thread may call it.
Display = Callable[[str, int], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def ignore(_: int) -> None:
    """Ignore a progress report. This is the `Advance` to use when there is no display."""


def task(title: str, size: int) -> AbstractContextManager[Advance]:
    """Return a context manager for a task of `size` bytes, which gives the function that reports its progress."""
    display = _display.get()
    return display(title, size) if display else nullcontext(ignore)


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    """Show the progress of the tasks inside this block on `display`, or hide it if that is None."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
