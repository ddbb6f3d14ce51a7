"""Build a run as its script would, load it through accelerate, compare, and step."""

import gc
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import diffusers
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from diffusers.training_utils import EMAModel

from ckptfix.formats.tensor import tensors_in
from ckptfix.layouts import accelerate_state
from ckptfix.live import compare, devices, guesses, naming, optimizers, runs, stand_ins, trust
from ckptfix.live.compare import Process
from ckptfix.live.cpu_half import rounded_products
from ckptfix.live.devices import DTYPES
from ckptfix.live.diagnoses import StoppedError, stage
from ckptfix.live.overflow import Watch
from ckptfix.live.runs import Run
from ckptfix.live.steps import Steps
from ckptfix.proof import Proof, Strength, UnverifiableError
from ckptfix.target import Precision, Resume


def prove(resume: Resume, device: str | None, precision: Precision) -> Proof:
    return by(_prove, resume, device, precision)


def by(
    action: Callable[[Proof, Resume, torch.device, Precision], None],
    resume: Resume,
    device: str | None,
    precision: Precision,
) -> Proof:
    """The load is at the run's own precision, and the step at this one."""
    proof = Proof(load_precision=resume.loader.precision, step_precision=precision)
    try:
        trust.require_safe_loads(resume)
        chosen = devices.choose(device)
    except UnverifiableError as error:
        proof.obstacle = str(error)
        return proof
    proof.device = devices.describe(chosen)
    with quiet_and_fresh(), suppress(StoppedError):
        action(proof, resume, chosen, precision)
    proof.peak_memory = devices.peak_memory(chosen)
    return proof


def _prove(proof: Proof, resume: Resume, device: torch.device, precision: Precision) -> None:
    checkpoint, loader, base = resume.checkpoint, resume.loader, resume.target.base
    with stage(proof, None, f"building the model{f' from {base.location}' if base else ''}"):
        devices.require_memory(memory(resume, device, precision))
        run = runs.build(resume, DTYPES[precision])
        for model in run.bare.values():
            model.to(device)
        _describe(proof, run)
        process = _process(proof, run, device)
        accelerator = Accelerator(
            mixed_precision=loader.precision.value, cpu=device.type == "cpu", device_placement=False
        )
        if loader.precision is Precision.FP16 and accelerator.scaler is None:  # accelerate makes none on a CPU.
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler(device.type)
        process.scaler = accelerator.scaler
        accelerator.register_load_state_pre_hook(run.load_hook)
        accelerator.prepare(*process.models, *process.optimizers, *process.schedulers)
        listed = checkpoint.average and checkpoint.average.file
        files = [file for file in checkpoint.listing if re.fullmatch(accelerate_state.CUSTOM, file)]
        files.sort(key=lambda file: (len(file), file))
        accelerator.register_for_checkpointing(*(run.average if f == listed else trust.Registered() for f in files))
        if set(files) - {listed}:
            guesses.registered(proof)

    process.note_initial_values()
    with guesses.loading(proof, "loading"), trust.unopened_objects():
        accelerator.load_state(str(checkpoint.path))
    compare.just_loaded(proof, process, resume)
    compare.before_step(proof, process, resume)
    if not proof.failures:
        for model in process.models:
            accelerator.unwrap_model(model, keep_fp32_wrapper=False).train()  # Drops the load's own autocast.
        _step(proof, run, process, device, precision)


def memory(resume: Resume, device: torch.device, precision: Precision) -> int:
    """The least that it takes of the main memory: what is loaded, and on a CPU the gradients and the frozen model."""
    checkpoint, base = resume.checkpoint, resume.target.base
    saved = sum(4 * tensor.numel for tensor in checkpoint.tensors.values())
    states = sum(tensor.nbytes for own in checkpoint.optimizers.values() for tensor in tensors_in(own.state))
    components = {name.component for name in checkpoint.tensors} if base and resume.loader.adapters else set()
    frozen = sum(torch.Size(s).numel() for n, s in (base.shapes if base else {}).items() if n.component in components)
    return saved + states + (saved + frozen * DTYPES[precision].itemsize if device.type == "cpu" else 0)


def _describe(proof: Proof, run: Run) -> None:
    proof.strength = Strength.MODEL if run.denoiser is not None else Strength.STAND_IN
    can_have_base = run.resume.target.base is None and runs.uses_base(run.resume)
    if run.denoiser is None and run.is_real:
        guesses.forward_pass(proof, "the model's forward pass, which ckptfix doesn't know: give the training command")
    elif run.denoiser is None:
        remedy = "--base or the training command" if can_have_base else "the training command"
        why = ", as --base can't serve this kind of run" if run.resume.target.base else ""
        reason = f"stand-ins were used{why}"
        guesses.stand_in_model(
            proof, f"the base model's forward pass and its own order of parameters: {reason}; give {remedy}"
        )
    elif hasattr(run.denoiser, "controlnet_blocks") or (
        hasattr(run.denoiser, "controlnet_mid_block") and not run.frozen
    ):
        proof.not_proved.append("the forward pass of the model that the ControlNet steers")
    if run.is_copied:
        guesses.adapter(proof)
    if stand_ins.has_wrapped_keys(run.resume):
        guesses.wrappers(proof)
    text = "your script and data: the load is that of diffusers' scripts, and the batch is synthetic"
    guesses.loader(proof, run.resume, text, is_likely=not run.resume.loader.choice.is_custom)


def _process(proof: Proof, run: Run, device: torch.device) -> Process:
    resume, loader, models = run.resume, run.resume.loader, list(run.models.values())
    is_narrow = loader.casts_trained and (loader.precision is Precision.BF16 or not resume.upcasts)
    dtype = DTYPES[loader.precision] if is_narrow else torch.float32
    every = [parameter for model in models for parameter in model.parameters()]
    for parameter in every:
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
    if device.type != "cpu":  # On a CPU, time is short and the activations of so small a batch are not large.
        run.save_memory()
    return Process(models, built, schedulers, average=run.average, has_true_order=has_true_order)


def _step(proof: Proof, run: Run, process: Process, device: torch.device, precision: Precision) -> None:
    optimizer, is_fp16 = process.optimizers[0], precision is Precision.FP16
    if run.resume.loader.precision is Precision.BF16 and precision is not Precision.BF16:
        _widen(process)
    scaler = (process.scaler if is_fp16 else None) or torch.amp.GradScaler(device.type, enabled=is_fp16)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def step() -> None:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizers.step(optimizer, lambda: scaler.step(optimizer), loss)
        scaler.update()

    watch = Watch({id(model): component for component, model in run.bare.items()})
    steps = Steps(proof, watch, is_scaled=is_fp16)
    try:
        for seed in range(1000):  # `Steps` decides long before.
            with rounded_products(device, is_half=precision is not Precision.NO):
                autocast = torch.autocast(device.type, DTYPES[precision], enabled=precision is not Precision.NO)
                with stage(proof, None, "the forward pass, on a synthetic batch,"), autocast:
                    loss = run.loss(seed, device, DTYPES[precision])
                    loss = loss + stand_ins.loss_of_spares(process.models, optimizer, seed, DTYPES[precision])
                if steps.saw_loss(loss):
                    return
                with stage(proof, "step-failed", "the backward pass"):
                    torch.autograd.backward(scaler.scale(loss))
            with stage(proof, "step-failed", "the step"):
                if steps.take(optimizer, step):
                    return
                for stepper in process.schedulers[:1]:
                    stepper.step()
            for model in process.models:
                model.zero_grad()
    finally:
        watch.stop()


def _widen(process: Process) -> None:
    """In place, so that the optimizers keep hold of their parameters."""
    for parameter in process.held.values():
        parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    for state in (state for optimizer in process.optimizers for state in optimizer.state.values()):
        state.update({k: v.float() for k, v in state.items() if torch.is_tensor(v) and v.is_floating_point()})


@contextmanager
def quiet_and_fresh() -> Iterator[None]:
    """accelerate keeps its precision and device in singletons, which would outlive one proof."""
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        gc.collect()
