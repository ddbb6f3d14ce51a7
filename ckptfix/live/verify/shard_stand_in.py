"""A training script for `torchrun`, whose model has just the saved tensors. It loads as accelerate does."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ckptfix.core.checkpoint import Checkpoint, Name, Optimizer, OptimizerKind
from ckptfix.core.target import Resume
from ckptfix.formats import dcp_index
from ckptfix.live.verify.script_run import RESUME


class StandIn(torch.nn.Module):
    """A model whose forward pass returns a random loss that depends on every trained parameter."""

    def forward(self) -> torch.Tensor:
        trained = (parameter for parameter in self.parameters() if parameter.requires_grad and parameter.numel())
        return torch.stack([(parameter * torch.randn(parameter.shape)).mean() for parameter in trained]).mean()


def build(checkpoint: Checkpoint, saved: Optimizer, keys: dict[Name, str]) -> StandIn:
    """Return a stand-in model, sharded by FSDP2, that has a tensor of the saved shape under each key."""
    model = StandIn()
    for name, key in keys.items():
        tensor, (*path, last) = checkpoint.tensors[name], key.split(".")
        owner: torch.nn.Module = model
        for word in path:  # Use the private tables, since a layer may have the name of one of a module's methods.
            owner = owner._modules.setdefault(word, torch.nn.Module())  # type: ignore[assignment]
        if tensor.dtype.is_float and (tensor.shape or name in saved.names):
            owner._parameters[last] = torch.nn.Parameter(torch.full(tensor.shape, 0.4321), name in saved.state)
        else:
            owner._buffers[last] = torch.ones(tensor.shape, dtype=getattr(torch, tensor.dtype.name))
    scalars = {parameter for parameter in model.parameters() if not parameter.shape}
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    fully_shard(model, mesh=mesh, **({"ignored_params": scalars} if scalars else {}))  # type: ignore[call-overload]
    return model


def optimizer_of(model: StandIn, saved: Optimizer, keys: dict[Name, str]) -> torch.optim.Optimizer:
    """Return an SGD or AdamW optimizer that has the saved optimizer's groups."""
    parameters = dict(model.named_parameters())
    groups = [
        {"params": [parameters[keys[name]] for name in group.names if name in keys]}
        | {key: 1.0 for key in ("initial_lr", "momentum") if group.settings.get(key)}  # These decide what it loads.
        | ({"amsgrad": True} if group.settings.get("amsgrad") else {})
        for group in saved.groups
    ]
    return torch.optim.SGD(groups) if saved.kind is OptimizerKind.SGD else torch.optim.AdamW(groups)


def load_shards(model: StandIn, optimizer: Any, weights: Path, state: Path, live_keys: dict[str, str]) -> None:
    """Load the model and the optimizer from their shards, or from full state dicts.

    `live_keys` maps each saved key to the model's key. They can differ, because PEFT saves keys without its adapter's
    name.
    """
    options = states.StateDictOptions(full_state_dict=weights.name != dcp_index.NAME)
    if options.full_state_dict:
        loaded, moments = (torch.load(file, weights_only=True, mmap=True) for file in (weights, state))
    else:
        model_state = states.get_model_state_dict(model)
        loaded = {key: model_state[live] for key, live in live_keys.items()}
        moments = states.get_optimizer_state_dict(model, optimizer)
        load({"model": loaded}, checkpoint_id=weights.parent)
        load({"optimizer": moments}, checkpoint_id=state.parent)
    states.set_model_state_dict(model, {live: loaded[key] for key, live in live_keys.items()}, options=options)
    states.set_optimizer_state_dict(model, optimizer, moments, options=options)


def main() -> None:
    resume: Resume = pickle.loads((Path(os.environ["CKPTFIX_WATCH"]) / RESUME).read_bytes())
    checkpoint, wanted = resume.checkpoint, resume.loader.optimizers[0]
    saved, file = checkpoint.optimizers[wanted.file], checkpoint.weights[0].file
    labels = {name: label for group in saved.groups for name, label in zip(group.names, group.labels, strict=True)}
    weights = {weight.name: weight for weight in checkpoint.weights if weight.name and weight.file == file}
    keys = {name: labels.get(name, weight.key) for name, weight in weights.items()}

    torch.distributed.init_process_group("gloo")
    model = build(checkpoint, saved, keys)
    optimizer, scheduler = optimizer_of(model, saved, keys), None
    if "lr_lambdas" in checkpoint.schedulers.get(wanted.scheduler_file or "", {}):
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    live_keys = {weight.key: keys[name] for name, weight in weights.items()}
    load_shards(model, optimizer, checkpoint.path / file, checkpoint.path / wanted.file, live_keys)
    if scheduler and wanted.scheduler_file:
        scheduler.load_state_dict(torch.load(checkpoint.path / wanted.scheduler_file, weights_only=True))
    for _ in range(10):  # The watcher ends the process at the first step that counts.
        model().backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


if __name__ == "__main__":
    main()
