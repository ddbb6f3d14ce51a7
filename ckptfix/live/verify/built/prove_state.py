"""Put a state that only its own script can load into stand-ins and the run's own optimizer, and take a step."""

from typing import Any

import torch

from ckptfix.core.proof import Proof, Strength, UnverifiableError
from ckptfix.core.target import Precision, Resume
from ckptfix.core.tensor import Tensor, tensors_in
from ckptfix.core.wording import count
from ckptfix.formats import plain
from ckptfix.formats.torchzip import TorchZip
from ckptfix.live.process import devices, naming, tensors
from ckptfix.live.process.diagnoses import stage
from ckptfix.live.process.objects import Process
from ckptfix.live.verify.built import guesses, optimizers, prove, stand_ins


def prove_state(resume: Resume, device: str | None, precision: Precision) -> Proof:
    """Return the proof for a checkpoint that a script loads with `torch.load`."""
    return prove.by(_prove, resume, device, precision)


def _prove(proof: Proof, resume: Resume, device: torch.device, precision: Precision) -> None:
    checkpoint, loader = resume.checkpoint, resume.loader
    if not checkpoint.optimizers:
        raise UnverifiableError("it has no optimizer that ckptfix can build, so there is no step to take")
    proof.strength = Strength.STAND_IN
    guesses.stand_in_model(proof, "the model's keys, forward pass and order of parameters: stand-ins were used")
    proof.guess("your script", f"that {loader.behavior.name} loads it: give the training command")
    with stage(proof, None, "building the stand-ins"):
        states = [tensor for saved in checkpoint.optimizers.values() for tensor in tensors_in(saved.state)]
        devices.require_memory(sum(t.nbytes for t in states) + 8 * sum(t.numel for t in checkpoint.tensors.values()))
        models = stand_ins.for_copying(resume)
        stand_ins.copy_into(models.values(), resume)
        for model in models.values():
            model.to(device)
            for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
                parameter.data = parameter.data.float()
        held = list(models.values())
        live = naming.match(held, checkpoint.model_tensors)
    built = []
    for wanted in (wanted for wanted in loader.optimizers if wanted.file in checkpoint.optimizers):
        with stage(proof, None, "building the optimizer"):
            arranged = optimizers.arrange(resume, wanted, held, live, is_real=False)
            built.append(optimizers.build(proof, resume, wanted, arranged.groups))
        content = checkpoint.files[wanted.file].content
        assert isinstance(content, TorchZip)
        with guesses.loading(proof, f"loading {wanted.file}"):
            built[-1].load_state_dict(_materialised(plain.converted(content.value)))
        proof.proved.append(f"{type(built[-1]).__name__} takes the {count(len(built[-1].state), 'saved state')}")

    def loss(seed: int, _: torch.device, dtype: torch.dtype) -> torch.Tensor:
        return stand_ins.loss(models, seed, dtype)

    prove.take_step(proof, resume, Process(held, built, []), device, precision, loss, {})


def _materialised(value: Any) -> Any:
    """Return a saved value with real tensors. ckptfix's own reader is used, since the file may ask for code."""
    if isinstance(value, Tensor):
        live = torch.empty(value.shape, dtype=getattr(torch, value.dtype.name))
        tensors.fill(live, value)
        return live
    if isinstance(value, dict):
        return {key: _materialised(item) for key, item in value.items()}
    return type(value)(map(_materialised, value)) if isinstance(value, list | tuple) else value
