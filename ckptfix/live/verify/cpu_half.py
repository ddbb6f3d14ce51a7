"""Do 16-bit arithmetic on a CPU as a GPU does it: sum products in fp32, and round the result.

Most CPUs have no 16-bit kernels, and torch's fallback is ten times slower. Rounding overflows just the same.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_HALVES = (torch.float16, torch.bfloat16)
_PRODUCTS = {
    getattr(torch.ops.aten, name).default
    for name in ("convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm")
}


def rounded_products(device: torch.device, *, is_half: bool) -> AbstractContextManager[Any]:
    """Return a context that computes 16-bit matrix products and convolutions in fp32, and rounds the results.

    It does nothing unless `is_half` is set and the device is a CPU.
    """
    return _RoundedProducts() if is_half and device.type == "cpu" else nullcontext()  # type: ignore[no-untyped-call]


class _RoundedProducts(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)] if func in _PRODUCTS else []
        dtypes = {tensor.dtype for tensor in tensors}
        # Mixed types are an error, which must stay one.
        if len(dtypes) != 1 or (dtype := dtypes.pop()) not in _HALVES or tensors[0].device.type != "cpu":
            return func(*args, **(kwargs or {}))
        result = func(*(arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args), **(kwargs or {}))
        if isinstance(result, tuple):
            return tuple(None if part is None else part.to(dtype) for part in result)
        return result.to(dtype)
