"""Read what `Accelerator.save_state` writes without hooks: any number of models, optimizers and registered objects."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ckptfix.core.checkpoint import Checkpoint, Name, Weight
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Choice, Libraries, Loader, Reception, Resume, Target, WantedEma, WantedWeight
from ckptfix.core.wording import count
from ckptfix.formats import derived
from ckptfix.models import catalog, model_keys, recognition
from ckptfix.models.lora import adapter, leaks
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import (
    ema_files,
    lora_adapters,
    lora_files,
    model_files,
    model_order,
    peft_files,
    script_flags,
    siblings,
)
from ckptfix.saves.folder import Folder
from ckptfix.saves.model_files import SavedModel
from ckptfix.targets import choice
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.targets.choice import Clues
from ckptfix.trainers.interface import Trainer

_BIN = "accelerate-bin"
_EXPORTS = r"(pytorch_lora_weights|adapter_model)\.(safetensors|bin)"
SCRIPTS = (choice.generic(_BIN), choice.generic("accelerate"))


def read(folder: Folder, target: Target) -> Resume | None:
    """Read a folder of accelerate's own files, or return None if the folder is of another kind."""
    has_lora_file = any(name in folder.files for name in lora_files.STANDARD_FILES)
    if has_lora_file and not (target.layout or model_files.are_all_it_loads(folder, target)):
        return None
    found = saved_models(folder, target)
    has_average_folder = False
    if not found and target.layout:
        subfolders = model_files.pretrained(folder)
        found = [model for model in subfolders if not ema_files.is_average(model)]
        has_average_folder = len(found) < len(subfolders)
    if not (found or siblings.lost_model(folder.path, folder.files)):
        return None
    listed_ema = ema_files.of_list(folder, found, "ema")
    loose_tensors = state.loose_tensors(folder)
    checkpoint = state.read(
        folder,
        _kind(found),
        tuple(weight for model in [*found, *(listed_ema[1:] if listed_ema else ())] for weight in model.weights),
        lambda saved: model_order.with_names(
            saved, found, loose_tensors, is_stock=False, use_numbers=folder.reads_values
        ),
    )
    described = adapter.describe(model_order.lora_tensors(found), {})
    if len(described.ranks) == 1:
        config = peft_files.exported_settings(folder, (weight for model in found for weight in model.weights))
        described = adapter.describe(model_order.lora_tensors(found), config)
    checkpoint = replace(
        checkpoint,
        average=listed_ema and listed_ema[0],
        indexes=model_files.indexes(found),
        adapter=described if described.ranks else None,
    )
    if not folder.path.name.startswith("checkpoint-"):  # accelerate's own names count saves, and others count epochs.
        checkpoint = replace(checkpoint, step=None)

    chosen = choice.choose(SCRIPTS, Clues(checkpoint.kind, groups=script_flags.saved_groups(checkpoint)), target)
    # The script's flags are not known, but a script that loads this way has no place for an EMA's folder.
    file = target.command.script if target.command and not target.libraries.at_least("diffusers", 0, 13) else None
    script = replace(chosen.script, file=file or chosen.script.file, options=frozenset({stock.OPTIMIZER}))
    chosen = replace(chosen, script=script, used=frozenset({stock.EMA} if has_average_folder else ()))
    if described.ranks:
        chosen, target = lora_adapters.with_passed_flags(chosen, target)
    if described.alphas:
        target = lora_adapters.without_unfollowed_alpha(chosen, target)
    optimizers = model_order.wanted_optimizers(checkpoint, found, chosen, target, counts_steps=False)
    is_named = all(saved.certainty.has_names for saved in checkpoint.optimizers.values())
    in_groups = frozenset(name for wanted in optimizers for group in wanted.groups for name in group)
    loader = strict_loader(checkpoint, found, chosen, target)
    loader = replace(
        loader,
        weights={
            **loader.weights,
            **{w.name: WantedWeight(w.file, w.key) for w in (listed_ema[1].weights if listed_ema else ()) if w.name},
        },
        trained=in_groups if is_named else _maybe_trained(found),
        registered=frozenset(folder.names(state.CUSTOM)),
        unread=frozenset(folder.names(_EXPORTS) if described.ranks else ()),
        average=_average(checkpoint, found, target.libraries),
        optimizers=optimizers,
        adapters=lora_adapters.as_saved(described, chosen, target),
        assumptions=(*loader.assumptions, *model_order.assumptions(checkpoint, found)),
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


def _kind(found: Sequence[SavedModel]) -> str:
    """Return what to call the folder. A transformer is named by its layers."""
    if len(found) == 1 and not found[0].architecture and (title := recognition.title_of_whole_model(found[0].tensors)):
        return f"accelerate state of 1 model with {title}'s layers"
    return f"accelerate state of {count(len(found), 'model')}" if found else "accelerate state"


def saved_models(folder: Folder, target: Target) -> list[SavedModel]:
    """Return the models in accelerate's files, preferring the format that the target loads."""
    return model_files.by_accelerate(folder, prefers_bin=_needs_bin(target))


def strict_loader(checkpoint: Checkpoint, found: Sequence[SavedModel], chosen: Choice, target: Target) -> Loader:
    """Return the loader of a script that leaves loading to accelerate.

    accelerate loads each model from one file, which must have exactly the model's keys.
    """
    weights: dict[Name, WantedWeight] = {}
    redundant, wanted_buffers = set(), []
    for number, model in enumerate(found):
        is_numbered = re.fullmatch(r"model(_\d+)?", model.component)  # Modules with no tensors leave gaps.
        stem = model.component if is_numbered else f"model_{number}" if number else "model"
        usable = [f"pytorch_{stem}.bin"] if _needs_bin(target) else [f"{stem}.safetensors", f"pytorch_{stem}.bin"]
        file = model.files[0] if model.files[0] in usable else usable[0]
        positions = Name(model.component, "embeddings", "position_ids")
        is_clip = model.architecture is catalog.clip()
        names = [*model.tensors, positions] if is_clip else list(model.tensors)
        spellings = model_keys.spellings(names, target.libraries)
        weights |= {name: WantedWeight(file, spellings[name]) for name in model.tensors}
        if is_clip and target.libraries.at_least("transformers", 4, 31):
            redundant.add(positions)
            weights.pop(positions, None)
        elif is_clip and positions not in model.tensors:
            table = model.tensors.get(Name(model.component, model_keys.POSITIONS, "weight"))
            length = table.shape[0] if table and table.shape else 0
            wanted_buffers.append(
                Weight(file, spellings[positions], derived.positions(min(length, 1 << 20)), positions)
            )
    return Loader(
        choice=chosen,
        gate=state.OPTIMIZER,
        weights=weights,
        reception={
            weight: Reception.LEAKED if leaks.stripped(weight.key) == place.key else Reception.IGNORED
            for weight in checkpoint.weights
            if weight.name and (place := weights.get(weight.name)) and weight.key != place.key
        },
        is_strict=True,
        required=frozenset(file for model in found for file in model.files),
        redundant=frozenset(redundant),
        derived=tuple(wanted_buffers),
        precision=script_flags.precision(checkpoint, target),
        scaler_file=state.SCALER,
        random_state_file=state.RANDOM_STATE,
        assumptions=tuple(script_flags.assumptions(checkpoint, chosen, target, "with accelerate's load_state")),
        # The model's own keys are the only ones that load, and slots have names only in an order that a release had.
        sources={Fact.KEYS: Source.FILES, Fact.ORDER: Source.FILES},
    )


def _needs_bin(target: Target) -> bool:
    """Return whether the target loads only `.bin` files, and not safetensors."""
    return target.layout == _BIN or not target.libraries.at_least("accelerate", 0, 25)


def _maybe_trained(found: Sequence[SavedModel]) -> frozenset[Name]:
    """Return the parameters that may be trained: the LoRA's if there is one, and otherwise all of them."""
    parameters = model_order.parameters(found)
    return frozenset([name for name in parameters if "lora" in name.module] or parameters)


def _average(checkpoint: Checkpoint, found: Sequence[SavedModel], libraries: Libraries) -> WantedEma | None:
    """Return the EMA that the script will load, or None if the checkpoint has none."""
    saved = checkpoint.average
    if saved is None:
        return None
    orders = (
        tuple(name._replace(component=saved.component) for name in model_order.order([model], libraries) or ())
        for model in found
    )
    order = next((order for order in orders if order and set(order) == set(saved.listed)), ())
    return WantedEma(saved.component, saved.file, ema_files.corrected(saved), None, (), order)


TRAINER = Trainer(
    "accelerate's own folders", SCRIPTS, read, marker=state.OPTIMIZER, last_file=state.RANDOM_STATE, can_set=True
)
