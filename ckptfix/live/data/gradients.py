"""Keep the gradients of parameters that no optimizer holds.

Nothing zeroes those, so they add up over the whole run. Flux's script leaves them on the text encoder's embeddings, and
they then go into the norm by which it clips every other gradient.
"""

from collections.abc import Mapping
from typing import Any

import torch

from ckptfix.core.position import States
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.process import describing, naming
from ckptfix.live.process.tensors import is_plain

_MOST_BYTES = 32 << 20
_ROW_NUMBER = torch.int64


def unheld(accelerator: Any) -> dict[str, torch.nn.Parameter]:
    """Return the prepared models' parameters that are in no prepared optimizer, by name."""
    optimizers = accelerate_api.optimizers(accelerator)
    held = set(map(id, describing.parameters(optimizers)))
    return {
        f"{index}.{name}": parameter
        for index, model in enumerate(accelerate_api.models(accelerator) if optimizers else ())
        for name, parameter in naming.bare(model).named_parameters()
        if id(parameter) not in held
    }


def snapshot(parameters: Mapping[str, torch.nn.Parameter]) -> dict[str, bytes] | None:
    """Return the numbers of each gradient's nonzero rows, followed by those rows, or None if they are too many."""
    states, room = {}, _MOST_BYTES
    for name, parameter in parameters.items():
        if parameter.grad is None or not parameter.grad.numel():
            continue
        if not is_plain(parameter.grad):
            return None
        matrix = _as_matrix(parameter.grad)
        rows = matrix.ne(0).any(1).nonzero().flatten()
        if (room := room - len(rows) * matrix[0].numel() * matrix.element_size()) < 0:
            return None
        if len(rows):
            states[name] = b"".join(part.cpu().view(torch.uint8).numpy().tobytes() for part in (rows, matrix[rows]))
    return states


def restore(parameters: Mapping[str, torch.nn.Parameter], states: States) -> None:
    for name in states.keys() & parameters.keys():
        gradient = torch.zeros(parameters[name].shape, dtype=parameters[name].dtype, device="cpu")
        matrix, data = _as_matrix(gradient), torch.frombuffer(bytearray(states[name]), dtype=torch.uint8)
        count = len(data) // (_ROW_NUMBER.itemsize + matrix[0].numel() * matrix.element_size())
        rows, values = data.tensor_split([count * _ROW_NUMBER.itemsize])
        matrix[rows.view(_ROW_NUMBER)] = values.view(matrix.dtype).reshape(count, -1)
        parameters[name].grad = gradient.to(parameters[name].device)


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(len(tensor) if tensor.dim() > 1 else 1, -1)
