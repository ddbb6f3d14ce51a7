"""Signs, at the first step, that a script trains something other than what it loaded."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from ckptfix.errors import ResumeError
from ckptfix.hook import voice
from ckptfix.hook.latest import INTENT
from ckptfix.live import naming
from ckptfix.live.compare import Process
from ckptfix.live.guard import describing
from ckptfix.target import Resume


def others_got_the_gradients(own: Sequence[torch.Tensor]) -> bool:
    """Parameters of the same shapes, which no optimizer holds. A step with no gradients at all may be meant."""
    optimizers = (describing.bare(each) for each in naming.instances(torch.optim.Optimizer))
    held = set(map(id, describing.parameters(each for each in optimizers if "param_groups" in vars(each))))
    others = Counter(p.shape for p in naming.instances(torch.nn.Parameter) if id(p) not in held and p.grad is not None)
    return 2 * (Counter(parameter.shape for parameter in own) & others).total() > len(own)


def of_optimizer(optimizer: Any, process: Process, resume: Resume) -> None:
    saved = resume.checkpoint.optimizers
    if not any(own.state for own in saved.values()):
        return
    loaded = process.optimizers[: min(len(saved), len(resume.loader.optimizers))]
    if not optimizer.state and all(optimizer is not own for own in loaded):
        message = "the script steps a new optimizer, and not one with the saved state"
        if loaded or INTENT.asked or INTENT.picked:
            raise ResumeError(f"{message}. Give it to `prepare` before `load_state`.")
        voice.say(f"warning: {message}")  # It may only have wanted the weights.
    elif _has_new_scheduler(optimizer, process):
        voice.say("warning: the scheduler starts again from step 0. Give it to `prepare`, so that it is saved too")


def _has_new_scheduler(optimizer: Any, process: Process) -> bool:
    every = naming.instances(torch.optim.lr_scheduler.LRScheduler)
    own = [each for each in every if describing.bare(vars(each).get("optimizer")) is optimizer]
    is_prepared = any(describing.bare(each.optimizer) is optimizer for each in process.schedulers)
    return bool(own) and not is_prepared and all(getattr(each, "last_epoch", 0) <= 0 for each in own)
