"""A pickle reader that imports and calls nothing.

`pickle.Unpickler` would do with `find_class` overridden, but it allocates whatever a memo index or a length asks
for, and can't represent an object without making a class for it.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.formats import limits
from ckptfix.formats.inert import ORDERED_DICT, Call, Global, StateDict
from ckptfix.formats.rebuilding import Rebuilder

_CONSTANTS: dict[bytes, Any] = {b"N": None, b"\x88": True}
_INDEX, _INTEGER, _FLOAT = map(struct.Struct, ("<I", "<i", ">d"))
# The next four tables give, for each opcode, the width in bytes of the number that follows it.
_TEXT = {b"\x8c": 1, b"\x8d": 8}
_PYTHON_2_TEXT = {b"U": 1, b"T": 4}
_BYTES = {b"B": 4, b"C": 1, b"\x8e": 8}
_LONG = {b"\x8a": 1, b"\x8b": 4}
_TUPLE_LENGTH = {b"\x85": 1, b"\x87": 3}
_SET, _ENCODE = Global("builtins", "set"), Global("_codecs", "encode")
_FROZENSET, _BYTEARRAY = Global("builtins", "frozenset"), Global("builtins", "bytearray")
_MOST_CALLS = 5 * limits.TENSORS  # A parameter takes four.
_STEPS_BETWEEN_CHECKS = 1 << 12  # The reader takes this many steps between two checks of how much it holds.
_MOST_INTEGER_BYTES = 1024


class _CutShortError(DamagedFileError):
    def __init__(self) -> None:
        super().__init__("has a pickle that is cut short")


@dataclass(frozen=True)
class Unpickled:
    value: Any
    globals: frozenset[Global]
    protocol: int
    length: int
    has_safe_opcodes: bool  # torch's safe loader knows all of its opcodes.


def loads(data: bytes, rebuilder: Rebuilder) -> Unpickled:
    """Read the pickle at the start of `data`, with `rebuilder` making its storages and tensors."""
    machine = _Machine(data, rebuilder)
    try:
        value = machine.run()
    except (IndexError, KeyError, TypeError, ValueError, AttributeError, OverflowError, struct.error) as error:
        if machine.position > len(data):
            raise _CutShortError from error
        raise DamagedFileError(f"has a malformed pickle, near its byte {machine.position:,}") from error
    limits.check_structure(value)
    has_safe_opcodes = machine.protocol <= 3 and not machine.has_raw_bytes
    return Unpickled(value, frozenset(machine.globals), machine.protocol, machine.position, has_safe_opcodes)


def load_at(stream: IO[bytes], start: int, begin: Callable[[], Rebuilder]) -> tuple[Unpickled, Rebuilder]:
    """Read a pickle of unknown length at `start` in a file that may be huge, and return it with its rebuilder.

    Longer and longer reads are tried, and `begin` makes a new rebuilder for each attempt.
    """
    for length in (1 << 12, 1 << 18, 1 << 22, limits.HEADER):
        stream.seek(start)
        data, rebuilder = stream.read(length), begin()
        try:
            return loads(data, rebuilder), rebuilder
        except _CutShortError:
            if len(data) < length:
                raise
    raise limits.exceeded(limits.HEADER, "bytes of pickle")


class _Machine:
    """The stack machine that runs a pickle's opcodes."""

    def __init__(self, data: bytes, rebuilder: Rebuilder) -> None:
        self.data, self.rebuilder = data, rebuilder
        self.position = self.protocol = self.calls = self.containers = 0
        self.has_raw_bytes = False
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.globals: set[Global] = set()

    def run(self) -> Any:
        """Run the pickle, and return its value.

        The opcodes that make up most of a state dict are handled inline, which saves a call for each.
        """
        data, stack, marks, memo, unpack_uint32 = self.data, self.stack, self.marks, self.memo, _INDEX.unpack_from
        at = 0  # This runs ahead of `self.position`, which is updated only when another method needs it.
        try:
            for first in range(0, limits.PICKLE_STEPS, _STEPS_BETWEEN_CHECKS):
                limits.check(len(stack) + len(marks), limits.PICKLE_PENDING, "loose values in its pickle")
                limits.check(max(len(memo), self.containers), limits.PICKLE_OBJECTS, "objects in its pickle")
                for _ in range(min(_STEPS_BETWEEN_CHECKS, limits.PICKLE_STEPS - first)):
                    at += 1
                    op = data[at - 1]
                    if op == 0x72:  # LONG_BINPUT
                        at += 4
                        memo[unpack_uint32(data, at - 4)[0]] = stack[-1]
                    elif op == 0x68:  # BINGET
                        at += 1
                        stack.append(memo[data[at - 1]])
                    elif op == 0x4B:  # BININT1
                        at += 1
                        stack.append(data[at - 1])
                    elif op == 0x28:  # MARK
                        marks.append(len(stack))
                    elif op == 0x74:  # TUPLE
                        self.containers += 1
                        mark = marks.pop()
                        stack[mark:] = [tuple(stack[mark:])]
                    elif op == 0x52 and type(stack[-1]) is tuple:  # REDUCE
                        args = stack.pop()
                        stack[-1] = self._call(stack[-1], args)
                    elif op == 0x29:  # EMPTY_TUPLE
                        stack.append(())
                    elif op == 0x51:  # BINPERSID
                        stack[-1] = self.rebuilder.storage(stack[-1])
                    elif op == 0x89:  # NEWFALSE
                        stack.append(False)
                    elif op == 0x58:  # BINUNICODE
                        start = at = at + 4
                        at += unpack_uint32(data, start - 4)[0]
                        if at > len(data):
                            raise _CutShortError
                        stack.append(data[start:at].decode("utf-8", "surrogatepass"))
                    elif op == 0x86:  # TUPLE2
                        self.containers += 1
                        last = stack.pop()
                        stack[-1] = stack[-1], last
                    elif op == 0x4D:  # BININT2
                        at += 2
                        stack.append(data[at - 2] | data[at - 1] << 8)
                    elif op == 0x4A:  # BININT
                        at += 4
                        stack.append(_INTEGER.unpack_from(data, at - 4)[0])
                    elif op == 0x2E:  # STOP
                        return stack.pop()
                    else:
                        self.position = at
                        self._push(data[at - 1 : at])
                        at = self.position
        finally:
            self.position = max(self.position, at)
        raise limits.exceeded(limits.PICKLE_STEPS, "steps in its pickle")

    def _push(self, op: bytes) -> None:
        """Run an opcode that pushes a constant, a number, text, bytes or a short tuple. Pass any other to `_build`."""
        stack = self.stack
        if op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
        elif op in _PYTHON_2_TEXT:
            try:
                stack.append(self._take(self._unsigned(_PYTHON_2_TEXT[op])).decode())
            except UnicodeDecodeError as error:
                raise UnknownFormatError("holds Python 2's binary strings, which ckptfix doesn't read") from error
        elif op in _TEXT:
            stack.append(self._take(self._unsigned(_TEXT[op])).decode("utf-8", "surrogatepass"))
        elif op == b"G":
            stack.append(_FLOAT.unpack(self._take(_FLOAT.size))[0])
        elif length := _TUPLE_LENGTH.get(op):
            if len(stack) < length:
                raise IndexError
            self.containers += 1
            stack[-length:] = [tuple(stack[-length:])]
        elif op in _LONG:
            data = self._take(self._unsigned(_LONG[op]))
            limits.check(len(data), _MOST_INTEGER_BYTES, "bytes in an integer")
            stack.append(int.from_bytes(data, "little", signed=True))
        elif op in _BYTES:  # Bytes are held as protocol 2 spells them, because `weights_only` reads that protocol.
            stack.append(self._bytes(_BYTES[op]))
        elif op == b"\x96":
            stack.append(self._call(_BYTEARRAY, (self._bytes(8),)))
        else:
            self._build(op)

    def _bytes(self, width: int) -> Any:
        self.has_raw_bytes = True
        return self._call(_ENCODE, (self._take(self._unsigned(width)).decode("latin1"), "latin1"))

    def _build(self, op: bytes) -> None:
        """Run one of the remaining opcodes, most of which build objects, fill containers or use the memo."""
        stack = self.stack
        match op:
            case b"R" | b"\x81":
                args, function = stack.pop(), stack.pop()
                if type(args) is not tuple:
                    raise TypeError
                stack.append(self._call(function, args, is_new=op != b"R"))
            case b"q":
                self.memo[self._unsigned(1)] = stack[-1]
            case b"j":
                stack.append(self.memo[self._unsigned(4)])
            case b"}" | b"]":
                self.containers += 1
                stack.append({} if op == b"}" else [])
            case b"s" | b"u":
                flat = self._pop_since_mark() if op == b"u" else [stack.pop(-2), stack.pop()]
                entries = stack[-1] if isinstance(stack[-1], dict) else stack[-1].entries
                entries.update(zip(map(_checked_key, flat[::2]), flat[1::2], strict=True))
            case b"a" | b"e":
                elements = self._pop_since_mark() if op == b"e" else [stack.pop()]
                (stack[-1] if isinstance(stack[-1], list) else stack[-1].elements).extend(elements)
            case b"b":
                state = stack.pop()
                if not isinstance(stack[-1], Call | StateDict):  # Nothing else would be written back with it.
                    raise TypeError
                stack[-1].state = state
            case b"c":
                self._push_global(self._line(), self._line())
            case b"\x93":
                self._push_global(stack.pop(-2), stack.pop())
            case b"\x8f":
                stack.append(self._call(_SET, ([],)))
            case b"\x90":
                members = self._pop_since_mark()
                stack[-1].args[0].extend(members)
            case b"\x91":
                stack.append(self._call(_FROZENSET, (self._pop_since_mark(),)))
            case b"\x94":
                self.memo[len(self.memo)] = stack[-1]
            case b"\x95":  # A frame's length, which is only a hint for buffering.
                self._take(8)
            case b"\x80":
                self.protocol = self._unsigned(1)
            case _:
                raise UnknownFormatError(f"uses pickle opcode 0x{op.hex()}, which ckptfix doesn't read")

    def _call(self, function: Any, args: tuple[Any, ...], *, is_new: bool = False) -> Any:
        """Return what stands for the result of a call: a `StateDict`, a lazy tensor or an inert `Call`."""
        self._count_object()
        if not args and function == ORDERED_DICT:
            return StateDict()
        call = Call(function, args, is_new)
        return self.rebuilder.tensor(call) if len(args) < 9 else call

    def _count_object(self) -> None:
        self.calls += 1
        if self.calls > _MOST_CALLS:
            raise limits.exceeded(_MOST_CALLS, "objects in its pickle")

    def _take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self.data):
            raise _CutShortError
        return self.data[start : self.position]

    def _unsigned(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _line(self) -> str:
        end = self.data.find(b"\n", self.position)
        return self._take((len(self.data) if end < 0 else end) + 1 - self.position)[:-1].decode()

    def _pop_since_mark(self) -> list[Any]:
        mark = self.marks.pop()
        values = self.stack[mark:]
        del self.stack[mark:]
        return values

    def _push_global(self, module: Any, name: Any) -> None:
        if not (isinstance(module, str) and isinstance(name, str)) or len(module + name) > 999 or "\n" in module + name:
            raise ValueError
        self._count_object()
        self.stack.append(Global(module, name))
        self.globals.add(self.stack[-1])


def _checked_key(key: Any) -> Any:
    """Return a dict key, or raise UnknownFormatError if it is a long or nested tuple.

    Hashing a tuple recurses in C, so a deeply nested key would crash the process.
    """
    if type(key) is tuple and (len(key) > limits.DIMENSIONS or any(type(part) is tuple for part in key)):
        raise UnknownFormatError("has long or nested tuples as dictionary keys, which ckptfix doesn't read")
    return key
