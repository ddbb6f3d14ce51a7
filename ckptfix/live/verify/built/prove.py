"""Build a run as its script would, load it through accelerate, compare, and step."""

import gc
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from unittest import mock

import diffusers
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import patch_environment
from diffusers.training_utils import EMAModel

from ckptfix.core.proof import Proof, Strength, UnverifiableError
from ckptfix.core.target import Method, Precision, Resume
from ckptfix.core.tensor import tensors_in
from ckptfix.live.process import compare, devices, naming
from ckptfix.live.process.devices import DTYPES
from ckptfix.live.process.diagnoses import StoppedError, stage
from ckptfix.live.process.objects import Process
from ckptfix.live.verify.built import guesses, optimizers, runs, stand_ins, trainer_models, trust
from ckptfix.live.verify.built.placement import Placement
from ckptfix.live.verify.built.runs import Run
from ckptfix.live.verify.cpu_half import rounded_products
from ckptfix.live.verify.overflow import OverflowFinder
from ckptfix.live.verify.steps import Steps
from ckptfix.saves import accelerate_state
from ckptfix.targets import base_model


def prove(resume: Resume, device: str | None, precision: Precision) -> Proof:
    """Return the proof for a run that loads through accelerate's `load_state`."""
    return by(_prove, resume, device, precision)


def by(
    action: Callable[[Proof, Resume, torch.device, Precision], None],
    resume: Resume,
    device: str | None,
    precision: Precision,
) -> Proof:
    """Run `action` on the chosen device, and return the proof that it filled in, with any error recorded there.

    The load is at the run's precision, and the step at `precision`.
    """
    proof = Proof(load_precision=resume.loader.precision, step_precision=precision)
    with suppress(StoppedError), stage(proof, None, "verify"):
        if not resume.loader.behavior.loads_itself:  # Those files are opened only by ckptfix's own reader.
            trust.require_safe_loads(resume)
        chosen = devices.choose(device)
        proof.device = devices.describe(chosen)
        try:
            with quiet_and_fresh(), _placed_on(chosen):
                action(proof, resume, chosen, _for_base(proof, resume, precision))
        finally:
            proof.peak_memory = devices.peak_memory(chosen)
    return proof


def _for_base(proof: Proof, resume: Resume, precision: Precision) -> Precision:
    """Return the step's precision. A base that is stored in 16 bits is never widened, since the run's may not be."""
    base = resume.target.base
    is_used = runs.uses_base(resume) or trainer_models.is_adapter(resume)
    if precision is not Precision.NO or not (base and is_used and base_model.is_below_32_bits(base)):
        return precision
    proof.step_precision = Precision.BF16  # It has the range of fp32, so nothing overflows that wouldn't there.
    proof.not_proved.append("a step in fp32: the base is stored in 16 bits, and would take twice the memory")
    return Precision.BF16


@contextmanager
def _placed_on(device: torch.device) -> Iterator[None]:
    """Have accelerate use this device, and load tensors that were saved on any other, which may not be here."""
    with (
        patch_environment(accelerate_torch_device=str(device)),
        mock.patch.object(torch.serialization, "default_restore_location", lambda storage, _: storage),
    ):
        yield


def _prove(proof: Proof, resume: Resume, device: torch.device, precision: Precision) -> None:
    checkpoint, loader, base = resume.checkpoint, resume.loader, resume.target.base
    with stage(proof, None, f"building the model{f' from {base.location}' if base else ''}"):
        placement = Placement.of(resume, device, precision)
        devices.require_memory(memory(resume, placement))
        run = runs.build(resume, placement)
        _describe(proof, run)
        process = _process(proof, run, placement)
        accelerator = Accelerator(
            mixed_precision=loader.precision.value, cpu=device.type == "cpu", device_placement=False
        )
        if loader.precision is Precision.FP16 and accelerator.scaler is None:  # accelerate makes none on a CPU.
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler(device.type)
        process.scaler = accelerator.scaler
        accelerator.register_load_state_pre_hook(run.load_hook)
        accelerator.prepare(*process.models, *process.optimizers, *process.schedulers)
        ema_file = checkpoint.average and checkpoint.average.file
        files = [file for file in checkpoint.listing if re.fullmatch(accelerate_state.CUSTOM, file)]
        files.sort(key=lambda file: (len(file), file))
        accelerator.register_for_checkpointing(
            *(run.average if file == ema_file else trust.Registered() for file in files)
        )
        if set(files) - {ema_file}:
            guesses.registered(proof)

    process.note_initial_values()
    with guesses.loading(proof, "loading"), trust.unopened_objects():
        accelerator.load_state(str(checkpoint.path))
    compare.just_loaded(proof, process, resume)
    compare.before_step(proof, process, resume)
    if not proof.failures:
        for model in process.models:
            accelerator.unwrap_model(model, keep_fp32_wrapper=False).train()  # This drops the load's autocast.
        names = {id(model): component for component, model in run.bare.items()}
        take_step(proof, resume, process, device, precision, run.loss, names)


def memory(resume: Resume, placement: Placement) -> int:
    """Return the least main memory that the proof needs, in bytes.

    That is the optimizer state and, on a CPU, the models and their gradients too.
    """
    checkpoint, base = resume.checkpoint, resume.target.base
    states = sum(tensor.nbytes for saved in checkpoint.optimizers.values() for tensor in tensors_in(saved.state))
    if placement.device.type != "cpu":
        return states
    trained = sum(tensor.numel for tensor in checkpoint.tensors.values()) * placement.trained.itemsize
    components = {name.component for name in checkpoint.tensors} if base and resume.loader.adapters else set()
    frozen = sum(
        torch.Size(shape).numel()
        for name, shape in (base.shapes if base else {}).items()
        if name.component in components
    )
    return states + 2 * trained + (0 if placement.quantization else frozen * placement.frozen.itemsize)


def _describe(proof: Proof, run: Run) -> None:
    """Record in the proof how real the built run is, and what had to be guessed to build it."""
    proof.strength = Strength.MODEL if run.denoiser is not None else Strength.STAND_IN
    can_have_base = run.resume.target.base is None and runs.uses_base(run.resume)
    if run.denoiser is None and run.is_real:
        guesses.forward_pass(proof, "the model's forward pass, which ckptfix doesn't know: give the training command")
    elif run.denoiser is None:
        remedy = "--base or the training command" if can_have_base else "the training command"
        is_whole_model = run.resume.loader.method is Method.ACCELERATE
        unfit = (
            "the weights lack the keys or shapes of --base" if is_whole_model else "--base can't serve this kind of run"
        )
        why = f", as {unfit}" if run.resume.target.base else ""
        reason = f"stand-ins were used{why}"
        guesses.stand_in_model(
            proof, f"the base model's forward pass and its own order of parameters: {reason}; give {remedy}"
        )
    elif hasattr(run.denoiser, "controlnet_blocks") or (
        hasattr(run.denoiser, "controlnet_mid_block") and not run.frozen
    ):
        proof.not_proved.append("the forward pass of the model that the ControlNet steers")
    elif type(run.denoiser).__name__ == "T2IAdapter" and not run.frozen:
        proof.not_proved.append("the forward pass of the model that the T2I-Adapter steers")
    if run.is_copied:
        guesses.adapter(proof)
    if stand_ins.has_wrapped_keys(run.resume):
        guesses.wrappers(proof)
    text = "your script and data: the load is the usual one for these files, and the batch is synthetic"
    guesses.loader(proof, run.resume, text, is_likely=not run.resume.loader.choice.is_custom)


def _process(proof: Proof, run: Run, placement: Placement) -> Process:
    """Cast the trained parameters as the script would, and build the optimizers, the schedulers and the EMA."""
    resume, loader, models = run.resume, run.resume.loader, list(run.models.values())
    is_narrow = loader.casts_trained and (loader.precision is Precision.BF16 or not resume.upcasts)
    dtype = DTYPES[loader.precision] if is_narrow else placement.trained
    all_parameters = [parameter for model in models for parameter in model.parameters()]
    for parameter in all_parameters:
        if parameter.requires_grad and parameter.dtype != torch.float64:
            parameter.data = parameter.data.to(dtype)
    live = naming.match(models, resume.checkpoint.model_tensors)
    if not loader.optimizers:
        raise UnverifiableError("it has no optimizer, so there is no step to take")
    built, has_true_order = [], True
    for wanted in loader.optimizers:
        arranged = optimizers.arrange(resume, wanted, models, live, is_real=run.is_real)
        built.append(optimizers.build(proof, resume, wanted, arranged.groups))
        has_true_order &= arranged.has_true_order
    guesses.order(proof, resume, has_true_order=has_true_order)
    saved_schedulers = enumerate(resume.checkpoint.schedulers.values())
    schedulers = [optimizers.scheduler(proof, built, index, state) for index, state in saved_schedulers]
    if resume.checkpoint.average:
        run.average = EMAModel(models[0].parameters())
    run.save_memory()
    return Process(models, built, schedulers, average=run.average, has_true_order=has_true_order)


def take_step(
    proof: Proof,
    resume: Resume,
    process: Process,
    device: torch.device,
    precision: Precision,
    loss_of: Callable[[int, torch.device, torch.dtype], torch.Tensor],
    names: dict[int, str],
) -> None:
    """Take training steps on synthetic batches until one decides the proof. `names` has the models' by their ids."""
    optimizer, is_fp16 = process.optimizers[0], precision is Precision.FP16
    if resume.loader.precision is Precision.BF16 and precision is not Precision.BF16:
        _widen(process)
    scaler = (process.scaler if is_fp16 else None) or torch.amp.GradScaler(device.type, enabled=is_fp16)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def step() -> None:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizers.step(optimizer, lambda: scaler.step(optimizer), loss)
        scaler.update()

    watch = OverflowFinder(names)
    steps = Steps(proof, watch, is_scaled=is_fp16)
    try:
        for seed in range(1000):  # `Steps` decides long before.
            with rounded_products(device, is_half=precision is not Precision.NO):
                autocast = torch.autocast(device.type, DTYPES[precision], enabled=precision is not Precision.NO)
                with stage(proof, None, "the forward pass, on a synthetic batch,"), autocast:
                    loss = loss_of(seed, device, DTYPES[precision])
                    loss = loss + stand_ins.loss_of_spares(process.models, optimizer, seed, DTYPES[precision])
                if steps.saw_loss(loss):
                    return
                with stage(proof, "step-failed", "the backward pass"):
                    torch.autograd.backward(scaler.scale(loss))
            with stage(proof, "step-failed", "the step"):
                if steps.take(optimizer, step):
                    return
                for scheduler in process.schedulers[:1]:
                    scheduler.step()
            for model in process.models:
                model.zero_grad()
    finally:
        watch.stop()


def _widen(process: Process) -> None:
    """Cast the trained parameters and optimizer state to fp32 in place, so the optimizers keep their parameters."""
    for parameter in process.held.values():
        parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    for state in (state for optimizer in process.optimizers for state in optimizer.state.values()):
        state.update(
            {key: value.float() for key, value in state.items() if torch.is_tensor(value) and value.is_floating_point()}
        )


@contextmanager
def quiet_and_fresh() -> Iterator[None]:
    """Silence the libraries, and reset accelerate's state before and after the block.

    accelerate keeps its precision and device in singletons, which would outlive one proof.
    """
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    _reset_accelerate()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        _reset_accelerate()
        gc.collect()


def _reset_accelerate() -> None:
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
