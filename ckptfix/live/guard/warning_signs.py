"""Signs, at the first step, that a script trains something other than what it loaded."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ckptfix.core.errors import ResumeError, UnsupportedError
from ckptfix.core.target import Resume
from ckptfix.core.tensor import tensors_in
from ckptfix.core.wording import count
from ckptfix.formats.torchzip import TorchZip
from ckptfix.live.guard import binding, messages
from ckptfix.live.guard.latest import CHOICE
from ckptfix.live.guard.loading import Loaded
from ckptfix.live.process import describing, naming, tensors
from ckptfix.live.process.compare import Process
from ckptfix.saves import accelerate_state as state
from ckptfix.saves.folder import TENSOR_SUFFIXES, Folder
from ckptfix.store import disk


def of_gradients(process: Process, held: Sequence[torch.Tensor]) -> None:
    if binding.has_idle_adapter(process.models, set(map(id, held))):
        raise ResumeError(
            "the model runs another adapter than the one that the optimizer holds, so it would learn nothing. "
            "Load by copying into the existing adapter, as PEFT's set_peft_model_state_dict does."
        )
    if all(parameter.grad is None for parameter in held) and _others_got_the_gradients(held):
        raise ResumeError(
            "none of the optimizer's parameters got a gradient, so the run would stop learning without a word. "
            "Load by copying into the existing parameters."
        )


def of_unloaded_weights(process: Process, load: Loaded) -> None:
    """The script has had until now to load, by its own means, the weights that ckptfix found no file for."""
    process = replace(process, initial=load.unsaved)
    left = [
        parameter for key, parameter in process.held.items() if key in load.unsaved and process.is_initial(parameter)
    ]
    weights = count(len(left), "trained weight")
    if left and load.is_understood:
        raise ResumeError(
            f"{load.folder} lacks {weights} outside the prepared models, and training would start there again. "
            "Keep all that is trained in a model that is given to `prepare`."
        )
    if left and len(left) == len(load.unsaved) and _has_other_values(load.copy or load.folder, left):
        raise ResumeError(f"loading {load.folder} left all {weights} as they began")


def _has_other_values(folder: Path, parameters: Sequence[torch.Tensor]) -> bool:
    """Return whether the folder has tensors for these, and none is equal. The script may have loaded them earlier."""
    files, by_shape = Folder(folder, disk.listing(folder), reads_values=False), defaultdict(list)
    for name in files.files:
        if name.endswith(TENSOR_SUFFIXES) and not re.fullmatch(f"{state.OPTIMIZERS}|random_states.*", name):
            with suppress(UnsupportedError):
                content = files.peek(name).content
                for tensor in tensors_in(
                    content and (content.value if isinstance(content, TorchZip) else content.tensors)
                ):
                    by_shape[tensor.shape].append(tensor)
    if not all(tuple(parameter.shape) in by_shape for parameter in parameters):
        return False
    largest = max(parameters, key=torch.numel)
    return not any(tensors.equals(largest, tensor) for tensor in by_shape[tuple(largest.shape)])


def _others_got_the_gradients(trained: Sequence[torch.Tensor]) -> bool:
    """Parameters of the same shapes, which no optimizer holds. A step with no gradients at all may be meant."""
    optimizers = (describing.bare(each) for each in naming.instances(torch.optim.Optimizer))
    held = set(map(id, describing.parameters(each for each in optimizers if "param_groups" in vars(each))))
    others = Counter(p.shape for p in naming.instances(torch.nn.Parameter) if id(p) not in held and p.grad is not None)
    return 2 * (Counter(parameter.shape for parameter in trained) & others).total() > len(trained)


def of_optimizer(optimizer: Any, process: Process, resume: Resume) -> None:
    saved = resume.checkpoint.optimizers
    if not any(own.state for own in saved.values()):
        return
    loaded = process.optimizers[: min(len(saved), len(resume.loader.optimizers))]
    late = process.optimizers[len(loaded) : len(saved)]  # These were prepared after the load, and have files.
    is_new = not optimizer.state and all(optimizer is not other for other in loaded)
    if is_new and loaded and not late and all(_kind(other) is not _kind(optimizer) for other in loaded):
        # Nobody builds another kind by accident. The run has come to a new phase.
        messages.say(f"warning: the script steps a new {_kind(optimizer).__name__}, so the restored state is not used")
    elif is_new or (loaded and any(not other.state for other in late)):
        message = "the script steps a new optimizer, and not one with the saved state"
        if loaded or CHOICE.asked or CHOICE.picked:
            raise ResumeError(f"{message}. Give it to `prepare` before `load_state`.")
        messages.say(f"warning: {message}")  # It may only have wanted the weights.
    elif _has_new_scheduler(optimizer, process):
        messages.say("warning: the scheduler starts again from step 0. Give it to `prepare`, so that it is saved too")


def _kind(optimizer: Any) -> type:
    return type(describing.bare(optimizer))


def _has_new_scheduler(optimizer: Any, process: Process) -> bool:
    every = naming.instances(torch.optim.lr_scheduler.LRScheduler)
    own = [each for each in every if describing.bare(vars(each).get("optimizer")) is optimizer]
    is_prepared = any(describing.bare(each.optimizer) is optimizer for each in process.schedulers)
    return bool(own) and not is_prepared and all(getattr(each, "last_epoch", 0) <= 0 for each in own)
