"""Replace what a trainer expected of the script with the models and optimizers of the running process."""

import re
from collections.abc import Mapping
from dataclasses import replace

from ckptfix.core.checkpoint import Basis, Certainty, Checkpoint, Name, Optimizer, OptimizerKind, State, Weight
from ckptfix.core.process import LiveOptimizer, Parameter, Setup
from ckptfix.core.target import (
    Loader,
    Method,
    Precision,
    Reception,
    Resume,
    WantedAdapter,
    WantedOptimizer,
    WantedWeight,
)
from ckptfix.models import matching
from ckptfix.models.optimizers.decide import Candidate, SlotOrder, identify
from ckptfix.models.optimizers.fit import Slot
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import model_files
from ckptfix.targets import choice, live_setup
from ckptfix.trainers.evidence import live_schedule

Order = tuple[Name, ...]


def applied(resume: Resume, setup: Setup) -> Resume:
    """Return the reading with its loader corrected to match the running process."""
    if not resume.checkpoint.weights:
        return resume
    # For a custom script, or before diffusers 0.26, only the script's load hook knows where it wants its weights.
    # Whatever the hook misses is loaded by name afterwards.
    is_opaque = setup.has_load_hook and (
        choice.is_own_script(resume.target) or not resume.target.libraries.at_least("diffusers", 0, 26)
    )
    aliases = matching.of_setup(setup)
    checkpoint = _with_other_weights(resume.checkpoint, aliases) if is_opaque else resume.checkpoint
    saved = checkpoint.model_tensors
    places = {} if matching.ambiguous_components(aliases, saved) else matching.match(aliases, saved)
    if live_setup.loads_weights_itself(resume.target) and places.keys() != saved.keys():
        places = {}  # The files are those of some part of the model, and names that match do so by chance.
    names = {place: name for name, place in reversed(places.items())}
    loader = resume.loader
    if is_opaque:
        loader = replace(
            loader,
            weights={w.name: _as_saved(w) for w in checkpoint.weights if w.name in places} | dict(loader.weights),
        )

    optimizers, wanted = _match_optimizers(resume, checkpoint, loader, setup, names)
    checkpoint = replace(checkpoint, optimizers=optimizers)
    loader = replace(
        loader,
        choice=replace(loader.choice, rivals=(), is_unusual=False),
        places=places,
        optimizers=tuple(wanted),
        registered=frozenset(f"custom_checkpoint_{index}.pkl" for index in range(setup.registered)),
        adapters=_with_live_alphas(resume, setup, places),
        precision=resume.target.precision or Precision.NO,
        casts_trained=False,
        assumptions=(),
    )
    if is_opaque and not _is_from_before_hooks(checkpoint, loader):
        weights = {w.name: _as_saved(w) for w in checkpoint.weights if w.name and w.name in loader.weights}
        loader = replace(loader, weights=weights, reception={}, opens=frozenset(), configs={})
    elif loader.method in (Method.ACCELERATE, Method.BY_MODEL) and not (setup.has_load_hook or _is_peft(checkpoint)):
        loader = _with_live_keys(checkpoint, loader, setup)
    return live_schedule.applied(replace(resume, checkpoint=checkpoint, loader=loader))


def _match_optimizers(
    resume: Resume, checkpoint: Checkpoint, loader: Loader, setup: Setup, names: Mapping[Parameter, Name]
) -> tuple[dict[str, Optimizer], list[WantedOptimizer]]:
    """Return the saved optimizers, renamed where the live ones call for it, and a description of each live one."""
    optimizers, wanted = dict(checkpoint.optimizers), []
    for index, live in enumerate(setup.optimizers):
        file = loader.state_file("optimizer", index)
        expected_groups = next((optimizer.groups for optimizer in loader.optimizers if optimizer.file == file), ())
        order = tuple(names[parameter] for parameter in live.parameters if parameter in names)
        is_named = len(order) == len(live.parameters)
        if stored := optimizers.get(file):
            saved_names = {name for name in stored.names if name in loader.weights}
            is_known = is_named and stored.certainty.has_names and saved_names == set(order)
            if not (
                is_known
                and (
                    stored.basis is Basis.RECORD or order == sum(expected_groups, ()) or len(stored.names) > len(order)
                )
            ):
                stored = optimizers[file] = state.renamed(
                    stored, _identity(stored, live, order, names, resume, checkpoint)
                )
            is_named &= stored.certainty is not Certainty.UNCHECKED
        scheduler = None if live.scheduler is None else loader.state_file("scheduler", live.scheduler)
        is_from_torch = not isinstance(setup, live_setup.LiveSetup) or setup.from_torch[index]
        wanted.append(_wanted(file, scheduler, live, names if is_named else None, stored, is_from_torch=is_from_torch))
    return optimizers, wanted


def _with_live_alphas(resume: Resume, setup: Setup, places: Mapping[Name, Parameter]) -> dict[str, WantedAdapter]:
    """Return the loader's adapters with the alphas of the live models.

    If a live model has no single alpha, the saved one is used. Only the comparison after the load may then report that
    it differs.
    """
    live = {name.component: setup.models[place.model] for name, place in places.items() if place.model is not None}
    saved = resume.checkpoint.adapter.alphas if resume.checkpoint.adapter else {}
    adapters = {}
    for component, adapter in resume.loader.adapters.items():
        model = live.get(component)
        alpha = (model.alpha if model else None) or saved.get(component) or adapter.rank
        adapters[component] = replace(adapter, alpha=alpha, is_stabilized=bool(model and model.lora.get("use_rslora")))
    return adapters


def _is_peft(checkpoint: Checkpoint) -> bool:
    """Return whether the weights are in PEFT's adapter file, whose keys differ from the live model's."""
    return any("adapter_model." in weight.file for weight in checkpoint.weights)


def _as_saved(weight: Weight) -> WantedWeight:
    return WantedWeight(weight.file, weight.key)


def _with_other_weights(checkpoint: Checkpoint, aliases: list[dict[matching.Local, Parameter]]) -> Checkpoint:
    """Name the unnamed weights that a live model has, and drop the other unnamed ones.

    Beside a LoRA, a script may save weights that it trains in full, and tensors that are not parameters at all.
    """
    components = list(dict.fromkeys(name.component for name in checkpoint.tensors))

    def named(weight: Weight) -> Weight:
        component = next((prefix for prefix in components if weight.key.startswith(f"{prefix}.")), components[0])
        module, _, part = weight.key.removeprefix(f"{component}.").rpartition(".")
        is_live = any((module, part) in model_aliases for model_aliases in aliases)
        return replace(weight, name=Name(component, module, part)) if is_live else weight

    weights = (named(weight) if components and not weight.name else weight for weight in checkpoint.weights)
    return replace(checkpoint, weights=tuple(weight for weight in weights if weight.name or not components))


def _is_from_before_hooks(checkpoint: Checkpoint, loader: Loader) -> bool:
    """Return whether the checkpoint predates the script's hooks, and so was not written by this script.

    Its keys and its optimizer's order are then changed together, because the keys are evidence of the order.
    """
    is_by_accelerate = any(
        re.fullmatch(f"{model_files.BY_ACCELERATE}|{state.CUSTOM}", w.file) for w in checkpoint.weights
    )
    return (is_by_accelerate and loader.method is not Method.ACCELERATE) or any(
        saved.certainty.has_names and saved.basis is not Basis.RECORD and saved.names != sum(wanted.groups, ())
        for wanted in loader.optimizers
        if (saved := checkpoint.optimizers.get(wanted.file))
    )


def _with_live_keys(checkpoint: Checkpoint, loader: Loader, setup: Setup) -> Loader:
    """Return the loader with the keys of the live models. A saved key that they don't have is marked as ignored."""
    weights, reception = dict(loader.weights), dict(loader.reception)
    for weight in checkpoint.weights:
        if weight.name in weights and weight.name and (place := loader.places.get(weight.name)):
            is_live = place.model is not None and weight.key in setup.models[place.model].tensors
            weights[weight.name] = replace(weights[weight.name], key=weight.key if is_live else place.key)
            reception[weight] = Reception.CURRENT if is_live else Reception.IGNORED
    return replace(loader, weights=weights, reception=reception)


def _identity(
    saved: Optimizer,
    live: LiveOptimizer,
    order: Order,
    names: Mapping[Parameter, Name],
    resume: Resume,
    checkpoint: Checkpoint,
) -> SlotOrder:
    """Work out which weight each saved slot belongs to, when the process has an order that no trainer expected.

    The saved optimizer most likely had the same order as the live one.
    """
    if saved.certainty is Certainty.UNKNOWN and len(saved.names) != len(live.parameters) == len(order):
        return SlotOrder(saved.certainty, saved.evidence, basis=saved.basis)
    is_other_set = saved.basis is Basis.RECORD
    if not len(order) == len(live.parameters) == len(saved.names) or saved.kind is OptimizerKind.OTHER or is_other_set:
        reason = "its owners are not all among the saved weights" if is_other_set else "it is loaded by position"
        return SlotOrder(
            Certainty.UNKNOWN if is_other_set and len(order) == len(saved.names) else Certainty.UNCHECKED, reason
        )
    by_key = {parameter.key: name for parameter, name in names.items()}
    labelled = tuple(by_key[label] for group in saved.groups for label in group.labels if label in by_key)
    setup, in_optimizer = resume.target.setup, set(order)
    in_models = (
        names.get(parameter) for model in (setup.models if setup else ()) for parameter in model.tensors.values()
    )
    model_order = tuple(dict.fromkeys(name for name in in_models if name and name in in_optimizer))
    is_regrouped = [len(group.names) for group in saved.groups] != [len(group.parameters) for group in live.groups]
    orders = [order, saved.names, model_order]
    candidates = [
        Candidate(labelled, "the names that it records"),
        *map(Candidate, orders[1:] + orders[:1] if is_regrouped else orders),
    ]
    slots = [Slot(saved.state.get(name, {}), group.settings) for group in saved.groups for name in group.names]
    weights = {name: checkpoint.tensors[name] for name in order}
    found = identify(slots, weights, candidates, use_numbers=resume.reads_values)
    if found.certainty is Certainty.ASSUMED and is_regrouped:
        return SlotOrder(Certainty.UNKNOWN, "it has other groups than the process's, and nothing tells its order")
    is_bare_guess = (
        found.basis is Basis.SHAPES and found.order == order and len({w.shape for w in weights.values()}) < len(order)
    )
    return replace(found, certainty=Certainty.ASSUMED) if is_bare_guess else found


def _wanted(
    file: str,
    scheduler: str | None,
    live: LiveOptimizer,
    names: Mapping[Parameter, Name] | None,
    saved: Optimizer | None,
    *,
    is_from_torch: bool,
) -> WantedOptimizer:
    """Describe a live optimizer for the loader. Without `names`, its state is loaded by position."""
    if names is not None:
        groups = tuple(tuple(names[parameter] for parameter in group.parameters) for group in live.groups)
    elif saved:
        groups = tuple(group.names for group in saved.groups)
    else:
        groups = tuple(tuple(Name("", "", parameter.key) for parameter in group.parameters) for group in live.groups)
    settings = [
        {**group.settings, "lr": group.settings.get("initial_lr", group.settings.get("lr"))} for group in live.groups
    ]
    settings += settings[-1:] * (len(groups) - len(settings))
    kind = state.SavedOptimizer(tuple(settings), (), {}).kind
    if saved and _may_be_same_kind(saved, settings[0], is_from_torch=is_from_torch):
        kind = saved.kind
    return WantedOptimizer(file, scheduler, kind, groups, tuple(settings[: len(groups)]))


def _may_be_same_kind(saved: Optimizer, live: State, *, is_from_torch: bool) -> bool:
    """Return whether the names of their settings allow the saved and the live optimizer to be of the same kind.

    Some kinds show only in their state, and the process has none yet. A new release may add or drop a setting.
    """
    saved_keys, live_keys = saved.groups[0].settings.keys() - {"initial_lr"}, live.keys() - {"initial_lr"}
    if saved.kind is OptimizerKind.OTHER and not is_from_torch:
        return saved_keys <= live_keys or live_keys <= saved_keys
    return saved_keys == live_keys
