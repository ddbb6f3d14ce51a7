"""Read the `*-state` folders of kohya's and musubi-tuner's network scripts.

They hold accelerate's usual files, with the network as the only model, and for kohya a JSON file with the step.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from ckptfix.core.behavior import Behavior, HowToResume, ResumePoint
from ckptfix.core.checkpoint import Adapter, Certainty, Name, OptimizerKind, Weight
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import (
    Choice,
    Loader,
    Reception,
    Resume,
    Script,
    Target,
    WantedAdapter,
    WantedProgress,
    WantedWeight,
)
from ckptfix.core.tensor import Tensor
from ckptfix.formats import values
from ckptfix.formats.detect import state_dict
from ckptfix.models import kohya_keys
from ckptfix.models.kohya_keys import COMPONENT
from ckptfix.models.lora import adapter, leaks
from ckptfix.models.optimizers import unordered
from ckptfix.models.optimizers.decide import Candidate, SlotOrder, identify
from ckptfix.rules import rule
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import model_files, script_flags
from ckptfix.saves.folder import Folder
from ckptfix.targets import choice
from ckptfix.trainers.interface import Trainer
from ckptfix.trainers.kohya import optimizers, run_files, steps, telling_apart
from ckptfix.trainers.kohya.steps import FILE as STATE
from ckptfix.trainers.kohya.steps import KEY as STEP

_MODELS = r"(pytorch_)?model(_\d+)?\.(safetensors|bin)"
_DEFAULT_RANK, _DEFAULT_ALPHA = 4, 1


@dataclass(frozen=True)
class _Variant:
    """What differs between the two trainers."""

    script: Script
    behavior: Behavior
    progress: WantedProgress | None


def _variant(name: str, file: str, how: HowToResume, point: ResumePoint, progress: WantedProgress | None) -> _Variant:
    script = replace(
        choice.generic(name),
        file=file,
        family=name,
        options=frozenset(),
        defaults={"learning_rate": 2e-6, "adam_weight_decay": 1e-2},
        spellings={"rank": "network_dim", "lora_alpha": "network_alpha"},
    )
    return _Variant(script, Behavior(how_to_resume=how, resumes_at=point), progress)


_KOHYA = _variant(
    "kohya",
    "kohya's train_network.py or a sibling",
    HowToResume(flag="--resume", script="train_network.py"),
    ResumePoint.EPOCH,
    WantedProgress(STATE, STEP, {}),
)
_MUSUBI = _variant(
    "musubi", "one of musubi-tuner's network scripts", HowToResume(flag="--resume"), ResumePoint.START, None
)


def _read(variant: _Variant, folder: Folder, target: Target) -> Resume | None:
    """Read a state folder of this trainer's, or return None if the folder is of another kind."""
    loads_safetensors = target.libraries.at_least("accelerate", 0, 25)
    usable = ["model.safetensors", "pytorch_model.bin"] if loads_safetensors else ["pytorch_model.bin"]
    present = sorted(folder.names(_MODELS), key=lambda name: (name not in usable, name))
    # Until 2024 the frozen models were saved too, ahead of the network.
    network = next((name for name in present if _holds_network(folder, name)), None)
    train_state = folder.use_json(STATE) if STATE in folder.files and variant.progress else None
    has_kohya_state = STATE in folder.files and (
        folder.path.name.endswith("-state") or {STEP, "current_epoch"} == {*(train_state or ())}
    )
    if not (network or has_kohya_state or target.layout):
        return None
    file = network or (present or usable)[0]
    keys = state_dict(folder.peek(file).content) or ()
    if variant is _MUSUBI and not (
        target.layout or telling_apart.is_musubi(folder.path, keys, target.command, has_step_file=STATE in folder.files)
    ):
        return None
    tensors = folder.use(file, model_files.tensors_of) or {}
    weights = tuple(Weight(file, key, tensor, kohya_keys.name(key)) for key, tensor in tensors.items())
    named = {weight.name: weight.tensor for weight in weights if weight.name}
    trained = {name: tensor for name, tensor in named.items() if name.part != "alpha" and tensor.dtype.is_float}
    described = _describe_adapter(named)
    kind = f"{variant.script.layout} {'LoRA' if described else 'LyCORIS' if _is_lycoris(named) else 'network'}"
    checkpoint = state.read(
        folder, kind, weights, lambda saved: saved.named(_identity(saved, trained, folder.reads_values))
    )
    checkpoint = replace(checkpoint, adapter=described, settings={} if train_state is None else {STATE: train_state})
    checkpoint = replace(checkpoint, step=steps.true_step(checkpoint), logged_flags=run_files.notes(folder.path).flags)
    chosen, place = Choice(variant.script, is_custom=True), file if file in usable else usable[0]
    loader = Loader(
        choice=chosen,
        gate=state.OPTIMIZER,
        behavior=variant.behavior,
        weights={w.name: WantedWeight(place, leaks.stripped(w.key)) for w in weights if w.name},
        trained=frozenset(trained),
        reception={weight: Reception.IGNORED for weight in weights if weight.key != leaks.stripped(weight.key)},
        is_strict=True,
        required=frozenset([file]),
        adapters=_adapters(described, target),
        optimizers=(optimizers.wanted(checkpoint, trained, variant.script, target.command),) if trained else (),
        precision=script_flags.precision(checkpoint, target),
        progress=variant.progress,
        scaler_file=state.SCALER,
        random_state_file=state.RANDOM_STATE,
        assumptions=(
            f"It is resumed by {variant.script.file}, with --resume and the original flags.",
            "No earlier state is needed again: a resumed run may reuse their names, and only `ckptfix run` keeps them.",
            *script_flags.precision_assumption(checkpoint, target),
        ),
        sources=dict(_sources(target)),
        may_be_stock=not _has_unread_settings(target),
    )
    # kohya's layers have names of their own, which can't be compared with a base's.
    base = target.base and replace(target.base, shapes={})
    return Resume(checkpoint, replace(target, base=base), loader, folder.reads_values)


def _sources(target: Target) -> Iterator[tuple[Fact, Source]]:
    """Yield each fact that is known about the target, with its source.

    Only kohya and its forks write these keys, and they all build and load a network in the same way.
    """
    yield from ((fact, Source.FILES) for fact in Fact if fact not in (Fact.OPTIMIZER, Fact.SCHEDULE))
    if target.command and not _has_unread_settings(target):
        yield from ((Fact.OPTIMIZER, Source.USER), (Fact.SCHEDULE, Source.USER))


def _has_unread_settings(target: Target) -> bool:
    """Return whether the command passes settings that ckptfix doesn't parse."""
    return target.command is not None and not optimizers.is_stated_in_full(target.command)


def _holds_network(folder: Folder, name: str) -> bool:
    """Return whether the file holds a state dict in which every key is a kohya network's."""
    keys = state_dict(folder.peek(name).content)
    return bool(keys) and all(map(kohya_keys.KEY.fullmatch, keys or ()))


def _is_lycoris(tensors: Mapping[Name, Tensor]) -> bool:
    return any(name.part.startswith(("lokr_", "hada_")) for name in tensors)


def _describe_adapter(tensors: Mapping[Name, Tensor]) -> Adapter | None:
    """Describe the LoRA adapter in these tensors, or return None if they hold none."""
    described = adapter.describe(tensors, {})
    alphas = {values.number(tensor) for name, tensor in tensors.items() if name.part == "alpha"}
    alpha = alphas.pop() if len(alphas) == 1 else None
    return replace(described, alphas={COMPONENT: alpha} if alpha and alpha > 0 else {}) if described.ranks else None


def _adapters(saved: Adapter | None, target: Target) -> dict[str, WantedAdapter]:
    """Return the LoRA adapter that the script will build, by component.

    The command's alpha wins: kohya loads the saved `alpha`, but has already computed the scale from the flag.
    """
    if saved is None:
        return {}
    rank = max(saved.ranks[COMPONENT])
    alpha = saved.alphas.get(COMPONENT, rank)
    if command := target.command:
        # A command that names its network is whole, so it has the defaults for what it leaves out.
        is_whole = "network_module" in command.flags and "dim_from_weights" not in command.flags
        is_whole &= "network_args" not in command.flags  # Those may give each block a rank and an alpha.
        rank = int(command.number("network_dim", _DEFAULT_RANK if is_whole else rank))
        alpha = command.number("network_alpha", _DEFAULT_ALPHA if is_whole else alpha) or rank
    return {COMPONENT: WantedAdapter(rank, alpha, False, saved.modules[COMPONENT])}


def _identity(saved: state.SavedOptimizer, trained: Mapping[Name, Tensor], use_numbers: bool) -> SlotOrder:
    """Work out which weight each slot of the saved optimizer belongs to."""
    slots = saved.slots
    if not trained or saved.kind is OptimizerKind.OTHER:
        reason = "ckptfix doesn't know this kind of optimizer" if trained else "the weights can't be read"
        return SlotOrder(Certainty.UNCHECKED, reason)
    order, has_pairs = kohya_keys.order(trained), unordered.has_pairs(slots)
    # More groups than components mean LoRA+ or a learning rate for each block, and both have another order.
    is_usual = len(saved.groups) <= len(set(map(kohya_keys.owner, trained))) and len(slots) == len(trained)
    if order and is_usual and (has_pairs or not any(slot.state for slot in slots)):
        identity = identify(slots, trained, [Candidate(order)], use_numbers=use_numbers)
        # An order that differs systematically is a fork's own, and is not accepted here.
        if identity.certainty.has_names and not unordered.is_systematic(identity.order, order):
            return identity
    reason = "ckptfix doesn't know the order of this network, or of these groups"
    return unordered.check(slots, trained, reason, use_numbers=use_numbers and has_pairs)


RULES = rule.in_package("ckptfix.trainers.kohya.rules")
KOHYA = Trainer(
    "kohya's states",
    (_KOHYA.script,),
    partial(_read, _KOHYA),
    rules=RULES,
    saves=run_files.saves,
    reuses_name=run_files.is_state,
    can_set=True,
)
MUSUBI = Trainer("musubi-tuner's states", (_MUSUBI.script,), partial(_read, _MUSUBI), can_set=True)
