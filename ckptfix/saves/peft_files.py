"""Interpret the files that PEFT's `save_pretrained` writes: an adapter's weights and its config."""

from collections.abc import Iterable, Iterator, Mapping

from ckptfix.core.checkpoint import Adapter, Checkpoint, Name, State, Weight
from ckptfix.core.target import Reception
from ckptfix.core.tensor import Tensor
from ckptfix.formats.detect import state_dict
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.lora import adapter, keys, leaks, peft_keys, peft_settings
from ckptfix.saves.folder import Folder

CONFIG, PREFIX, COMPONENT = "adapter_config.json", peft_keys.PREFIX, "transformer"
FILES = ("adapter_model.safetensors", "adapter_model.bin")
_BY_DIFFUSERS = "pytorch_lora_weights.safetensors"
# With any of these a LoRA saves tensors that it doesn't train, or trains some whose group ckptfix doesn't know.
_SPECIAL_PARAMETER_CONFIGS = ("arrow_config", "kasa_config", "monteclora_config", "velora_config")


def weights_of(
    file: str, tensors: Mapping[str, Tensor], wanted: Mapping[str, str], config: State
) -> tuple[Weight, ...]:
    """Return the named weights of PEFT's file, given the key that each tensor is loaded by."""
    spelled = peft_keys.spellings(tensors)
    weights = []
    for key, tensor in tensors.items():
        path = wanted[key] if peft_keys.is_loadable(wanted[key]) else spelled[key]
        # Block-diagonal matrices are stored folded, so they must not be taken for a LoRA's A and B.
        name = _plain_name(path.removeprefix(PREFIX)) if config.get("use_bdlora") else name_of(path)
        weights.append(Weight(file, key, tensor, name))
    return tuple(weights)


def reception(key: str) -> Reception:
    """Return what PEFT does with a key that is not the one that it would give the bare model's adapter."""
    is_otherwise_right = leaks.stripped(key) == leaks.stripped(key, adapter_name=True)
    return Reception.LEAKED if peft_keys.may_be_wrapped(key) and is_otherwise_right else Reception.IGNORED


def settings_of(config: State) -> State:
    """Return the config as `adapter.describe` takes it, or nothing if its layers have different alphas."""
    return {} if config.get("alpha_pattern") else {f"{COMPONENT}.{key}": value for key, value in config.items()}


def exported_settings(folder: Folder, weights: Iterable[Weight]) -> State:
    """Return the settings of an export beside a whole model's weights, if they are of the one LoRA in those."""
    downs = [weight for weight in weights if ".lora_A." in weight.key]
    for config, exported in _exports(folder):
        exported_layers = {_layer(key) for key in exported if ".lora_A." in key}
        if (
            config.get("peft_type") == "LORA"
            and not (config.get("alpha_pattern") or config.get("rank_pattern"))
            and all(".lora_A.default." in down.key and down.tensor.shape[:1] == (config.get("r"),) for down in downs)
            and (not exported or exported_layers == {_layer(down.key) for down in downs})
        ):
            return config
    return {}


def _exports(folder: Folder) -> Iterator[tuple[State, set[str]]]:
    """Yield the settings and keys of PEFT's export, and of each component in diffusers', without its prefix."""
    config = folder.again().use_json(CONFIG) or {}  # accelerate doesn't read it, so it isn't marked as used.
    yield config, {key for file in FILES if file in folder.files for key in state_dict(folder.peek(file).content) or ()}
    content = folder.peek(_BY_DIFFUSERS).content if _BY_DIFFUSERS in folder.files else None
    if isinstance(content, Safetensors):
        settings = adapter.readable_settings(content.metadata)
        for prefix in sorted(key.removesuffix("peft_type") for key in settings if key.endswith("peft_type")):
            own = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
            yield own, {key.removeprefix(prefix) for key in content.tensors if key.startswith(prefix)}


def _layer(key: str) -> str:
    return leaks.stripped(key).partition(".lora_A.")[0].rpartition(PREFIX)[2]


def is_frozen(name: Name, config: State) -> bool:
    """Return whether this is a weight of the base model. PEFT saves embeddings that are adapted, or were resized."""
    kept = config.get("modules_to_save")
    is_kept = isinstance(kept, list) and any(f".{module}." in f".{name.module}." for module in kept)
    is_lora_layer = any(word.startswith("lora_") for word in name.module.split("."))
    is_base = name.part == "weight" or (name.part == "bias" and config.get("bias", "none") == "none")
    return is_base and not is_kept and not is_lora_layer


def trains_all_it_saves(config: State) -> bool:
    """Return whether a LoRA with this config trains each saved tensor that `is_frozen` doesn't rule out."""
    if config.get("bias") == "all":  # PEFT then also saves biases that are tied, frozen, or copies of others.
        return False
    return (
        bool(config)
        and not any(map(config.get, _SPECIAL_PARAMETER_CONFIGS))
        and config.get("init_lora_weights") != "mica"
    )


def name_of(key: str) -> Name:
    """Return the name for one of PEFT's keys. The path is the wrapped model's own, whatever it starts with."""
    path = key.removeprefix(PREFIX)
    parsed = peft_keys.parse(path)
    if parsed and parsed.dialect is keys.Dialect.PEFT:
        return Name(COMPONENT, parsed.name.module.removeprefix("x."), parsed.name.part)
    return _plain_name(path)


def _plain_name(path: str) -> Name:
    return Name(COMPONENT, *path.rpartition(".")[::2])


def config_of(checkpoint: Checkpoint) -> tuple[str, State]:
    """Return the file name and the content of PEFT's config, in this layout or in the Trainer's.

    The content is empty if there is no config.
    """
    return next((item for item in checkpoint.settings.items() if item[0].endswith(CONFIG)), (CONFIG, {}))


def is_uniform(saved: Adapter, config: State) -> bool:
    """Return whether each layer has the config's rank and alpha."""
    has_patterns = any(config.get(key) for key in ("rank_pattern", "alpha_pattern", "target_parameters"))
    return not has_patterns and all(len(ranks) == 1 for ranks in saved.ranks.values())


def has_plain_layers(config: State) -> bool:
    """Return whether the config is that of a LoRA whose layers have the usual form.

    Each pair of matrices is then named for a layer of the base model, and has its sizes and the config's rank.
    """
    others = {*peft_settings.VARIANTS, "megatron_config"} - {"fan_in_fan_out"}
    return config.get("peft_type") == "LORA" and not any(map(config.get, others))
