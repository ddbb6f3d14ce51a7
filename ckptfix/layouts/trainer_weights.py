"""The weights that transformers' Trainer would load: a whole model, or a PEFT adapter."""

from collections.abc import Iterable, Mapping
from dataclasses import field, replace
from functools import cached_property

from ckptfix.checkpoint import Adapter, Index, Name, State, Weight
from ckptfix.formats.detect import state_dict
from ckptfix.formats.tensor import Tensor
from ckptfix.identity import decoders, model_keys
from ckptfix.immutable import immutable
from ckptfix.layouts import models, peft_adapter
from ckptfix.layouts.folder import Folder
from ckptfix.layouts.peft_adapter import COMPONENT, CONFIG, FILES, PREFIX
from ckptfix.lora import adapter, leaks, peft_keys
from ckptfix.target import Target

MODEL_CONFIG = "config.json"
WHOLE = ("model.safetensors", "pytorch_model.bin")
_ADAPTER = r"([^./][^/]*/)?adapter_model\.(safetensors|bin)"


@immutable
class Saved:
    kind: str
    files: tuple[str, ...]
    weights: tuple[Weight, ...]
    keys: Mapping[Weight, str]  # Those that the Trainer loads them by.
    trainable: tuple[Name, ...]
    config_file: str
    config: State | None
    adapter: Adapter | None = None
    is_adapter: bool = False  # Of any kind.
    indexes: Mapping[str, Index] = field(default_factory=dict)
    rivals: frozenset[str] = frozenset()  # What the Trainer would load in its place.
    lacking: tuple[str, ...] = ()

    @cached_property
    def tensors(self) -> Mapping[Name, Tensor]:
        every = {weight.name: weight.tensor for weight in self.weights}
        return {name: every[name] for name in self.trainable}

    @property
    def model_type(self) -> str | None:
        return None if self.is_adapter else str((self.config or {}).get("model_type"))


def read(folder: Folder, target: Target) -> Saved:
    adapters = folder.names(_ADAPTER)
    whole = [name for name in WHOLE if name in folder.files]
    # Early releases saved a PEFT model whole, and a callback often put the adapter beside it.
    has_lora = adapters and whole and any("lora_" in key for key in state_dict(folder.peek(whole[0]).content) or ())
    if has_lora or not (adapters or (CONFIG in folder.files and not whole)):
        return _whole(folder, target)
    homes = sorted({name[: name.rfind("/") + 1] for name in adapters})
    home = next((own for own in homes if own != "ref/"), "")  # TRL keeps its frozen reference there.
    hides_root = not home and not target.libraries.at_least("transformers", 5, 27)
    return _adapter(
        folder, target, home, frozenset([*whole, *(name for name in adapters if hides_root and "/" in name)])
    )


def _whole(folder: Folder, target: Target) -> Saved:
    # The Trainer takes one file of either format before any shards.
    choices = sorted(WHOLE, key=lambda name: name not in folder.files)
    model = models.read(folder, "model", choices) or models.Model("model", (WHOLE[0],), ())
    config = folder.use_json(MODEL_CONFIG) if MODEL_CONFIG in folder.files else None
    lacking: tuple[str, ...] = ()
    if config and decoders.is_stock(config) and model.weights and not any("lora_" in w.key for w in model.weights):
        weights = tuple(replace(weight, name=weight.name and decoders.rooted(weight.name)) for weight in model.weights)
        rooted = replace(model, weights=weights)
        if len(rooted.tensors) == len(model.tensors) and decoders.order(rooted.tensors, None):
            model, lacking = rooted, decoders.lacking(rooted.tensors, config)
    spellings = model_keys.spellings(model.tensors, target.libraries)
    # A pickle has a tied weight under each of its keys.
    names = list(
        {(t.storage, t.offset, t.shape): name for name, t in reversed(list(model.parameters.items()))}.values()
    )
    classes = (config or {}).get("architectures")
    return Saved(
        kind=f"Trainer run of {classes[0] if isinstance(classes, list) and classes else 'a whole model'}",
        files=model.files,
        weights=model.weights,
        keys={weight: spellings[weight.name] for weight in model.weights if weight.name},
        trainable=tuple([name for name in reversed(names) if "lora_" in name.module] or reversed(names)),
        config_file=MODEL_CONFIG,
        config=config,
        indexes=model.indexes,
        lacking=lacking,
    )


def _adapter(folder: Folder, target: Target, home: str, rivals: frozenset[str]) -> Saved:
    file = next((home + name for name in FILES if home + name in folder.files), home + FILES[0])
    config = folder.use_json(home + CONFIG)
    tensors = folder.use(file, models.tensors_of) or {}
    bare = peft_keys.spellings(tensors)
    if target.base and target.base.decoder and headless(map(peft_adapter.name_of, bare.values()), config or {}):
        roots = tuple(f"{PREFIX}{root}." for root in ("layers", "embed_tokens", "norm"))
        bare = {
            k: own.replace(PREFIX, f"{PREFIX}model.", 1) if own.startswith(roots) else own for k, own in bare.items()
        }
    weights = tuple(Weight(file, key, tensor, peft_adapter.name_of(bare[key])) for key, tensor in tensors.items())
    live = {leaks.unnamed(key) for model in (target.setup.models if target.setup else ()) for key in model.tensors}
    named = {weight.name: weight.tensor for weight in weights if weight.name}
    method = str((config or {}).get("peft_type") or "LORA")
    settings = {} if not config or config.get("alpha_pattern") else {f"{COMPONENT}.{k}": v for k, v in config.items()}
    described = adapter.describe(named, settings)
    is_lora = method == "LORA" and bool(described.ranks)
    variant = "DoRA" if described.is_dora else "rsLoRA" if described.is_stabilized else "LoRA"
    return Saved(
        kind=f"Trainer run of a PEFT {variant if method == 'LORA' else f'{method} adapter'}",
        files=(file,),
        weights=weights,
        keys={weight: weight.key if weight.key in live else bare[weight.key] for weight in weights},
        trainable=tuple(n for n, t in named.items() if t.dtype.is_float and not (is_lora and _is_frozen(n, config))),
        config_file=home + CONFIG,
        config=config,
        adapter=described if is_lora else None,
        is_adapter=True,
        rivals=rivals,
    )


def headless(names: Iterable[Name], config: State) -> list[Name]:
    """Those of a causal language model's adapter that lack the `model.` which its head puts before them."""
    own = [name for name in names if name.module.startswith("layers.")]
    is_known = own and decoders.order(map(decoders.rooted, own), None)
    return own if is_known and config.get("task_type") == "CAUSAL_LM" else []


def _is_frozen(name: Name, config: State | None) -> bool:
    """PEFT saves the embeddings too if they are adapted, or were resized."""
    kept = (config or {}).get("modules_to_save")
    words = name.module.split(".")
    is_kept = isinstance(kept, list) and any(f".{own}." in f".{name.module}." for own in kept)
    return name.part == "weight" and not is_kept and not any(word.startswith("lora_") for word in words)
