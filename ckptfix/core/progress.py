"""Long work says how far it has come. Nothing is shown unless the caller has set a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]  # Takes the bytes done since the last call. Any thread may call it.
Display = Callable[[str, int], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def unseen(_: int) -> None:
    """The `Advance` of work that nobody watches."""


def task(title: str, size: int) -> AbstractContextManager[Advance]:
    display = _display.get()
    return display(title, size) if display else nullcontext(unseen)


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
