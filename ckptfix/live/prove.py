"""Build a run as its script would, load it through accelerate, compare, and step."""

import importlib
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from diffusers.optimization import get_scheduler

from ckptfix.checkpoint import OptimizerKind
from ckptfix.errors import CkptfixError
from ckptfix.layouts.accelerate_state import RANDOM_STATE, SCALER, SCHEDULER
from ckptfix.live import compare, step
from ckptfix.live.unet_lora import UnetLora
from ckptfix.lora.keys import is_text_encoder
from ckptfix.proof import Proof, UnverifiableError
from ckptfix.target import Precision, Resume, WantedOptimizer
from ckptfix.targets import base_model

_OPTIMIZERS = {
    OptimizerKind.ADAMW: ("torch.optim", "AdamW"),
    OptimizerKind.ADAMW_8BIT: ("bitsandbytes.optim", "AdamW8bit"),
    OptimizerKind.PRODIGY: ("prodigyopt", "Prodigy"),
}


def prove(resume: Resume, device: str | None, precision: Precision) -> Proof:
    proof = Proof(load_precision=resume.loader.precision, step_precision=precision)
    try:
        chosen = _device(device)
        proof.device = f"{chosen} ({torch.cuda.get_device_name(chosen)})" if chosen.type == "cuda" else "cpu"
        with _quiet_and_fresh():
            _prove(proof, resume, chosen, precision)
    except UnverifiableError as error:
        proof.obstacle = str(error)
    return proof


def _prove(proof: Proof, resume: Resume, device: torch.device, precision: Precision) -> None:
    checkpoint, loader = resume.checkpoint, resume.loader
    (wanted,) = loader.optimizers
    accelerator = Accelerator(mixed_precision=loader.precision.value, cpu=device.type == "cpu", device_placement=False)
    if loader.precision is Precision.FP16 and accelerator.scaler is None:  # accelerate makes none on a CPU.
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler(device.type)
    run = _base(resume, device)

    with _blaming_the_checkpoint(proof, "load-failed", "loading"):
        run.add_adapters(loader.adapters)
        parameters = run.trained()
        if loader.precision is Precision.FP16 and resume.upcasts:
            for parameter in parameters.values():
                parameter.data = parameter.data.float()
        optimizer = _optimizer(resume, wanted, run)
        scheduler = get_scheduler("constant", optimizer)
        trained = [run.models[component] for component in loader.adapters]
        accelerator.register_load_state_pre_hook(run.load_hook)
        accelerator.prepare(*trained, optimizer, scheduler)
        accelerator.load_state(str(checkpoint.path))
    if proof.failures:
        return

    parameters = run.trained()
    compare.weights(proof, parameters, checkpoint.tensors)
    compare.optimizer(proof, optimizer, parameters, checkpoint.optimizers[wanted.file])
    compare.state(proof, "scheduler", scheduler.state_dict(), checkpoint.schedulers[SCHEDULER])
    if accelerator.scaler:
        compare.state(proof, "scaler", accelerator.scaler.state_dict(), checkpoint.scalers[SCALER])
    seed = checkpoint.random_states.get(RANDOM_STATE, {}).get("torch_manual_seed")
    if compare.equals(torch.get_rng_state(), seed):
        proof.proved.append("torch's random state equals the file's")
    else:
        proof.not_proved.append("the random state, which was not restored")
    proof.not_proved.append("your script and data: the load is that of diffusers' scripts, and the batch is synthetic")
    if proof.failures:
        return

    with _blaming_the_checkpoint(proof, "step-failed", "the step"):
        for model in trained:
            accelerator.unwrap_model(
                model, keep_fp32_wrapper=False
            ).train()  # Drops the autocast of the load's precision.
        if (loader.precision, precision) != (Precision.FP16, Precision.FP16):  # Else it is as the script has it.
            step.recast(list(run.models.values()), optimizer, precision)
        scaler = accelerator.scaler if precision is Precision.FP16 else None
        scaler = scaler or torch.amp.GradScaler(device.type, enabled=precision is Precision.FP16)
        step.take(proof, lambda attempt: run.loss(0, attempt), optimizer, scheduler, scaler)


def _device(name: str | None) -> torch.device:
    if name and not re.fullmatch(r"cpu|cuda(:[0-9]{1,2})?", name):
        raise CkptfixError(f"--device {name} is none of cpu, cuda and cuda:N")
    if name == "cpu" or not (name or torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda", int((name or "").partition(":")[2] or 0))
    if not torch.cuda.is_available() or device.index >= torch.cuda.device_count():
        raise UnverifiableError(f"torch finds no {device} on this machine; try --device cpu")
    torch.cuda.set_device(device)
    return device


def _base(resume: Resume, device: torch.device) -> UnetLora:
    base = resume.target.base
    assert base
    if not Path(base.location).is_dir() and not base_model.is_hub_id(base.location):
        raise UnverifiableError(f"the base model {base.location} is neither a folder nor a Hub id")
    try:
        with_encoders = any(map(is_text_encoder, resume.loader.adapters))
        run = UnetLora.from_base(base, with_encoders, step.DTYPES[resume.loader.precision])
        for model in run.models.values():
            model.to(device)
    except Exception as error:  # The libraries raise all kinds here, and none is about the checkpoint.
        raise UnverifiableError(f"the base model {base.location} can't be loaded: {_summary(error)}") from error
    return run


def _optimizer(resume: Resume, wanted: WantedOptimizer, run: UnetLora) -> Any:
    """Over the live parameters in the live order, which is the point: ckptfix's idea of that order isn't used."""
    if wanted.kind not in _OPTIMIZERS:
        raise UnverifiableError(f"{wanted.file} is from an optimizer that ckptfix can't build")
    module, name = _OPTIMIZERS[wanted.kind]
    try:
        optimizer_class = getattr(importlib.import_module(module), name)
    except ImportError as error:
        raise UnverifiableError(f"{wanted.kind.value} needs the {module.partition('.')[0]} package: {error}") from error
    group_of = {name: index for index, names in enumerate(wanted.groups) for name in names}
    groups: dict[int, list[torch.nn.Parameter]] = {}
    for owner, parameter in run.trained().items():
        groups.setdefault(group_of.get(owner, 0), []).append(parameter)
    default = resume.loader.script.defaults["learning_rate"]
    return optimizer_class(
        [{"params": held, "lr": wanted.settings[index].get("lr", default)} for index, held in sorted(groups.items())]
    )


@contextmanager
def _blaming_the_checkpoint(proof: Proof, code: str, doing: str) -> Iterator[None]:
    """What crashes here would crash the training script, unless it is this machine that falls short."""
    try:
        yield
    except UnverifiableError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            raise UnverifiableError(f"{proof.device} ran out of memory; free some, or try another --device") from error
        if "offline mode" in str(error):
            raise UnverifiableError("this diffusers can't load a LoRA folder offline; unset HF_HUB_OFFLINE") from error
        if isinstance(error, ImportError) or "not implemented for" in str(error):
            raise UnverifiableError(f"{doing} can't be done with these libraries: {_summary(error)}") from error
        proof.fail(code, f"{doing} stopped with {type(error).__name__}: {_summary(error)}")


def _summary(error: Exception) -> str:
    return " ".join(" ".join(str(error).splitlines()[:2]).split())[:400]


@contextmanager
def _quiet_and_fresh() -> Iterator[None]:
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
