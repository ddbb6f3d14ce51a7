"""Watch a script load its checkpoint and take a step, write a report, and end the process."""

import gc
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from ckptfix.core.checkpoint import State
from ckptfix.core.proof import Proof, Strength
from ckptfix.core.target import Precision, Resume
from ckptfix.core.wording import listed
from ckptfix.live.data.continuing import Outcome
from ckptfix.live.data.tracker import Tracker
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.launch import arming
from ckptfix.live.process import (
    compare,
    custom_loader,
    describing,
    devices,
    diagnoses,
    late_loads,
    naming,
    schedules,
    trainer_process,
    winding,
)
from ckptfix.live.process.objects import Process
from ckptfix.live.process.tensors import digest
from ckptfix.live.verify import leaving
from ckptfix.live.verify.cpu_half import rounded_products
from ckptfix.live.verify.overflow import OverflowFinder
from ckptfix.live.verify.script_run import RESUME, RankReport
from ckptfix.live.verify.steps import Steps
from ckptfix.rules import unchecked
from ckptfix.rules.command import settings_overridden
from ckptfix.targets import choice
from ckptfix.targets.command import redacted
from ckptfix.targets.scripts import reverting
from ckptfix.trainers.transformers.rules import arguments_differ

_EXACT = "an exact resume"


def _settings(group: State) -> State:
    """Copy a group's settings. Tensors are cloned, since a scheduler changes a tensor learning rate in place."""
    return {key: value.clone() if torch.is_tensor(value) else value for key, value in group.items()}


def _note_position(proof: Proof, outcome: Outcome, rank: int) -> None:
    """Record whether the script, as under the hook, went on with the batch that the record names."""
    if outcome.obstacle:
        proof.guess(_EXACT, f"the data position, which the hook would leave alone, since {outcome.obstacle}")
    checked = ", with the recorded samples and values" if outcome.was_next_batch_compared else ""
    if outcome.where:
        proof.proved.append(f"under the hook the data goes on {outcome.where}{checked}")
    for caveat in outcome.caveats:
        proof.guess(_EXACT, f"{_EXACT}: {caveat}")
    if outcome.caveats or rank:  # Only the step of rank 0 is recorded.
        return
    if outcome.was_step_compared:
        proof.not_proved.append("any state that the script never saves, and that shows only after the first loss")
    elif outcome.where:
        proof.not_proved.append("any state that the script never saves, since no later step is recorded to compare")


class Watcher:
    """The receiver of one process's intercepted calls. It builds the proof, and ends the process once it has one."""

    def __init__(self, work: Path) -> None:
        self._work, self._proof = work, Proof(Strength.SCRIPT)
        self._resume: Resume = pickle.loads((work / RESUME).read_bytes())
        self._asked_device: str | None = arming.orders(work)["device"]
        self._accelerator: Any = None
        self._trainer: Any = None
        self._call = "told the Trainer to resume" if self._resume.loader.behavior.runs_loop else "called load_state"
        self._initial: dict[int, str] = {}
        self._at_load: tuple[list[Any], ...] = ([], [], [], [])
        self._loaded_groups: dict[int, list[State]] = {}
        self._loaded_schedules: dict[int, State] = {}
        self._stepped: list[Any] = []  # This holds an optimizer that took the place of the one that was loaded.
        self._jump: str | None = None
        self._built_schedules: Mapping[tuple[int, str], str] = {}
        # The load was right, and the training loop may cause failures of these codes.
        self._by_design: set[str] = set()
        self._watch: OverflowFinder | None = None
        self._steps: Steps | None = None
        self._has_loaded = self._is_stepping = False
        self._data: Tracker | None = None

    def started(self, accelerator: Any) -> None:
        """Record a new Accelerator's device and precision. Give up if its engine or device rules out the proof."""
        proof, self._accelerator = self._proof, accelerator
        proof.device = devices.describe(accelerator.device)
        if engine := accelerate_api.engine(accelerator):
            self._give_up(f"ckptfix can't compare a run under {engine} with its files")
        if self._asked_device not in (None, accelerator.device.type):
            self._give_up(
                f"the script finds no {self._asked_device} device, or chooses {accelerator.device.type} itself"
            )
        if devices.is_plug_in(accelerator.device.type):
            devices.choose(str(accelerator.device))  # The RNG state is loaded into torch's current device.
        position = self._resume.checkpoint.position
        if position and (position.loop or position.next_step):
            self._data = Tracker(accelerator)
        known = {precision.value: precision for precision in Precision}
        proof.load_precision = proof.step_precision = known.get(accelerator.mixed_precision)
        if accelerator.mixed_precision == "fp16" and accelerator.scaler is None:  # accelerate makes none on a CPU.
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler(accelerator.device.type)

    def prepared(self) -> None:
        """Note the seed at the moment at which the hook does, since a script may set another before its load."""
        if self._data:
            self._data.prepared()

    def require_same_stage(self, trainer: Any) -> None:
        """Give up if this Trainer saves beside the checkpoint's run, as the first of a script's several stages does."""
        command, run = self._resume.target.command, self._resume.checkpoint.path.resolve().parent
        output, stand_in = Path(trainer.args.output_dir).resolve(), self._work / "out"
        if command and output.is_relative_to(stand_in):
            output = Path(command.flags.get("output_dir") or "").resolve() / output.relative_to(stand_in)
        if output != run and output.parent == run.parent != Path.cwd() and any(output.glob("checkpoint-*")):
            self._give_up(f"the script first trains in `{output.name}`, and this checkpoint is of `{run.name}`")

    def training(self, trainer: Any) -> str:
        """Check the arguments of a Trainer that is about to resume, and return the folder that it is to load."""
        self._trainer, self._initial = trainer, trainer_process.initial_values(trainer.model)
        for finding in arguments_differ.check(replace(self._resume, target=trainer_process.target(trainer))):
            if finding.needs:
                self._proof.fail(finding.code, finding.message, needs=finding.needs)
            elif finding.code == unchecked.CODE:
                self._proof.guess("the Trainer's arguments", f"the place in the data: {finding.message}")
        return str(self._work / "out" / self._resume.checkpoint.path.resolve().name)

    def attempting(self, load: Callable[[], Any]) -> Any:
        """Call `load` and return its result. If it raises, record the error and end the process."""
        try:
            return load()
        except Exception as error:
            output, name = str(self._work / "out"), self._resume.checkpoint.path.resolve().name
            if output in str(error) and name not in str(error):
                missed = self._redacted(str(error)).replace(output, "OUTPUT")
                self._give_up(f"the script needs more of its output folder than the checkpoint: {missed}")
            diagnoses.record(self._proof, error, "load-failed", "loading", self._redacted)
            self._end()

    def _compare_warm_start(self, optimizer: Any, as_built: Sequence[State]) -> None:
        """Fail if the load has given an optimizer settings that a repair chose, in place of the script's."""
        pairs = zip(optimizer.param_groups, as_built, strict=False) if not optimizer.state else ()
        if keys := {key for pair in pairs for key in settings_overridden.made_up_settings(self._resume, *pair)}:
            message = f"the optimizer was rebuilt with other {listed(sorted(keys))} than the script has"
            self._proof.fail(
                settings_overridden.CODE, message, needs="resume under `ckptfix run`, which takes the script's"
            )

    def loading(self, load: Callable[[], Any]) -> Any:
        """Run the script's last or only load, and check or record whatever the script may change before its step."""
        process = self._process()
        process.note_initial_values()
        self._initial, self._by_design, built = process.initial | self._initial, set(), process.built_schedules
        as_built = [(each, list(map(_settings, each.param_groups))) for each in process.optimizers]
        result = self.attempting(load)
        self._has_loaded = True
        for optimizer, groups in as_built:
            self._compare_warm_start(optimizer, groups)
        if self._trainer:
            compare.at_step(self._proof, self._trainer.state.global_step, self._resume)
        proof, process = self._proof, self._process()
        self.attempting(lambda: compare.just_loaded(proof, process, self._resume, self._accelerator.process_index))
        self._at_load = proof.proved, proof.not_proved, proof.findings, proof.guesses
        # A script may set the learning rate itself before each batch, and that is no fault of the load.
        self._loaded_groups = {
            id(optimizer): list(map(_settings, optimizer.param_groups)) for optimizer in process.optimizers
        }
        self._loaded_schedules = {id(scheduler): dict(scheduler.state_dict()) for scheduler in process.schedulers}
        self._jump = next(schedules.jumps(process.schedulers, self._resume), None)
        self._jump = self._jump or next(schedules.replaced(built, process.schedulers), None)
        self._built_schedules = built
        if by_design := reverting.differences_by_design(self._resume.target.command):
            self._compare()
            self._by_design = set() if proof.failures else by_design
        self._start_watching()
        if self._data:
            self._data.loaded(self._resume.checkpoint.path, self._resume)
        if any("train_mode" in group for optimizer in process.optimizers for group in optimizer.param_groups):
            self._judge()  # A schedule-free optimizer changes the weights as soon as training starts.
        return result

    def backward(self, loss: torch.Tensor, backward: Callable[[], Any]) -> Any:
        """Check the loss and run the backward pass. End the process instead if the loss decides the proof."""
        steps = self._judge()
        if outcome := self._data and self._data.backward(loss):
            _note_position(self._proof, outcome, self._accelerator.process_index)
        if steps.saw_loss(loss):
            self._end()
        with rounded_products(loss.device, is_half=self._accelerator.native_amp):
            return backward()

    def stepping(self, optimizer: Any, step: Callable[[], Any]) -> None:
        """Run and judge a prepared optimizer's step, and end the process once the proof is decided."""
        # With gradient accumulation, only some calls are steps.
        if not optimizer.gradient_state.sync_gradients or winding.is_step_of(optimizer):
            step()
            return
        steps, self._is_stepping = self._judge(), True
        loaded = accelerate_api.optimizers(self._accelerator)[: len(self._resume.checkpoint.optimizers)]
        if not (self._stepped or any(optimizer is prepared for prepared in loaded)):
            self._stepped = [optimizer.optimizer]
            self._compare()
        try:
            is_decided = steps.take(optimizer.optimizer, step)
        except Exception as error:
            diagnoses.record(self._proof, error, "step-failed", "the step", self._redacted)
            self._end()
        self._is_stepping = False
        if is_decided:
            trained = (
                parameter
                for model in self._process().models
                for parameter in model.parameters()
                if parameter.requires_grad
            )
            self._end(digest(trained) if self._accelerator.num_processes > 1 else None)

    def stepping_unprepared(self, optimizer: Any) -> None:
        """Give up if a torch optimizer steps other than within the step of a prepared optimizer."""
        if not (self._is_stepping or winding.is_step_of(optimizer)):
            self._give_up("the script steps an optimizer that it never gave to accelerate's `prepare`")

    def crashed(self, error: BaseException) -> NoReturn:
        """Record the script's uncaught exception, and end the process. Missing a file of the save is a failure."""
        folder = self._resume.checkpoint.path.resolve().name
        lacks_file = isinstance(error, FileNotFoundError) and f"{folder}/" in str(error)
        code = "load-failed" if lacks_file and self._steps is None else None
        diagnoses.record(self._proof, error, code, "the script", self._redacted)
        self._end()

    def exited(self) -> NoReturn:
        """Record that the script ended before the proof was decided, and end the process."""
        if self._steps is None:
            self._give_up("the script ended before its first step; it may need a higher --max_train_steps")
        self._steps.ran_out()
        self._end()

    def _process(self) -> Process:
        """Return the script's models, optimizers, schedulers, scaler and EMA as they are now."""
        accelerator = self._accelerator
        optimizers = self._stepped or [optimizer.optimizer for optimizer in accelerate_api.optimizers(accelerator)]
        schedulers = [scheduler.scheduler for scheduler in accelerate_api.schedulers(accelerator)]
        if self._stepped or len(schedulers) < len(self._resume.checkpoint.schedulers):
            # Those that accelerate wasn't given were not loaded, unless the script did that itself.
            others = naming.instances(torch.optim.lr_scheduler.LRScheduler)
            all_schedulers = {id(scheduler): scheduler for scheduler in (*schedulers, *others)}.values()
            schedulers = [
                scheduler
                for scheduler in all_schedulers
                if any(describing.bare(scheduler.optimizer) is bare for bare in optimizers)
            ]
        models = [naming.bare(model) for model in accelerate_api.models(accelerator)]
        if models and self._trainer and custom_loader.overrides(self._trainer, "_load_from_checkpoint"):
            part = custom_loader.saved_part(models[0], self._resume.checkpoint.model_tensors)
            models = models if part is None else [part, *models[1:]]
        return Process(
            models,
            optimizers,
            schedulers,
            accelerator.scaler if self._resume.checkpoint.scalers or not self._trainer else None,
            naming.find_ema() if self._resume.checkpoint.average else None,
            is_from_script=True,
            initial=self._initial,
            loaded_groups=self._loaded_groups,
            loaded_schedules=self._loaded_schedules,
        )

    def _redacted(self, text: str) -> str:
        command = self._resume.target.command
        return redacted(text, command) if command else text

    def _start_watching(self) -> OverflowFinder:
        self._watch = self._watch or OverflowFinder({})
        return self._watch

    def _judge(self) -> Steps:
        """Return the judge of the steps. The first call also compares the process with the checkpoint.

        That usually waits for the first backward pass, since a script may go on loading after `load_state`.
        """
        if self._steps is None:
            self._compare()
            late_loads.compare(self._proof, self._process(), self._resume)
            self._note_unsaved_scheduler()
            if not self._trainer and choice.is_own_script(self._resume.target):
                self._proof.not_proved.append(
                    "that the script restores its own count of steps and epochs, and all else that it keeps"
                )
            self._steps = Steps(self._proof, self._start_watching(), is_scaled=self._accelerator.scaler is not None)
        return self._steps

    def _note_unsaved_scheduler(self) -> None:
        """Note a scheduler that is at its start, and that accelerate has no file for."""
        checkpoint, optimizers = self._resume.checkpoint, self._process().optimizers
        if checkpoint.schedulers or not any(optimizer.state for optimizer in optimizers):
            return
        if any(map(late_loads.has_restarted_schedule, optimizers)):
            self._proof.guess("the schedule", "that the schedule goes on: the script's scheduler is at its step 0")

    def _compare(self) -> None:
        """Compare the process with the checkpoint, and replace the results of any earlier comparison."""
        proof = self._proof
        proof.proved, proof.not_proved, proof.findings, proof.guesses = map(list, self._at_load)
        gc.collect()  # A hook's temporary copy of a model or an EMA must not be taken for the real one.
        compare.before_step(proof, self._process(), self._resume)
        if expected := [finding for finding in proof.failures if finding.code in self._by_design]:
            proof.findings = [finding for finding in proof.findings if finding not in expected]
            text = "that a new phase of training begins here: the load was right, and the script then replaced state"
            proof.guess("the script's new phase", text)
        if ending := schedules.early_end(self._built_schedules, self._process().schedulers):
            proof.fail("state-not-restored", ending, needs="resume with the run's original length")
        elif self._jump:
            proof.guess("the schedule", f"that the schedule is the run's: {self._jump}")
        average = self._resume.checkpoint.average
        if self._resume.checkpoint.custom_objects.keys() - {average and average.file}:
            proof.guess("the registered objects", "what the script's own objects made of the custom checkpoints")
        if not self._has_loaded and proof.failures:
            proof.findings = []
            needs = "give the command whatever flag makes the script resume from this checkpoint"
            proof.fail("load-failed", f"the script never {self._call}, and trains from the start", needs=needs)
        elif not self._has_loaded:
            proof.not_proved.append("the random state: the script never called load_state")

    def _give_up(self, obstacle: str) -> NoReturn:
        self._proof.obstacle = obstacle
        self._end()

    def _end(self, weights: str | None = None) -> NoReturn:
        """Write this rank's report and end the process. `weights` is a digest of the trained weights."""
        accelerator = self._accelerator
        rank, ranks = (
            (accelerator.process_index, accelerator.num_processes) if accelerator else leaving.rank_and_ranks()
        )
        self._proof.peak_memory = devices.peak_memory(accelerator.device if accelerator else torch.device("cpu"))
        report = RankReport(self._proof, rank, ranks, weights)
        leaving.write_report(self._work, report)
        leaving.leave(self._work, report)
