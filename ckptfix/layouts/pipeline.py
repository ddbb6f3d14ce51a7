"""A saved pipeline or model. It is loaded and not resumed, and may have been saved with a LoRA still attached."""

from dataclasses import replace

from ckptfix.checkpoint import Checkpoint, Form, Name, Weight
from ckptfix.layouts import accelerate_state as state
from ckptfix.layouts import choice, lora_files, models
from ckptfix.layouts import diffusers_scripts as stock
from ckptfix.layouts.folder import Folder
from ckptfix.layouts.layout import Layout
from ckptfix.layouts.models import Model
from ckptfix.lora import adapter, keys, leaks
from ckptfix.target import Choice, Loader, Resume, Target, WantedWeight

INDEX = "model_index.json"
_ASSUMPTION = (
    "Its LoRA has alpha = rank, which no file records, and was not fused before saving "
    "(if it was, the model has it already: don't load it again)."
)
_SCRIPT = replace(choice.generic("pipeline"), file="from_pretrained", options=frozenset())


def read(folder: Folder, target: Target) -> Resume | None:
    if INDEX in folder.files:
        index = folder.use_json(INDEX) or {}
        kind, found, gate = (
            f"saved {index.get('_class_name') or 'pipeline'}",
            models.pretrained(folder, variants=True),
            INDEX,
        )
        found = [model for model in found if model.component in index or not index]
        for home in _absent(folder, index):
            folder.use_json(f"{home}/config.json")
    elif "config.json" in folder.files and not folder.names(state.STATE_FILES):
        alone = models.in_folder(folder, "model", "", variants=True)
        kind, found, gate = f"saved {(alone and alone.class_name) or 'model'}", [alone] if alone else [], "config.json"
    else:
        return None

    weights = tuple(_named(model, weight) for model in found for weight in model.weights)
    attached = {w.name: w.tensor for w in weights if w.name and w.name.part in keys.PARTS}
    family = stock.SD3 if any("SD3" in (model.class_name or "") for model in found) else stock.SD

    def place(weight: Weight, name: Name) -> WantedWeight:
        if name not in attached:
            return WantedWeight(weight.file, leaks.unwrapped(weight.key) if attached else weight.key)
        is_nested = lora_files.wants_text_model(name.component, family, target.libraries)
        return WantedWeight(lora_files.WEIGHTS, keys.spell(name, text_model=is_nested))

    if attached and lora_files.WEIGHTS in folder.files:
        folder.use(lora_files.WEIGHTS, models.tensors_of)
    checkpoint = Checkpoint(
        path=folder.path,
        kind=kind,
        step=None,
        listing=frozenset(folder.files),
        files=folder.used,
        weights=weights,
        form=Form.MODEL,
        adapter=adapter.describe(attached, {}) if attached else None,
        indexes=models.indexes(found),
    )
    loader = Loader(
        choice=Choice(_SCRIPT, is_custom=True),
        gate=gate,
        weights={weight.name: place(weight, weight.name) for weight in weights if weight.name},
        trained=frozenset(attached or (checkpoint.tensors if len(found) == 1 else ())),
        vital=frozenset(folder.used) - checkpoint.indexes.keys(),
        assumptions=(_ASSUMPTION,) if lora_files.WEIGHTS in folder.files or attached else (),
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


def _absent(folder: Folder, index: dict[str, object]) -> list[str]:
    """The models that the index lists, and that have no config. Other components have no weights."""
    classes = {home: entry[-1] for home, entry in index.items() if isinstance(entry, list) and entry}
    is_model = {
        home for home, name in classes.items() if isinstance(name, str) and ("Model" in name or "Autoencoder" in name)
    }
    saved = {name.partition("/")[0] for name in folder.names(r"\w+/(adapter_)?config\.json")}
    return sorted(home for home in is_model - saved if home.isidentifier())


def _named(model: Model, weight: Weight) -> Weight:
    key = keys.parse(f"{model.component}.{weight.key}")
    # transformers saves only the adapter of a model that has one, and loads it again.
    is_attached = key and key.name.component == model.component and "adapter_model" not in weight.file
    return replace(weight, name=key.name) if key and is_attached else weight


LAYOUT = Layout("saved pipelines", (_SCRIPT,), read)
