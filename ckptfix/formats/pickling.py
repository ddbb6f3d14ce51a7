"""A pickle writer for plain and inert values, in the subset of protocol 2 that torch's `weights_only` reads."""

import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckptfix.core.file_errors import UnknownFormatError
from ckptfix.formats.inert import ORDERED_DICT, Call, Global, StateDict


@dataclass(frozen=True)
class Persistent:
    """A reference to data outside the pickle."""

    reference: Any


def dumps(value: Any, substitute: Callable[[Any], Call | Persistent]) -> bytes:
    """Return the pickle of a value. `substitute` is asked how to write each object that is neither plain nor inert."""
    writer = _Writer(substitute)
    try:
        writer.write(value)
    except RecursionError as error:
        raise UnknownFormatError("is nested too deeply to be written") from error
    return b"\x80\x02" + bytes(writer.out) + b"."


class _Writer:
    def __init__(self, substitute: Callable[[Any], Call | Persistent]) -> None:
        self.substitute = substitute
        self.out = bytearray()
        # Each entry has the bytes that fetch an object from the memo, and the object itself so that its id is not
        # reused.
        self.memo: dict[Any, tuple[bytes, Any]] = {}

    def write(self, value: Any) -> None:
        if isinstance(value, int):
            self._integer(value)
        elif value is None:
            self.out += b"N"
        elif isinstance(value, float):
            self.out += b"G" + struct.pack(">d", value)
        elif type(value) is tuple and not value:
            self.out += b")"
        elif (known := self.memo.get(_memo_key(value))) is not None:
            self.out += known[0]
        else:
            self._object(value, value)

    def _object(self, value: Any, original: Any) -> None:
        """Write `value`, and put it in the memo as `original`, the object that it stands for."""
        if isinstance(value, StateDict):
            value = Call(ORDERED_DICT, (), state=value.state, entries=value)
        if isinstance(value, tuple):
            self._marked(value, b"t")
            self._remember(original)
        elif isinstance(value, Call):
            self.write(value.function)
            self.write(value.args)
            self.out += b"\x81" if value.is_new else b"R"
            self._fill(original, value.elements, value.entries)
            if value.state is not None:
                self.write(value.state)
                self.out += b"b"
        elif isinstance(value, str):
            data = value.encode("utf-8", "surrogatepass")
            self.out += b"X" + struct.pack("<I", len(data)) + data
            self._remember(original)
        elif isinstance(value, Persistent):
            self.write(value.reference)
            self.out += b"Q"
        elif isinstance(value, dict):
            self.out += b"}"
            self._fill(original, [], value)
        elif isinstance(value, list):
            self.out += b"]"
            self._fill(original, value, {})
        elif isinstance(value, Global):
            self.out += f"c{value.module}\n{value.name}\n".encode()
            self._remember(original)
        else:
            self._object(self.substitute(value), original)

    def _fill(self, original: Any, elements: list[Any], entries: Mapping[Any, Any]) -> None:
        """Put the container that was just written in the memo, then write its elements and entries."""
        self._remember(original)  # This comes first, because the contents may refer to the container.
        if elements:
            self._marked(elements, b"e")
        if entries:
            self._marked((part for entry in entries.items() for part in entry), b"u")

    def _marked(self, values: Iterable[Any], op: bytes) -> None:
        """Write a MARK opcode, the values, and then the opcode `op` that collects them."""
        self.out += b"("
        for value in values:
            self.write(value)
        self.out += op

    def _remember(self, value: Any) -> None:
        """Put the value that was just written in the memo, unless it is there already.

        The first 256 entries use the short opcodes, as in torch's files. They are the ones that every tensor refers to.
        """
        if (identity := _memo_key(value)) not in self.memo:
            index = len(self.memo)
            put, get, number = (b"q", b"h", bytes([index])) if index < 256 else (b"r", b"j", struct.pack("<I", index))
            self.memo[identity] = get + number, value
            self.out += put + number

    def _integer(self, value: int) -> None:
        if isinstance(value, bool):
            self.out += b"\x88" if value else b"\x89"
        elif 0 <= value < 256:
            self.out += b"K" + bytes([value])
        elif 0 <= value < 1 << 16:
            self.out += b"M" + struct.pack("<H", value)
        elif -(2**31) <= value < 2**31:
            self.out += b"J" + struct.pack("<i", value)
        elif (size := value.bit_length() // 8 + 1) < 256:
            self.out += b"\x8a" + bytes([size]) + value.to_bytes(size, "little", signed=True)
        else:
            raise UnknownFormatError("holds an integer too long for torch's safe loader")


def _memo_key(value: Any) -> Any:
    return value if isinstance(value, (str, Global)) else id(value)
