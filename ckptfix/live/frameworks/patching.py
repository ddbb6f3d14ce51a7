"""Put a function around a method of another library's class or object."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

# It is given the object, the real method bound to that object, and then the arguments of the call.
Around = Callable[..., Any]


def wrap(kind: type, name: str, around: Around) -> None:
    """Replace a class's method permanently with one that calls it through `around`."""
    real = getattr(kind, name)

    @wraps(real)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(self, partial(real, self), *args, **kwargs)

    setattr(kind, name, method)


@contextmanager
def wrapped(instance: Any, name: str, around: Around) -> Iterator[None]:
    """Replace one object's method within the block. This goes around a subclass's own method too."""
    attributes = vars(instance)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = partial(around, instance, getattr(instance, name))
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)


def skip(*_: Any, **__: Any) -> None:
    """Do nothing. As an `Around`, this leaves the call out."""
