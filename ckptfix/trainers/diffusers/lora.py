"""Read LoRA and DoRA runs of any release, for today's scripts, which keep the adapter in `pytorch_lora_weights`."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ckptfix.core.checkpoint import Basis, Certainty, Checkpoint, Name
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Base, Libraries, Loader, Method, Reception, Resume, Target, WantedWeight
from ckptfix.core.wording import listed
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.lora import adapter, foreign_keys, keys, known_models
from ckptfix.models.lora.foreign_keys import Alphas
from ckptfix.models.lora.known_models import KnownModel
from ckptfix.models.optimizers.decide import SlotOrder
from ckptfix.rules import rule
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import lora_adapters, lora_files, lora_order, model_files, script_flags
from ckptfix.saves.folder import Folder
from ckptfix.saves.lora_files import SavedLora
from ckptfix.saves.lora_order import OTHER, UNNAMED, AdaptedModel
from ckptfix.targets import choice
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.targets.choice import Clues
from ckptfix.trainers.interface import Trainer

SCRIPTS = (*stock.LORA, replace(choice.generic("lora"), defaults=stock.RECENT_LORA))
_WITH_CLIP = (stock.SD, stock.SDXL, stock.FLUX, stock.SD3)


class ForeignLoraError(UnsupportedError):
    """A checkpoint's LoRA file has another tool's keys, and differs from diffusers' file in more than those."""

    def __init__(self, message: str, file: str) -> None:
        super().__init__(message)
        self.file = file


def refuse_foreign_file(folder: Folder) -> None:
    """Raise `ForeignLoraError` if the folder's LoRA file is one that `rebuild` can convert."""
    lora = lora_files.find(folder.again())
    if lora is None or lora.keys or not any(foreign_keys.is_matrix(weight.key) for weight in lora.weights):
        return
    if (file := lora.weights[0].file) in lora_files.STANDARD_FILES:
        path = folder.path if folder.path.name not in ("", "..") else folder.path.resolve()
        output = path.parent / "rebuilt" / path.name
        raise ForeignLoraError(
            f"{folder.path / file} has another tool's keys, so ckptfix can't judge the optimizer against it. To train "
            "on from these weights with a new optimizer, run "
            f"`{shlex.join(['ckptfix', 'rebuild', str(folder.path), '--output', str(output)])}`",
            file,
        )


def read(folder: Folder, target: Target) -> Resume | None:
    """Read a LoRA or DoRA checkpoint, or return None if the folder is of another kind."""
    if model_files.are_all_it_loads(folder, target):
        return None
    lora = lora_files.find(folder, target.transformer)
    if lora is None or (lora.weights and not lora.keys):
        return None
    model = lora_order.recognise(lora, target)
    is_hooked = target.layout or folder.is_lone or any(name in folder.files for name in lora_files.STANDARD_FILES)
    if lora.is_by_accelerate and not (is_hooked or _is_left_by_stock_script(lora, model, target)):
        return None  # Without a hook, it is accelerate that loads it.
    if not (folder.is_lone or target.libraries.at_least("diffusers", 0, 19)) and lora.weights:
        raise UnsupportedError(
            f"ckptfix can't judge {folder.path} for the LoRA scripts of {target.libraries.describe('diffusers')}; "
            "upgrade, or give --python with a newer environment"
        )
    checkpoint = saved(folder, lora, model, target)
    if optimizer := checkpoint.optimizers.get(state.OPTIMIZER):
        model = model.having(optimizer.names)
    return Resume(checkpoint, target, _loader(checkpoint, lora, model, target), folder.reads_values)


def _is_left_by_stock_script(lora: SavedLora, model: AdaptedModel, target: Target) -> bool:
    """Return whether a LoRA in accelerate's own files should be treated as a stock script's."""
    if target.setup:
        return target.setup.has_load_hook and not any(key.prefix for key in lora.keys.values())
    if target.command or model.family not in (stock.SD, stock.SDXL):
        return choice.named(target) in stock.LORA
    # With PEFT's keys, it is what any script saves that adds an adapter and has no hooks.
    is_from_before_peft = all(lora_order.predates_peft(key) and not key.prefix for key in lora.keys.values())
    return is_from_before_peft and lora_adapters.is_stock(adapter.describe(lora.tensors, {}), model.family)


def saved(
    folder: Folder, lora: SavedLora, model: AdaptedModel, target: Target, naming: state.Naming | None = None
) -> Checkpoint:
    """Return the checkpoint that holds this LoRA. `naming` replaces the usual way of naming the optimizer's slots."""
    described = adapter.describe(
        {name: tensor for name, tensor in lora.tensors.items() if not keys.is_surplus(name)}, lora.settings
    )
    variant = "DoRA" if described.is_dora else "rsLoRA" if described.is_stabilized else "LoRA"
    family = "LoRA" if target.base and _fits_no_layer(lora, target.base) else model.family
    checkpoint = state.read(
        folder,
        family.replace("LoRA", variant) if lora.weights else "no usable weights",
        lora.weights,
        naming
        or (
            lambda optimizer: lora_order.with_names(
                optimizer, lora, model, target.libraries, folder.reads_values, choice.knows_script(target)
            )
        ),
    )
    if lora.spares:
        undecided = SlotOrder(Certainty.UNCHECKED, f"it may be that of {listed(sorted(lora.spares), conjunction='or')}")
        optimizers = {
            file: state.renamed(each, undecided) if each.certainty is Certainty.UNKNOWN else each
            for file, each in checkpoint.optimizers.items()
        }
        checkpoint = replace(checkpoint, optimizers=optimizers)
    return replace(checkpoint, spare_weights=lora.spares, adapter=described if described.ranks else None)


def _fits_no_layer(lora: SavedLora, base: Base) -> bool:
    """Return whether the base's transformer has none of the adapted layers, and so can't give the LoRA its name."""
    downs = {name.sibling("weight"): tensor for name, tensor in lora.tensors.items() if name.part == keys.A}
    fitting = (name for name, down in downs.items() if base.shapes.get(name, ())[1:] in (down.shape[1:], (1,)))
    return any(name.component == "transformer" for name in base.shapes) and not any(fitting)


def clues(checkpoint: Checkpoint, lora: SavedLora, family: str) -> Clues:
    """Return what the checkpoint shows about the script that saved it."""
    described = checkpoint.adapter
    if described is None:
        return Clues(family)
    options = {
        stock.TEXT: any(map(keys.is_text_encoder, described.ranks)),
        stock.DORA: described.is_dora,
        stock.RSLORA: described.is_stabilized,
    }
    used = frozenset(option for option, is_used in options.items() if is_used)
    return Clues(
        family=family,
        used=used | script_flags.optimizer_options(checkpoint.optimizers.get(state.OPTIMIZER)),
        is_stock=lora_adapters.is_stock(described, family) and all(name.part in keys.PARTS for name in lora.tensors),
        components=len(described.ranks),
        groups=script_flags.saved_groups(checkpoint),
        # DreamBooth SDXL had a single group up to 0.23.1, as its text-to-image sibling still has.
        may_be_ungrouped=any(map(lora_order.predates_peft, lora.keys.values())),
    )


def _loader(checkpoint: Checkpoint, lora: SavedLora, model: AdaptedModel, target: Target) -> Loader:
    placed = [name for name in lora.tensors if not keys.is_surplus(name)]
    order = model.order(placed, target.libraries) or tuple(placed)
    chosen = choice.choose(
        SCRIPTS, clues(checkpoint, lora, model.family), target if placed else Target(target.libraries)
    )
    chosen, target = lora_adapters.with_passed_flags(chosen, target)
    flattened = {key.name.component for key in lora.keys.values() if not key.has_text_model}

    def has_text_model(name: Name) -> bool:
        # Another model's text encoder is of an unknown class, and so is its spelling.
        if model.family not in _WITH_CLIP and name.component == "text_encoder":
            return name.component not in flattened
        return lora_files.wants_text_model(name.component, model.family, target.libraries)

    def key(name: Name) -> str:
        return keys.spell(name, text_model=has_text_model(name)) if name.part in keys.PARTS else str(name)

    loader = Loader(
        choice=chosen,
        gate=state.OPTIMIZER,
        method=Method.LORA,
        weights={name: WantedWeight(lora_files.WEIGHTS, key(name)) for name in order},
        trained=frozenset(order),
        reception={
            weight: lora_files.reception(parsed, has_text_model(parsed.name), target.libraries)
            for weight in lora.weights
            if (parsed := lora.keys.get(weight.key))
        }
        | {w: Reception.IGNORED for w in lora.weights if w.name and w.key not in lora.keys and w.key != key(w.name)},
        opens=lora_files.opened_by_loader(checkpoint.listing),
        adapters=lora_adapters.wanted(checkpoint.adapter, chosen, target) if checkpoint.adapter else {},
        transformer=model.classes[0].name if model.family not in (OTHER, UNNAMED) and model.classes else None,
        optimizers=(script_flags.wanted_optimizer(checkpoint, order, chosen, target),) if order else (),
        precision=script_flags.precision(checkpoint, target),
        casts_trained=True,
        counts_steps=True,
        scaler_file=state.SCALER,
        random_state_file=state.RANDOM_STATE,
        sources=dict.fromkeys(_proved_facts(checkpoint, lora, model, has_text_model, target), Source.FILES),
        may_be_stock=_has_keys_from_before_peft(lora)
        or all(weight.file in lora_files.STANDARD_FILES for weight in lora.weights),
    )
    loader = replace(loader, alpha_assumption=_alpha_assumption(checkpoint, loader, target))
    loader = replace(loader, assumptions=tuple(_assumptions(checkpoint, model, loader, target)) if order else ())
    return _with_conversion(loader, lora, model)


def _with_conversion(loader: Loader, lora: SavedLora, model: AdaptedModel) -> Loader:
    """Return the loader with another tool's keys left as they are, if the model's `lora_state_dict` converts them."""
    if not (lora.is_foreign and model.classes and _is_converted(lora, model)):
        return replace(loader, obsolete_keys=lora.alpha_keys)
    known = model.classes[0]
    assumptions = loader.assumptions
    if loader.choice.is_custom:
        assumptions += (
            f"It reads the keys with the `lora_state_dict` of {known.title}'s pipeline, which converts them.",
        )
    saved_keys = {weight.name: weight.key for weight in lora.weights}
    weights = {name: replace(place, key=saved_keys[name]) for name, place in loader.weights.items()}
    return replace(loader, weights=weights, reception={}, assumptions=assumptions)


def _is_converted(lora: SavedLora, model: AdaptedModel) -> bool:
    """Return whether the model's `lora_state_dict` converts the keys, whichever of the likely models it is."""
    matrices = {w.name.module: w.key for w in lora.weights if w.name and w.name.part == keys.A}
    alphas = Alphas.TOLERATED if lora.alpha_keys else Alphas.ABSENT
    stated = known_models.of_header(lora.header)
    for known in model.classes if model.family == UNNAMED else model.classes[:1]:
        of_class = known_models.of_class(known.name)
        families: Sequence[KnownModel | None] = [stated] if stated in of_class else of_class or [None]
        if not all(foreign_keys.are_converted(matrices, alphas, known.name, family) for family in families):
            return False
    return True


def _has_keys_from_before_peft(lora: SavedLora) -> bool:
    """Return whether the keys are in a spelling that only diffusers' releases before PEFT wrote."""
    return any(map(lora_order.predates_peft, lora.keys.values()))


def _proved_facts(
    checkpoint: Checkpoint, lora: SavedLora, model: AdaptedModel, has_text_model: Callable[[Name], bool], target: Target
) -> Iterator[Fact]:
    """Yield the facts that hold for any script on the target's libraries."""
    if target.command and "lora_alpha" in target.command.flags:
        yield Fact.ALPHA
    if _has_keys_from_before_peft(lora):
        yield from (Fact.KEYS, Fact.WRAPPERS)
        if not choice.is_own_script(target):
            yield from (Fact.SCRIPT, Fact.REGISTERED)
    in_encoders = (key for key in lora.keys.values() if key.name.module.startswith("encoder."))
    is_as_diffusers_saves = all(key.prefix == f"{key.name.component}." for key in lora.keys.values())
    if is_as_diffusers_saves and any(key.has_text_model != has_text_model(key.name) for key in in_encoders):
        yield Fact.KEYS
    for name in checkpoint.files.keys() & set(lora_files.STANDARD_FILES):
        if isinstance(checkpoint.files[name].content, Safetensors) != (name == lora_files.WEIGHTS):
            yield Fact.KEYS  # The script's own file is damaged, or in a format that no loader takes under that name.
    # Other models have the order that Flux had before diffusers 0.35, but none has its order of today.
    saved = checkpoint.optimizers.get(state.OPTIMIZER)
    if model.is_certain or (saved and saved.names == model.order(lora.tensors, Libraries({}))):
        yield Fact.ORDER


def _alpha_assumption(checkpoint: Checkpoint, loader: Loader, target: Target) -> str | None:
    if checkpoint.adapter is None or lora_files.records_alpha(checkpoint) or target.lora_alpha is not None:
        return None
    alpha = "the script's alpha" if loader.choice.is_custom else "alpha = rank"
    return f"It was trained with {alpha}, which no file records (else give --lora-alpha)."


def _assumptions(checkpoint: Checkpoint, model: AdaptedModel, loader: Loader, target: Target) -> Iterator[str]:
    """Yield a sentence for each assumption that the verdict rests on."""
    chosen = loader.choice
    saved_optimizer = checkpoint.optimizers.get(state.OPTIMIZER)
    if not (target.command or chosen.is_custom) and saved_optimizer and saved_optimizer.basis is Basis.OWN_ORDER:
        yield (
            f"It is resumed by a script that orders its optimizer in its own way. {chosen.script.file} doesn't, and "
            "would not resume it as it is (to repair it for that, add -- COMMAND)."
        )
        yield from script_flags.precision_assumption(checkpoint, target)
    else:
        yield from script_flags.assumptions(checkpoint, chosen, target, "as diffusers' own LoRA scripts do")
    if model.family == UNNAMED and not target.setup:
        titles = listed(known.title for known in model.classes)
        yield f"The model is one of those that have its layers: {titles} (to name it, give --base)."
    elif not (model.is_certain or target.setup):
        yield f"The model is {model.classes[0].title}, as its layers' names suggest (else give --base)."
    elif model.look_alikes and not target.setup:
        others = listed(model.look_alikes, conjunction="or")
        yield f"The model is {model.classes[0].title}, and not {others}, which its sizes fit too (else give --base)."
    if layers := lora_adapters.flag_for_saved_layers(loader, target):
        yield f"Its layers are not the script's default, so those flags include {layers}."
        if not (target.base and target.base.shapes):
            yield "It was trained on all of the model's blocks, which that flag would adapt (to check, give --base)."
    if loader.alpha_assumption:
        yield loader.alpha_assumption
    if target.command is None and any(re.fullmatch(model_files.BY_ACCELERATE, w.file) for w in checkpoint.weights):
        yield "It is not from a script of your own that has no load hook (else give --layout accelerate)."


TRAINER = Trainer(
    "LoRA and DoRA runs", SCRIPTS, read, rules=rule.in_package("ckptfix.trainers.diffusers.rules"), can_set=True
)
