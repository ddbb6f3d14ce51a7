"""Load what a script's own hook dropped or misplaced, straight from the files into the live tensors."""

import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from ckptfix.core.checkpoint import Name
from ckptfix.core.errors import ResumeError
from ckptfix.core.target import Resume
from ckptfix.core.tensor import Tensor
from ckptfix.live.process import compare_ema, devices, naming, tensors
from ckptfix.live.process.objects import SAMPLE_SIZE, Process
from ckptfix.models import matching
from ckptfix.saves import peft_files

_MIN_COSINE = 0.7  # Keeping only the signs of normally distributed numbers leaves a cosine of 0.8.


def note_initial_values(process: Process, resume: Resume | None) -> None:
    """Record digests of the live tensors before the load, to tell later which of them it left unchanged."""
    process.note_initial_values()
    live = naming.match(process.models, resume.checkpoint.model_tensors, process.held) if resume else {}
    process.initial |= {id(tensor): tensors.digest([tensor], SAMPLE_SIZE) for tensor in live.values()}


def weights(process: Process, resume: Resume, *, trusts_script: bool) -> int:
    """Copy saved values into the live weights and EMA where they differ, and return how many tensors were loaded.

    With `trusts_script`, a weight that the script made itself is left for the comparison to find.
    """
    _require_trained_adapter(process, resume)
    saved = resume.checkpoint.model_tensors
    ambiguous = matching.ambiguous_components([naming.aliases(model, process.held) for model in process.models], saved)
    live = naming.match(process.models, saved, process.held, searches=True)

    @cache
    def saved_digests() -> set[str]:
        return {_fp16_digest(next(tensors.pieces(tensor))) for tensor in saved.values() if tensor.numel}

    def was_dropped_or_misplaced(tensor: torch.Tensor) -> bool:
        # A script that only evaluates may put other saved weights there on purpose, such as the EMA's.
        return process.is_initial(tensor) or (bool(process.optimizers) and _fp16_digest(tensor) in saved_digests())

    wrong = {
        name: tensor
        for name, tensor in _differing(live, saved).items()
        if name.component not in ambiguous and (not trusts_script or was_dropped_or_misplaced(tensor))
    }
    if average := resume.checkpoint.average:
        shadows = compare_ema.shadows(process, live, resume) if process.average else {}
        wrong |= _differing(
            {name: shadow for name, shadow in shadows.items() if shadow is not None}, resume.checkpoint.tensors
        )
        for key, value in average.settings.items():
            if hasattr(process.average, key):
                setattr(process.average, key, value)
    for name, tensor in wrong.items():
        tensors.fill(tensor, resume.checkpoint.tensors[name])
    return len(wrong)


def _require_trained_adapter(process: Process, resume: Resume) -> None:
    """Raise if the only saved adapter is one that the model keeps frozen, as a reference is in DPO.

    PEFT saves each adapter but the default one in a subfolder of its name, and under the same keys.
    """
    homes = {file.rpartition("/")[0] for file in resume.checkpoint.listing if file.endswith(peft_files.FILES)}
    trained = [parameter for parameter in process.held.values() if parameter.requires_grad]
    if not (homes and trained) or not all(map(process.is_initial, trained)):  # The script may have copied it over.
        return
    for model in process.models:
        active, adapters = getattr(model, "active_adapter", None), getattr(model, "peft_config", ())
        saved = {home or "default" for home in homes}
        if isinstance(active, str) and active not in saved and saved <= set(adapters):
            raise ResumeError(
                f"{resume.checkpoint.path} has no weights for `{active}`, the adapter that is trained, so it would "
                "start again. Put them back, or resume from an earlier checkpoint."
            )


def adjusted(process: Process, resume: Resume) -> int:
    """Return how many weights the script has changed on purpose since the load, or 0 if it looks like an accident.

    It is an accident if a weight is back at its value from before the load, or if most of them have been replaced.
    """
    saved = resume.checkpoint.model_tensors
    live = naming.match(process.models, saved, process.held, searches=True)
    changed = {
        name: live_tensor
        for name, live_tensor in _differing(live, saved).items()
        if isinstance(live_tensor, torch.nn.Parameter)
    }

    def is_alike(live_tensor: torch.Tensor, saved_tensor: Tensor) -> bool:
        saved_sample = next(tensors.pieces(saved_tensor))[:SAMPLE_SIZE].double()
        live_sample = live_tensor.detach().reshape(-1)[: len(saved_sample)].cpu().double()
        return not process.is_initial(live_tensor) and bool(
            torch.cosine_similarity(live_sample, saved_sample, dim=0) > _MIN_COSINE
        )

    is_whole = live.keys() == saved.keys() and all(
        live_tensor.shape == saved[name].shape for name, live_tensor in live.items()
    )
    if not is_whole:
        return 0
    replaced = [tensor for name, tensor in changed.items() if not is_alike(tensor, saved[name])]
    # A layer that is initialised anew gets the same zeros or ones as it began with.
    is_reloaded = any(process.is_initial(tensor) and bool(tensor.min() != tensor.max()) for tensor in replaced)
    trained = sum(tensor.requires_grad for tensor in live.values())
    return 0 if is_reloaded or 2 * len(replaced) > trained else len(changed)


def _differing(live: Mapping[Name, torch.Tensor], saved: Mapping[Name, Tensor]) -> dict[Name, torch.Tensor]:
    return {
        name: tensor
        for name, tensor in live.items()
        if tensor.shape == saved[name].shape and not tensors.equals(tensor, saved[name])
    }


def digests(model: torch.nn.Module) -> list[str]:
    """Return digests that tell whether the script has changed a trained weight, other than by casting it."""
    return [_fp16_digest(each) for each in model.parameters() if each.requires_grad and tensors.is_plain(each)]


def _fp16_digest(tensor: torch.Tensor) -> str:
    """Return a digest of the tensor's first values that stays the same if it has been through fp16."""
    return tensors.digest([tensor.detach().reshape(-1)[:SAMPLE_SIZE].half()])


def settings_of_warm_start(optimizers: Sequence[Any], before: Sequence[Mapping[str, Any]]) -> None:
    """Put the script's own optimizer settings back where a rebuilt file has None.

    Such a file has None for each setting that is no plain data, such as a dtype.
    """
    groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    for (optimizer, group), settings in zip(groups, before, strict=False):
        for key, value in settings.items() if not optimizer.state else ():
            if group.get(key) is None and not isinstance(value, int | float | str | tuple | list):
                group[key] = value


def random_state(resume: Resume, rank: int, device: torch.device) -> None:
    """Load this rank's RNG state, in case accelerate did not.

    accelerate before 1.0 can't load it beside torch 2.6 or later, and says so only at INFO.
    """
    file = f"random_states_{rank}.pkl"
    saved = resume.checkpoint.random_states.get(file)
    if saved is None:
        return
    with suppress(Exception):  # The comparison reports a failure.
        # `pickle-unsafe` has found that the file runs no code.
        state = torch.load(resume.checkpoint.path / file, map_location="cpu", weights_only=False)
        if not torch.equal(torch.get_rng_state(), state["torch_manual_seed"]):
            random.setstate(state["random_state"])
            np.random.set_state(state["numpy_random_seed"])
            torch.set_rng_state(state["torch_manual_seed"])
        if (device_state := devices.saved_random_state(state, device)) is not None:
            devices.backend(device).set_rng_state(device_state, device)
