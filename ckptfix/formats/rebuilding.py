"""Conversion between lazy tensors and the calls that build tensors in torch's pickles."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ckptfix.core import dtypes
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.tensor import ByteSource, Storage, Tensor
from ckptfix.formats import limits
from ckptfix.formats.inert import Call, Global, StateDict

_REBUILD_V2 = Global("torch._utils", "_rebuild_tensor_v2")
_REBUILD_V3 = Global("torch._utils", "_rebuild_tensor_v3")
_REBUILD_PARAMETER = Global("torch._utils", "_rebuild_parameter")
_REBUILD_PARAMETER_WITH_STATE = Global("torch._utils", "_rebuild_parameter_with_state")
REBUILD_WITH_TYPE = Global("torch._tensor", "_rebuild_from_type_v2")
_TENSOR = Global("torch", "Tensor")
_UNTYPED = Global("torch.storage", "UntypedStorage")


class Rebuilder:
    """A builder of the storages and lazy tensors of one pickle.

    `find` returns the bytes of a storage, given its key and size.
    """

    def __init__(self, find: Callable[[str, int], ByteSource]) -> None:
        self._find, self._count = find, 0
        self.storages: dict[str, Storage] = {}

    def storage(self, reference: Any) -> Any:
        """Return the storage that a persistent id refers to, or the class if it refers to a model's class.

        Here and in `tensor`, types are tested by hand, because class patterns would take most of a pickle's time.
        """
        match reference:
            case ("storage", kind, key, device, count, *view) if (
                type(kind) is Global and type(key) is type(device) is str and limits.are_sizes((count,))
            ):
                pass
            case ("module", Global() as kind, _, _):  # Before 1.6, a model's class came with its source text.
                return kind
            case _:
                raise DamagedFileError("has a malformed reference to a storage")
        if view.count(None) < len(view):
            raise UnknownFormatError("holds a view of a storage, as torch wrote before 0.4")
        dtype = dtypes.BY_STORAGE.get(kind.name)
        if dtype is None and kind != _UNTYPED:
            raise UnknownFormatError(f"holds a {kind}, a storage type that ckptfix doesn't know")
        size = count * (dtype.size if dtype else 1)
        if (storage := self.storages.get(key)) is None:
            limits.check(len(self.storages) + 1, limits.TENSORS, "tensors")
            storage = self.storages[key] = Storage(self._find(key, size), dtype, device)
        if storage.source.size != size:
            raise DamagedFileError(f"lacks all or part of its storage {key}")
        return storage

    def tensor(self, call: Call) -> Any:
        """Return a lazy tensor for a call that builds a plain tensor, and any other call unchanged.

        Sparse tensors, quantized tensors and subclasses stay calls, and are written back as calls.
        """
        match call.args:
            case (storage, offset, shape, strides, grad, hooks, *rest) if (
                type(storage) is Storage
                and type(shape) is type(strides) is tuple
                and type(grad) is bool
                and (hooks is None or type(hooks) is StateDict)
            ):
                dtype = None
                if call.function == _REBUILD_V2 and not rest:
                    dtype = storage.dtype
                elif call.function == _REBUILD_V3 and len(rest) == 1 and type(rest[0]) is Global:
                    dtype = dtypes.BY_NAME.get(rest[0].name)
                if dtype:
                    self._count += 1
                    limits.check(self._count, limits.TENSORS, "tensors")
                    return _checked(Tensor(dtype, shape, storage, offset, strides, grad))
            case (Tensor() as data, bool(grad), StateDict() as hooks):
                if call.function == _REBUILD_PARAMETER and not hooks:
                    return replace(data, requires_grad=grad, is_parameter=True)
            case (Tensor() as data, bool(grad), StateDict() as hooks, attributes):
                if call.function == _REBUILD_PARAMETER_WITH_STATE and not hooks and _are_plain(attributes):
                    return replace(data, requires_grad=grad, is_parameter=True, attributes=attributes)
            case (function, kind, tuple(args), attributes) if call.function == REBUILD_WITH_TYPE:
                if function in (_REBUILD_V2, _REBUILD_V3) and kind == _TENSOR and _are_plain(attributes):
                    data = self.tensor(Call(function, args))
                    if isinstance(data, Tensor):
                        return replace(data, attributes=attributes)
        return call


def _are_plain(attributes: Any) -> bool:
    return type(attributes) is dict and all(isinstance(item, int | float | str | None) for item in attributes.values())


def _checked(tensor: Tensor) -> Tensor:
    """Return the tensor, after checking that its shape is well formed and that it lies within its storage."""
    limits.check(len(tensor.shape), limits.DIMENSIONS, "dimensions in a tensor")
    numbers = (tensor.offset, *tensor.shape, *tensor.strides)
    if len(tensor.shape) != len(tensor.strides) or not limits.are_sizes(numbers):
        raise DamagedFileError("has a tensor with a malformed shape")
    size = tensor.storage.source.size
    if nbytes := tensor.nbytes:
        if (tensor.offset + tensor.extent) * tensor.dtype.size > size:
            raise DamagedFileError("has a tensor that reaches past the end of its storage")
        limits.check(nbytes - size, limits.REPEATED, "bytes in a tensor that only repeat its storage")
    return tensor


def reference_to(storage: Storage, key: str) -> tuple[Any, ...]:
    """Return the persistent id by which torch's pickles refer to a storage."""
    kind = Global("torch", storage.dtype.storage) if storage.dtype and storage.dtype.storage else _UNTYPED
    return "storage", kind, key, storage.device, storage.source.size // (storage.dtype.size if storage.dtype else 1)


def call_of(tensor: Tensor) -> Call:
    """Return the call by which torch's pickles build this tensor."""
    if tensor.is_parameter:
        data = replace(tensor, requires_grad=False, is_parameter=False, attributes=None)
        if tensor.attributes is None:
            return Call(_REBUILD_PARAMETER, (data, tensor.requires_grad, StateDict()))
        return Call(_REBUILD_PARAMETER_WITH_STATE, (data, tensor.requires_grad, StateDict(), tensor.attributes))
    if tensor.attributes is not None:
        bare = call_of(replace(tensor, attributes=None))
        return Call(REBUILD_WITH_TYPE, (bare.function, _TENSOR, bare.args, tensor.attributes))
    args = (tensor.storage, tensor.offset, tensor.shape, tensor.strides, tensor.requires_grad, StateDict())
    if tensor.storage.dtype == tensor.dtype:
        return Call(_REBUILD_V2, args)
    return Call(_REBUILD_V3, (*args, Global("torch", tensor.dtype.name)))
