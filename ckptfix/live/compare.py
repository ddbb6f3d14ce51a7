"""Compare what the process holds with what the files hold. It is the same whoever built the process."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

import torch

from ckptfix.checkpoint import Certainty, Name, Optimizer, OptimizerKind, State
from ckptfix.formats.tensor import Tensor
from ckptfix.identity import moments
from ckptfix.identity.decide import Candidate, identify
from ckptfix.identity.fit import Slot
from ckptfix.layouts.accelerate_state import SCALER
from ckptfix.live import naming
from ckptfix.live.tensors import digest, equals
from ckptfix.lora.keys import A
from ckptfix.proof import Proof
from ckptfix.target import Resume
from ckptfix.wording import count, listed

GLANCE = 4096  # So many numbers of a parameter tell whether loading has touched it.


@dataclass
class Process:
    """The objects of a training process, without accelerate's wrappers."""

    models: Sequence[torch.nn.Module]
    optimizers: Sequence[Any]
    schedulers: Sequence[Any]
    scaler: Any = None
    average: Any = None  # Anything with `shadow_params`.
    is_foreign: bool = False  # A script built it, and may have models besides these.
    has_true_order: bool = True  # Its optimizers' order is the script's, and not one that ckptfix made up.
    initial: dict[int, str] = field(default_factory=dict)

    @property
    def held(self) -> dict[int, torch.Tensor]:
        return {id(p): p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]}

    def note_initial_values(self) -> None:
        self.initial = {id(parameter): digest([parameter], GLANCE) for parameter in self.held.values()}

    def is_initial(self, tensor: torch.Tensor) -> bool:
        return self.initial.get(id(tensor)) == digest([tensor], GLANCE)


def just_loaded(proof: Proof, process: Process, resume: Resume, rank: int = 0) -> None:
    """What the first forward pass would change: buffers, and the random state."""
    saved = resume.checkpoint.model_tensors
    live = naming.match(process.models, saved, process.held)
    buffers = [name for name, tensor in live.items() if not isinstance(tensor, torch.nn.Parameter)]
    if wrong := [name for name in buffers if not equals(live[name], saved[name])]:
        proof.fail("weights-not-restored", f"after loading, {count(len(wrong), 'buffer')} differ", listed(wrong, 1))
    file = resume.loader.random_state_of(rank)
    state = resume.checkpoint.random_states.get(file)
    of_torch, of_python = ("cpu", "python") if state and "cpu" in state else ("torch_manual_seed", "random_state")
    if state is None:
        proof.not_proved.append(f"the random state{f' of rank {rank}' * bool(rank)}: there is no sound {file}")
    elif equals(torch.get_rng_state(), state[of_torch]) and equals(random.getstate(), state[of_python]):
        proof.proved.append("right after the load, the random state equals the file's")
    else:
        proof.fail("state-not-restored", f"after loading, the random state differs from {file}")


def at_step(proof: Proof, step: int, resume: Resume) -> None:
    """For a trainer that counts its steps where they can be seen."""
    if step == resume.checkpoint.step:
        proof.proved.append(f"the Trainer goes on from step {step}")
    else:
        proof.fail(
            "state-not-restored", f"the Trainer is at step {step}, and the run had reached {resume.checkpoint.step}"
        )


def before_step(proof: Proof, process: Process, resume: Resume) -> None:
    checkpoint, saved = resume.checkpoint, resume.checkpoint.model_tensors
    live = naming.match(process.models, saved, process.held, searches=process.is_foreign)
    _weights(proof, process, live, saved)
    _strength(proof, process, live, resume)
    for index, optimizer in enumerate(process.optimizers):
        file = resume.loader.state_file("optimizer", index)
        if file in checkpoint.optimizers:
            weights, label = saved if process.has_true_order else {}, f" of {file}" * (len(checkpoint.optimizers) > 1)
            _optimizer(proof, optimizer, live, checkpoint.optimizers[file], weights, label)
    if (unloaded := len(checkpoint.optimizers) - len(process.optimizers)) > 0:
        proof.fail("moments-not-restored", f"the process lacks {unloaded} of the saved optimizers")
    for index, (file, state) in enumerate(checkpoint.schedulers.items()):
        if index < len(process.schedulers):
            own = {key: value for key, value in state.items() if key != "lr_lambdas"}  # Those are the script's.
            _state(proof, "scheduler" + f" of {file}" * bool(index), process.schedulers[index].state_dict(), own)
        else:
            proof.not_proved.append(f"{file}: the process has no scheduler for it")
    if process.scaler:
        _state(proof, "scaler", process.scaler.state_dict(), checkpoint.scalers.get(SCALER, {}))
    if checkpoint.average:
        _average(proof, process, live, resume)


def _weights(proof: Proof, process: Process, live: Mapping[Name, torch.Tensor], saved: Mapping[Name, Tensor]) -> None:
    absent = [name for name in saved if name not in live]
    parameters = {name: tensor for name, tensor in live.items() if isinstance(tensor, torch.nn.Parameter)}
    wrong = [name for name, tensor in parameters.items() if not equals(tensor, saved[name])]
    named = set(map(id, live.values()))
    untouched = [str(name) for name in wrong if process.is_initial(live[name])]
    untouched += [
        name
        for model in process.models
        for name, parameter in model.named_parameters()
        if id(parameter) not in named and parameter.requires_grad and process.is_initial(parameter)
    ]
    if untouched:
        message = f"{count(len(untouched), 'trained weight')} still have their initial values"
        proof.fail("weights-left-initial", message, listed(untouched, 1))
    if others := [*absent, *(name for name in wrong if not process.is_initial(live[name]))]:
        message = f"{len(others):,} of {count(len(saved), 'saved tensor')} did not arrive in their parameters"
        proof.fail("weights-not-restored", message, listed(others, 1))
    if not (untouched or others):
        proof.proved.append(f"all {count(len(saved), 'saved tensor')} are in place, and no weight was left as it began")


def _strength(proof: Proof, process: Process, live: Mapping[Name, torch.Tensor], resume: Resume) -> None:
    """Only a script chooses its own alpha."""
    adapter = resume.checkpoint.adapter
    if adapter is None or not process.is_foreign:
        return
    owners = {id(tensor): name for name, tensor in live.items() if name.part == A}
    for _, down, scale in (layer for model in process.models for layer in naming.lora_layers(model)):
        name = owners.get(id(down))
        alpha = name and adapter.alphas.get(name.component, resume.target.lora_alpha)
        if name and alpha and len(adapter.ranks[name.component]) == 1:
            ratio = scale * max(adapter.ranks[name.component]) / alpha
            if not math.isclose(ratio, 1):
                message = f"the script runs the adapter at {ratio:.3g} x the strength that it was trained with"
                proof.fail("strength-not-restored", message, str(name))
                return


def _optimizer(
    proof: Proof,
    optimizer: Any,
    live: Mapping[Name, torch.Tensor],
    saved: Optimizer,
    weights: Mapping[Name, Tensor],
    label: str,
) -> None:
    slots = [(parameter, group) for group in optimizer.param_groups for parameter in group["params"]]
    groups = {id(parameter): group for parameter, group in slots}
    if saved.certainty.has_names:
        parameters = {name: live[name] for name in saved.names if name in live}
        if loose := [name for name, parameter in parameters.items() if id(parameter) not in groups]:
            message = f"the optimizer doesn't hold {count(len(loose), 'live parameter')}, which would stop learning"
            proof.fail("optimizer-detached", message, listed(loose, 1), "load by copying into the existing parameters")
            return
    else:
        parameters = dict(zip(saved.names, (parameter for parameter, _ in slots), strict=False))
    wrong = [
        name
        for group in saved.groups
        for name in group.names
        if (parameter := parameters.get(name)) is None
        or not equals(groups[id(parameter)], dict(group.settings))
        or not _is_same_state(optimizer.state.get(parameter, {}), saved.state.get(name, {}))
        or (
            saved.kind is not OptimizerKind.OTHER
            and moments.shape(saved.state.get(name, {})) not in (None, tuple(parameter.shape))
        )
    ]
    names = {id(tensor): name for name, tensor in live.items()}
    certainty = saved.certainty
    if not wrong and certainty is Certainty.UNCHECKED and all(id(parameter) in names for parameter, _ in slots):
        certainty, wrong = _by_numbers(saved, tuple(names[id(parameter)] for parameter, _ in slots), weights)
    states = count(len(saved.state), "optimizer state") + label
    if wrong:
        message = f"in the process, {count(len(wrong), 'parameter')} lack their own saved optimizer state"
        proof.fail("moments-not-restored", message, listed(wrong, 1))
    elif not saved.state:
        proof.proved.append("the optimizer has the file's settings and no history: a warm start")
    elif certainty is Certainty.DECIDED:
        proof.proved.append(f"the optimizer holds the live parameters, and each of {states} is on its owner")
    else:
        proof.proved.append(f"all {states} equal the file's, on parameters of their shapes")
        proof.not_proved.append(f"that each optimizer state{label} is on its owner: the owners are not known")


def _by_numbers(
    saved: Optimizer, order: tuple[Name, ...], weights: Mapping[Name, Tensor]
) -> tuple[Certainty, list[Name]]:
    """The live model gives the order that the files alone could not, and a LoRA's numbers can then test it."""
    if saved.kind is OptimizerKind.OTHER or not (weights and any(name.part == A for name in order)):
        return saved.certainty, []
    slots = [Slot(saved.state.get(name, {}), group.settings) for group in saved.groups for name in group.names]
    found = identify(slots, {name: weights[name] for name in order}, [Candidate(order)], use_numbers=True)
    if not found.certainty.has_names:
        return found.certainty, list(order)
    certainty = found.certainty if "moments" in found.evidence else Certainty.ASSUMED
    return certainty, [name for name, owner in zip(order, found.order, strict=True) if name != owner]


def _is_same_state(live: State, saved: State) -> bool:
    """A newer optimizer may add entries, but not to a parameter that had none."""
    return bool(live) == bool(saved) and equals(moments.flattened(live), moments.flattened(saved))


def _state(proof: Proof, what: str, live: State, saved: State) -> None:
    if saved and equals(dict(live), dict(saved)):
        proof.proved.append(f"the {what} equals the file's")
    else:
        proof.fail("state-not-restored", f"after loading, the {what} differs from the file")


def shadows(process: Process, live: Mapping[Name, torch.Tensor], resume: Resume) -> dict[Name, torch.Tensor | None]:
    """The live EMA's tensor for each saved one. A script may keep its EMA as a second model instead."""
    saved, tensors = resume.checkpoint.average, resume.checkpoint.tensors
    assert saved
    own = {name: tensor for name, tensor in tensors.items() if name.component == saved.component}
    if process.average is None:
        others = [model for model in naming.roots() if process.held.keys().isdisjoint(map(id, model.parameters()))]
        found = naming.match(others, own) if process.is_foreign else {}
        return {name: found.get(name) for name in own} if found else {}
    names = {id(tensor): Name(saved.component, name.module, name.part) for name, tensor in live.items()}
    # It goes by position, so each shadow belongs to the parameter that has its position in the model.
    orders = ([names.get(id(parameter)) for parameter in model.parameters()] for model in process.models)
    order = [name for name in next((o for o in orders if o and set(o) <= own.keys()), own) if name]
    return dict(zip(order, chain(process.average.shadow_params, repeat(None)), strict=False))


def _average(proof: Proof, process: Process, live: Mapping[Name, torch.Tensor], resume: Resume) -> None:
    saved, tensors, own = resume.checkpoint.average, resume.checkpoint.tensors, shadows(process, live, resume)
    assert saved
    if not own:
        proof.fail("ema-not-restored", "the checkpoint has an EMA, and the process has none")
        return
    wrong = [str(name) for name, shadow in own.items() if not equals(shadow, tensors[name])]
    wrong += [key for key, value in saved.settings.items() if getattr(process.average, key, value) != value]
    if wrong:
        proof.fail("ema-not-restored", "after loading, the EMA differs from the file", listed(wrong, 1))
    else:
        proof.proved.append(f"the EMA's {count(len(own), 'tensor')} and its settings equal the file's")
