"""Frozen dataclasses that are quick to define and to make.

`dataclass(frozen=True)` compiles six methods for each class, which would be a third of a small inspection, and sets
each field through a call. Here only `__init__` is compiled, and it is mypy that refuses an assignment.
"""

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda decorator: decorator


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def immutable(cls: type[T]) -> type[T]:
    """Two are equal if their fields are."""
    values = attrgetter(*(own.name for own in fields(_record(cls))))

    def equals(self: T, other: object) -> Any:
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    return _with(cls, __eq__=equals, __hash__=lambda self: hash(values(self)))


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def immutable_by_identity(cls: type[T]) -> type[T]:
    """Each is equal only to itself."""
    return _record(cls)


def _record(cls: type[Any]) -> type[Any]:
    cls.__doc__ = cls.__doc__ or cls.__name__  # Or `dataclass` works out a signature to put there.
    return _with(dataclass(repr=False, eq=False)(cls), __repr__=_shown)


def _with(cls: type[T], **methods: object) -> type[T]:
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _shown(self: Any) -> str:
    return f"{type(self).__qualname__}({', '.join(f'{own.name}={getattr(self, own.name)!r}' for own in fields(self))})"
