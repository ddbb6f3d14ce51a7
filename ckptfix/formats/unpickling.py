"""A pickle reader that imports and calls nothing.

`pickle.Unpickler` would do with `find_class` overridden, but it allocates whatever a memo index or a length asks
for, and can't represent an object without making a class for it.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckptfix.formats.errors import DamagedFileError, UnknownFormatError
from ckptfix.formats.inert import ORDERED_DICT, Call, Global, StateDict

_CONSTANTS: dict[bytes, Any] = {b"N": None, b"\x88": True, b"\x89": False, b")": ()}
_NUMBERS = {op: struct.Struct(code) for op, code in {b"J": "<i", b"K": "B", b"M": "<H", b"G": ">d"}.items()}
# For each of these opcodes, the width of the number that follows it.
_PUT = {b"q": 1, b"r": 4}
_GET = {b"h": 1, b"j": 4}
_TEXT = {b"X": 4, b"\x8c": 1, b"\x8d": 8, b"U": 1, b"T": 4}
_BYTES = {b"B": 4, b"C": 1, b"\x8e": 8}
_LONG = {b"\x8a": 1, b"\x8b": 4}
_TUPLE_LENGTH = {b"\x85": 1, b"\x86": 2, b"\x87": 3}
_SET = Global("builtins", "set")


@dataclass(frozen=True)
class Unpickled:
    value: Any
    globals: frozenset[Global]
    protocol: int


def loads(data: bytes, persistent: Callable[[Any], Any], reduce: Callable[[Call], Any]) -> Unpickled:
    """`persistent` resolves references to data outside the pickle, and `reduce` may replace a call by a value."""
    machine = _Machine(data, persistent, reduce)
    try:
        return Unpickled(machine.run(), frozenset(machine.globals), machine.protocol)
    except (IndexError, KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DamagedFileError(f"has a malformed pickle, near its byte {machine.position:,}") from error


class _Machine:
    def __init__(self, data: bytes, persistent: Callable[[Any], Any], reduce: Callable[[Call], Any]) -> None:
        self.data, self.persistent, self.reduce = data, persistent, reduce
        self.position = self.protocol = 0
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.globals: set[Global] = set()

    def run(self) -> Any:
        stack = self.stack
        while (op := self._take(1)) != b".":
            if op in _PUT:
                self.memo[self._unsigned(_PUT[op])] = stack[-1]
            elif op in _GET:
                stack.append(self.memo[self._unsigned(_GET[op])])
            elif op in _NUMBERS:
                stack.append(_NUMBERS[op].unpack(self._take(_NUMBERS[op].size))[0])
            elif op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            elif op in _TEXT:
                stack.append(self._take(self._unsigned(_TEXT[op])).decode("utf-8", "surrogatepass"))
            elif op in _TUPLE_LENGTH:
                stack.append(tuple(reversed([stack.pop() for _ in range(_TUPLE_LENGTH[op])])))
            elif op in _LONG:
                stack.append(int.from_bytes(self._take(self._unsigned(_LONG[op])), "little", signed=True))
            elif op in _BYTES:  # Held as protocol 2 spells them, the one that `weights_only` reads.
                text = self._take(self._unsigned(_BYTES[op])).decode("latin1")
                stack.append(Call(Global("_codecs", "encode"), (text, "latin1")))
            else:
                self._build(op)
        return stack.pop()

    def _build(self, op: bytes) -> None:
        stack = self.stack
        match op:
            case b"(":
                self.marks.append(len(stack))
            case b"t":
                stack.append(tuple(self._since_mark()))
            case b"R" | b"\x81":
                args, function = stack.pop(), stack.pop()
                if type(args) is not tuple:
                    raise TypeError
                call = Call(function, args, is_new=op != b"R")
                stack.append(StateDict() if function == ORDERED_DICT and not args else self.reduce(call))
            case b"Q":
                stack.append(self.persistent(stack.pop()))
            case b"}":
                stack.append({})
            case b"]":
                stack.append([])
            case b"s" | b"u":
                flat = self._since_mark() if op == b"u" else [stack.pop(-2), stack.pop()]
                entries = stack[-1] if isinstance(stack[-1], dict) else stack[-1].entries
                entries.update(zip(map(_flat_key, flat[::2]), flat[1::2], strict=True))
            case b"a" | b"e":
                elements = self._since_mark() if op == b"e" else [stack.pop()]
                (stack[-1] if isinstance(stack[-1], list) else stack[-1].elements).extend(elements)
            case b"b":
                state = stack.pop()
                stack[-1].state = state
            case b"c":
                self._push_global(self._line(), self._line())
            case b"\x93":
                self._push_global(stack.pop(-2), stack.pop())
            case b"\x8f":
                stack.append(Call(_SET, ([],)))
            case b"\x90":
                members = self._since_mark()
                stack[-1].args[0].extend(members)
            case b"\x94":
                self.memo[len(self.memo)] = stack[-1]
            case b"\x95":  # A frame's length, which is only a hint for buffering.
                self._take(8)
            case b"\x80":
                self.protocol = self._unsigned(1)
            case _:
                raise UnknownFormatError(f"uses pickle opcode 0x{op.hex()}, which ckptfix doesn't read")

    def _take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self.data):
            raise DamagedFileError("has a pickle that is cut short")
        return self.data[start : self.position]

    def _unsigned(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _line(self) -> str:
        return self._take(self.data.index(b"\n", self.position) + 1 - self.position)[:-1].decode()

    def _since_mark(self) -> list[Any]:
        mark = self.marks.pop()
        values = self.stack[mark:]
        del self.stack[mark:]
        return values

    def _push_global(self, module: Any, name: Any) -> None:
        if "\n" in module + name:
            raise ValueError
        self.stack.append(Global(module, name))
        self.globals.add(self.stack[-1])


def _flat_key(key: Any) -> Any:
    """Hashing a tuple recurses in C, so a deeply nested key would end the process."""
    if type(key) is tuple and any(type(part) is tuple for part in key):
        raise UnknownFormatError("has nested tuples as dictionary keys, which ckptfix doesn't read")
    return key
