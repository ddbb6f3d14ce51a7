"""Resume a checkpoint in a real Trainer, compare, and let it take a step."""

from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from ckptfix.checkpoint import OptimizerKind
from ckptfix.layouts.trainer_state import OPTIMIZER, RANDOM_STATE, SCHEDULER
from ckptfix.live import compare, devices, naming, optimizers, prove, trainer_models
from ckptfix.live.cpu_half import rounded_products
from ckptfix.live.devices import DTYPES
from ckptfix.live.diagnoses import StoppedError, stage
from ckptfix.live.guard import trainer_process
from ckptfix.live.overflow import Watch
from ckptfix.live.steps import Steps
from ckptfix.live.trainer_models import Built
from ckptfix.proof import Proof, Strength
from ckptfix.target import Precision, Resume

_OPTIMS = {OptimizerKind.ADAMW: "adamw_torch", OptimizerKind.ADAFACTOR: "adafactor", OptimizerKind.SGD: "sgd"}
_ATTEMPTS = 100  # `Steps` decides long before.


def prove_trainer(resume: Resume, device: str | None, precision: Precision) -> Proof:
    return prove.by(_prove, resume, device, precision)


def _prove(proof: Proof, resume: Resume, chosen: torch.device, precision: Precision) -> None:
    base = resume.target.base
    with TemporaryDirectory(prefix="ckptfix-") as output:
        with stage(proof, None, f"building the model{f' from {base.location}' if base else ''}"):
            devices.require_memory(prove.memory(resume, chosen, precision))
            built = trainer_models.build(resume, DTYPES[precision])
            _describe(proof, built, resume)
            trainer = _Rehearsal(proof, resume, built, chosen, output)
        try:
            with stage(proof, "load-failed", "the Trainer's load"):
                trainer.train(str(resume.checkpoint.path))
        finally:
            trainer.watch.stop()


def _describe(proof: Proof, built: Built, resume: Resume) -> None:
    proof.strength = Strength.MODEL if built.has_inputs else Strength.STAND_IN
    if not built.is_real:
        remedy = "--base or " * bool(resume.checkpoint.adapter and not resume.target.base)
        proof.not_proved.append(
            f"the model's forward pass and its own order of parameters: stand-ins were used; give {remedy}"
            "the training command"
        )
    elif not built.has_inputs:
        proof.not_proved.append(
            "the model's forward pass, whose inputs ckptfix doesn't know: give the training command"
        )
    proof.not_proved.append("your script and data: the Trainer was real, and its batch synthetic")


class _Rehearsal(transformers.Trainer):  # type: ignore[misc]
    """It loads and steps as any Trainer does. Only the loss is ckptfix's."""

    def __init__(self, proof: Proof, resume: Resume, built: Built, device: torch.device, output: str) -> None:
        self._proof, self._resume, self._built, self._device = proof, resume, built, device
        self._precision = proof.step_precision or Precision.NO
        arguments = transformers.TrainingArguments(
            output,
            max_steps=(resume.checkpoint.step or 0) + _ATTEMPTS,
            optim=_OPTIMS.get(resume.loader.optimizers[0].kind, "adamw_torch"),
            use_cpu=device.type == "cpu",
            per_device_train_batch_size=1,
            max_grad_norm=0.0,  # It can't unscale with a scaler that it didn't make.
            ignore_data_skip=True,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)
        if device.type != "cpu":
            arguments.__dict__["_setup_devices"] = device
        data = range(1 << 16)
        super().__init__(built.model, arguments, lambda _: {"seed": torch.zeros(1)}, data)
        self.remove_callback(transformers.PrinterCallback)
        self._has_true_order = False
        if (
            resume.loader.scaler_file in resume.checkpoint.listing or self._precision is Precision.FP16
        ):  # accelerate makes none on a CPU.
            self.accelerator.scaler = torch.amp.GradScaler(device.type)
        self._initial = trainer_process.initial_values(built.model)
        self.watch = Watch({id(built.model): "model"})
        self._steps = Steps(proof, self.watch, is_scaled=self.accelerator.scaler is not None)

    def create_optimizer(self, *args: Any) -> Any:
        """The Trainer's own, unless the run had other groups, or the model's order is one that ckptfix made up."""
        resume, (wanted,) = self._resume, self._resume.loader.optimizers
        own, saved = super().create_optimizer(*args), resume.checkpoint.optimizers.get(OPTIMIZER)
        is_grouped_alike = [len(group["params"]) for group in own.param_groups] == list(map(len, wanted.groups))
        self._has_true_order = self._built.is_real and wanted.kind in _OPTIMS
        self._has_true_order &= is_grouped_alike or bool(saved and saved.certainty.has_names)
        if saved and not self._has_true_order:
            live = naming.match([self.model], resume.checkpoint.model_tensors)
            every = list(self.model.parameters())
            self.optimizer = optimizers.build(resume, wanted, every, live, is_real=self._built.is_real)
            if self._built.is_real and not is_grouped_alike:
                self._proof.not_proved.append("that your script makes the saved groups: they are not the Trainer's own")
        return self.optimizer

    def create_scheduler(self, *_: Any, **__: Any) -> Any:
        saved = self._resume.checkpoint.schedulers.get(SCHEDULER, {"lr_lambdas": None})
        self.lr_scheduler = optimizers.scheduler(self.optimizer, saved)
        return self.lr_scheduler

    def _load_rng_state(self, checkpoint: str) -> None:
        """That comes last, just before the first forward pass."""
        super()._load_rng_state(checkpoint)
        proof, resume, optimizer = self._proof, self._resume, self.optimizer
        process = trainer_process.process(self, resume, self._initial)
        process.is_foreign, process.has_true_order = False, self._has_true_order
        compare.just_loaded(
            proof, process, replace(resume, loader=replace(resume.loader, random_state_file=RANDOM_STATE))
        )
        compare.at_step(proof, self.state.global_step, resume)
        compare.before_step(proof, process, resume)
        if proof.failures:
            raise StoppedError
        real_step = optimizer.step

        def step() -> None:
            with stage(proof, "step-failed", "the step"):
                if self._steps.take(optimizer.optimizer, real_step):
                    raise StoppedError

        optimizer.step = step

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        is_half = self._precision is not Precision.NO
        with rounded_products(self._device, is_half=is_half), stage(self._proof, "step-failed", "the backward pass"):
            return super().training_step(*args, **kwargs)

    def compute_loss(self, *_: Any, **__: Any) -> torch.Tensor:
        dtype, device = DTYPES[self._precision], self._device
        autocast = torch.autocast(device.type, dtype, enabled=self._precision is not Precision.NO)
        with stage(self._proof, None, "the forward pass, on a synthetic batch,"), autocast:
            loss = self._built.loss(self.state.global_step, device, dtype)
        if self._steps.saw_loss(loss):
            raise StoppedError
        return loss
