"""Plain values in place of the numpy numbers and containers that torch's safe loader refuses."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from ckptfix.formats.inert import Call, Global, StateDict

_COUNTER, _ENCODE, _SET = Global("collections", "Counter"), Global("_codecs", "encode"), Global("builtins", "set")
_LONGEST_RANGE = 1 << 20


def converted(value: Any, *, keeps_arrays: bool = True, makes_lists: bool = False) -> Any:
    """Return a copy with the same tensors and the same numbers. What has no plain form stays as it is.

    With `keeps_arrays`, numpy arrays get the spelling that accelerate's loader takes. With `makes_lists`, deques and
    the arrays that are not kept become lists, which hold the same numbers but don't behave the same.
    """
    return _Converter(keeps_arrays, makes_lists).convert(value)


def is_refused_dtype(part: Any) -> bool:
    """Return whether the pickle sets the state of a numpy dtype, which accelerate allows only for uint32."""
    match part:
        case Call(function=Global(module="numpy", name="dtype"), args=(code, *_)):
            return code != "u4" and part.state is not None
    return False


class _Converter:
    def __init__(self, keeps_arrays: bool, makes_lists: bool) -> None:
        self.keeps_arrays, self.makes_lists = keeps_arrays, makes_lists
        self.copies: dict[int, Any] = {}  # Copies are kept by id, so that shared objects stay shared and cycles end.

    def convert(self, value: Any) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, Call):
            return self._call(value)
        if isinstance(value, tuple):
            return self._remember(value, tuple(map(self.convert, value)))
        if isinstance(value, list):
            return self._list(value, value)
        if isinstance(value, dict):
            copy = self._fill(self._remember(value, type(value)()), value)
            if isinstance(value, StateDict):
                copy.state = self.convert(value.state)
            return copy
        return value

    def _call(self, call: Call) -> Any:
        name = _short_name(call.function)
        match name, call.args:
            case "numpy.multiarray.scalar", (dtype, data) if numbers := _decode_numbers(dtype, data, ()):
                return numbers[0]
            case "collections.defaultdict", (factory,) if _short_name(factory) in ("int", "long"):
                counts: dict[Any, Any] = {}  # A Counter also gives 0 for a key that it lacks.
                counter = self._remember(call, Call(_COUNTER, (counts,)))
                self._fill(counts, call.entries)
                return counter
            case "collections.defaultdict", _:
                return self._fill(self._remember(call, {}), call.entries)
            case "frozenset", (list() as members,):
                return self._remember(call, Call(_SET, (self.convert(members),)))
            case "bytes", ():
                return Call(_ENCODE, ("", "latin1"))
            case "range" | "xrange", (int(start), int(stop), int(step)) if step and abs(stop - start) < _LONGEST_RANGE:
                return self._remember(call, tuple(range(start, stop, step)))
            case "collections.deque", () | ((), _) if self.makes_lists:
                return self._list(call, call.elements)
            case "numpy.dtype", _ if self.keeps_arrays and is_refused_dtype(call) and _numpy_code(call):
                return self._remember(call, replace(call, state=None))  # The state only repeats the defaults.
        if name == "numpy.multiarray._reconstruct" and self.makes_lists and not self.keeps_arrays:
            match call.state:
                case (_, tuple(shape), dtype, False, data) if numbers := _decode_numbers(dtype, data, shape):
                    return self._remember(call, numbers[0])
        copy = self._remember(call, Call(call.function, (), call.is_new))
        copy.args, copy.state = self.convert(call.args), self.convert(call.state)
        copy.elements, copy.entries = self.convert(call.elements), self.convert(call.entries)
        return copy

    def _remember(self, original: Any, copy: Any) -> Any:
        self.copies[id(original)] = copy
        return copy

    def _list(self, original: Any, elements: list[Any]) -> Any:
        copy = self._remember(original, [])
        copy.extend(map(self.convert, elements))
        return copy

    def _fill(self, copy: Any, entries: dict[Any, Any]) -> Any:
        for key, item in entries.items():
            plain_key = self.convert(key)
            copy[plain_key if isinstance(plain_key, int | float) else key] = self.convert(item)
        return copy


def _short_name(function: Any) -> str:
    """Return a name without the parts that differ between pickle protocols and between releases of numpy."""
    name = str(function) if isinstance(function, Global) else ""
    return re.sub(r"^(builtins|__builtin__)\.|(?<=^numpy\.)_?core\.", "", name)


def _numpy_code(dtype: Any) -> str | None:
    """Return the code of a little-endian dtype whose every value a Python bool, int or float holds exactly."""
    match dtype:
        case Call(function=Global(module="numpy", name="dtype"), args=(str(code), *_), state=(_, "<" | "|", *_)):
            return f"<{code}" if re.fullmatch(r"b1|[iu][1248]|f[248]", code) else None
    return None


def _decode_numbers(dtype: Any, data: Any, shape: tuple[Any, ...]) -> tuple[Any] | None:
    """Return a number or nested lists of them, wrapped in a tuple so that a zero is not taken for a failure."""
    code = _numpy_code(dtype)
    if code is None or len(shape) > 8 or not all(type(size) is int and size > 0 for size in shape):
        return None
    match data:
        case Call(function=function, args=(str(text), "latin1")) if function == _ENCODE:
            raw = text.encode("latin1", "ignore")
            if len(raw) == math.prod(shape) * np.dtype(code).itemsize:
                return (np.frombuffer(raw, code).reshape(shape).tolist(),)
    return None
