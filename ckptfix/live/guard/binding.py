"""Keep trained parameters in fp32, in their models and optimizers, and synced by DDP, whatever a loader does."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ckptfix.core.errors import ResumeError
from ckptfix.core.wording import count
from ckptfix.live.process import naming
from ckptfix.live.process.describing import bare
from ckptfix.models.lora.keys import A


def widen(optimizers: Sequence[Any], *, has_autocast: bool, has_scaler: bool) -> int:
    """Cast to fp32, in place, the fp16 parameters that can't be trained in fp16, and return how many there were."""
    to_cast = [
        parameter
        for optimizer in optimizers
        for group in optimizer.param_groups
        if has_scaler or _divides_by_zero(bare(optimizer), group)  # A scaler refuses fp16 gradients.
        for parameter in group["params"]
        if parameter.requires_grad and parameter.dtype == torch.float16
    ]
    if to_cast and not has_autocast:
        raise ResumeError(
            f"{count(len(to_cast), 'trained parameter')} are fp16 and there is no autocast, so Adam would turn them to "
            "NaN, and fp32 ones would not fit the rest of the model. Train with --mixed_precision fp16 on a GPU, or "
            "keep the model in fp32 or bf16."
        )
    states = [optimizer.state[p] for optimizer in optimizers for p in to_cast if p in optimizer.state]
    if any("exp_avg_sq" in state and ((state["exp_avg_sq"] == 0) & (state["exp_avg"] != 0)).any() for state in states):
        raise ResumeError(
            "the optimizer's state was loaded while its parameters were fp16, and its second moments rounded to zero. "
            "Cast the trained parameters to fp32 before loading it."
        )
    for parameter in to_cast:
        parameter.data, parameter.grad = parameter.data.float(), None
    for state in states:
        state |= {key: value.float() for key, value in state.items() if getattr(value, "dtype", None) == torch.float16}
    return len(to_cast)


def _divides_by_zero(optimizer: Any, group: dict[str, Any]) -> bool:
    """Return whether this is torch's Adam or AdamW, with an eps that rounds to 0 in fp16.

    They keep their moments in the parameters' dtype, and the usual eps is that small.
    """
    is_plain_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return is_plain_adam and float(torch.tensor(float(group["eps"]), dtype=torch.float16, device="cpu")) == 0


class Snapshot:
    """A record of the models' modules and of which tensor is where. No values are copied.

    `held` are the parameters that the optimizers hold.
    """

    def __init__(self, models: Sequence[torch.nn.Module], held: Iterable[torch.Tensor]) -> None:
        ids = set(map(id, held))
        self._models = models
        self._held = [{key: p for key, p in model.named_parameters() if id(p) in ids} for model in models]
        self._parameter_states = [(p, p.requires_grad, p.dtype) for model in models for p in model.parameters()]
        self._adapters = {id(down) for _, downs in _lora_layers(models) for down in downs.values()}
        self._modules = [(module, _shallow_copy(vars(module))) for model in models for module in model.modules()]

    def rebind(self) -> int:
        """Put back each held parameter that a loader replaced, with the loaded value, and return how many."""
        moved = 0
        for model, held in zip(self._models, self._held, strict=True):
            current = dict(model.named_parameters(remove_duplicate=False))
            replaced = {key: old for key, old in held.items() if current.get(key, old) is not old}
            originals = {id(current[key]): old for key, old in replaced.items() if current[key].shape == old.shape}
            for key, new in current.items():
                if (old := originals.get(id(new))) is not None:
                    old.detach().copy_(new.detach())
                    setattr(model.get_submodule(key.rpartition(".")[0]), key.rpartition(".")[2], old)
            moved += len(originals)
        return moved

    def was_rebuilt(self) -> bool:
        """Return whether a loader froze held parameters, or added a second LoRA adapter beside a held one.

        The next save would hold that adapter too.
        """
        before = {id(p) for p, is_trained, _ in self._parameter_states if is_trained}
        now = {id(p) for model in self._models for p in model.parameters() if p.requires_grad}
        held = {id(p) for parameters in self._held for p in parameters.values()}
        trained = (downs.values() for _, downs in _lora_layers(self._models) if _held_adapter_names(downs, held))
        return bool((held & before) - now) or any(
            id(down) not in self._adapters for layer_downs in trained for down in layer_downs
        )

    def restore(self) -> None:
        """Put the modules' attributes and the parameters' `requires_grad` back as they were."""
        for module, attributes in self._modules:
            vars(module).clear()
            vars(module).update(_shallow_copy(attributes))
        for parameter, is_trained, _ in self._parameter_states:
            parameter.requires_grad_(is_trained)

    def restore_dtypes(self) -> None:
        """Cast back the held parameters that a loader narrowed, before the optimizer casts its state to match."""
        held = {id(p) for parameters in self._held for p in parameters.values()}
        for parameter, _, dtype in self._parameter_states:
            if id(parameter) in held and parameter.dtype.itemsize < dtype.itemsize:
                parameter.data = parameter.data.to(dtype)


def has_idle_adapter(models: Sequence[torch.nn.Module], held: Collection[int]) -> bool:
    """Return whether some layer has run an adapter that no optimizer holds, in place of one that an optimizer does."""
    for layer, downs in _lora_layers(models):
        names = _held_adapter_names(downs, held)
        is_inactive = names and names.isdisjoint(getattr(layer, "active_adapters", names))
        if is_inactive and all(downs[name].weight.grad is None for name in names):
            return True
    return False


def _lora_layers(models: Sequence[torch.nn.Module]) -> Iterator[tuple[torch.nn.Module, torch.nn.ModuleDict]]:
    """Yield each of PEFT's LoRA layers, with its A (down) matrices by adapter name."""
    for layer in (module for model in models for module in model.modules()):
        if isinstance(downs := getattr(layer, A, None), torch.nn.ModuleDict):
            yield layer, downs


def _held_adapter_names(downs: torch.nn.ModuleDict, held: Collection[int]) -> set[str]:
    return {name for name, down in downs.items() if id(down.weight) in held}


def _shallow_copy(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copy a module's attributes one level deep. Hook tables are not copied, since their handles refer to them."""
    return {k: copy(v) if isinstance(v, dict | list | set) and "hooks" not in k else v for k, v in attributes.items()}


def wrappers(models: Sequence[torch.nn.Module]) -> list[DistributedDataParallel]:
    """Return the DDP wrappers around these models or their submodules."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    module_ids = {id(module) for model in models for module in model.modules()}
    return [ddp for ddp in naming.instances(DistributedDataParallel) if id(getattr(ddp, "module", None)) in module_ids]


def resync(wrapper: DistributedDataParallel) -> bool:
    """Make DDP hook its parameters again if it has lost any, and return whether it had.

    DDP hooks each parameter's gradient accumulator, and a change of dtype makes a new accumulator.
    """
    ddp: Any = wrapper
    named = ddp.module.named_parameters()
    if all(_is_hooked(p) for key, p in named if p.requires_grad and key not in ddp.parameters_to_ignore):
        return False
    state, hooks = ddp.__getstate__(), list(getattr(ddp, "_comm_hooks", ()))
    getattr(ddp, "_remove_autograd_hooks", bool)()
    ddp.__setstate__(state | {"_comm_hooks": []})
    for hook, hook_state in hooks:
        ddp.register_comm_hook(hook_state, hook)
    return True


def _is_hooked(parameter: torch.Tensor) -> bool:
    """Return whether DDP holds this parameter's gradient accumulator.

    A parameter holds its accumulator only weakly, so a mark on the accumulator lasts only if DDP holds it.
    """

    def marks() -> Any:
        with torch.enable_grad():
            function: Any = parameter.view_as(parameter).grad_fn
        return function.next_functions[0][0].metadata

    marks()["ckptfix"] = True
    return bool(marks().pop("ckptfix", False))
