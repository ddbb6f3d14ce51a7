"""Which whole models an optimizer trains, and in what order."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ckptfix.core.checkpoint import Certainty, Checkpoint, Name, Optimizer, OptimizerKind
from ckptfix.core.target import Choice, Libraries, Target, WantedOptimizer
from ckptfix.core.tensor import Tensor
from ckptfix.models import architectures
from ckptfix.models.optimizers import moments, unordered
from ckptfix.models.optimizers.decide import Candidate, Identity, identify
from ckptfix.saves import script_flags
from ckptfix.saves.accelerate_state import SavedOptimizer, numbered
from ckptfix.saves.model_files import SavedModel


def order(models: Sequence[SavedModel], libraries: Libraries) -> tuple[Name, ...] | None:
    """None if any of them is not known."""
    eras = {
        model.component: known
        and (known.old if known.changed and not libraries.at_least("diffusers", *known.changed) else known)
        for model in models
        for known in [model.architecture]
    }
    return architectures.order(parameters(models), eras)


def parameters(models: Sequence[SavedModel]) -> dict[Name, Tensor]:
    return {name: tensor for model in models for name, tensor in model.parameters.items()}


def lora_tensors(models: Sequence[SavedModel]) -> dict[Name, Tensor]:
    """Return the LoRA that PEFT has put inside these models. A model with several adapters gives nothing."""
    found = [
        (Name(name.component, match[1], match[2]), match[3], tensor)
        for name, tensor in parameters(models).items()
        if name.part == "weight" and (match := re.fullmatch(r"(.+)\.(lora_[AB])\.([^.]+)", name.module))
    ]
    return {name: tensor for name, _, tensor in found} if len({adapter for _, adapter, _ in found}) == 1 else {}


def is_in_old_order(model: SavedModel) -> bool:
    today, oldest = order([model], Libraries({})), order([model], Libraries({"diffusers": "0"}))
    return model.keeps_order and tuple(model.parameters) == oldest != today


def with_names(
    saved: SavedOptimizer,
    models: Sequence[SavedModel],
    others: Sequence[Tensor] | None = None,
    *,
    is_stock: bool,
    use_numbers: bool = False,
) -> Optimizer:
    """A stock script trains all of `models`. Any other may train some, in its own groups, and `others` besides."""
    if not all(model.weights for model in models):
        return saved.named(Identity(Certainty.UNCHECKED, "the weights can't be read"))
    states = [slot.state for slot in saved.slots if slot.state]
    fits_any_order = bool(states) and all(moments.shape(state) is None for state in states)
    sizes = [Counter(tensor.shape for tensor in model.parameters.values()) for model in models]
    # Of two models with the same shapes, nothing tells which one an optimizer trains.
    alone = [[model] for model, size in zip(models, sizes, strict=True) if sizes.count(size) == 1]
    for trained in [models] if is_stock else [models, *alone]:
        tensors = parameters(trained)
        if len(tensors) == len(saved.slots) and order(trained, Libraries({})):
            identity = identify(saved.slots, tensors, list(_candidates(saved, trained)), use_numbers=False)
            is_unusual = not is_stock or len(saved.groups) not in (1, len(models)) or saved.kind is OptimizerKind.OTHER
            releases = [order(trained, Libraries(versions)) for versions in ({}, {"diffusers": "0"})]
            if (identity.order in releases and not fits_any_order) or not is_unusual:
                return saved.named(identity)
    return saved.named(_unordered(saved, models, others, use_numbers))


def _unordered(
    saved: SavedOptimizer, models: Sequence[SavedModel], others: Sequence[Tensor] | None, use_numbers: bool
) -> Identity:
    if saved.kind is OptimizerKind.OTHER:
        return Identity(Certainty.UNCHECKED, "ckptfix doesn't know this kind of optimizer")
    tensors: Mapping[Name, Tensor] = parameters(models)
    reason = "the script chose its own parameters or groups for it"
    if order(models, Libraries({})) is None:
        reason = "ckptfix doesn't know this model's order"
    if unordered.unmatched(saved.slots, tensors.values()):
        if others and not unordered.unmatched(saved.slots, [*tensors.values(), *others]):
            return Identity(Certainty.UNCHECKED, reason)
    elif use_numbers and unordered.fits_no_layer(saved.slots, lora_tensors(models)):
        return Identity(Certainty.UNKNOWN, "its moments fit the LoRA's weights in no order")
    return unordered.check(saved.slots, tensors, reason, use_numbers=False)


def _candidates(saved: SavedOptimizer, models: Sequence[SavedModel]) -> Iterator[Candidate]:
    tensors = parameters(models)
    by_key = {weight.key: weight.name for model in models for weight in model.weights if weight.name}
    yield Candidate(tuple(by_key[key] for key in saved.recorded_names if key in by_key), "the names that it records")
    if all(model.keeps_order for model in models):
        yield Candidate(tuple(tensors), "the order of the keys in the weights file")
    if isinstance(release := (models[0].config or {}).get("_diffusers_version"), str):
        yield Candidate(order(models, Libraries({"diffusers": release})) or (), "the release in its config")
    yield Candidate(order(models, Libraries({})) or ())
    yield Candidate(order(models, Libraries({"diffusers": "0"})) or ())


def wanted_optimizers(
    checkpoint: Checkpoint, models: Sequence[SavedModel], choice: Choice, target: Target, *, counts_steps: bool
) -> tuple[WantedOptimizer, ...]:
    """As many as there is a trace of, and at least one. Nothing is wanted for weights that can't be read."""
    if not all(model.weights for model in models):
        return ()
    traces = (re.fullmatch(r"(?:optimizer|scheduler)_([0-9]{1,3})\.bin", name) for name in checkpoint.listing)
    number = max((int(trace[1]) for trace in traces if trace), default=0) + 1
    schedulers = sum(bool(re.fullmatch(r"scheduler(_\d+)?\.bin", name)) for name in checkpoint.listing)
    are_all_marked = len(checkpoint.optimizers) == number and all(
        "initial_lr" in saved.groups[0].settings for saved in checkpoint.optimizers.values()
    )
    wanted = []
    for index in range(number):
        file, scheduler = numbered("optimizer", index), numbered("scheduler", index)
        saved = checkpoint.optimizers.get(file)
        if saved and saved.certainty.has_names:
            own = [model for model in models if not model.parameters.keys().isdisjoint(saved.names)]
        else:  # Models and optimizers are prepared in one order, but folders keep none.
            is_paired = number == len(models) and not counts_steps
            own = list(models) if number == 1 else [models[index]] if is_paired else []
        # torch marks the groups of an optimizer that has a scheduler. With fewer than one each, whose is whose is open.
        is_marked = bool(saved and "initial_lr" in saved.groups[0].settings)
        is_scheduled = (
            (counts_steps and number == 1) or schedulers == number or (is_marked and not schedulers) or are_all_marked
        )
        names = (order(own, target.libraries) or tuple(parameters(own))) if own else ()
        wanted.append(
            script_flags.wanted_optimizer(checkpoint, names, choice, target, file, scheduler if is_scheduled else None)
        )
    return tuple(wanted)


def assumptions(checkpoint: Checkpoint, models: Sequence[SavedModel]) -> Iterator[str]:
    is_fresh = not any(saved.state for saved in checkpoint.optimizers.values())
    if is_fresh and all(model.weights for model in models) and order(models, Libraries({})) is None:
        yield "Each floating-point tensor is a parameter that the optimizer trains; if not, loading will stop."
