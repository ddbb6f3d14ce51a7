"""Compare what the process holds with what the files hold, as ckptfix's own readers see them."""

from collections.abc import Mapping
from typing import Any

import torch

from ckptfix.checkpoint import Certainty, Name, Optimizer, State
from ckptfix.formats.tensor import Tensor
from ckptfix.identity.moments import flattened
from ckptfix.proof import Proof
from ckptfix.wording import count, listed


def equals(live: Any, saved: Any) -> bool:
    """Exactly, once the saved value has the live one's dtype, as loading gives it."""
    if isinstance(saved, Tensor):
        data, dtype = bytearray(b"".join(saved.chunks())), getattr(torch, saved.dtype.name)
        saved = (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).reshape(saved.shape)
    if not isinstance(live, torch.Tensor):
        return bool(live == saved)
    return saved is not None and torch.equal(live.detach().cpu(), torch.as_tensor(saved).to(live.dtype))


def weights(proof: Proof, live: Mapping[Name, torch.nn.Parameter], saved: Mapping[Name, Tensor]) -> None:
    wrong = [name for name in {**saved, **live} if name not in live or not equals(live[name], saved.get(name))]
    if wrong:
        message = f"after loading, {len(wrong):,} of {count(len({**saved, **live}), 'weight')} differ from the file"
        proof.fail("weights-not-restored", message, listed(wrong, 1))
    else:
        proof.proved.append(f"all {count(len(live), 'weight')} in the model equal the file's")


def optimizer(proof: Proof, live: Any, parameters: Mapping[Name, torch.nn.Parameter], saved: Optimizer) -> None:
    if not saved.certainty.has_names:
        proof.not_proved.append("that each optimizer state sits on its owner: the owners are unknown")
        return
    groups = {id(parameter): group for group in live.param_groups for parameter in group["params"]}
    settings = {name: group.settings for group in saved.groups for name in group.names}
    wrong = [
        name
        for name in {**settings, **parameters}
        if (parameter := parameters.get(name)) is None
        or name not in settings
        or not _holds(groups.get(id(parameter), {}), settings[name])
        or not _is_same_state(live.state.get(parameter, {}), saved.state.get(name, {}))
    ]
    if wrong:
        message = f"after loading, the optimizer holds other than the saved state for {count(len(wrong), 'parameter')}"
        proof.fail("moments-not-restored", message, listed(wrong, 1))
    elif not saved.state:
        proof.proved.append("the optimizer has the file's settings and no history: a warm start")
    elif saved.certainty is Certainty.ASSUMED:
        proof.proved.append(f"all {count(len(saved.state), 'optimizer state')} equal the file's")
        proof.not_proved.append("that each optimizer state sits on its owner: the order is assumed")
    else:
        proof.proved.append(f"all {count(len(saved.state), 'optimizer state')} equal the file's, each on its owner")


def state(proof: Proof, what: str, live: State, saved: State) -> None:
    if _holds(live, {key: value for key, value in saved.items() if key != "lr_lambdas"}):  # Those are the script's.
        proof.proved.append(f"the {what} equals the file's")
    else:
        proof.fail("state-not-restored", f"after loading, the {what} differs from the file")


def _holds(live: State, saved: State) -> bool:
    return all(key in live and equals(live[key], value) for key, value in saved.items())


def _is_same_state(live: State, saved: State) -> bool:
    return flattened(live).keys() == flattened(saved).keys() and _holds(flattened(live), flattened(saved))
