"""Work out which whole models an optimizer trains, and in what order."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ckptfix.core.checkpoint import Certainty, Checkpoint, Name, Optimizer, OptimizerKind
from ckptfix.core.target import Choice, Libraries, Target, WantedOptimizer
from ckptfix.core.tensor import Tensor
from ckptfix.models import architectures
from ckptfix.models.optimizers import moments, unordered
from ckptfix.models.optimizers.decide import Candidate, SlotOrder, identify
from ckptfix.saves import script_flags, siblings
from ckptfix.saves.accelerate_state import SavedOptimizer, numbered
from ckptfix.saves.model_files import SavedModel


def order(models: Sequence[SavedModel], libraries: Libraries) -> tuple[Name, ...] | None:
    """Return the models' parameter names in their order under these libraries, or None if any model is not known."""
    by_component = {model.component: model.architecture and model.architecture.under(libraries) for model in models}
    return architectures.order(parameters(models), by_component)


def _of_releases(models: Sequence[SavedModel]) -> list[tuple[Name, ...]]:
    """Return each order that these models have had, the newest first."""
    eras = [era for model in models if model.architecture for era in model.architecture.eras]
    return list(dict.fromkeys(filter(None, (order(models, era) for era in (Libraries({}), *eras)))))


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
    """Return whether the model's file has its parameters in the oldest order, and that differs from the newest."""
    newest, oldest = order([model], Libraries({})), order([model], Libraries({"diffusers": "0"}))
    return model.keeps_order and tuple(model.parameters) == oldest != newest


def with_names(
    saved: SavedOptimizer,
    models: Sequence[SavedModel],
    others: Sequence[Tensor] | None = None,
    *,
    is_stock: bool,
    use_numbers: bool = False,
) -> Optimizer:
    """Return the optimizer with each slot assigned to a parameter of these models, where that can be worked out.

    A stock script trains all of `models`. Any other may train only some, in its own groups, and `others` besides.
    """
    if not all(model.weights for model in models):
        return saved.named(SlotOrder(Certainty.UNCHECKED, "the weights can't be read"))
    states = [slot.state for slot in saved.slots if slot.state]
    fits_any_order = bool(states) and all(moments.shape(state) is None for state in states)
    sizes = [Counter(tensor.shape for tensor in model.parameters.values()) for model in models]
    # If two models have the same shapes, nothing tells which one an optimizer trains.
    single_models = [[model] for model, size in zip(models, sizes, strict=True) if sizes.count(size) == 1]
    for trained in [models] if is_stock else [models, *single_models]:
        tensors = parameters(trained)
        if len(tensors) == len(saved.slots) and order(trained, Libraries({})):
            identity = identify(saved.slots, tensors, list(_candidates(saved, trained)), use_numbers=False)
            is_unusual = not is_stock or len(saved.groups) not in (1, len(models)) or saved.kind is OptimizerKind.OTHER
            if (identity.order in _of_releases(trained) and not fits_any_order) or not is_unusual:
                return saved.named(identity)
    return saved.named(_unordered(saved, models, others, use_numbers))


def _unordered(
    saved: SavedOptimizer, models: Sequence[SavedModel], others: Sequence[Tensor] | None, use_numbers: bool
) -> SlotOrder:
    """Return the result of checking an optimizer's slots against parameters whose order in it is not known."""
    if saved.kind is OptimizerKind.OTHER:
        return SlotOrder(Certainty.UNCHECKED, "ckptfix doesn't know this kind of optimizer")
    tensors: Mapping[Name, Tensor] = parameters(models)
    reason = "the script chose its own parameters or groups for it"
    if order(models, Libraries({})) is None:
        reason = "it follows from the model's class, which no file names"
    if unordered.unmatched(saved.slots, tensors.values()):
        if others and not unordered.unmatched(saved.slots, [*tensors.values(), *others]):
            return SlotOrder(Certainty.UNCHECKED, reason)
    elif use_numbers and unordered.fits_no_layer(saved.slots, lora_tensors(models)):
        return SlotOrder(Certainty.UNKNOWN, "its moments fit the LoRA's weights in no order")
    return unordered.check(saved.slots, tensors, reason, use_numbers=False)


def _candidates(saved: SavedOptimizer, models: Sequence[SavedModel]) -> Iterator[Candidate]:
    """Yield each parameter order that the optimizer may have, with the evidence for it if there is any."""
    tensors = parameters(models)
    by_key = {weight.key: weight.name for model in models for weight in model.weights if weight.name}
    yield Candidate(tuple(by_key[key] for key in saved.recorded_names if key in by_key), "the names that it records")
    if all(model.keeps_order for model in models):
        yield Candidate(tuple(tensors), "the order of the keys in the weights file")
    if isinstance(release := (models[0].config or {}).get("_diffusers_version"), str):
        yield Candidate(order(models, Libraries({"diffusers": release})) or (), "the release in its config")
    yield from map(Candidate, _of_releases(models))


def wanted_optimizers(
    checkpoint: Checkpoint, models: Sequence[SavedModel], choice: Choice, target: Target, *, counts_steps: bool
) -> tuple[WantedOptimizer, ...]:
    """Return the optimizers that the script would build: as many as the file names imply, and at least one.

    The result is empty if the weights can't be read.
    """
    if not all(model.weights for model in models):
        return ()
    optimizer_count = _count_optimizers(checkpoint, models)
    scheduler_count = sum(bool(re.fullmatch(r"scheduler(_\d+)?\.bin", name)) for name in checkpoint.listing)
    are_all_marked = len(checkpoint.optimizers) == optimizer_count and all(
        "initial_lr" in saved.groups[0].settings for saved in checkpoint.optimizers.values()
    )
    wanted = []
    for index in range(optimizer_count):
        file, scheduler = numbered("optimizer", index), numbered("scheduler", index)
        saved = checkpoint.optimizers.get(file)
        if saved and saved.certainty.has_names:
            trained = [model for model in models if not model.parameters.keys().isdisjoint(saved.names)]
        else:  # Models and optimizers are prepared in one order, but folders keep none.
            is_paired = optimizer_count == len(models) and not counts_steps
            trained = list(models) if optimizer_count == 1 else [models[index]] if is_paired else []
        # torch adds `initial_lr` to the groups of an optimizer that has a scheduler. If there are fewer schedulers than
        # optimizers, it is not known which belongs to which.
        is_marked = bool(saved and "initial_lr" in saved.groups[0].settings)
        is_scheduled = (
            (counts_steps and optimizer_count == 1)
            or scheduler_count >= optimizer_count
            or (is_marked and not scheduler_count)
            or are_all_marked
        )
        names = (order(trained, target.libraries) or tuple(parameters(trained))) if trained else ()
        wanted.append(
            script_flags.wanted_optimizer(checkpoint, names, choice, target, file, scheduler if is_scheduled else None)
        )
    return tuple(wanted)


def _count_optimizers(checkpoint: Checkpoint, models: Sequence[SavedModel]) -> int:
    """Return how many optimizers the script has. A further scheduler stands for a lost one only if more suggests it.

    One optimizer may have several schedulers, such as a warm-up and a decay.
    """

    def highest(stem: str) -> int:
        matches = (re.fullmatch(rf"{stem}_([0-9]{{1,3}})\.bin", name) for name in checkpoint.listing)
        return max((int(match[1]) for match in matches if match), default=0) + 1

    saved, scheduled = highest("optimizer"), highest("scheduler")
    if scheduled <= saved:
        return saved
    if others := [
        other for other in siblings.named_alike(checkpoint) if (other.path / numbered("optimizer", 0)).exists()
    ]:
        is_lost = any((other.path / numbered("optimizer", saved)).exists() for other in others)
    else:
        slots = sum(len(optimizer.names) for optimizer in checkpoint.optimizers.values())
        is_lost = len(models) > 1 and slots < len(parameters(models))
    return scheduled if is_lost else saved


def assumptions(checkpoint: Checkpoint, models: Sequence[SavedModel]) -> Iterator[str]:
    """Yield the assumption that is needed if no optimizer has state and the models' order is not known."""
    is_fresh = not any(saved.state for saved in checkpoint.optimizers.values())
    if is_fresh and all(model.weights for model in models) and order(models, Libraries({})) is None:
        yield "Each floating-point tensor is a parameter that the optimizer trains; if not, loading will stop."
