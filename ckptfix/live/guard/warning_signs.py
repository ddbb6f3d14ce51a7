"""Look for signs, at the first step, that a script trains something other than what it loaded."""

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
from ckptfix.formats.detect import value_of
from ckptfix.live.guard import binding, messages
from ckptfix.live.guard.latest import CHOICE
from ckptfix.live.guard.loading import Loaded
from ckptfix.live.process import describing, late_loads, naming, tensors
from ckptfix.live.process.objects import Process
from ckptfix.saves import accelerate_state as state
from ckptfix.saves.folder import TENSOR_SUFFIXES, Folder
from ckptfix.store import disk
from ckptfix.targets.scripts import reverting

PHASE = "That is right if a new phase of training begins here"


def of_gradients(process: Process, held: Sequence[torch.Tensor]) -> None:
    """Raise if the gradients go to another LoRA adapter, or to other parameters, than the optimizer holds."""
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
    """Raise if trained weights that ckptfix found no file for were evidently never loaded.

    The script has had until now to load them by its own means.
    """
    process = replace(process, initial=load.unsaved)
    unchanged = [
        parameter for key, parameter in process.held.items() if key in load.unsaved and process.is_initial(parameter)
    ]
    weights = count(len(unchanged), "trained weight")
    if unchanged and load.is_understood:
        raise ResumeError(
            f"{load.folder} lacks {weights} outside the prepared models, and training would start there again. "
            "Keep all that is trained in a model that is given to `prepare`."
        )
    if unchanged and len(unchanged) == len(load.unsaved) and _has_other_values(load.copy or load.folder, unchanged):
        raise ResumeError(f"loading {load.folder} left all {weights} as they began")


def _has_other_values(folder: Path, parameters: Sequence[torch.Tensor]) -> bool:
    """Return whether the folder has tensors for these, and none is equal. The script may have loaded them earlier."""
    files, by_shape = Folder(folder, disk.listing(folder), reads_values=False), defaultdict(list)
    for name in files.files:
        if name.endswith(TENSOR_SUFFIXES) and not re.fullmatch(f"{state.OPTIMIZERS}|random_states.*", name):
            with suppress(UnsupportedError):
                for tensor in tensors_in(value_of(files.peek(name).content)):
                    by_shape[tensor.shape].append(tensor)
    if not all(tuple(parameter.shape) in by_shape for parameter in parameters):
        return False
    largest = max(parameters, key=torch.numel)
    return not any(tensors.equals(largest, tensor) for tensor in by_shape[tuple(largest.shape)])


def _others_got_the_gradients(trained: Sequence[torch.Tensor]) -> bool:
    """Return whether most of these have a twin of the same shape that got a gradient and that no optimizer holds.

    A step with no gradients at all may be intended.
    """
    optimizers = (describing.bare(optimizer) for optimizer in naming.instances(torch.optim.Optimizer))
    held = set(
        map(id, describing.parameters(optimizer for optimizer in optimizers if "param_groups" in vars(optimizer)))
    )
    others = Counter(p.shape for p in naming.instances(torch.nn.Parameter) if id(p) not in held and p.grad is not None)
    return 2 * (Counter(parameter.shape for parameter in trained) & others).total() > len(trained)


def of_optimizer(optimizer: Any, process: Process, resume: Resume) -> None:
    """Raise or warn if the script steps an optimizer without the saved state, or has a scheduler that starts again."""
    saved = resume.checkpoint.optimizers
    if not any(saved_optimizer.state for saved_optimizer in saved.values()):
        return
    loaded = process.optimizers[: min(len(saved), len(resume.loader.optimizers))]
    late = process.optimizers[len(loaded) : len(saved)]  # These were prepared after the load, and have files.
    is_new = not optimizer.state and all(optimizer is not other for other in loaded)
    if is_new and not late and _may_be_new_phase(optimizer, loaded, resume):
        name = _kind(optimizer).__name__
        messages.say(f"warning: the script steps a new {name}, so the restored state is not used. {PHASE}")
    elif is_new or (loaded and any(not other.state for other in late)):
        message = "the script steps a new optimizer, and not one with the saved state"
        if loaded or CHOICE.asked or CHOICE.picked:
            raise ResumeError(f"{message}. Give it to `prepare` before `load_state`.")
        messages.say(f"warning: {message}")  # It may only have wanted the weights.
    elif _has_new_scheduler(optimizer, process) and not _has_registered_scheduler(resume):
        messages.say(
            "warning: the scheduler starts again from step 0, so the resume is not exact. "
            "Give it to `prepare`, so that it is saved too"
        )


def _may_be_new_phase(optimizer: Any, loaded: Sequence[Any], resume: Resume) -> bool:
    """Return whether the training loop builds optimizers, or this one is of another kind, which is no accident."""
    is_other_kind = bool(loaded) and all(_kind(other) is not _kind(optimizer) for other in loaded)
    return is_other_kind or "moments-not-restored" in reverting.differences_by_design(resume.target.command)


def _kind(optimizer: Any) -> type:
    return type(describing.bare(optimizer))


def _has_registered_scheduler(resume: Resume) -> bool:
    """Return whether a scheduler was saved as a registered object. One that is stepped by epoch may well be at 0."""
    return any(isinstance(saved, dict) and "last_epoch" in saved for saved in resume.checkpoint.custom_objects.values())


def _has_new_scheduler(optimizer: Any, process: Process) -> bool:
    is_prepared = any(describing.bare(scheduler.optimizer) is optimizer for scheduler in process.schedulers)
    return not is_prepared and late_loads.has_restarted_schedule(optimizer)
