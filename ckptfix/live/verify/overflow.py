"""Find the first module of a forward pass whose output is not finite, and what it gives in fp32.

Gradient checkpointing runs a forward pass twice, and stops if autograd saves other tensors the second time. So the
hooks look only at detached tensors, and the module is run in fp32 afterwards.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.utils._pytree import tree_map_only

from ckptfix.live.process.tensors import is_finite

FP16_LIMIT = 65504


class OverflowFinder:
    """Forward hooks that record the first module whose inputs are finite and whose output is not.

    They watch every module of the process, since a script's frozen VAE may be the one that overflows.
    """

    def __init__(self, labels: Mapping[int, str]) -> None:
        self._labels = labels  # These name whole models, by id. Any other model is named after its class.
        self._running: list[torch.nn.Module] = []
        # This holds the name of the first module that overflowed, the module, and its inputs.
        self._first: tuple[str, torch.nn.Module, Any] | None = None
        # Older torch has neither of these options.
        known = inspect.signature(modules.register_module_forward_hook).parameters
        options = {option: True for option in ("with_kwargs", "always_call") if option in known}
        self._handles = (
            modules.register_module_forward_pre_hook(self._enter),
            modules.register_module_forward_hook(self._leave, **options),
        )

    def stop(self) -> None:
        """Remove the hooks."""
        for handle in self._handles:
            handle.remove()
            getattr(modules, "_global_forward_hooks_with_kwargs", {}).pop(handle.id, None)  # torch leaves this.

    def culprit(self) -> str | None:
        """Describe the first module that overflowed. It is run again, so don't call this during a pass."""
        if self._first is None:
            return None
        name, module, inputs = self._first
        return f"{name} ({type(module).__name__}){_in_fp32(module, inputs)}"

    def _enter(self, module: torch.nn.Module, _: Any) -> None:
        if self._first is None:
            self._running.append(module)

    def _leave(self, module: torch.nn.Module, args: Any, *rest: Any) -> None:
        if self._first or not self._running:
            return
        root, kwargs, output = self._running[0], rest[0] if len(rest) > 1 else {}, rest[-1]
        self._running.pop()
        if not _are_finite(output) and _are_finite(args):
            path = next((path for path, child in root.named_modules() if child is module), "")
            name = ".".join(filter(None, (self._labels.get(id(root), type(root).__name__), path)))
            self._first = name, module, tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))


def _in_fp32(module: torch.nn.Module, inputs: Any) -> str:
    """Run the module again in fp32, and return a clause that says how large its output is.

    If its weights are not finite, the clause says that instead. It is empty if the module can't be run.
    """

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().float() if tensor.is_floating_point() else tensor

    state = dict([*module.named_parameters(), *module.named_buffers()])
    if not _are_finite(state):
        return ", whose own weights are not finite"
    device = next(_floats((inputs, state)), torch.empty(0)).device
    with suppress(Exception), torch.no_grad(), torch.autocast(device.type, enabled=False):  # It may not fit, or run.
        outputs = torch.func.functional_call(module, *tree_map_only(torch.Tensor, widen, (state, *inputs)))
        largest = max(float(tensor.abs().max()) for tensor in _floats(outputs))
        if largest < FP16_LIMIT:
            return ", which overflows inside, since its output is small in fp32"
        return f", whose output reaches {largest:,.0f} in fp32, where fp16 ends at {FP16_LIMIT:,}"
    return ""


def _floats(value: Any) -> Iterator[torch.Tensor]:
    """Yield the floating-point tensors in a nested value, except for empty and meta tensors."""
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.numel() and not value.is_meta:
            yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _floats(item)


def _are_finite(value: Any) -> bool:
    return all(map(is_finite, _floats(value)))
