"""Find the random number generators that a run draws from, and read and set their states as bytes."""

import json
import math
import random
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptfix.core.position import States

_PYTHON_STATE = struct.Struct("<625Id")  # These are the Mersenne Twister's words, and a spare normal number.
_WIDEST, _DEEPEST, _MOST_OBJECTS = 32, 5, 500  # A dataset's samples are not searched.
_DEEPEST_OWN, _MOST_OWN = 3, 2000  # These bound the search of a script's variables, and each of its levels.
_LIBRARIES = sys.stdlib_module_names | {"torch", "accelerate", "diffusers", "transformers", "peft", "numpy", "tqdm"}


class Handle(NamedTuple):
    """The means to read and to set one piece of state."""

    read: Callable[[], Any]  # It returns a copy.
    set: Callable[[bytes], object]
    encode: Callable[[Any], bytes] = bytes

    def get(self) -> bytes:
        return self.encode(self.read())


Handles = Mapping[str, Handle]


def snapshot(handles: Handles) -> dict[str, bytes]:
    return {name: handle.get() for name, handle in handles.items()}


def deferred_snapshot(handles: Handles) -> Callable[[], States]:
    """Read the states now, and return a function that encodes them. Few of those read at each step are ever used."""
    states = [(name, handle.encode, handle.read()) for name, handle in handles.items()]
    return lambda: {name: encode(state) for name, encode, state in states}


def restore(handles: Handles, states: States) -> None:
    """Set each piece of state that has a handle here, unless it has that value already."""
    for name, state in states.items():
        if name in handles and handles[name].get() != state:
            handles[name].set(state)


def of_process(device: torch.device) -> dict[str, Handle]:
    """Return the global generators of Python, numpy, torch and the device. Reading them doesn't sync the device."""
    handles = {
        "python": _of_python(random),
        "numpy": _of_numpy(partial(np.random.get_state, legacy=False), np.random.set_state),
        "torch": _of_torch(torch.get_rng_state, torch.set_rng_state),
    }
    if hasattr(backend := getattr(torch, device.type, None), "get_rng_state"):
        set_state = partial(backend.set_rng_state, device=device)  # type: ignore[union-attr]
        handles[device.type] = _of_torch(partial(backend.get_rng_state, device), set_state)  # type: ignore[union-attr]
    return handles


def handle_of(value: Any) -> Handle | None:
    """Return a handle for a generator of Python's, numpy's or torch's, and None for any other value."""
    kind = type(value)  # `isinstance` would wake a lazy object.
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _of_python(value)
    if issubclass(kind, np.random.RandomState):
        return _of_numpy(partial(value.get_state, legacy=False), value.set_state)
    if issubclass(kind, np.random.Generator):
        return _of_numpy(lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state"))
    if kind is torch.quasirandom.SobolEngine:
        return Handle(lambda: str(value.num_generated).encode(), lambda state: value.reset().fast_forward(int(state)))
    return _of_torch(value.get_state, value.set_state) if issubclass(kind, torch.Generator) else None


def among(values: Mapping[str, Any]) -> dict[str, Handle]:
    """Return the generators among these values, by their names."""
    return {name: handle for name, value in values.items() if (handle := handle_of(value))}


def of_script(variables: Mapping[str, Any]) -> dict[str, Handle]:
    """Return the generators among a script's variables, and in its own objects, closures and containers."""
    return _held_by({f"script.{name}": value for name, value in variables.items()})


def of_own_modules() -> dict[str, Handle]:
    """Return the generators that the user's other modules hold in their variables."""
    modules = {name: module for name, module in list(sys.modules.items()) if name != "__main__" and is_own(name)}
    variables = ((name, item) for name, module in modules.items() for item in list(vars(module).items()))
    return _held_by({f"module.{module}.{name}": value for module, (name, value) in variables})


def _held_by(variables: dict[str, Any]) -> dict[str, Handle]:
    """Return the generators in these variables by every path to them, since a resume may have only one of those."""
    level = {name: value for name, value in variables.items() if not name.endswith("__")}
    found = among(level)
    for depth in range(_DEEPEST_OWN):
        parts = ((f"{path}.{key}", part) for path, value in level.items() for key, part in _own_parts(value, depth))
        level = dict(islice(parts, _MOST_OWN if depth else None))
        found |= among(level)
    return found


def _own_parts(value: Any, depth: int) -> list[tuple[object, Any]]:
    """Return what a value holds. A library's object may keep a generator for unique names, so it is not gone into."""
    kind, module = type(value), str(type(value).__module__)
    if kind is FunctionType and is_own(str(value.__module__)):
        return [*enumerate(value.__defaults__ or ()), *closure_of(value)]
    if module.startswith("scipy.stats."):  # A distribution draws from numpy's global generator unless it has its own.
        return [(name, part) for name, part in _children(value) if part is not np.random.mtrand._rand]
    is_near = not depth and module.partition(".")[0] not in _LIBRARIES
    return _children(value) if is_near or kind in (list, tuple, dict, partial) or is_own(module) else []


def closure_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the variables that a function has from the functions around it."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents


@cache
def is_own(module: str) -> bool:
    """Return whether a module is the user's code, and not an installed package."""
    found = sys.modules.get(module)
    file = vars(found).get("__file__") if type(found) is ModuleType else None
    is_library = module.partition(".")[0] in (*_LIBRARIES, "ckptfix") or "-packages" in str(file)
    return module == "__main__" or bool(file and not is_library)


def inside(name: str, root: Any) -> dict[str, Handle]:
    """Return the generators that a dataset or a collate function holds, as in its transforms, by their paths."""
    return among(dict(parts(name, root)))


def own_parts_of(loader: Any) -> list[Any]:
    """Return the objects of the user's own classes among a loader's dataset, its collate function and their parts."""
    return [part for part in parts_of(loader) if is_own(str(type(part).__module__))]


def parts_of(loader: Any) -> list[Any]:
    """Return a loader's dataset, its collate function and the objects that those hold, such as transforms."""
    return [part for _, part in parts("", (loader.dataset, loader.collate_fn))]


def parts(name: str, root: Any) -> Iterator[tuple[str, Any]]:
    """Yield an object and the nearest of the objects that it holds, by their paths."""
    return islice(_parts(name, root), _MOST_OBJECTS)


def _parts(name: str, root: Any) -> Iterator[tuple[str, Any]]:
    """Yield an object and the objects that it holds, the nearest first. A path has no dict keys, which may be files."""
    level, seen = [(name, root)], {id(root)}
    for _ in range(_DEEPEST):
        yield from level
        deeper = []
        for path, value in level:
            for key, part in _children(value):
                if id(part) not in seen and not issubclass(type(part), str | int | float | torch.Tensor):
                    seen.add(id(part))
                    deeper.append((f"{path}.{key}", part))
        level = deeper


def _children(value: Any) -> list[tuple[object, Any]]:
    if type(value) is partial:
        return [*enumerate(value.args), *value.keywords.items()]
    if type(value) in (list, tuple, dict):
        items = value.values() if type(value) is dict else value
        return list(enumerate(items)) if len(value) <= _WIDEST else []
    return list(attributes(value).items())


def attributes(value: Any) -> dict[str, Any]:
    """Return an instance's attributes without running any of its code. Modules, classes and functions have none."""
    if issubclass(type(value), ModuleType | type | FunctionType) or not type(value).__dictoffset__:
        return {}
    found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return found


def _of_python(generator: Any) -> Handle:
    def encode(state: Any) -> bytes:
        _, words, spare = state
        return _PYTHON_STATE.pack(*words, math.nan if spare is None else spare)

    def set_state(state: bytes) -> None:
        *words, spare = _PYTHON_STATE.unpack(state)
        generator.setstate((random.Random.VERSION, tuple(words), None if math.isnan(spare) else spare))

    return Handle(generator.getstate, set_state, encode)


def _of_numpy(get: Callable[[], Any], set_state: Callable[[Any], object]) -> Handle:
    def with_arrays(entry: dict[str, Any]) -> Any:
        return np.frombuffer(bytes.fromhex(entry["hex"]), entry["dtype"]) if "hex" in entry else entry

    encoder = json.JSONEncoder(default=lambda array: {"dtype": array.dtype.str, "hex": array.tobytes().hex()})
    return Handle(
        get,
        lambda state: set_state(json.loads(state, object_hook=with_arrays)),
        lambda state: encoder.encode(state).encode(),
    )


def _of_torch(get: Callable[[], torch.Tensor], set_state: Callable[[torch.Tensor], object]) -> Handle:
    return Handle(
        get,
        lambda state: set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        lambda state: state.numpy().tobytes(),
    )
