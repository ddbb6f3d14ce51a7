"""A few numbers of the first step after a save. A resume that gets others has missed something, whatever that is."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase

from ckptfix.live.data import digests, steering
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.process import describing, plain_values

_SETTINGS = ("weight_decay", "momentum", "betas", "eps")
BATCH = "batch"  # This mark is no digest, but the number in its epoch of the batch that was trained on.
COUNT = "count "  # This comes before the name of each of the loop's counts, whose mark is its value.
INPUT = "input "  # This comes before the expression of each plain value that the script has changed.
_DEPTH, _SAMPLE = 3, 256


def of(accelerator: Any, loss: Any) -> dict[str, str]:
    """Return the marks of the backward pass that is about to run, by the words for each. This syncs the device."""
    groups = [group for optimizer in accelerate_api.optimizers(accelerator) for group in optimizer.param_groups]
    others = [*accelerate_api.registered(accelerator), *accelerate_api.models(accelerator)[1:]]
    marks = {
        "learning rate": of_rates(accelerator),
        "optimizer setting": digests.of_batch([group.get(name) for group in groups for name in _SETTINGS]),
        "EMA or second model": digests.of_batch([part for other in others for part in _samples(other)]),
    }
    layers = (layer for model in accelerate_api.models(accelerator)[:1] for layer in model.modules())
    means = [layer.running_mean for layer in layers if isinstance(layer, _NormBase) and layer.running_mean is not None]
    marks |= {"running mean in its batch norm": digests.of_batch(means[-1].cpu())} if means else {}
    return marks | ({"loss": digests.of_batch(loss.detach().cpu())} if torch.is_tensor(loss) else {})


def of_rates(accelerator: Any) -> str:
    """Return a digest of the learning rates."""
    groups = (group for optimizer in accelerate_api.optimizers(accelerator) for group in optimizer.param_groups)
    return digests.of_batch([float(group["lr"]) for group in groups if group.get("lr") is not None])


def of_frozen_weights(accelerator: Any) -> str:
    """Return a digest of the models' weights that no optimizer holds, and that the save may therefore lack."""
    held = set(map(id, describing.parameters(accelerate_api.optimizers(accelerator))))
    weights = (weight for model in accelerate_api.models(accelerator) for weight in model.parameters())
    return steering.of_tensors([weight for weight in weights if id(weight) not in held])


def after_step(accelerator: Any) -> dict[str, str]:
    """Return the mark of the step that has just been called, unless two unbroken runs would differ in it."""
    if accelerator.device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
        return {}
    return {"result": steering.of_tensors(describing.parameters(accelerate_api.optimizers(accelerator)))}


def _samples(saved: Any) -> Iterator[torch.Tensor]:
    """Yield the start of the last matrix that an object saves. Its other numbers may be records, such as times."""
    found = (part for part in plain_values.nested(saved.state_dict(), _DEPTH) if isinstance(part, torch.Tensor))
    matrices = [part for part in found if part.dim() > 1 and part.is_floating_point() and part.layout is torch.strided]
    yield from (matrix.detach().flatten()[:_SAMPLE].cpu() for matrix in matrices[-1:])


def difference(recorded: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """Return a clause on the first mark that differs, or None."""
    name = next((name for name, mark in now.items() if recorded.get(name, mark) != mark), None)
    return name and f"this step has another {name} than it had in the run that saved, so the resume is not exact"
