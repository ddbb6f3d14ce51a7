"""The format of `torch.save` since 1.6: a pickle whose tensors view storages, which are records of a zip."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.tensor import ByteSource, FileRange, Held, Storage, Tensor
from ckptfix.formats import archive, impostors, limits, pickling, rebuilding, unpickling, zipping
from ckptfix.formats.inert import Call, Global

_SMALL_RECORDS = 1000  # About what the version, the byte order and the like take, with the end of the directory.


@dataclass(frozen=True)
class TorchZip:
    value: Any
    globals: frozenset[Global]  # All that a real unpickler would import.
    protocol: int
    records: Mapping[str, archive.ZipRecord]  # The format from before 1.6 has none.
    storages: tuple[Storage, ...] = ()
    has_safe_opcodes: bool = True  # Whether torch's safe loader knows all of its pickle's opcodes.


def read(path: Path) -> TorchZip:
    try:
        records = archive.read(path)
    except archive.NoDirectoryError as error:
        raise _why_endless(path) or error from None
    if "byteorder" in records and _whole(records["byteorder"]) != b"little":
        raise UnknownFormatError("was saved on a big-endian machine")

    def find(key: str, _: int) -> ByteSource:
        if f"data/{key}" not in records:
            raise DamagedFileError(f"lacks all or part of its storage {key}")
        return records[f"data/{key}"].source

    rebuilder = rebuilding.Rebuilder(find)
    pickle = unpickling.loads(_whole(records["data.pkl"]), rebuilder)
    storages = tuple(rebuilder.storages.values())
    return TorchZip(pickle.value, pickle.globals, pickle.protocol, records, storages, pickle.has_safe_opcodes)


def unparsed(path: Path) -> TorchZip | None:
    """Return only the records of a file whose pickle can't be read, so that their CRCs can still be checked."""
    try:
        return TorchZip(None, frozenset(), 2, archive.read(path))
    except (DamagedFileError, UnknownFormatError):
        return None


def _whole(record: archive.ZipRecord) -> bytes:
    limits.check(record.source.size, limits.HEADER, "bytes of pickle")
    if not record.is_intact():
        raise DamagedFileError("has changed since it was saved: the CRC of its pickle fails")
    return b"".join(record.source.chunks(0, record.source.size))


def _why_endless(path: Path) -> DamagedFileError | None:
    """The pickle comes first and gives each storage's size, so it tells how long the file was meant to be."""
    size = path.stat().st_size
    with path.open("rb") as stream:
        whole = _meant_size(path, stream)
        is_cut = whole is not None and whole - size > _SMALL_RECORDS
        zeros = impostors.zero_tail(stream, size)
    if whole and (is_cut or (whole > size and not zeros)):  # A file may well be cut inside a tensor of zeros.
        return impostors.cut_short(size, whole, "about ")
    return zeros


def _meant_size(path: Path, stream: IO[bytes]) -> int | None:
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
    position, directory = start + pickle.length + 16, 0
    for key, storage in rebuilder.storages.items():
        name = len(folder) + len(f"/data/{key}")
        position += 34 + name
        position += -position % 64 + storage.source.size + 16
        directory += 46 + name
    return position + directory + _SMALL_RECORDS


def write(stream: IO[bytes], value: Any) -> None:
    """Strides and shared storages are kept as they are."""
    keys: dict[Storage, str] = {}

    def substitute(item: Any) -> Call | pickling.Persistent:
        if isinstance(item, Tensor):
            return rebuilding.call_of(item)
        if not isinstance(item, Storage):
            raise TypeError(f"can't save a {type(item).__name__}")
        return pickling.Persistent(rebuilding.reference_to(item, keys.setdefault(item, str(len(keys)))))

    small = {"data.pkl": pickling.dumps(value, substitute), "byteorder": b"little", "version": b"3\n"}
    records: list[tuple[str, ByteSource]] = [(name, Held(data)) for name, data in small.items()]
    zipping.write(stream, records + [(f"data/{key}", storage.source) for storage, key in keys.items()])
