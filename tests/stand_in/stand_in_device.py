"""Two stand-in devices, `standin:0` and `standin:1`, for testing device code on a machine that has no GPU.

They are no GPUs. Their tensors lie in main memory, and the CPU's kernels compute with them. But they keep CUDA's rules:
an operation refuses tensors of two devices, numpy refuses theirs, and each has a random generator of its own.

With this folder on PYTHONPATH, torch finds the entry point beside this file, and loads the devices in every process.
That rests on an experimental interface of torch's, and can't be undone within a process.
"""

import ctypes
import os
from contextlib import contextmanager
from functools import partial, wraps

import safetensors
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

NAME, COUNT = "standin", 2
_KEY = "PrivateUse1"
_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12
_IN_HALF = ("linear", "conv2d", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention")
_IN_FLOAT = ("layer_norm", "group_norm", "mse_loss")
_MAY_MIX = ("index", "index_put_", "_index_put_impl_")  # CUDA takes their indices from the CPU too.
_libraries = []  # torch forgets a library's kernels when it is collected.


class Backend(backend_registration._DummyBackendModule):
    """This becomes `torch.standin`, and has the functions of `torch.cuda` that the libraries call."""

    def __init__(self):
        self.current = 0
        self.generators = [torch.Generator().manual_seed(index + 1) for index in range(COUNT)]

    def index(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self.current if index is None else index

    def device_count(self):
        return COUNT

    def current_device(self):
        return self.current

    def set_device(self, device):
        self.current = self.index(device)

    @contextmanager
    def device(self, device):
        was, self.current = self.current, self.index(device)
        try:
            yield
        finally:
            self.current = was

    def get_device_name(self, device=None):
        return "a stand-in, not a GPU"

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        for generator in self.generators:
            generator.manual_seed(seed ^ 1)

    def get_rng_state(self, device=None):
        return self.generators[self.index(device)].get_state()

    def set_rng_state(self, state, device=None):
        self.generators[self.index(device)].set_state(state)

    @contextmanager
    def drawing(self, index):
        """Have the CPU's kernels draw from this device's generator."""
        of_cpu = torch.get_rng_state()
        torch.set_rng_state(self.get_rng_state(index))
        try:
            yield
        finally:
            self.set_rng_state(torch.get_rng_state(), index)
            torch.set_rng_state(of_cpu)


_backend = Backend()
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(tensor, code, index):
    """Return the same memory as a tensor of another device. A DLPack tensor has its device right after its address."""
    capsule = torch._C._to_dlpack(tensor.detach())
    (ctypes.c_int32 * 2).from_address(_capsule_address(capsule, b"dltensor") + 8)[:] = code, index
    return torch._C._from_dlpack(capsule)


def _on_cpu(value):
    if isinstance(value, torch.Tensor) and value.device.type == NAME:
        return _relabelled(value, _DLPACK_CPU, 0)
    return torch.device("cpu") if isinstance(value, torch.device) and value.type == NAME else value


def _only_device(operation, leaves):
    """Return the index of the device that the operation runs on. A CPU tensor of no dimensions counts as a number."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and (leaf.dim() or not leaf.is_cpu)]
    found = {
        tensor.device for tensor in tensors if not (tensor.is_cpu and operation.__name__.split(".")[0] in _MAY_MIX)
    }
    if len(found) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {found}")
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    asked = [leaf for leaf in leaves if isinstance(leaf, torch.device) and leaf.type == NAME]
    return _backend.index([*asked, *found][0])


def _compute(operation, *args, **kwargs):
    leaves = tree_leaves((args, kwargs))
    index = _only_device(operation, leaves)
    cpu_args, cpu_kwargs = tree_map(_on_cpu, (args, kwargs))
    # Memory that came through DLPack can't be resized, so an empty `out` gets new memory afterwards.
    outs = [item.name for item in operation._schema.arguments if item.is_out and not kwargs[item.name].numel()]
    cpu_kwargs |= {name: torch.empty(0, dtype=kwargs[name].dtype, device="cpu") for name in outs}
    given = dict(zip(map(id, tree_leaves((cpu_args, cpu_kwargs))), leaves, strict=True))
    if torch.Tag.nondeterministic_seeded in operation.tags:
        with _backend.drawing(index):
            result = operation(*cpu_args, **cpu_kwargs)
    else:
        result = operation(*cpu_args, **cpu_kwargs)
    for name in outs:
        kwargs[name].data = _relabelled(cpu_kwargs[name], _DLPACK_EXTENSION, index)

    def on_device(tensor):
        return given[id(tensor)] if id(tensor) in given else _relabelled(tensor, _DLPACK_EXTENSION, index)

    return tree_map_only(torch.Tensor, on_device, result)


def _view(operation, *args, **kwargs):
    """The CPU's kernels for views never touch the numbers, and so serve any device."""
    return operation.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def _copy(source, destination, non_blocking=False):
    _on_cpu(destination).copy_(_on_cpu(source))
    return destination


def _resize(tensor, shape, **_):
    tensor.data = _relabelled(_on_cpu(tensor).clone().resize_(shape), _DLPACK_EXTENSION, tensor.device.index)
    return tensor


def _autocast(operation, dtype, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        cast = tree_map_only(
            torch.Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, args
        )
        return operation(*cast, **kwargs)


def _add_kernels():
    fallbacks, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((fallbacks, kernels))
    fallbacks.fallback(_compute, _KEY)
    fallbacks.fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")
    kernels.impl("_copy_from", _copy, _KEY)
    kernels.impl("resize_", _resize, _KEY)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or name == "aten::resize_" or has_kernel(name, "CompositeImplicitAutograd"):
            continue
        family, _, overload = name.removeprefix("aten::").partition(".")
        if has_kernel(name, "CPU") or family in ("convolution", "convolution_backward"):
            operation = getattr(getattr(torch.ops.aten, family), overload or "default")
            kernels.impl(
                operation, partial(_view if operation.is_view or family == "set_" else _compute, operation), _KEY
            )
    for name in (*_IN_HALF, *_IN_FLOAT):
        dtype = torch.float32 if name in _IN_FLOAT else None
        kernels.impl(name, partial(_autocast, getattr(torch.ops.aten, name).default, dtype), f"Autocast{_KEY}")


def _keep_parameters_when_moved():
    """Moving a module to CUDA keeps each parameter the same object. For a plug-in device, torch must be asked to."""
    apply = torch.nn.Module._apply

    @wraps(apply)
    def swapping(module, *args, **kwargs):
        was = torch.__future__.get_swap_module_params_on_conversion()
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            return apply(module, *args, **kwargs)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(was)

    torch.nn.Module._apply = swapping


def _read_safetensors_to_cpu():
    """safetensors refuses a device that it doesn't know."""
    safe_open = safetensors.safe_open

    def opening(filename, framework, device="cpu", **options):
        return safe_open(filename, framework, "cpu" if str(device).startswith(NAME) else device, **options)

    safetensors.safe_open = opening


def register():
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers knows no kernels for such a device.
    backend_registration._setup_privateuseone_for_python_backend(NAME, _backend)
    _add_kernels()
    _keep_parameters_when_moved()
    _read_safetensors_to_cpu()
    torch.autograd.set_multithreading_enabled(False)
    torch.accelerator.empty_cache = lambda: None
    if hasattr(torch.accelerator, "random"):
        torch.accelerator.random.get_rng_state = _backend.get_rng_state
