"""Frozen dataclasses that are quick to define and to make.

`dataclass(frozen=True)` compiles six methods for each class, which would be a third of a small inspection, and sets
each field through a call. Here only `__init__` is compiled, on first use, and it is mypy that refuses an assignment.
"""

from dataclasses import MISSING, dataclass, field, fields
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

    def first_init(self: object, /, *args: object, **named: object) -> None:
        cls.__init__ = _init(cls)
        cls.__init__(self, *args, **named)

    return _with(dataclass(init=False, repr=False, eq=False)(cls), __init__=first_init, __repr__=_shown)


def _init(cls: type[Any]) -> Any:
    scope: dict[str, Any] = {"MISSING": MISSING}
    parameters, lines = [], []
    for own in fields(cls):
        name, has_factory = own.name, own.default_factory is not MISSING
        scope[f"_{name}"] = own.default_factory if has_factory else own.default
        default = "=MISSING" if has_factory else "" if own.default is MISSING else f"=_{name}"
        parameters.append(name + default)
        lines.append(f"self.{name} = {f'_{name}() if {name} is MISSING else ' * has_factory}{name}")
    exec(f"def __init__(self, {', '.join(parameters)}): {'; '.join(lines)}", scope)
    return scope["__init__"]


def _with(cls: type[T], **methods: object) -> type[T]:
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _shown(self: Any) -> str:
    return f"{type(self).__qualname__}({', '.join(f'{own.name}={getattr(self, own.name)!r}' for own in fields(self))})"
