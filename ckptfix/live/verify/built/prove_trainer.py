"""Resume a checkpoint in a real Trainer, compare, and let it take a step."""

from dataclasses import replace
from functools import cached_property
from itertools import chain
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from accelerate import PartialState

from ckptfix.core.proof import ORDER, Proof, Strength
from ckptfix.core.target import Precision, Resume
from ckptfix.core.wording import count
from ckptfix.live.process import compare, devices, naming, trainer_process
from ckptfix.live.process.devices import DTYPES
from ckptfix.live.process.diagnoses import StoppedError, stage
from ckptfix.live.verify.built import guesses, optimizers, prove, stand_ins, trainer_models
from ckptfix.live.verify.built.placement import Placement
from ckptfix.live.verify.built.trainer_models import Built
from ckptfix.live.verify.cpu_half import rounded_products
from ckptfix.live.verify.overflow import OverflowFinder
from ckptfix.live.verify.steps import Steps
from ckptfix.trainers.transformers import trainer_state
from ckptfix.trainers.transformers.rules import adapter_unloadable
from ckptfix.trainers.transformers.trainer_state import ARGUMENTS, RANDOM_STATE, SCHEDULER

_ATTEMPTS = 100  # `Steps` decides long before.


def prove_trainer(resume: Resume, device: str | None, precision: Precision) -> Proof:
    """Return the proof for a run of transformers' Trainer."""
    proof = prove.by(_prove, resume, device, precision)
    # The model that was built here is one that the Trainer can load, and the run's was not.
    if proof.holds and (unloadable := next(adapter_unloadable.check(resume), None)):
        proof.obstacle = f"the files are sound, but the run won't resume as it is: {unloadable.message}"
    return proof


def _prove(proof: Proof, resume: Resume, chosen: torch.device, precision: Precision) -> None:
    base = resume.target.base
    with TemporaryDirectory(prefix="ckptfix-") as output:
        with stage(proof, None, f"building the model{f' from {base.location}' if base else ''}"):
            placement = Placement.of(resume, chosen, precision)
            devices.require_memory(prove.memory(resume, placement))
            built = trainer_models.build(resume, placement)
            placement.move(built.model)
            _describe(proof, built, resume)
            trainer = _VerifyingTrainer(proof, resume, built, chosen, output)
        try:
            with guesses.loading(proof, "the Trainer's load"):
                trainer.train(str(resume.checkpoint.path))
        finally:
            trainer.watch.stop()


def _describe(proof: Proof, built: Built, resume: Resume) -> None:
    """Record in the proof how real the built model is, and what had to be guessed to build it."""
    proof.strength = Strength.MODEL if built.has_inputs else Strength.STAND_IN
    if not built.is_real:
        is_adapter = trainer_models.is_adapter(resume)
        remedy = "--base or the training command" if is_adapter and not resume.target.base else "the training command"
        text = f"the model's forward pass and its own order of parameters: stand-ins were used; give {remedy}"
        guesses.stand_in_model(proof, text)
    elif not built.has_inputs:
        text = "the model's forward pass, whose inputs ckptfix doesn't know: give the training command"
        guesses.forward_pass(proof, text)
    if built.unsaved:
        text = f"the {count(built.unsaved, 'weight')} that the run neither trained nor saved: random ones were used"
        proof.guess("the frozen weights", text)
    if built.is_copied and trainer_models.is_adapter(resume):
        guesses.adapter(proof)
    elif trainer_models.is_adapter(resume) and not stand_ins.is_plain_lora(resume):
        proof.may_explain("which parameter each of this adapter's keys stands for", {"weights-not-restored"})
    if stand_ins.has_wrapped_keys(resume):
        guesses.wrappers(proof)
    if trainer_models.has_own_loader(resume):
        text = "your Trainer's own load: only the main model was loaded, and not by your subclass"
        guesses.loader(proof, resume, text, is_likely=False)
    else:
        text = "your script and data: the Trainer was transformers' own, and its batch synthetic"
        guesses.loader(proof, resume, text, is_likely=True)


def _is_fused(resume: Resume) -> bool:
    """Return whether the Trainer's arguments ask for fused AdamW.

    A group that torch saved says whether it was fused, so the saved arguments count only if no group does.
    """
    checkpoint, optim = resume.checkpoint, trainer_state.stated(resume.target, "optim")
    groups = (group for saved in checkpoint.optimizers.values() for group in saved.groups)
    if optim is None and not any("fused" in group.settings for group in groups):
        optim = checkpoint.settings.get(ARGUMENTS, {}).get("optim")
    return optim == "adamw_torch_fused"


class _OnOneDevice(transformers.TrainingArguments):  # type: ignore[misc]
    """These arguments keep to accelerate's device. The stock ones choose cuda:0, and spread over every GPU."""

    @cached_property
    def _setup_devices(self) -> torch.device:
        self.distributed_state, self._n_gpu = PartialState(cpu=self.use_cpu), 0 if self.use_cpu else 1
        device: torch.device = self.distributed_state.device
        return device


class _VerifyingTrainer(transformers.Trainer):  # type: ignore[misc]
    """A Trainer that loads and steps as any other does, but on ckptfix's loss, and that fills in the proof."""

    def __init__(self, proof: Proof, resume: Resume, built: Built, device: torch.device, output: str) -> None:
        self._proof, self._resume, self._built, self._device = proof, resume, built, device
        self._precision = proof.step_precision or Precision.NO
        arguments = _OnOneDevice(
            output,
            max_steps=(resume.checkpoint.step or 0) + _ATTEMPTS,
            optim="sgd",  # `create_optimizer` keeps only its groups.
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
        data = range(1 << 16)
        super().__init__(built.model, arguments, lambda _: {"seed": torch.zeros(1)}, data)
        self.remove_callback(transformers.PrinterCallback)
        self._has_true_order, self._loss = False, torch.zeros(())
        # accelerate makes no scaler on a CPU.
        if resume.loader.scaler_file in resume.checkpoint.listing or self._precision is Precision.FP16:
            self.accelerator.scaler = torch.amp.GradScaler(device.type)
        self._initial = trainer_process.initial_values(built.model)
        self.watch = OverflowFinder({id(built.model): "model"})
        self._steps = Steps(proof, self.watch, is_scaled=self.accelerator.scaler is not None)

    def create_optimizer(self, *args: Any) -> Any:
        """Build the run's optimizer, on the Trainer's own groups if the model is real and the run had those."""
        proof, resume, (wanted,) = self._proof, self._resume, self._resume.loader.optimizers
        stock = super().create_optimizer(*args)
        if (saved := resume.checkpoint.optimizers.get(wanted.file)) is None:
            return stock
        groups = [group["params"] for group in stock.param_groups]
        is_grouped_alike = list(map(len, groups)) == [len(group.names) for group in saved.groups]
        is_grouped_alike = is_grouped_alike and optimizers.shapes_fit(saved, list(chain(*groups)))
        with stage(proof, None, "building the optimizer"):
            arranged = optimizers.Arrangement(groups, has_true_order=True)
            if not (self._built.is_real and is_grouped_alike):
                live = naming.match([self.model], resume.checkpoint.model_tensors)
                arranged = optimizers.arrange(resume, wanted, [self.model], live, is_real=self._built.is_real)
            self.optimizer = optimizers.build(proof, resume, wanted, arranged.groups, is_fused=_is_fused(resume))
        self._has_true_order = arranged.has_true_order
        guesses.order(proof, resume, has_true_order=arranged.has_true_order)
        if self._built.is_real and not is_grouped_alike:
            proof.guess(ORDER, "that your script makes the saved groups: they are not the Trainer's own")
        return self.optimizer

    def create_scheduler(self, *_: Any, **__: Any) -> Any:
        saved = self._resume.checkpoint.schedulers.get(SCHEDULER, {"lr_lambdas": None})
        self.lr_scheduler = optimizers.scheduler(self._proof, [self.optimizer], 0, saved)
        return self.lr_scheduler

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._built.is_copied:
            stand_ins.copy_into([self.model], self._resume)
        else:
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_rng_state(self, checkpoint: str) -> None:
        """Load the RNG state, compare the process with the checkpoint, and have each step judged.

        The Trainer loads the RNG state last, just before the first forward pass.
        """
        super()._load_rng_state(checkpoint)
        proof, resume, optimizer = self._proof, self._resume, self.optimizer
        process = trainer_process.process(self, resume, self._initial)
        process.is_from_script, process.has_true_order = False, self._has_true_order
        compare.just_loaded(
            proof, process, replace(resume, loader=replace(resume.loader, random_state_file=RANDOM_STATE))
        )
        compare.at_step(proof, self.state.global_step, resume)
        compare.before_step(proof, process, resume)
        if proof.failures:
            raise StoppedError
        bare, real_step = optimizer.optimizer, optimizer.step

        def step() -> None:
            with stage(proof, "step-failed", "the step"):
                if self._steps.take(bare, lambda: optimizers.step(bare, real_step, self._loss)):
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
            loss = loss + stand_ins.loss_of_spares([self.model], self.optimizer, self.state.global_step, dtype)
        self._loss = loss.detach()
        if self._steps.saw_loss(loss):
            raise StoppedError
        return loss
