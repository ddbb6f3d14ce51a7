"""Read a saved pipeline or model. It is loaded rather than resumed, and may still have a LoRA attached."""

from dataclasses import replace
from typing import Any

from ckptfix.core.checkpoint import Checkpoint, Form, Name, Weight
from ckptfix.core.target import Choice, Loader, Resume, Target, WantedWeight
from ckptfix.core.wording import listed
from ckptfix.models import families
from ckptfix.models.families import Family
from ckptfix.models.lora import adapter, keys, leaks
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import lora_files, model_files
from ckptfix.saves.folder import Folder
from ckptfix.saves.model_files import SavedModel
from ckptfix.targets import choice
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.trainers.interface import Trainer

INDEX = "model_index.json"
_ASSUMPTION = (
    "Its LoRA has alpha = rank, which no file records, and was not fused before saving "
    "(if it was, the model has it already: don't load it again)."
)
_SCRIPT = replace(choice.generic("pipeline"), file="from_pretrained", options=frozenset())


def read(folder: Folder, target: Target) -> Resume | None:
    """Read a saved pipeline or model, or return None if the folder is of another kind."""
    unchecked: list[str] = []
    if INDEX in folder.files:
        index = folder.use_json(INDEX) or {}
        kind, gate = f"saved {index.get('_class_name') or 'pipeline'}", INDEX
        found = [
            model for model in model_files.pretrained(folder, variants=True) if model.component in index or not index
        ]
        for component in _other_models(folder, index, found):
            files = model_files.in_other_format(folder, f"{component}/")
            is_flat = "config.json" in folder.files and not folder.names(f"{component}/.*")
            if is_flat and (flat := _flat_model(folder, component, index)):
                found.append(flat)
            elif files and all(model.component != component for model in found):
                unchecked.append(f"{component} is in {listed(files)}, which ckptfix doesn't read")
            else:
                folder.use_json(f"{component}/config.json")
    elif "config.json" in folder.files and not folder.names(state.STATE_FILES):
        single_model = model_files.in_folder(folder, "model", "", variants=True)
        if single_model is None or not (_names_a_model(single_model) or folder.files.keys() & single_model.files):
            return None  # Many programs keep a config.json, with weights in a form of their own or none.
        kind, found, gate = f"saved {single_model.class_name or 'model'}", [single_model], "config.json"
    else:
        return None

    weights = tuple(_named(model, weight) for model in found for weight in model.weights)
    attached = {w.name: w.tensor for w in weights if w.name and w.name.part in keys.PARTS}
    family = stock.SD3 if any(families.of_class(model.class_name) is Family.SD3 for model in found) else stock.SD

    def place(weight: Weight, name: Name) -> WantedWeight:
        if name not in attached:
            return WantedWeight(weight.file, leaks.unwrapped(weight.key) if attached else weight.key)
        is_nested = lora_files.wants_text_model(name.component, family, target.libraries)
        return WantedWeight(lora_files.WEIGHTS, keys.spell(name, text_model=is_nested))

    if attached and lora_files.WEIGHTS in folder.files:
        folder.use(lora_files.WEIGHTS, model_files.tensors_of)
    checkpoint = Checkpoint(
        path=folder.path,
        kind=kind,
        step=None,
        listing=frozenset(folder.files),
        files=folder.used,
        weights=weights,
        form=Form.MODEL,
        adapter=adapter.describe(attached, {}) if attached else None,
        indexes=model_files.indexes(found),
    )
    loader = Loader(
        choice=Choice(_SCRIPT, is_custom=True),
        gate=gate,
        weights={weight.name: place(weight, weight.name) for weight in weights if weight.name},
        trained=frozenset(attached or (checkpoint.tensors if len(found) == 1 else ())),
        required=frozenset(folder.used) - checkpoint.indexes.keys(),
        assumptions=(_ASSUMPTION,) if lora_files.WEIGHTS in folder.files or attached else (),
        unchecked=tuple(unchecked),
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


def _other_models(folder: Folder, index: dict[str, object], found: list[SavedModel]) -> list[str]:
    """Return the models that the index lists, and that have no config beside weights that were found."""
    classes = {component: entry[-1] for component, entry in index.items() if isinstance(entry, list) and entry}
    listed_models = {
        component
        for component, name in classes.items()
        if isinstance(name, str) and ("Model" in name or "Autoencoder" in name)
    }
    configured = {name.partition("/")[0] for name in folder.names(r"\w+/(adapter_)?config\.json")}
    complete = configured & {model.component for model in found}
    return sorted(component for component in listed_models - complete if component.isidentifier())


def _flat_model(folder: Folder, component: str, index: dict[str, Any]) -> SavedModel | None:
    """Return the component's model if it lies at the top of the folder, and otherwise None.

    Early pipelines keep their only model there, where diffusers looks if a component has no subfolder.
    """
    model = model_files.in_folder(folder, component, "", variants=True)
    return model if model and model.class_name in (None, index[component][-1]) else None


def _names_a_model(model: SavedModel) -> bool:
    """Return whether the model's config is damaged, or was written by diffusers or transformers."""
    return model.config is None or model.class_name is not None or "model_type" in model.config


def _named(model: SavedModel, weight: Weight) -> Weight:
    """Return the weight with its LoRA name if it belongs to an attached adapter, and otherwise unchanged."""
    key = keys.parse(f"{model.component}.{weight.key}")
    # transformers saves only the adapter of a model that has one, and loads it again.
    is_attached = key and key.name.component == model.component and "adapter_model" not in weight.file
    return replace(weight, name=key.name) if key and is_attached else weight


TRAINER = Trainer("saved pipelines", (_SCRIPT,), read)
