"""Keep the gradients that are left on parameters at a save, and that training goes on to use.

Nothing zeroes those of parameters that no optimizer holds, so they add up over the whole run. Flux's script leaves them
on the text encoder's embeddings, and they then go into the norm by which it clips every other gradient. A GAN that
zeroes only after each step leaves those of the generator's loss on its discriminator.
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


def parameters(accelerator: Any) -> dict[str, torch.nn.Parameter]:
    """Return the prepared models' parameters by name."""
    return {
        f"{index}.{name}": parameter
        for index, model in enumerate(accelerate_api.models(accelerator))
        for name, parameter in naming.bare(model).named_parameters()
    }


def left_over(accelerator: Any, *, is_accumulating: bool) -> dict[str, torch.nn.Parameter]:
    """Return the parameters whose gradients the script doesn't zero before its next backward pass.

    If one of its optimizers has none by now, it zeroes after each step, so those of the others are still to be used.
    """
    optimizers = accelerate_api.optimizers(accelerator)
    zeroes_after_step = len(optimizers) > 1 and not is_accumulating and any(map(_is_zeroed, optimizers))
    zeroed = set() if zeroes_after_step else set(map(id, describing.parameters(optimizers)))
    return {name: each for name, each in parameters(accelerator).items() if optimizers and id(each) not in zeroed}


def _is_zeroed(optimizer: Any) -> bool:
    """Return whether an optimizer has no gradients. One that waits for a later stage of the run doesn't count."""
    gradients = (each.grad for each in describing.parameters([optimizer]) if each.grad is not None)
    is_waiting = not optimizer.state and "betas" in optimizer.param_groups[0]
    return not is_waiting and all(is_plain(gradient) and not gradient.any() for gradient in gradients)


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
