"""The format of `torch.save` since 1.6: a pickle whose tensors view storages, which are records of a zip."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.tensor import ByteSource, FileRange, InMemory, Storage, Tensor
from ckptfix.formats import archive, impostors, limits, pickling, rebuilding, unpickling, zipping
from ckptfix.formats.inert import Call, Global

# The version, the byte order, similar records and the end of the directory take about this many bytes.
_SMALL_RECORDS = 1000


@dataclass(frozen=True)
class TorchZip:
    """The content of a file that `torch.save` wrote."""

    value: Any
    globals: frozenset[Global]  # A real unpickler would import all of these.
    protocol: int
    records: Mapping[str, archive.ZipRecord]  # The format from before 1.6 has none.
    storages: tuple[Storage, ...] = ()
    has_safe_opcodes: bool = True  # torch's safe loader knows all of its pickle's opcodes.


def read(path: Path) -> TorchZip:
    """Read a file's zip directory and pickle, and return its value with lazy tensors."""
    try:
        records = archive.read(path)
    except archive.NoDirectoryError as error:
        raise _explain_missing_directory(path) or error from None
    if "byteorder" in records and _read_record(records["byteorder"]) != b"little":
        raise UnknownFormatError("was saved on a big-endian machine")

    def find(key: str, _: int) -> ByteSource:
        if f"data/{key}" not in records:
            raise DamagedFileError(f"lacks all or part of its storage {key}")
        return records[f"data/{key}"].source

    rebuilder = rebuilding.Rebuilder(find)
    pickle = unpickling.loads(_read_record(records["data.pkl"]), rebuilder)
    storages = tuple(rebuilder.storages.values())
    return TorchZip(pickle.value, pickle.globals, pickle.protocol, records, storages, pickle.has_safe_opcodes)


def unparsed(path: Path) -> TorchZip | None:
    """Return only the records of a file whose pickle can't be read, so that their CRCs can still be checked."""
    try:
        return TorchZip(None, frozenset(), 2, archive.read(path))
    except (DamagedFileError, UnknownFormatError):
        return None


def _read_record(record: archive.ZipRecord) -> bytes:
    limits.check(record.source.size, limits.HEADER, "bytes of pickle")
    if not record.is_intact():
        raise DamagedFileError("has changed since it was saved: the CRC of its pickle fails")
    return b"".join(record.source.chunks(0, record.source.size))


def _explain_missing_directory(path: Path) -> DamagedFileError | None:
    """Return the error for a file without a zip directory if it is cut short or ends in zeros, and None otherwise."""
    size = path.stat().st_size
    with path.open("rb") as stream:
        full_size = _estimate_full_size(path, stream)
        is_cut = full_size is not None and full_size - size > _SMALL_RECORDS
        zeros_error = impostors.zero_tail(stream, size)
    if full_size and (
        is_cut or (full_size > size and not zeros_error)
    ):  # A file may well be cut inside a tensor of zeros.
        return impostors.cut_short(size, full_size, "about ")
    return zeros_error


def _estimate_full_size(path: Path, stream: IO[bytes]) -> int | None:
    """Return about how long the file was meant to be, or None if its pickle can't be read.

    The pickle comes first in the file, and gives the size of each storage.
    """
    if (start := archive.data_start(stream, 0)) is None:
        return None
    stream.seek(30)
    folder, found, _ = stream.read(min(start - 30, 1024)).partition(b"/data.pkl")
    if not found:
        return None
    try:
        pickle, rebuilder = unpickling.load_at(
            stream, start, lambda: rebuilding.Rebuilder(lambda _, size: FileRange(path, 0, size))
        )
    except (DamagedFileError, UnknownFormatError):
        return None
    position, directory_size = start + pickle.length + 16, 0
    for key, storage in rebuilder.storages.items():
        name_length = len(folder) + len(f"/data/{key}")
        position += 34 + name_length
        position += -position % 64 + storage.source.size + 16
        directory_size += 46 + name_length
    return position + directory_size + _SMALL_RECORDS


def write(stream: IO[bytes], value: Any) -> None:
    """Write a value as `torch.save` would, keeping strides and shared storages as they are."""
    keys: dict[Storage, str] = {}

    def substitute(item: Any) -> Call | pickling.Persistent:
        if isinstance(item, Tensor):
            return rebuilding.call_of(item)
        if not isinstance(item, Storage):
            raise TypeError(f"can't save a {type(item).__name__}")
        return pickling.Persistent(rebuilding.reference_to(item, keys.setdefault(item, str(len(keys)))))

    small = {"data.pkl": pickling.dumps(value, substitute), "byteorder": b"little", "version": b"3\n"}
    records: list[tuple[str, ByteSource]] = [(name, InMemory(data)) for name, data in small.items()]
    zipping.write(stream, records + [(f"data/{key}", storage.source) for storage, key in keys.items()])
