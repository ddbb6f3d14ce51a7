"""Compare a live optimizer with its file: the settings, the state, and which parameter owns each state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ckptfix.core.checkpoint import Basis, Certainty, Name, Optimizer, OptimizerKind, State
from ckptfix.core.proof import ORDER, Proof
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count, listed
from ckptfix.live.process.optimizer_classes import names_fit, parameter_shape
from ckptfix.live.process.tensors import equals
from ckptfix.models.lora.keys import PARTS, A, B
from ckptfix.models.optimizers import moments
from ckptfix.models.optimizers.decide import Candidate, identify
from ckptfix.models.optimizers.fit import Slot


@dataclass(frozen=True)
class LoadedOptimizer:
    """A live optimizer that has loaded a file."""

    optimizer: Any
    settings: Sequence[State]  # These are each group's settings, as the load left them.
    has_true_order: bool  # Its order is a real model's or a script's, and was not made to fit the file.
    is_from_script: bool  # A script built it.

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


def compare(
    proof: Proof,
    loaded: LoadedOptimizer,
    saved: Optimizer,
    live: Mapping[Name, torch.Tensor],
    weights: Mapping[Name, Tensor],
    label: str,
) -> None:
    """Check that each live parameter has its saved optimizer state and settings, and record the result.

    `live` has the tensor that each of the saved `weights` stands for. `label` names the file among several.
    """
    by_position = dict(zip(saved.names, loaded.parameters, strict=False))
    owners, certainty = by_position, saved.certainty
    if certainty.has_names and not names_fit(saved, weights):
        certainty = Certainty.UNCHECKED
    if certainty.has_names:
        # A slot whose weight was not saved, such as a frozen one, can be told only by its position.
        owners = {name: parameter for name, parameter in by_position.items() if name not in weights}
        owners |= {name: live[name] for name in saved.names if name in live}
        held = set(map(id, loaded.parameters))
        if loose := [name for name, parameter in owners.items() if id(parameter) not in held]:
            message = f"the optimizer doesn't hold {count(len(loose), 'live parameter')}, which would stop learning"
            proof.fail("optimizer-detached", message, listed(loose, 1), "load by copying into the existing parameters")
            return
    wrong = _without_their_state(loaded, saved, owners)
    if wrong and loaded.is_from_script and certainty.has_names and _are_names_assumed(saved):
        # The script's order is better evidence than the names that ckptfix gave the slots.
        wrong, certainty = _without_their_state(loaded, saved, by_position), Certainty.UNCHECKED
    is_open = certainty is Certainty.UNCHECKED or (certainty is Certainty.ASSUMED and loaded.is_from_script)
    if not wrong and is_open and loaded.has_true_order:
        certainty, wrong = _by_numbers(saved, by_position, live, weights)
    states = count(len(saved.state), "optimizer state") + label
    if wrong:
        message = f"in the process, {count(len(wrong), 'parameter')} lack their own saved optimizer state"
        proof.fail("moments-not-restored", message, listed(wrong, 1))
    elif not saved.state:
        proof.proved.append("the optimizer has the file's settings, and the file has no history for its parameters")
    elif certainty is Certainty.DECIDED and loaded.has_true_order:
        limit = ", as far as the moments' fit to the weights shows" if saved.basis is Basis.NUMBERS else ""
        proof.proved.append(f"the optimizer holds the live parameters, and each of {states} is on its owner{limit}")
    else:
        proof.proved.append(f"all {states} equal the file's")
        if certainty is not Certainty.DECIDED:
            proof.guess(ORDER, f"that each optimizer state{label} is on its owner: the owners are not known")


def _are_names_assumed(saved: Optimizer) -> bool:
    """Return whether the slots were named only because a known order fits their shapes."""
    return saved.certainty is Certainty.ASSUMED or saved.basis is Basis.SHAPES or not saved.state


def _without_their_state(loaded: LoadedOptimizer, saved: Optimizer, owners: Mapping[Name, torch.Tensor]) -> list[Name]:
    """Return the names whose parameter lacks the saved settings or state."""
    optimizer = loaded.optimizer
    pairs = zip(optimizer.param_groups, loaded.settings, strict=False)
    live_settings = {id(parameter): settings for group, settings in pairs for parameter in group["params"]}
    # Another library's optimizer may keep moments of any shape, under the usual names.
    has_shapes = saved.kind is not OptimizerKind.OTHER or type(optimizer).__module__.startswith("torch.optim.")

    def is_restored(name: Name, settings: State) -> bool:
        parameter, state = owners.get(name), saved.state.get(name, {})
        if parameter is None or not equals(live_settings.get(id(parameter)), dict(settings)):
            return False
        fits = not has_shapes or parameter_shape(state) in (None, tuple(parameter.shape))
        return fits and _is_same_state(optimizer.state.get(parameter, {}), state)

    wrong = [name for group in saved.groups for name in group.names if not is_restored(name, group.settings)]
    for name in sorted(saved.state.keys() - set(saved.names)):  # LoRA-FA keeps its state under strings.
        kept = optimizer.state.get(name.part)
        if not _is_same_state(kept if isinstance(kept, dict) else {name.part: kept}, saved.state[name]):
            wrong.append(name)
    return wrong


def _by_numbers(
    saved: Optimizer,
    by_position: Mapping[Name, torch.Tensor],
    live: Mapping[Name, torch.Tensor],
    weights: Mapping[Name, Tensor],
) -> tuple[Certainty, list[Name]]:
    """Test the live order against a LoRA's saved values. Return the certainty, and the names that are misplaced.

    The live model gives the order that the files alone could not.
    """
    names = {id(tensor): name for name, tensor in live.items()}
    slots: dict[Name, Slot] = {}
    for group in saved.groups:
        for placeholder in group.names:
            if (name := names.get(id(by_position[placeholder]))) is not None:
                slots[name] = Slot(saved.state.get(placeholder, {}), group.settings)
            elif placeholder in saved.state:
                return Certainty.UNCHECKED, []
    # The test wants each A followed by its B, and a script's own groups or order may have parted them.
    downs = [name for name in slots if name.part == A and name.sibling(B) in slots]
    order = tuple(down.sibling(part) for down in downs for part in PARTS if down.sibling(part) in slots)
    if saved.kind is OptimizerKind.OTHER or not order:
        return Certainty.UNCHECKED, []
    tested = {name: weights[name] for name in order}
    found = identify([slots[name] for name in order], tested, [Candidate(order)], use_numbers=True)
    if found.certainty is Certainty.UNKNOWN:
        return found.certainty, list(order)
    if not found.certainty.has_names:
        return found.certainty, []
    certainty = found.certainty if found.basis is Basis.NUMBERS else Certainty.ASSUMED
    return certainty, [name for name, owner in zip(order, found.order, strict=True) if name != owner]


def _is_same_state(live: State, saved: State) -> bool:
    """Return whether a parameter's live state matches its saved state.

    A newer optimizer may add entries, but not to a parameter that had none.
    """
    return bool(live) == bool(saved) and equals(moments.flattened(live), moments.flattened(saved))
