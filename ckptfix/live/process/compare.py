"""Compare what the process holds with what the files hold. It is the same whoever built the process."""

import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

import torch

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.proof import UNCHECKED, Proof
from ckptfix.core.target import Method, Resume
from ckptfix.core.wording import count, listed
from ckptfix.live.process import compare_optimizer, conversions, devices, naming, schedules, side_weights
from ckptfix.live.process.tensors import digest, equals, has_nan
from ckptfix.models.lora import peft_keys
from ckptfix.models.lora.adapter import is_same_strength
from ckptfix.models.lora.keys import A
from ckptfix.models.lora.layers import RefusalError
from ckptfix.models.lora.peft_settings import Scales, change_of_base, of_component
from ckptfix.saves import accelerate_state, lora_files, peft_files
from ckptfix.saves.accelerate_state import SCALER
from ckptfix.saves.folder import UncheckedFile

SAMPLE_SIZE = 4096  # This many values of a parameter tell whether loading has touched it.
_SCALING = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")


@dataclass
class Process:
    """The objects of a training process, without accelerate's wrappers."""

    models: Sequence[torch.nn.Module]
    optimizers: Sequence[Any]
    schedulers: Sequence[Any]
    scaler: Any = None
    average: Any = None  # The EMA may be any object with `shadow_params`.
    is_from_script: bool = False  # A script built it, and may have models besides these.
    has_true_order: bool = True  # Its optimizers' order is the script's, and not one that ckptfix made up.
    initial: dict[int, str] = field(default_factory=dict)
    # Where a script has run on since the load, these keep what each optimizer and scheduler held then, by its id.
    loaded_groups: Mapping[int, Sequence[State]] = field(default_factory=dict)
    loaded_schedules: Mapping[int, State] = field(default_factory=dict)
    built_schedules: Mapping[tuple[int, str], str] = field(default_factory=dict)  # These are from before the load.

    @property
    def held(self) -> dict[int, torch.Tensor]:
        """Return the optimizers' parameters by their ids."""
        return {id(p): p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]}

    @property
    def device(self) -> torch.device:
        """Return the device that the process trains on, and so draws its noise on."""
        parameters = chain(self.held.values(), *(model.parameters() for model in self.models))
        return next((p.device for p in parameters if p.device.type not in ("cpu", "meta")), torch.device("cpu"))

    def note_initial_values(self) -> None:
        """Record a digest of the first values of each of the optimizers' parameters, for `is_initial`."""
        self.built_schedules = schedules.arguments(self.schedulers)
        self.initial = {id(parameter): digest([parameter], SAMPLE_SIZE) for parameter in self.held.values()}

    def is_initial(self, tensor: torch.Tensor) -> bool:
        """Return whether a parameter's first values are still those that were recorded before the load."""
        return self.initial.get(id(tensor)) == digest([tensor], SAMPLE_SIZE)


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
    _compare_lora_scale(proof, process, live, resume)
    _compare_adapter_start(proof, process, resume)
    for index, optimizer in enumerate(process.optimizers):
        file = resume.loader.state_file("optimizer", index)
        if file in checkpoint.optimizers:
            label = f" of {file}" if len(checkpoint.optimizers) > 1 else ""
            settings = process.loaded_groups.get(id(optimizer), optimizer.param_groups)
            loaded = compare_optimizer.LoadedOptimizer(
                optimizer, settings, process.has_true_order, process.is_from_script
            )
            compare_optimizer.compare(proof, loaded, checkpoint.optimizers[file], live, saved, label)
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
        _compare_ema(proof, process, live, resume)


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
        proof.fail("weights-not-restored", message, listed(others, 1))
    loose = (parameter for key, parameter in process.held.items() if key not in named and parameter.requires_grad)
    if spoiled := sum(not process.is_initial(each) and has_nan(each) for each in loose):
        proof.fail("weights-not-finite", f"the script has loaded NaN into {count(spoiled, 'trained weight')}")
    if not (untouched or others or spoiled):
        rest = "" if unsaved else ", and no weight was left as it began"
        proof.proved.append(f"all {count(len(saved), 'saved tensor')} are in place{rest}")


def _compare_lora_scale(proof: Proof, process: Process, live: Mapping[Name, torch.Tensor], resume: Resume) -> None:
    """Check that each LoRA layer has the scale that it was trained with.

    This applies only to a process that a script built, since only a script chooses its own alpha.
    """
    if not process.is_from_script:
        return
    owners = {id(tensor): name for name, tensor in live.items()}
    header = {
        key: value for found in lora_files.settings_by_file(resume.checkpoint).values() for key, value in found.items()
    }
    for _, down, scale in (layer for model in process.models for layer in naming.lora_layers(model)):
        name = owners.get(id(down))
        trained_with = name and _saved_scale(name, len(down), resume, header)
        if trained_with and not is_same_strength(scale, trained_with):
            message = (
                f"the script runs the adapter at {scale / trained_with:.3g} x the strength that it was trained with"
            )
            proof.fail("strength-not-restored", message, str(name))
            return


def _compare_adapter_start(proof: Proof, process: Process, resume: Resume) -> None:
    """Check that a script has started its adapter as the run did, where that changes the base, as PiSSA does."""
    saved = peft_files.config_of(resume.checkpoint)[1]
    configs = [config for model in process.models for config in getattr(model, "peft_config", {}).values()]
    if not (process.is_from_script and "init_lora_weights" in saved and len(configs) == 1):
        return
    was, now = map(change_of_base, (saved["init_lora_weights"], getattr(configs[0], "init_lora_weights", None)))
    # Under another name, the base may be the changed one that the script has saved.
    if was != now and saved.get("base_model_name_or_path") == configs[0].base_model_name_or_path:
        message = f"the adapter was trained {f'with {was}' if was else f'without {now}'}, so the base's weights differ"
        needs = f"build it with init_lora_weights={saved['init_lora_weights']}"
        proof.fail("weights-not-restored", message, needs=needs)


def _saved_scale(down: Name, rank: int, resume: Resume, header: State) -> float | None:
    """Return what a LoRA layer's output was multiplied by, if the checkpoint tells."""
    checkpoint, config = resume.checkpoint, {}
    is_in_whole_model = f".{A}." in down.module  # Such a key has the adapter's name too.
    if checkpoint.adapter and (down.part == A or is_in_whole_model):
        alpha = checkpoint.adapter.alphas.get(down.component, resume.target.lora_alpha)
        if alpha and len(checkpoint.adapter.ranks[down.component]) == 1:
            return alpha / max(checkpoint.adapter.ranks[down.component])
    if checkpoint.adapter and down.part == A:
        config = dict(peft_files.config_of(checkpoint)[1] or of_component(header, down.component))
    with suppress(RefusalError):
        settings = checkpoint.adapter_configs.get(f"{down.component}/{peft_files.CONFIG}", config)
        # Other settings, such as how the adapter was started, don't change its scale.
        scaling = {key: value for key, value in settings.items() if key in _SCALING}
        return Scales(scaling, "").of(down.module.removeprefix(peft_keys.PREFIX).removesuffix(f".{A}"), rank)
    return None


def _compare_state(proof: Proof, what: str, live: State, saved: State) -> None:
    if saved and equals(dict(live), dict(saved)):
        proof.proved.append(f"the {what} equals the file's")
    else:
        proof.fail("state-not-restored", f"after loading, the {what} differs from the file")


def shadows(process: Process, live: Mapping[Name, torch.Tensor], resume: Resume) -> dict[Name, torch.Tensor | None]:
    """Return the live EMA's tensor for each saved one, or an empty dict if the process has no EMA.

    A script may keep its EMA as a second model, and not as an object with `shadow_params`.
    """
    saved, tensors = resume.checkpoint.average, resume.checkpoint.tensors
    assert saved
    ema_tensors = {name: tensor for name, tensor in tensors.items() if name.component == saved.component}
    if process.average is None:
        others = [model for model in naming.roots() if process.held.keys().isdisjoint(map(id, model.parameters()))]
        found = naming.match(others, ema_tensors) if process.is_from_script else {}
        return {name: found.get(name) for name in ema_tensors} if found else {}
    if saved.listed and resume.loader.method is Method.ACCELERATE and not process.is_from_script:
        listed = resume.loader.average and resume.loader.average.listed  # Stand-ins have no order of their own.
        return dict(zip(listed or saved.listed, chain(process.average.shadow_params, repeat(None)), strict=False))
    names = {id(tensor): Name(saved.component, name.module, name.part) for name, tensor in live.items()}
    # It goes by position, so each shadow belongs to the parameter that has its position in the model.
    orders = ([names.get(id(parameter)) for parameter in model.parameters()] for model in process.models)
    order = [
        name
        for name in next(
            (candidate for candidate in orders if candidate and set(candidate) <= ema_tensors.keys()), ema_tensors
        )
        if name
    ]
    return dict(zip(order, chain(process.average.shadow_params, repeat(None)), strict=False))


def _compare_ema(proof: Proof, process: Process, live: Mapping[Name, torch.Tensor], resume: Resume) -> None:
    saved, tensors, live_shadows = resume.checkpoint.average, resume.checkpoint.tensors, shadows(process, live, resume)
    assert saved
    if not live_shadows:
        proof.fail("ema-not-restored", "the checkpoint has an EMA, and the process has none")
        return
    wrong = [str(name) for name, shadow in live_shadows.items() if not equals(shadow, tensors[name])]
    wrong += [key for key, value in saved.settings.items() if getattr(process.average, key, value) != value]
    if wrong:
        proof.fail("ema-not-restored", "after loading, the EMA differs from the file", listed(wrong, 1))
    else:
        proof.proved.append(f"the EMA's {count(len(live_shadows), 'tensor')} and its settings equal the file's")
