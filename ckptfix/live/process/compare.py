"""Compare what the process holds with what the files hold. It is the same whoever built the process."""

import random
from collections.abc import Mapping
from typing import Any

import torch

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.proof import UNCHECKED, Proof
from ckptfix.core.target import Method, Resume
from ckptfix.core.wording import count, listed
from ckptfix.live.process import (
    compare_adapter,
    compare_ema,
    compare_optimizer,
    conversions,
    devices,
    naming,
    side_weights,
    trained_layers,
)
from ckptfix.live.process.objects import Process
from ckptfix.live.process.tensors import equals, has_nan
from ckptfix.saves import accelerate_state
from ckptfix.saves.accelerate_state import SCALER
from ckptfix.saves.folder import UncheckedFile


def just_loaded(proof: Proof, process: Process, resume: Resume, rank: int = 0) -> None:
    """Compare what the first forward pass would change: the buffers and the RNG state."""
    saved = resume.checkpoint.model_tensors
    live = naming.match(process.models, saved, process.held)
    buffers = [name for name, tensor in live.items() if not isinstance(tensor, torch.nn.Parameter)]
    if wrong := [name for name in buffers if not equals(live[name], saved[name])]:
        proof.fail("weights-not-restored", f"after loading, {count(len(wrong), 'buffer')} differ", listed(wrong, 1))
    file = resume.loader.random_state_of(rank)
    if state := resume.checkpoint.random_states.get(file):
        _compare_rng_state(proof, state, file, process.device)
    else:
        proof.not_proved.append(f"the random state{f' of rank {rank}' if rank else ''}: there is no sound {file}")


def _compare_rng_state(proof: Proof, state: State, file: str, device: torch.device) -> None:
    torch_key, python_key = ("cpu", "python") if "cpu" in state else ("torch_manual_seed", "random_state")
    if not (equals(torch.get_rng_state(), state[torch_key]) and equals(random.getstate(), state[python_key])):
        devices.require_generators(device)
        proof.fail("state-not-restored", f"after loading, the random state differs from {file}")
    elif device.type == "cpu" and devices.saved_random_state(state, torch.device("cuda")) is not None:
        proof.proved.append("right after the load, the CPU's random state equals the file's")
        proof.not_proved.append(f"the GPU's random state in {file}: this step ran on the CPU")
    elif device.type == "cpu":
        proof.proved.append("right after the load, the random state equals the file's")
    elif (saved := devices.saved_random_state(state, device)) is None:
        proof.proved.append("right after the load, the CPU's random state equals the file's")
        proof.not_proved.append(f"the random state of {device}: {file} has none for it")
    elif equals(devices.backend(device).get_rng_state(device), saved):
        proof.proved.append(f"right after the load, the random states of the CPU and of {device} equal the file's")
    else:
        devices.require_generators(device)
        proof.fail("state-not-restored", f"after loading, the random state of {device} differs from {file}")


def at_step(proof: Proof, step: int, resume: Resume) -> None:
    """Compare a Trainer's step count with the checkpoint's. It is for a trainer whose count can be seen."""
    if step == resume.checkpoint.step:
        proof.proved.append(f"the Trainer goes on from step {step}")
    else:
        proof.fail(
            "state-not-restored", f"the Trainer is at step {step}, and the run had reached {resume.checkpoint.step}"
        )


def before_step(proof: Proof, process: Process, resume: Resume) -> None:
    """Compare the weights, LoRA scale, optimizers, schedulers, scaler and EMA with the checkpoint."""
    checkpoint, saved = resume.checkpoint, resume.checkpoint.model_tensors
    live = naming.match(process.models, saved, process.held, searches=process.is_from_script)
    if (converted := _converted_model(process, live, resume)) is not None:
        conversions.compare(proof, converted, checkpoint)
    else:
        _compare_weights(proof, process, live, resume)
    compare_adapter.strength(proof, process, live, resume)
    compare_adapter.start(proof, process, resume)
    for index, optimizer in enumerate(process.optimizers):
        file = resume.loader.state_file("optimizer", index)
        if file in checkpoint.optimizers:
            label = f" of {file}" if len(checkpoint.optimizers) > 1 else ""
            settings = process.loaded_groups.get(id(optimizer), optimizer.param_groups)
            loaded = compare_optimizer.LoadedOptimizer(
                optimizer, settings, process.has_true_order, process.is_from_script
            )
            compare_optimizer.compare(proof, loaded, checkpoint.optimizers[file], live, saved, label)
    if not proof.failures:
        trained_layers.compare(proof, process, live, checkpoint)
    if (unloaded := len(checkpoint.optimizers) - len(process.optimizers)) > 0:
        proof.fail("moments-not-restored", f"the process lacks {unloaded} of the saved optimizers")
    for index, (file, state) in enumerate(checkpoint.schedulers.items()):
        if index < len(process.schedulers):
            plain = {key: value for key, value in state.items() if key != "lr_lambdas"}  # Those are the script's.
            what = f"scheduler of {file}" if index else "scheduler"
            _compare_state(proof, what, _scheduler_state(process, process.schedulers[index]), plain)
        else:
            proof.not_proved.append(f"{file}: the process has no scheduler for it")
    unchecked = [file.name for file in checkpoint.files.values() if isinstance(file, UncheckedFile)]
    if unchecked:
        proof.guess(UNCHECKED, f"what the process made of {listed(unchecked)}, which ckptfix doesn't understand")
    if process.scaler and SCALER not in unchecked:
        _compare_state(proof, "scaler", process.scaler.state_dict(), checkpoint.scalers.get(SCALER, {}))
    if checkpoint.average:
        compare_ema.compare(proof, process, live, resume)


def _scheduler_state(process: Process, scheduler: Any) -> State:
    """Return the scheduler's state dict to compare with the file.

    Some scripts advance their scheduler before each batch. For those, it is the state right after the load.
    """
    now: State = scheduler.state_dict()
    loaded = process.loaded_schedules.get(id(scheduler), now)
    processes = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    has_advanced = 0 < now.get("last_epoch", 0) - loaded.get("last_epoch", 0) <= processes
    return loaded if has_advanced else now


def _converted_model(process: Process, live: Mapping[Name, torch.Tensor], resume: Resume) -> Any:
    """Return the script's model if transformers saves it under other keys than it has, and otherwise None."""
    if not process.is_from_script or all(name in live for name in resume.checkpoint.model_tensors):
        return None
    if resume.loader.method is not Method.BY_MODEL or len(process.models) != 1:
        return None
    return process.models[0] if conversions.are_needed(process.models[0], resume.checkpoint) else None


def _compare_weights(proof: Proof, process: Process, live: Mapping[Name, torch.Tensor], resume: Resume) -> None:
    """Check that every saved tensor arrived, and that no trained weight still has its initial values."""
    saved = resume.checkpoint.model_tensors
    absent = [name for name in saved if name not in live]
    parameters = {name: tensor for name, tensor in live.items() if isinstance(tensor, torch.nn.Parameter)}
    wrong = [name for name, tensor in parameters.items() if not equals(tensor, saved[name])]
    is_replaced = wrong and process.is_from_script and not any(process.is_initial(live[name]) for name in wrong)
    if is_replaced and side_weights.are_all_in_files(resume.checkpoint, (live[name] for name in wrong)):
        proof.guess("some weights", f"that {listed(wrong, 1)} should come from the script's own files, as they did")
        wrong = []
    named = set(map(id, live.values()))
    untouched = [str(name) for name in wrong if process.is_initial(live[name])]
    # A state dict may hold a computed copy of a parameter, as LyCORIS' does.
    by_key = {weight.key: weight.tensor for weight in resume.checkpoint.weights}
    unsaved = [
        name
        for model in process.models
        for name, parameter in model.named_parameters()
        if id(parameter) not in named and parameter.requires_grad and process.is_initial(parameter)
        if not (name in by_key and equals(parameter, by_key[name]))
    ]
    other_files = accelerate_state.unread_weights(resume.checkpoint)
    if unsaved and other_files and process.is_from_script and not absent:
        # The script may have read those before it told its trainer to resume.
        text = f"that {listed(unsaved, 1)} came from {listed(other_files, 1)}, which ckptfix doesn't compare"
        proof.guess("some weights", text)
    else:
        untouched += unsaved
    if untouched:
        message = f"{count(len(untouched), 'trained weight')} still have their initial values"
        proof.fail("weights-left-initial", message, listed(untouched, 1))
    if others := [*absent, *(name for name in wrong if not process.is_initial(live[name]))]:
        message = f"{len(others):,} of {count(len(saved), 'saved tensor')} did not arrive in their parameters"
        message += ", or were changed before the first step" if process.is_from_script and not absent else ""
        proof.fail("weights-not-restored", message, listed(others, 1))
    loose = (parameter for key, parameter in process.held.items() if key not in named and parameter.requires_grad)
    if spoiled := sum(not process.is_initial(each) and has_nan(each) for each in loose):
        proof.fail("weights-not-finite", f"the script has loaded NaN into {count(spoiled, 'trained weight')}")
    if not (untouched or others or spoiled):
        rest = "" if unsaved else ", and no weight was left as it began"
        proof.proved.append(f"all {count(len(saved), 'saved tensor')} are in place{rest}")


def _compare_state(proof: Proof, what: str, live: State, saved: State) -> None:
    if saved and equals(dict(live), dict(saved)):
        proof.proved.append(f"the {what} equals the file's")
    else:
        proof.fail("state-not-restored", f"after loading, the {what} differs from the file")
