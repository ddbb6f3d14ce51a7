"""Compare a process's EMA with the saved one."""

from collections.abc import Mapping
from itertools import chain, repeat

import torch

from ckptfix.core.checkpoint import Name
from ckptfix.core.proof import Proof
from ckptfix.core.target import Method, Resume
from ckptfix.core.wording import count, listed
from ckptfix.live.process import naming
from ckptfix.live.process.objects import Process
from ckptfix.live.process.tensors import equals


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


def compare(proof: Proof, process: Process, live: Mapping[Name, torch.Tensor], resume: Resume) -> None:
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
