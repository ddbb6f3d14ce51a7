"""The format of `torch.save` since 1.6: a pickle whose tensors view storages, which are records of a zip."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from ckptfix.formats import archive, dtypes, pickling, unpickling
from ckptfix.formats.errors import DamagedFileError, UnknownFormatError
from ckptfix.formats.inert import Call, Global, StateDict
from ckptfix.formats.tensor import Storage, Tensor

MAX_PICKLE = 256 << 20

_REBUILD_V2 = Global("torch._utils", "_rebuild_tensor_v2")
_REBUILD_V3 = Global("torch._utils", "_rebuild_tensor_v3")
_REBUILD_PARAMETER = Global("torch._utils", "_rebuild_parameter")
_UNTYPED = Global("torch.storage", "UntypedStorage")


@dataclass(frozen=True)
class TorchZip:
    value: Any
    globals: frozenset[Global]  # All that a real unpickler would import.
    protocol: int
    records: Mapping[str, archive.Record]

    def check_crcs(self) -> None:
        damaged = [name for name, record in self.records.items() if not record.is_intact()]
        if damaged:
            raise DamagedFileError(f"has changed since it was saved: the CRC fails for {len(damaged)} of its records")


def read(path: Path) -> TorchZip:
    records = archive.read(path)
    if "data.pkl" not in records:
        raise DamagedFileError("is a zip archive, but not one that torch.save wrote")
    if "byteorder" in records and _whole(records["byteorder"]) != b"little":
        raise UnknownFormatError("was saved on a big-endian machine")
    storages: dict[str, Storage] = {}

    def storage(reference: Any) -> Storage:
        match reference:
            case ("storage", Global() as kind, str(key), str(device), int(count)):
                pass
            case _:
                raise DamagedFileError("has a malformed reference to a storage")
        if kind != _UNTYPED and kind.name not in dtypes.BY_STORAGE:
            raise UnknownFormatError(f"holds a {kind}, a storage type that ckptfix doesn't know")
        dtype = dtypes.BY_STORAGE.get(kind.name)
        record = records.get(f"data/{key}")
        if record is None or record.source.size != count * (dtype.size if dtype else 1):
            raise DamagedFileError(f"lacks all or part of its storage {key}")
        return storages.setdefault(key, Storage(record.source, dtype, device))

    pickle = unpickling.loads(_whole(records["data.pkl"]), storage, _tensor_of)
    return TorchZip(pickle.value, pickle.globals, pickle.protocol, records)


def _whole(record: archive.Record) -> bytes:
    if record.source.size > MAX_PICKLE:
        raise UnknownFormatError(f"has a pickle of {record.source.size:,} bytes, more than ckptfix reads")
    if not record.is_intact():
        raise DamagedFileError("has changed since it was saved: the CRC of its pickle fails")
    return b"".join(record.source.chunks(0, record.source.size))


def _tensor_of(call: Call) -> Any:
    """Plain tensors become lazy ones. Others (sparse, quantized, with hooks) stay calls, and are written back so."""
    match call.args:
        case (Tensor() as data, bool(grad), StateDict() as hooks) if call.function == _REBUILD_PARAMETER and not hooks:
            return replace(data, requires_grad=grad, is_parameter=True)
        case (Storage() as storage, offset, tuple(shape), tuple(strides), bool(grad), StateDict(), *rest):
            if call.function == _REBUILD_V2 and not rest:
                dtype = storage.dtype
            elif call.function == _REBUILD_V3 and len(rest) == 1:
                dtype = dtypes.BY_NAME.get(rest[0].name)
            else:
                return call
            if dtype is None:
                return call
            if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in (offset, *shape, *strides)):
                raise DamagedFileError("has a tensor with a malformed shape")
            tensor = Tensor(dtype, shape, storage, offset, strides, grad)
            if tensor.numel and (offset + tensor.extent) * dtype.size > storage.source.size:
                raise DamagedFileError("has a tensor that reaches past the end of its storage")
            return tensor
    return call


def write(stream: IO[bytes], value: Any) -> None:
    """Strides and shared storages are kept as they are."""
    keys: dict[Storage, str] = {}

    def substitute(item: Any) -> Call | pickling.Persistent:
        if isinstance(item, Tensor):
            return _call_of(item)
        if not isinstance(item, Storage):
            raise TypeError(f"can't save a {type(item).__name__}")
        kind = Global("torch", item.dtype.storage) if item.dtype and item.dtype.storage else _UNTYPED
        count = item.source.size // (item.dtype.size if item.dtype else 1)
        return pickling.Persistent(("storage", kind, keys.setdefault(item, str(len(keys))), item.device, count))

    pickle = pickling.dumps(value, substitute)

    def records() -> Iterator[tuple[str, int, Iterable[bytes]]]:
        for name, data in {"data.pkl": pickle, "byteorder": b"little", "version": b"3\n"}.items():
            yield name, len(data), [data]
        for storage, key in keys.items():
            yield f"data/{key}", storage.source.size, storage.source.chunks(0, storage.source.size)

    archive.write(stream, records())


def _call_of(tensor: Tensor) -> Call:
    if tensor.is_parameter:
        data = replace(tensor, requires_grad=False, is_parameter=False)
        return Call(_REBUILD_PARAMETER, (data, tensor.requires_grad, StateDict()))
    args = (tensor.storage, tensor.offset, tensor.shape, tensor.strides, tensor.requires_grad, StateDict())
    if tensor.storage.dtype == tensor.dtype:
        return Call(_REBUILD_V2, args)
    return Call(_REBUILD_V3, (*args, Global("torch", tensor.dtype.name)))
