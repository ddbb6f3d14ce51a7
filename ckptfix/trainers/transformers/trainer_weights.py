"""Read the weights that transformers' Trainer would load: a whole model, or a PEFT adapter."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from ckptfix.core.checkpoint import Adapter, Index, Name, State, Weight
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.target import Libraries, Target
from ckptfix.core.tensor import Tensor
from ckptfix.formats import values
from ckptfix.formats.detect import state_dict
from ckptfix.models import decoders, model_keys, old_keys
from ckptfix.models.lora import adapter, leaks, peft_keys
from ckptfix.models.lora.keys import B
from ckptfix.models.old_keys import OldKeys
from ckptfix.models.optimizers import unordered
from ckptfix.saves import accelerate_state, model_order, peft_files
from ckptfix.saves import model_files as models
from ckptfix.saves.folder import Folder
from ckptfix.saves.peft_files import CONFIG, FILES, PREFIX
from ckptfix.trainers.transformers.trainer_state import OPTIMIZER

MODEL_CONFIG = "config.json"
WHOLE = ("model.safetensors", "pytorch_model.bin")
_MODEL_FILES = r"model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin"
_ADAPTER = r"([^./][^/]*/)?adapter_model\.(safetensors|bin)"
MODULES = "modules.json"  # sentence-transformers lists its model's parts in this file, and loads them itself.
_TENSOR_FILES = r"[^.].*\.(safetensors|bin|pth?|ckpt)"
_TRAINING_STATE = r"training_args\.bin|(optimizer|scheduler|scaler|rng_state|random_states)[^/]*"


@dataclass(frozen=True)
class SavedWeights:
    """The weights in a Trainer's checkpoint, with their config and the files around them."""

    kind: str
    files: tuple[str, ...]
    weights: tuple[Weight, ...]
    keys: Mapping[Weight, str]  # These are the keys that the Trainer loads the weights by.
    trainable: tuple[Name, ...]
    config_file: str
    config: State | None
    adapter: Adapter | None = None
    is_adapter: bool = False  # This is true for any kind of adapter, and not only for a LoRA.
    indexes: Mapping[str, Index] = field(default_factory=dict)
    rivals: frozenset[str] = frozenset()  # The Trainer would load these files in place of the adapter.
    lacking: tuple[str, ...] = ()
    old: OldKeys = field(default_factory=OldKeys)  # Only `from_pretrained` converts these keys.
    other_adapters: tuple[str, ...] = ()  # The Trainer loads these other adapters' files as well.
    other_files: tuple[str, ...] = ()  # These hold tensors too, which only a subclass of the Trainer would load.
    has_own_loader: bool = False  # The files show that the script doesn't load as the Trainer does.

    @property
    def libraries(self) -> Libraries | None:
        """Return the release of transformers that saved a whole model, or None if its config doesn't tell."""
        version = (self.config or {}).get("transformers_version")
        return Libraries({"transformers": version}) if isinstance(version, str) else None

    @cached_property
    def tensors(self) -> Mapping[Name, Tensor]:
        """Return the trainable tensors by name."""
        by_name = {weight.name: weight.tensor for weight in self.weights}
        return {name: by_name[name] for name in self.trainable}

    @property
    def model_type(self) -> str | None:
        return None if self.is_adapter else str((self.config or {}).get("model_type"))


def read(folder: Folder, target: Target, home: str | None = None) -> SavedWeights:
    """Read the model or the adapter. If there are several adapters, `home` is the subfolder of the one to read."""
    adapters = folder.names(_ADAPTER)
    whole = [name for name in WHOLE if name in folder.files]
    # Early releases saved a PEFT model whole, and a callback often put the adapter beside it.
    holds_adapter = bool(adapters and whole) and _holds_adapter(folder, whole[0])
    is_left_over = bool(adapters) and _is_adapter_left_over(folder, target, adapters)
    if holds_adapter or is_left_over or not (adapters or (CONFIG in folder.files and not whole)):
        saved = _whole(folder, target)
    else:
        home = adapter_homes(folder)[0] if home is None else home
        hides_root = not home and not target.libraries.at_least("transformers", 5, 27)
        rivals = [*whole, *(name for name in adapters if hides_root and "/" in name)]
        others = tuple(name for name in adapters if _subfolder_of(name) != home and name not in rivals)
        for name in others:
            folder.use(name, models.tensors_of)
        saved = replace(_adapter(folder, target, home), rivals=frozenset(rivals), other_adapters=others)
    known = {*saved.files, *saved.rivals, *(adapters if saved.is_adapter else ())}
    other_files = tuple(name for name in _tensor_files(folder) if name not in known)
    saved = replace(saved, other_files=other_files)
    if MODULES not in folder.files and not saved.has_own_loader:
        return saved
    if MODULES in folder.files:
        for name in other_files:
            if re.fullmatch(r"\d+_\w+/(model\.safetensors|pytorch_model\.bin)", name):
                folder.use(name, models.tensors_of)
    keys = {weight: weight.key for weight in saved.weights if weight.name}
    return replace(saved, keys=keys, rivals=frozenset(), lacking=(), old=OldKeys(), has_own_loader=True)


def adapter_homes(folder: Folder) -> list[str]:
    """Return the subfolder of each adapter, with the one that is most likely being trained first."""
    files = {_subfolder_of(name): name for name in reversed(folder.names(_ADAPTER))}
    if len(files) < 2:
        return list(files) or [""]
    # TRL keeps its frozen reference in `ref`.
    return sorted(files, key=lambda home: (home == "ref/", _is_untrained(folder, files[home]), home))


def _subfolder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def _is_untrained(folder: Folder, file: str) -> bool:
    """Return whether the adapter's `lora_B` matrices are all still zero. It is False if values are not read."""
    ups = [tensor for key, tensor in _peek(folder, file).items() if f".{B}." in key]
    return folder.reads_values and bool(ups) and all(map(values.is_zero, ups))


def _holds_adapter(folder: Folder, file: str) -> bool:
    return any(map(_is_adapter_key, _peek(folder, file)))


def _is_adapter_key(key: str) -> bool:
    """Return whether the key belongs to a model that has a PEFT adapter."""
    return "lora_" in key or ".base_layer." in key or "prompt_encoder." in key


def _is_adapter_left_over(folder: Folder, target: Target, adapters: Iterable[str]) -> bool:
    """Return whether the run trained the whole model, and saved it into the folder of an earlier run's adapter."""
    model_files = folder.names(_MODEL_FILES)
    if not model_files:
        return False
    optimizer = folder.again().use_all(OPTIMIZER, accelerate_state.optimizer).get(OPTIMIZER)
    if optimizer is None or not any(slot.state for slot in optimizer.slots):
        live = [key for model in (target.setup.models if target.setup else ()) for key in model.tensors]
        return bool(live) and not any(_is_adapter_key(key) or key.startswith("base_model.") for key in live)
    of_model = [tensor for file in model_files for tensor in _peek(folder, file).values()]
    of_adapter = [tensor for file in adapters for tensor in _peek(folder, file).values()]
    # The model accounts for more of the optimizer's states than the adapter does, and the adapter for none besides.
    count_unmatched = partial(unordered.unmatched, optimizer.slots)
    return count_unmatched([*of_model, *of_adapter]) == count_unmatched(of_model) < count_unmatched(of_adapter)


def _peek(folder: Folder, file: str) -> Mapping[str, Tensor]:
    with suppress(UnsupportedError):
        return state_dict(folder.peek(file).content) or {}
    return {}


def _tensor_files(folder: Folder) -> Iterator[str]:
    return (name for name in folder.names(_TENSOR_FILES) if not re.fullmatch(_TRAINING_STATE, name))


def _whole(folder: Folder, target: Target) -> SavedWeights:
    """Read the weights of a whole model."""
    # The Trainer takes one file of either format before any shards.
    model = models.read(folder, "model", sorted(WHOLE, key=lambda name: name not in folder.files))
    has_own_loader = False
    if model is None and (MODULES in folder.files or MODEL_CONFIG not in folder.files):
        # The Trainer would have written its config first, so a subclass has put the weights elsewhere.
        model = models.read(folder, "model", [name for name in _tensor_files(folder) if _peek(folder, name)])
        has_own_loader = model is not None
    model = model or models.SavedModel("model", (WHOLE[0],), ())
    config = folder.use_json(MODEL_CONFIG) if MODEL_CONFIG in folder.files else None
    lacking: tuple[str, ...] = ()
    if config and decoders.is_stock(config) and model.weights and not any("lora_" in w.key for w in model.weights):
        weights = tuple(
            replace(weight, name=weight.name and decoders.stock_name(weight.name)) for weight in model.weights
        )
        rooted = replace(model, weights=weights)
        if len(rooted.tensors) == len(model.tensors) and decoders.has_layers_of_llama(rooted.tensors):
            model, lacking = rooted, decoders.missing_keys(rooted.tensors, config)
    old = OldKeys()
    if config and MODULES not in folder.files:
        old = old_keys.find([weight.key for weight in model.weights], config, target.libraries)
    if old.renamed:
        names = model_keys.names(model.component, list(old.renamed.values()))
        weights = tuple(
            replace(w, name=names[old.renamed[w.key]]) if w.key in old.renamed else w for w in model.weights
        )
        model = replace(model, weights=weights)
    spellings = model_keys.spellings(model.tensors, target.libraries)
    keys = {weight: spellings[weight.name] for weight in model.weights if weight.name}
    # A pickle has a tied weight under each of its keys.
    distinct = {
        (tensor.storage, tensor.offset, tensor.shape): name for name, tensor in reversed(list(model.parameters.items()))
    }
    parameters = list(reversed(distinct.values()))
    classes = (config or {}).get("architectures")
    inside = adapter.describe(model_order.lora_tensors([model]), {})
    return SavedWeights(
        kind=f"Trainer run of {classes[0] if isinstance(classes, list) and classes else 'a whole model'}",
        files=model.files,
        weights=model.weights,
        keys={weight: (old.renamed or {}).get(weight.key, key) for weight, key in keys.items()},
        trainable=tuple([name for name in parameters if "lora_" in name.module] or parameters),
        config_file=MODEL_CONFIG,
        config=config,
        adapter=inside if inside.ranks else None,
        indexes=model.indexes,
        lacking=lacking,
        old=old,
        has_own_loader=has_own_loader,
    )


def _adapter(folder: Folder, target: Target, subfolder: str) -> SavedWeights:
    """Read the weights of the PEFT adapter in this subfolder."""
    file = next((subfolder + name for name in FILES if subfolder + name in folder.files), subfolder + FILES[0])
    config = folder.use_json(subfolder + CONFIG)
    tensors = folder.use(file, models.tensors_of) or {}
    keys = peft_keys.loaded_keys(tensors)
    if target.base and target.base.decoder and headless(map(peft_files.name_of, keys.values()), config or {}):
        roots = tuple(f"{PREFIX}{root}." for root in ("layers", "embed_tokens", "norm"))
        keys |= {text: key.replace(PREFIX, f"{PREFIX}model.", 1) for text, key in keys.items() if key.startswith(roots)}
    weights = peft_files.weights_of(file, tensors, keys, config or {})
    live = {leaks.unnamed(key) for model in (target.setup.models if target.setup else ()) for key in model.tensors}
    named = {weight.name: weight.tensor for weight in weights if weight.name}
    method = str((config or {}).get("peft_type") or "LORA")
    described = adapter.describe(named, peft_files.settings_of(config or {}))
    is_lora = method == "LORA" and bool(described.ranks)
    variant = "DoRA" if described.is_dora else "rsLoRA" if described.is_stabilized else "LoRA"
    frozen = {name for name in named if is_lora and peft_files.is_frozen(name, config or {})}
    return SavedWeights(
        kind=f"Trainer run of a PEFT {variant if method == 'LORA' else f'{method} adapter'}",
        files=(file,),
        weights=weights,
        keys={weight: weight.key if weight.key in live else keys[weight.key] for weight in weights},
        trainable=tuple(name for name, tensor in named.items() if tensor.dtype.can_be_trained and name not in frozen),
        config_file=subfolder + CONFIG,
        config=config,
        adapter=described if is_lora else None,
        is_adapter=True,
    )


def headless(names: Iterable[Name], config: State) -> list[Name]:
    """Return the names in a causal language model's adapter that lack the `model.` prefix which its head adds."""
    bare = [name for name in names if name.module.startswith("layers.")]
    is_known = bare and decoders.has_layers_of_llama(map(decoders.stock_name, bare))
    return bare if is_known and config.get("task_type") == "CAUSAL_LM" else []
