"""Tell from the save before whether a script now trains other layers than its run did.

An optimizer's state is loaded by position, so it fits any layers that have the same shapes.
"""

from collections.abc import Mapping

import torch

from ckptfix.core.checkpoint import Checkpoint, Name
from ckptfix.core.proof import Proof
from ckptfix.core.wording import count
from ckptfix.live.process.objects import Process
from ckptfix.live.process.tensors import equals
from ckptfix.saves import siblings


def compare(proof: Proof, process: Process, live: Mapping[Name, torch.Tensor], checkpoint: Checkpoint) -> None:
    """Fail if states have gone to matrices that the run left unchanged, and just such matrices did change."""
    previous = siblings.previous(checkpoint) if process.is_from_script else None
    with_state = {id(each) for optimizer in process.optimizers for each, state in optimizer.state.items() if state}
    if previous is None or not with_state:
        return
    files = {file: previous.tensors_in(file) for file in {weight.file for weight in checkpoint.weights}}
    matrices = [
        (weight.name, parameter, earlier)
        for weight in checkpoint.weights
        if weight.name and isinstance(parameter := live.get(weight.name), torch.nn.Parameter) and parameter.dim() > 1
        if (earlier := files[weight.file].get(weight.key)) is not None
    ]
    idle = {name: now.shape for name, now, earlier in matrices if id(now) in with_state and equals(now, earlier)}
    shapes = set(idle.values())
    left_out = ((name, now, earlier) for name, now, earlier in matrices if id(now) not in process.held)
    moved = {name: now.shape for name, now, earlier in left_out if now.shape in shapes and not equals(now, earlier)}
    if idle and sorted(idle.values()) == sorted(moved.values()) and siblings.is_of_same_run(previous, checkpoint):
        message = (
            f"the optimizer doesn't hold {count(len(moved), 'weight')} that the run has trained since "
            f"{previous.path.name}, and has given their state to others that it has not"
        )
        found = f"{min(idle)} in place of {min(moved)}"
        proof.fail("optimizer-detached", message, found, "freeze the same layers as the original run did")
