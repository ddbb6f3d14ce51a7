"""Catch what the script does to its parameters between `prepare` or a load and the first optimizer step."""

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
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.guard import (
    binding,
    comparing,
    fallback,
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
from ckptfix.live.process.objects import SAMPLE_SIZE, Process
from ckptfix.targets.scripts import reverting
from ckptfix.trainers import own_folder, run_folder


class FirstStep:
    """The checks that one Accelerator's run gets at its first forward pass and its first optimizer step."""

    def __init__(self, accelerator: Any, process: Callable[[], Process], stop: stops.Stop) -> None:
        self._accelerator, self._process, self._stop = accelerator, process, stop
        self._snapshot: Snapshot | None = None
        self._parameters: set[int] = set()
        self._load: Loaded | None = None  # A load is kept until the first step after it.
        self._models: list[weakref.ref[torch.nn.Module]] = []  # The checkpoint was loaded into these.
        self._loaded_digest: str | None = None  # It is None until something has been loaded or compared.
        self._in_train_mode: set[int] = set()  # These schedule-free optimizers were in train mode before the load.
        self._has_run_forward = self._has_checked_ranks = False
        self.has_stepped = False

    @property
    def _resume(self) -> Resume | None:
        """Return the loaded checkpoint to compare with, or None if there is none or the run has taken a step.

        A run that goes back to a checkpoint after it has trained is no resume, and may do what it likes next.
        """
        return self._load.resume if self._load and not self.has_stepped else None

    def arm(self) -> None:
        """Take a snapshot of the models and wait for the next forward pass and step, if there is an optimizer."""
        self.disarm()
        if not accelerate_api.optimizers(self._accelerator):
            return
        process, self._has_run_forward = self._process(), False
        self._parameters = {id(parameter) for model in process.models for parameter in model.parameters()}
        if self._models and not any(model() in process.models for model in self._models):  # `free_memory` does this.
            self._load = None
        self._snapshot = Snapshot(process.models, process.held.values())
        torch_hooks.listen(self, [*binding.wrappers(process.models), *process.models])

    def disarm(self) -> None:
        self._snapshot, self._parameters = None, set()
        torch_hooks.forget(self)

    def has(self, optimizer: Any) -> bool:
        """Return whether this Accelerator prepared `optimizer`."""
        return any(describing.bare(prepared) is optimizer for prepared in accelerate_api.optimizers(self._accelerator))

    def is_trained_by(self, optimizer: Any) -> bool:
        return not self._parameters.isdisjoint(map(id, describing.parameters([optimizer])))

    def running(self) -> None:
        """Run the checks that come before the first forward pass."""
        self._has_run_forward = True
        with self._stop.catching(self._asked_for()), stops.attempting("the first forward pass"):
            self._before_forward()

    def stepping(self, optimizer: Any) -> None:
        """Run the checks that come before the first optimizer step, and stop listening."""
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
        return bool(self.widen(accelerate_api.optimizers(self._accelerator)) or rebound)

    def loading(self) -> None:
        """Note what a load is about to replace."""
        self.secure()
        optimizers = map(describing.bare, accelerate_api.optimizers(self._accelerator))
        self._in_train_mode = {id(optimizer) for optimizer in optimizers if optimizer.param_groups[0].get("train_mode")}

    def loaded(self, load: Loaded) -> None:
        """Note a finished load, and wait for the first step after it."""
        self._load, self._loaded_digest, CHOICE.was_loaded = load, "", True
        process = self._process()
        if CHOICE.asked == "latest" and CHOICE.picked and load.folder.resolve() in fallback.before(CHOICE.picked):
            messages.say(f"warning: the script took {load.folder.name} for `latest`, and {CHOICE.picked.name} is newer")
        self._models = [weakref.ref(model) for model in process.models]
        self.arm()
        if self._resume:
            self._loaded_digest = _state_digest(process)

    def _before_forward(self) -> None:
        was_changed, process = self.secure(), self._process()
        wrappers = binding.wrappers(process.models)
        if any([binding.resync(wrapper) for wrapper in wrappers]):  # noqa: C419
            messages.say("the parameters had changed since `prepare`, so DDP was made to share their gradients again")
        self._compare(process, may_reload=was_changed)
        if self._load and any(model.training for model in process.models):
            # A script that had not yet put one in train mode will do so itself, maybe after an evaluation.
            _put_in_train_mode([optimizer for optimizer in process.optimizers if id(optimizer) in self._in_train_mode])

    def _before_step(self, optimizer: Any) -> None:
        process, held = self._process(), describing.parameters([optimizer])
        has_gradients = any(parameter.grad is not None for parameter in held)
        if not self.has_stepped:
            warning_signs.of_gradients(process, held)
        if (
            not self._has_run_forward and has_gradients
        ):  # The script calls its models' parts itself, or has compiled them.
            self._compare(process, may_reload=False)
        elif not self._has_run_forward:  # The step's closure has yet to call them.
            self._before_forward()
        if self._load and not self.has_stepped:
            warning_signs.of_unloaded_weights(process, self._load)
        if self._resume:
            warning_signs.of_optimizer(optimizer, process, self._resume)
        if self._load:
            _put_in_train_mode([optimizer])

    def _compare(self, process: Process, *, may_reload: bool) -> None:
        """Check once that the ranks agree, and compare with the checkpoint if the state is unchecked or has changed."""
        if self.has_stepped:
            return
        if not self._has_checked_ranks:
            self._has_checked_ranks = True
            folder = self._load.folder if self._load else self._asked_for()
            with stops.attempting("the ranks' agreement on a checkpoint"):
                ranks.require_agreement(folder, process.optimizers, binding.wrappers(process.models))
        if self._loaded_digest is None:
            self._loaded_digest = ""
            if not CHOICE.was_loaded:  # If another Accelerator has loaded, the command's checkpoint is that one's.
                self._compare_unloaded(process)
        elif self._load and self._resume:
            if self._loaded_digest != _state_digest(process):
                self._compare_again(process, self._resume, self._load.initial, may_reload=may_reload)
            comparing.require_side_weights(replace(process, initial=self._load.initial), self._resume)

    def _compare_again(self, process: Process, resume: Resume, initial: dict[int, str], *, may_reload: bool) -> None:
        """Compare again, because the script has changed its weights or its optimizer's state since the load."""
        process.optimizers = process.optimizers[: len(resume.loader.optimizers)]
        process.schedulers, process.scaler = [], None  # A script may well advance those.
        process.average = naming.find_ema() if resume.checkpoint.average else None
        if may_reload:
            reloading.weights(process, resume, trusts_script=True)
        adjusted = reloading.adjusted(replace(process, initial=initial), resume)
        resume = comparing.without_settings(resume)  # It may also set its own learning rate.
        by_design = reverting.differences_by_design(resume.target.command)
        excused = by_design | ({"weights-not-restored"} if adjusted else set())
        differences = comparing.require_equal(process, resume, excused=excused)
        if adjusted:
            messages.say(f"warning: the script has altered {count(adjusted, 'restored weight')} before its first step")
        elif any(difference.code in by_design for difference in differences):
            messages.say(
                f"warning: the script has replaced restored state before its first step. {warning_signs.PHASE}"
            )

    def _compare_unloaded(self, process: Process) -> None:
        """Compare the process with the checkpoint that was asked for, although `load_state` was never called.

        The script may have loaded it some other way, or not at all.
        """
        folder = self._asked_for()
        if folder is None:
            return _check_fresh_start(process)
        with preparation.reading(folder):
            inspection = preparation.inspect_if_understood(folder, describing.target(self._accelerator, process))
            resume = inspection and inspection.resume
            if not (inspection and resume and resume.checkpoint.weights):
                message = f"{folder} was NOT compared with the process: the script loads it by its own means, if at all"
                return messages.say(message)
            process.average = naming.find_ema() if resume.checkpoint.average else None
            differences = comparing.require_equal(process, resume)
            if own_folder.is_save(folder):  # What a library's loader would make of its files doesn't matter.
                inspection = replace(inspection, findings=())
        for line in reports.of_load(ReadyCheckpoint(folder, inspection), resume, differences, []):
            messages.say(line)
        return None

    def _asked_for(self) -> Path | None:
        """Return the checkpoint that the command names, or that `latest` came to."""
        asked, run = CHOICE.asked, CHOICE.run
        named = [Path(asked), *([run / Path(asked).name] if run else [])] if asked and asked != "latest" else []
        return CHOICE.picked or next((path for path in named if os.path.isdir(path)), None)  # noqa: PTH112


def _put_in_train_mode(optimizers: Sequence[Any]) -> None:
    """Switch back the schedule-free optimizers that a load has left in eval mode, in which they refuse to step."""
    for optimizer in optimizers:
        if optimizer.param_groups[0].get("train_mode") is False and hasattr(optimizer, "train"):
            optimizer.train()
            messages.say("the load left the schedule-free optimizer in eval mode, so it was put in train mode")


def _check_fresh_start(process: Process) -> None:
    """Warn if training starts at step 0 beside older checkpoints, or raise if the one asked for is missing."""
    asked, run = CHOICE.asked, CHOICE.run
    saves = run_folder.read(run).checkpoints if run and run.is_dir() else ()
    older = list(filter(run_folder.is_for_load_state, saves))
    if not older or any(optimizer.state for optimizer in process.optimizers):
        return
    if asked and re.fullmatch(r"checkpoint[-_]\d+", Path(asked).name):
        raise ResumeError(
            f"there is no {asked}, so the script would start again at step 0 and save over its checkpoints. "
            f"Resume from {older[-1]}, or leave the flag out to start again."
        )
    messages.say(f"nothing was resumed: training starts at step 0, although there is a {older[-1]}")


def _state_digest(process: Process) -> str:
    """Return a digest of the weights and the optimizers' state.

    Schedule-free optimizers are left out, since they move weights by design.
    """
    optimizers = [optimizer for optimizer in process.optimizers if "train_mode" not in optimizer.param_groups[0]]
    states = (state for optimizer in optimizers for state in optimizer.state.values() if isinstance(state, dict))
    values = [*describing.parameters(optimizers), *(value for state in states for value in state.values())]
    return tensors.digest(filter(tensors.is_plain, values), SAMPLE_SIZE)
