"""Read runs whose hooks save each whole model in its own folder: full fine-tunes, ControlNet, unconditional models.

Before diffusers 0.13 those scripts had no hooks, and left the same models in accelerate's files.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ckptfix.core.checkpoint import Checkpoint, Name, State, Weight
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import (
    Choice,
    Libraries,
    Loader,
    Method,
    Reception,
    Resume,
    Target,
    WantedEma,
    WantedWeight,
)
from ckptfix.models import catalog, model_keys
from ckptfix.models.lora.keys import TEXT_MODEL, is_text_encoder
from ckptfix.models.optimizers import unordered
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import ema_files, lora_files, model_configs, model_files, model_order, peft_files, script_flags
from ckptfix.saves.folder import Folder
from ckptfix.saves.model_files import SavedModel
from ckptfix.targets import choice
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.targets.choice import Clues
from ckptfix.targets.scripts import exporting
from ckptfix.trainers.interface import Trainer

SCRIPTS = (*stock.PRETRAINED, choice.generic("pretrained"))
_FAMILIES = {
    ("unet", "UNet2DConditionModel"): stock.UNET,
    ("unet", "UNet2DModel"): stock.UNCONDITIONAL,
    ("controlnet", "ControlNetModel"): "ControlNet",
    ("controlnet", "SD3ControlNetModel"): "ControlNet",
    ("flux_controlnet", "FluxControlNetModel"): "Flux ControlNet",
    ("transformer", "FluxTransformer2DModel"): "Flux fine-tune",
    ("transformer", "SD3Transformer2DModel"): "SD3 fine-tune",
    ("t2iadapter", "T2IAdapter"): "T2I-Adapter",
}


@dataclass(frozen=True)
class _Roles:
    """The saved models, split into the EMA and the rest."""

    held: Sequence[SavedModel]  # These are all the models but the EMA. The one that the EMA follows is first.
    averaged: SavedModel | None  # This is the EMA, if it is in a folder.

    @property
    def trained(self) -> list[SavedModel]:
        """Return the trained models. Distillation keeps a target or teacher copy, which no optimizer trains."""
        return [model for model in self.held if not re.search(r"_(target|teacher)$", model.component)]


def read(folder: Folder, target: Target) -> Resume | None:
    """Read a checkpoint of whole models, or return None if the folder is of another kind."""
    if not target.layout and any(name in folder.files for name in lora_files.STANDARD_FILES):
        return None
    roles = _roles(folder, _models(folder, target))
    if not roles.trained:
        return None
    checkpoint = _saved(folder, roles, target)
    return Resume(checkpoint, target, _loader(checkpoint, roles, target), folder.reads_values)


def _roles(folder: Folder, found: Sequence[SavedModel]) -> _Roles:
    """Split the models into the EMA and the rest. If the model that the EMA follows is missing, add it as absent."""
    averaged = next(filter(ema_files.is_average, found), None)
    models = [model for model in found if model is not averaged]
    if averaged is None:
        return _Roles(models, None)
    followed = averaged.component.removesuffix("_ema")
    if followed != averaged.component and all(model.component != followed for model in models):
        models.append(model_files.absent(folder, followed, f"{followed}/"))
    return _Roles(sorted(models, key=lambda model: model.component != followed), averaged)


def _saved(folder: Folder, roles: _Roles, target: Target) -> Checkpoint:
    """Return the checkpoint that holds these models."""
    trained, family = roles.trained, _family(roles.trained)
    average, averaged = ema_files.of_folder(roles.averaged) if roles.averaged else None, roles.averaged
    listed_ema = ema_files.of_list(folder, trained[:1], f"{trained[0].component}_ema")
    if averaged is None and listed_ema and listed_ema[0].listed and not _may_register_objects(target):
        average, averaged = listed_ema
    found = [*roles.held, *filter(None, [averaged])]
    is_stock = family in _FAMILIES.values() and len(folder.names(state.OPTIMIZERS)) < 2
    is_stock &= choice.knows_script(target)
    loose_tensors = None if is_stock else state.loose_tensors(folder)
    checkpoint = state.read(
        folder,
        family,
        tuple(weight for model in found for weight in model.weights),
        lambda saved: model_order.with_names(saved, trained, loose_tensors, is_stock=is_stock),
    )
    files = (f"{model.component}/{peft_files.CONFIG}" for model in trained)
    configs = {file: config for file in files if file in folder.files and (config := folder.again().use_json(file))}
    return replace(checkpoint, average=average, indexes=model_files.indexes(found), adapter_configs=configs)


def _may_register_objects(target: Target) -> bool:
    """Return whether the target may register objects for checkpointing."""
    return bool(target.setup.registered) if target.setup else choice.is_own_script(target)


def _loader(checkpoint: Checkpoint, roles: _Roles, target: Target) -> Loader:
    held, trained, averaged, main = roles.held, roles.trained, roles.averaged, roles.trained[0]
    chosen = choice.choose(SCRIPTS, _clues(checkpoint, trained, checkpoint.kind), target)
    configs = {
        model.component: _config(model, averaged if model is main else None, target)
        for model in held
        if _has_config(model)
    }
    wanted_average = _average(main, checkpoint, configs.get(main.component), chosen, target)
    in_folders = [*held, *filter(None, [averaged])]
    weights = {name: place for model in in_folders for name, place in _places(model, target.libraries).items()}
    if wanted_average and checkpoint.average and averaged is None:
        weights |= {w.name: WantedWeight(w.file, w.key) for w in wanted_average.fresh_weights if w.name}
    lacking = {
        f"{model.component}/config.json": configs[model.component]
        for model in held
        if _has_config(model) and not model.config
    }
    if averaged and averaged.weights and averaged.config is None and wanted_average:
        lacking[wanted_average.file] = wanted_average.settings
    return Loader(
        choice=chosen,
        gate=state.OPTIMIZER,
        method=Method.FOLDERS,
        weights=weights,
        trained=frozenset(model_order.parameters([*trained, *filter(None, [averaged])])),
        reception=dict(_receptions(checkpoint, weights)),
        required=frozenset(file for model in held for file in model.files),
        configs=lacking,
        registered=frozenset(checkpoint.custom_objects if chosen.is_custom else ()),
        average=wanted_average,
        optimizers=model_order.wanted_optimizers(checkpoint, trained, chosen, target, counts_steps=True),
        precision=script_flags.precision(checkpoint, target),
        counts_steps=True,
        scaler_file=state.SCALER,
        random_state_file=state.RANDOM_STATE,
        assumptions=(
            *script_flags.assumptions(checkpoint, chosen, target, "each model from its folder"),
            *model_order.assumptions(checkpoint, trained),
        ),
        sources=dict.fromkeys(_proved_facts(held, target), Source.FILES),
        may_be_stock=checkpoint.kind in {script.family for script in stock.PRETRAINED},
    )


def _proved_facts(held: Sequence[SavedModel], target: Target) -> Iterator[Fact]:
    """Yield the facts that hold for any script on the target's libraries."""
    # Slots have names only for a model of a known class, and in an order that a release had.
    if not target.has_custom_transformer:
        yield Fact.ORDER
    main = held[0]
    is_from_before_hooks = any(re.fullmatch(model_files.BY_ACCELERATE, file) for file in main.files)
    if is_from_before_hooks:
        yield Fact.KEYS
    elif main.config or any("diffusion_pytorch_model" in file for file in main.files):
        yield from (Fact.KEYS, Fact.WRAPPERS)  # `from_pretrained` builds a bare model.
    if is_from_before_hooks and not choice.is_own_script(target):
        yield from (Fact.SCRIPT, Fact.REGISTERED)


def _models(folder: Folder, target: Target) -> list[SavedModel]:
    """Return the saved models, from their subfolders or else from accelerate's files of the time before hooks."""
    if not folder.names(model_files.BY_ACCELERATE):
        return model_files.pretrained(folder)
    if model_files.are_all_it_loads(folder, target):
        return []
    subfolders = model_files.pretrained(folder.again())
    if subfolders and all(exporting.only_writes(target.command, model.component) for model in subfolders):
        return []
    if any(model.weights and not ema_files.is_average(model) for model in subfolders):
        return [] if _are_exports(subfolders, folder.again(), target) else model_files.pretrained(folder)
    loose = model_files.by_accelerate(folder)
    kinds = [model.architecture for model in loose]
    if kinds not in ([catalog.unet()], [catalog.unet(), catalog.clip()]) or not _is_for_hooks(loose[0], target):
        return []
    is_control = Name("model", "controlnet_mid_block", "weight") in loose[0].tensors
    components = ("controlnet" if is_control else "unet", "text_encoder")
    renamed = [model.called(component) for model, component in zip(loose, components, strict=False)]
    found = [model_files.with_config(folder, model, f"{model.component}/config.json") for model in renamed]
    ema_folders = [model.component for model in subfolders if ema_files.is_average(model)]
    return found + [
        model for subfolder in ema_folders if (model := model_files.in_folder(folder, subfolder, f"{subfolder}/"))
    ]


def _are_exports(subfolders: Sequence[SavedModel], folder: Folder, target: Target) -> bool:
    """Return whether accelerate's own files hold all that is trained, and nothing suggests a load hook."""
    names = target.script_text.names if target.script_text else frozenset()
    has_hook = "register_load_state_pre_hook" in names or (any(map(ema_files.is_average, subfolders)) and not names)
    if target.layout or target.setup or has_hook or choice.knows_script(target):
        return False
    tensors = [tensor for model in model_files.by_accelerate(folder) for tensor in model.tensors.values()]
    slots = [slot for saved in folder.use_all(state.OPTIMIZERS, state.optimizer).values() for slot in saved.slots]
    return bool(tensors) and not unordered.unmatched(slots, tensors)


def _is_for_hooks(unet: SavedModel, target: Target) -> bool:
    """Return whether a UNet in accelerate's file will be resumed by a script that loads models from folders."""
    if target.layout or not target.libraries.at_least("diffusers", 0, 13):
        return bool(target.layout)
    if target.setup and not target.setup.has_load_hook:
        return False
    if target.command and not (target.setup and choice.is_own_script(target)):
        return choice.named(target) in stock.PRETRAINED
    return model_order.is_in_old_order(unet) or model_keys.has_old_attention([weight.key for weight in unet.weights])


def _family(trained: Sequence[SavedModel]) -> str:
    """Return the kind of run, such as "ControlNet" or "Flux fine-tune"."""
    main = trained[0]
    name = main.class_name
    if name is None and main.architecture is catalog.unet():
        is_conditional = any(re.search("attn2|add_k_proj", tensor_name.module) for tensor_name in main.tensors)
        unet_class = "UNet2DConditionModel" if is_conditional else "UNet2DModel"
        name = "ControlNetModel" if main.component == "controlnet" else unet_class
    family = _FAMILIES.get((main.component, name or ""))
    sizes = [(main.config or {}).get(f"{side}_channels") for side in ("in", "out")]
    if family == "Flux fine-tune" and isinstance(sizes[1], int) and sizes[0] == 2 * sizes[1]:
        family = "Flux Control fine-tune"  # It takes the control image beside the latents.
    has_only_encoders = all(is_text_encoder(model.component) for model in trained[1:])
    return family if family and has_only_encoders else f"{name or main.component} fine-tune"


def _clues(checkpoint: Checkpoint, trained: Sequence[SavedModel], family: str) -> Clues:
    """Return what the checkpoint shows about the script that saved it."""
    optimizer = checkpoint.optimizers.get(state.OPTIMIZER)
    options = {
        stock.TEXT: any(is_text_encoder(model.component) for model in trained),
        stock.EMA: bool(checkpoint.average),
    }
    is_known = all(model.architecture for model in trained)
    return Clues(
        family=family,
        used=frozenset(option for option, is_used in options.items() if is_used)
        | script_flags.optimizer_options(optimizer),
        is_stock=not (is_known and optimizer and len(optimizer.names) < len(model_order.parameters(trained))),
        components=len(trained),
        groups=script_flags.saved_groups(checkpoint),
    )


def _places(model: SavedModel, libraries: Libraries) -> dict[Name, WantedWeight]:
    """Return the file and the key that each of the model's weights must have.

    `from_pretrained` converts some old spellings, and a file that it can load is left as it is.
    """
    spellings = model_keys.spellings(model.tensors, libraries)
    old = model_keys.spellings(model.tensors, Libraries({"diffusers": "0", "transformers": "0"}))
    places = {}
    for weight in model.weights:
        if weight.name is None:
            continue
        is_in_subfolder = weight.file.startswith(f"{model.component}/")
        is_converted = weight.key == old[weight.name] and (weight.key.startswith(TEXT_MODEL) or not model.indexes)
        file = weight.file if is_in_subfolder else f"{model.component}/{model_files.usual_file(model.component)}"
        places[weight.name] = WantedWeight(file, weight.key if is_converted else spellings[weight.name])
    return places


def _receptions(checkpoint: Checkpoint, places: Mapping[Name, WantedWeight]) -> Iterator[tuple[Weight, Reception]]:
    """Yield each weight that the loader would ignore because it is under the wrong key."""
    listed = frozenset(checkpoint.average.listed if checkpoint.average else ())
    for weight in checkpoint.weights:
        if weight.name and weight.name not in listed and weight.key != places[weight.name].key:
            yield weight, Reception.IGNORED


def _has_config(model: SavedModel) -> bool:
    """Return whether the model needs a `config.json`. A hook may also save a bare state dict or a PEFT adapter."""
    is_diffusers = any("diffusion_pytorch_model" in file for file in model.files)
    return bool(model.weights and (model.config or model.architecture or is_diffusers))


def _config(model: SavedModel, ema: SavedModel | None, target: Target) -> State | None:
    """Return the model's config, taken from its EMA or looked up if its own is missing."""
    if model.config is None and ema and ema.config:
        return ema_files.without_settings(ema.config)
    return model.config or model_configs.find(model.component, model.tensors, target)


def _average(
    main: SavedModel, checkpoint: Checkpoint, config: State | None, chosen: Choice, target: Target
) -> WantedEma | None:
    """Return the EMA that the script will load, or None if there is none."""
    saved = checkpoint.average
    is_asked_for = target.command and stock.EMA in target.command.flags.keys() & chosen.script.options
    if not main.weights or not (saved or (is_asked_for and not chosen.is_custom)):
        return None
    component = saved.component if saved else f"{main.component}_ema"
    copy = main.called(component)
    spellings = model_keys.spellings(copy.tensors, target.libraries)
    file = f"{component}/{model_files.usual_file(component)}"
    fresh = ema_files.fresh_settings(chosen.script, target.command)
    recorded = (ema_files.corrected(saved) or ema_files.settings_beside(checkpoint, saved)) if saved else {}
    return WantedEma(
        component,
        f"{component}/config.json",
        config and {**config, **fresh, **recorded},
        config and {**config, **fresh},
        tuple(Weight(file, spellings[name], tensor, name) for name, tensor in copy.tensors.items()),
    )


TRAINER = Trainer("fine-tunes of whole models", SCRIPTS, read, can_set=True)
