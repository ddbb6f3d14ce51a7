"""From `prepare` or a load until the first optimizer step: catch what the script does to its parameters in between."""

import os
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ckptfix.core.errors import ResumeError
from ckptfix.core.target import Resume
from ckptfix.core.wording import count
from ckptfix.live.guard import (
    binding,
    comparing,
    messages,
    preparation,
    ranks,
    reloading,
    reports,
    stops,
    torch_hooks,
    warning_signs,
)
from ckptfix.live.guard.binding import Snapshot
from ckptfix.live.guard.latest import CHOICE
from ckptfix.live.guard.loading import Loaded
from ckptfix.live.guard.preparation import ReadyCheckpoint
from ckptfix.live.process import describing, naming, tensors
from ckptfix.live.process.compare import SAMPLE_SIZE, Process
from ckptfix.trainers import run_folder


class FirstStep:
    def __init__(self, accelerator: Any, process: Callable[[], Process], stop: stops.Stop) -> None:
        self._accelerator, self._process, self._stop = accelerator, process, stop
        self._snapshot: Snapshot | None = None
        self._parameters: set[int] = set()
        self._load: Loaded | None = None  # Until the first step after it.
        self._models: list[weakref.ref[torch.nn.Module]] = []  # Those that it was loaded into.
        self._as_loaded: str | None = None  # None until something has been loaded or compared.
        self._has_run = self._has_told_ranks = False
        self.has_stepped = False

    @property
    def _resume(self) -> Resume | None:
        """A run that goes back to a checkpoint after it has trained is no resume, and may do what it likes next."""
        return self._load.resume if self._load and not self.has_stepped else None

    def arm(self) -> None:
        self.disarm()
        if not self._accelerator._optimizers:
            return
        process, self._has_run = self._process(), False
        self._parameters = {id(parameter) for model in process.models for parameter in model.parameters()}
        if self._models and not any(model() in process.models for model in self._models):  # As after `free_memory`.
            self._load = None
        self._snapshot = Snapshot(process.models, process.held.values())
        torch_hooks.listen(self, [*binding.wrappers(process.models), *process.models])

    def disarm(self) -> None:
        self._snapshot, self._parameters = None, set()
        torch_hooks.forget(self)

    def has(self, optimizer: Any) -> bool:
        return any(describing.bare(prepared) is optimizer for prepared in self._accelerator._optimizers)

    def is_trained_by(self, optimizer: Any) -> bool:
        return not self._parameters.isdisjoint(map(id, describing.parameters([optimizer])))

    def running(self) -> None:
        self._has_run = True
        with self._stop.catching(self._asked_for()), stops.attempting("the first forward pass"):
            self._before_forward()

    def stepping(self, optimizer: Any) -> None:
        with self._stop.catching(self._asked_for()), stops.attempting("the first step"):
            self._before_step(optimizer)
        load, self._load, self.has_stepped = self._load, None, True
        CHOICE.asked = CHOICE.picked = None  # A notebook's next run may well start afresh.
        self.disarm()
        if load and load.copy:
            preparation.discard_copy(load.copy)

    def widen(self, optimizers: Sequence[Any]) -> int:
        accelerator = self._accelerator
        widened = binding.widen(optimizers, has_autocast=accelerator.native_amp, has_scaler=bool(accelerator.scaler))
        if widened:
            messages.say(f"keeping {count(widened, 'trained parameter')} in fp32, which fp16 training needs")
        return widened

    def secure(self) -> bool:
        """Undo what would keep the optimizer from training the model. Return whether a parameter had to change."""
        if rebound := self._snapshot.rebind() if self._snapshot else 0:
            messages.say(reports.rebound(rebound))
        return bool(self.widen(self._accelerator._optimizers) or rebound)

    def loaded(self, load: Loaded) -> None:
        self._load, self._as_loaded, CHOICE.was_loaded = load, "", True
        process = self._process()
        self._models = [weakref.ref(model) for model in process.models]
        self.arm()
        if self._resume:
            self._as_loaded = _glance(process)

    def _before_forward(self) -> None:
        was_changed, process = self.secure(), self._process()
        wrappers = binding.wrappers(process.models)
        if any([binding.resync(wrapper) for wrapper in wrappers]):  # noqa: C419
            messages.say("the parameters had changed since `prepare`, so DDP was made to share their gradients again")
        self._compare(process, may_mend=was_changed)

    def _before_step(self, optimizer: Any) -> None:
        process, held = self._process(), describing.parameters([optimizer])
        has_gradients = any(parameter.grad is not None for parameter in held)
        if not self.has_stepped:
            warning_signs.of_gradients(process, held)
        if not self._has_run and has_gradients:  # The script calls its models' parts itself, or has compiled them.
            self._compare(process, may_mend=False)
        elif not self._has_run:  # The step's closure has yet to call them.
            self._before_forward()
        if self._load and not self.has_stepped:
            warning_signs.of_unloaded_weights(process, self._load)
        if self._resume:
            warning_signs.of_optimizer(optimizer, process, self._resume)

    def _compare(self, process: Process, *, may_mend: bool) -> None:
        if self.has_stepped:
            return
        if not self._has_told_ranks:
            self._has_told_ranks = True
            folder = self._load.folder if self._load else self._asked_for()
            with stops.attempting("the ranks' agreement on a checkpoint"):
                ranks.require_agreement(folder, process.optimizers, binding.wrappers(process.models))
        if self._as_loaded is None:
            self._as_loaded = ""
            if not CHOICE.was_loaded:  # If another Accelerator has loaded, the command's checkpoint is that one's.
                self._compare_unloaded(process)
        elif self._load and self._resume and self._as_loaded != _glance(process):
            self._compare_again(process, self._resume, self._load.initial, may_mend=may_mend)

    def _compare_again(self, process: Process, resume: Resume, initial: dict[int, str], *, may_mend: bool) -> None:
        """The script has changed its weights or its optimizer's state since the load."""
        process.optimizers = process.optimizers[: len(resume.loader.optimizers)]
        process.schedulers, process.scaler = [], None  # A script may well move those on.
        process.average = naming.average() if resume.checkpoint.average else None
        if may_mend:
            reloading.weights(process, resume, trusts_script=True)
        adjusted = reloading.adjusted(replace(process, initial=initial), resume)
        resume = comparing.without_settings(resume)  # It may also set its own rate.
        comparing.require_equal(process, resume, excused="weights-not-restored" if adjusted else None)
        if adjusted:
            messages.say(f"warning: the script has altered {count(adjusted, 'restored weight')} before its first step")

    def _compare_unloaded(self, process: Process) -> None:
        """The script never called `load_state`. It may have loaded some other way, or not at all."""
        folder = self._asked_for()
        if folder is None:
            return _tell_of_fresh_start(process)
        with preparation.reading(folder):
            inspection = preparation.judged(folder, describing.target(self._accelerator, process))
            resume = inspection and inspection.resume
            if not (inspection and resume and resume.checkpoint.weights):
                message = f"{folder} was NOT compared with the process: the script loads it by its own means, if at all"
                return messages.say(message)
            process.average = naming.average() if resume.checkpoint.average else None
            differences = comparing.require_equal(process, resume)
        for line in reports.of_load(ReadyCheckpoint(folder, inspection), resume, differences, []):
            messages.say(line)
        return None

    def _asked_for(self) -> Path | None:
        """Return the checkpoint that the command names, or that `latest` came to."""
        asked, run = CHOICE.asked, CHOICE.run
        named = [Path(asked), *([run / Path(asked).name] if run else [])] if asked and asked != "latest" else []
        return CHOICE.picked or next((path for path in named if os.path.isdir(path)), None)  # noqa: PTH112


def _tell_of_fresh_start(process: Process) -> None:
    asked, run = CHOICE.asked, CHOICE.run
    older = run_folder.read(run).checkpoints if run and run.is_dir() else ()
    if not older or any(optimizer.state for optimizer in process.optimizers):
        return
    if asked and re.fullmatch(r"checkpoint[-_]\d+", Path(asked).name):
        raise ResumeError(
            f"there is no {asked}, so the script would start again at step 0 and save over its checkpoints. "
            f"Resume from {older[-1]}, or leave the flag out to start again."
        )
    messages.say(f"nothing was resumed: training starts at step 0, although there is a {older[-1]}")


def _glance(process: Process) -> str:
    """Return a digest of the weights and the optimizers' state. Schedule-free optimizers move weights by design."""
    optimizers = [optimizer for optimizer in process.optimizers if "train_mode" not in optimizer.param_groups[0]]
    states = (state for optimizer in optimizers for state in optimizer.state.values() if isinstance(state, dict))
    values = [*describing.parameters(optimizers), *(value for state in states for value in state.values())]
    return tensors.digest(filter(describing.is_plain, values), SAMPLE_SIZE)
