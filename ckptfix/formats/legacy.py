"""A reader for the format of `torch.save` before 1.6: five pickles, then each storage after its length.

ckptfix never writes this format.
"""

import re
from pathlib import Path

from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.tensor import FileRange
from ckptfix.formats import impostors, unpickling
from ckptfix.formats.rebuilding import Rebuilder
from ckptfix.formats.torchzip import TorchZip

# This is torch's magic number in the usual pickle protocol.
MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19."
_START = re.compile(rb"(?s)\x80[\x02-\x05](\x95.{8})?" + re.escape(MAGIC[2:]))


def is_legacy(head: bytes) -> bool:
    """Return whether a file's first bytes are those of this format."""
    return bool(_START.match(head))


def read(path: Path) -> TorchZip:
    size, position, parts = path.stat().st_size, 0, []
    with path.open("rb") as stream:
        for _ in range(5):
            parts.append(unpickling.load_at(stream, position, lambda: Rebuilder(lambda _, n: FileRange(path, 0, n))))
            position += parts[-1][0].length
        _, (version, _), (system, _), (pickle, rebuilder), (keys, _) = parts
        if version.value != 1001 or not isinstance(system.value, dict):
            raise DamagedFileError("has a malformed header for torch's format from before 1.6")
        if system.value.get("little_endian") is False:
            raise UnknownFormatError("was saved on a big-endian machine")
        storages = rebuilder.storages
        is_list = isinstance(keys.value, list) and all(isinstance(key, str) for key in keys.value)
        if not is_list or sorted(keys.value) != sorted(storages):
            raise DamagedFileError("lists other storages than its tensors use")
        expected_size = position + sum(8 + storage.source.size for storage in storages.values())
        if expected_size > size:
            raise impostors.cut_short(size, expected_size)
        for key in keys.value:
            storage, length = storages[key], storages[key].source.size
            stream.seek(position)
            if int.from_bytes(stream.read(8), "little") * (storage.dtype.size if storage.dtype else 1) != length:
                raise impostors.zero_tail(stream, size) or DamagedFileError(f"lacks all or part of its storage {key}")
            storage.source = FileRange(path, position + 8, length)
            position += 8 + length
    # A real unpickler would run all five pickles, so the imports of all five count.
    names = frozenset(name for part, _ in parts for name in part.globals)
    return TorchZip(pickle.value, names, pickle.protocol, {}, tuple(storages.values()), pickle.has_safe_opcodes)
