"""Find a LoRA wherever a release has put it, and tell how the LoRA loader of diffusers treats each file and key."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ckptfix.core.checkpoint import Checkpoint, Name, State, Weight
from ckptfix.core.target import Libraries, Reception
from ckptfix.core.tensor import Tensor
from ckptfix.formats import values
from ckptfix.formats.detect import Content, state_dict
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.lora import adapter, keys, peft_keys
from ckptfix.models.lora.keys import Dialect, Key
from ckptfix.models.lora.known_models import KnownModel
from ckptfix.saves import peft_files
from ckptfix.saves.accelerate_state import CUSTOM, STATE_FILES
from ckptfix.saves.folder import TENSOR_SUFFIXES, Folder
from ckptfix.saves.model_files import tensors_of
from ckptfix.targets import diffusers_scripts as stock

WEIGHTS = "pytorch_lora_weights.safetensors"
_OLD_WEIGHTS = "pytorch_lora_weights.bin"
STANDARD_FILES = (WEIGHTS, _OLD_WEIGHTS)
# Scripts without a save hook left it to accelerate, which writes a file for each model.
_BY_ACCELERATE = (r"model(_\d+)?\.safetensors", r"pytorch_model(_\d+)?\.bin")


@dataclass(frozen=True)
class SavedLora:
    """A LoRA adapter as a checkpoint's files store it."""

    weights: tuple[Weight, ...]
    keys: Mapping[str, Key]  # This has only the keys that can be parsed.
    settings: State  # These are PEFT's settings, from the file's header.
    keeps_order: bool  # safetensors sorts its keys; `torch.save` doesn't.
    spares: frozenset[str] = frozenset()
    is_foreign: bool = False  # It is a transformer's, with another tool's keys or bare ones.
    alpha_keys: frozenset[str] = frozenset()  # Each of these equals its layer's rank, and so has no effect.
    header: Mapping[str, str] = field(default_factory=dict)
    spelled_for: frozenset[KnownModel] = frozenset()  # Its keys have the original names of one of these families.

    @cached_property
    def tensors(self) -> Mapping[Name, Tensor]:
        return {weight.name: weight.tensor for weight in self.weights if weight.name}

    @property
    def is_by_accelerate(self) -> bool:
        return any(re.fullmatch("|".join(_BY_ACCELERATE), weight.file) for weight in self.weights)


def find(folder: Folder, transformer: str | None = None) -> SavedLora | None:
    """Return the most trusted sound copy of the folder's LoRA.

    The result is None if the folder has weights but no LoRA. It has no weights if all copies are damaged or gone.
    `transformer` is the model's class, if that is known.
    """
    other_files = _unusually_named_files(folder)
    # Each place is a list of files that may hold the LoRA together. The most trusted place comes first.
    places = [[WEIGHTS], [_OLD_WEIGHTS], *map(folder.names, _BY_ACCELERATE)]
    places += [[name] for name in (folder.files if folder.is_lone else other_files)] + [folder.names(CUSTOM)]
    has_other_weights = _has_weights_elsewhere(folder)
    for place in places:
        present = [name for name in place if name in folder.files]
        damaged = [name for name in present if folder.peek(name).damage]
        lora_files = [name for name in present if _holds_lora(folder, name)]
        is_standard_file = place in ([WEIGHTS], [_OLD_WEIGHTS])
        has_other_weights |= (
            not is_standard_file and not lora_files and any(state_dict(folder.peek(n).content) for n in present)
        )
        found = {name: folder.use(name, _lora_of) for name in (present if is_standard_file else lora_files + damaged)}
        if found and all(found.values()):
            lora = _merged(folder, {name: contents for name, contents in found.items() if contents})
            lora = _with_foreign_keys(lora, transformer) if is_standard_file else lora
            spares = [
                name
                for name in other_files
                if present[0] in other_files and name not in found and _holds_lora(folder, name)
            ]
            return replace(lora, spares=frozenset(spares))
    is_lora_folder = any(name in folder.files for name in STANDARD_FILES)
    if is_lora_folder or (not has_other_weights and folder.names(STATE_FILES)):
        return SavedLora((), {}, {}, False)
    return None


def _unusually_named_files(folder: Folder) -> list[str]:
    """Return the top-level .safetensors and .bin files that have none of diffusers' or accelerate's usual names."""
    return [
        name
        for name in folder.names(r"[^/]*\.(safetensors|bin)")
        if name not in STANDARD_FILES
        and not re.fullmatch("|".join([r"\._.*", r"(optimizer|scheduler|sampler|dl_state).*", *_BY_ACCELERATE]), name)
    ]


def _has_weights_elsewhere(folder: Folder) -> bool:
    """Return whether a tensor file that is not training state is in a subfolder, or is not .safetensors or .bin."""
    return any(
        name.endswith(TENSOR_SUFFIXES) and ("/" in name or not name.endswith((".safetensors", ".bin")))
        for name in folder.files
        if not re.fullmatch(STATE_FILES, name)
    )


def settings_by_file(checkpoint: Checkpoint) -> dict[str, State]:
    """Return PEFT's settings in the header of each of a checkpoint's weights files, by the file's name."""
    files = sorted({weight.file for weight in checkpoint.weights} & checkpoint.files.keys())
    contents = {file: checkpoint.files[file].content for file in files}
    return {
        file: adapter.readable_settings(content.metadata)
        for file, content in contents.items()
        if isinstance(content, Safetensors)
    }


def records_alpha(checkpoint: Checkpoint) -> bool:
    """Return whether a LoRA's files record its alpha, which may differ from layer to layer."""
    has_patterns = any(map(adapter.alpha_patterns, settings_by_file(checkpoint).values()))
    return has_patterns or bool(checkpoint.adapter and checkpoint.adapter.alphas)


def lacks_alpha(checkpoint: Checkpoint) -> bool:
    """Return whether this is a LoRA, in a file of its own or among a model's weights, whose alpha no file records."""
    is_among_weights = not checkpoint.adapter_configs and any(".lora_A." in weight.key for weight in checkpoint.weights)
    is_recorded = records_alpha(checkpoint) or bool(peft_files.config_of(checkpoint)[1])
    return bool(checkpoint.adapter or is_among_weights) and not is_recorded


def opened_by_loader(listing: Iterable[str]) -> frozenset[str]:
    """Return the files that `lora_state_dict(folder)` may guess to be the weights.

    If there are several, the directory's order decides.
    """
    for suffix, usual in ((".safetensors", WEIGHTS), (".bin", _OLD_WEIGHTS)):
        if names := [name for name in listing if name.endswith(suffix) and "/" not in name]:
            names = [name for name in names if not re.search("scheduler|optimizer|checkpoint", name)]
            return frozenset([name for name in names if name.endswith(usual)] or names)
    return frozenset()


def wants_text_model(component: str, family: str, libraries: Libraries) -> bool:
    """Return whether the loader expects `text_model` in this component's keys.

    transformers 5.6 flattened CLIPTextModel, but not CLIPTextModelWithProjection, which is the class of SDXL's second
    text encoder and of both of SD3's.
    """
    is_flat = component == "text_encoder" and family != stock.SD3 and libraries.at_least("transformers", 5, 6)
    return keys.is_text_encoder(component) and not is_flat


def reception(key: Key, text_model: bool, libraries: Libraries) -> Reception:
    """Return whether diffusers' loader takes a key as current, converts it as outdated, or ignores it."""
    component = key.name.component
    # Flux's loader takes a file with this prefix, or with processors, for another tool's, and converts it wrongly.
    is_converted = component != "transformer"
    strips_prefix = is_converted and libraries.at_least("peft", 0, 20)
    prefix = key.prefix.removesuffix(peft_keys.PREFIX) if strips_prefix else key.prefix
    if keys.is_text_encoder(component):
        current = (Dialect.PEFT, Dialect.LINEAR_LAYER)
    else:
        current = (Dialect.PEFT, Dialect.DIFFUSERS)
    suffixes = ["", ".weight"]
    if libraries.at_least("peft", 0, 21) and not keys.is_text_encoder(component):
        suffixes += [".default.weight" if key.name.part == keys.MAGNITUDE else ".default"]
    converted_dialects = [Dialect.PROCESSOR] if is_converted else []
    needs_text_model = text_model and key.name.module.startswith("encoder.")
    if (
        key.suffix not in suffixes
        or key.has_text_model != needs_text_model
        or key.dialect not in (*current, *converted_dialects)
        or not re.fullmatch(rf"({component}\.)+", prefix)  # The scripts strip it as often as it occurs.
    ):
        return Reception.IGNORED
    is_current = key.dialect in current and key.prefix == f"{component}." and not key.suffix
    return Reception.CURRENT if is_current else Reception.OUTDATED


def _is_lora(key: str) -> bool:
    return "lora" in key


def _holds_lora(folder: Folder, name: str) -> bool:
    return any(map(_is_lora, state_dict(folder.peek(name).content) or ()))


def _lora_of(content: Content) -> tuple[Mapping[str, Tensor], State]:
    return tensors_of(content), adapter.header_settings(content.metadata if isinstance(content, Safetensors) else None)


def _merged(folder: Folder, files: Mapping[str, tuple[Mapping[str, Tensor], State]]) -> SavedLora:
    """Return one LoRA from the tensors and the settings of these files."""
    parsed = keys.parse_all([raw_key for tensors, _ in files.values() for raw_key in tensors])
    weights = []
    for file, (tensors, _) in files.items():
        # A whole model's file also has the frozen base, which is no part of what the run learned.
        frozen = (raw_key for raw_key in tensors if not _is_lora(raw_key))
        is_whole_model = file != WEIGHTS and any(re.search(r"conv_in\.|embeddings\.position_", t) for t in frozen)
        weights += [
            Weight(file, raw_key, tensor, parsed[raw_key].name if raw_key in parsed else _norm_or_bias_name(raw_key))
            for raw_key, tensor in tensors.items()
            if _is_lora(raw_key) or not is_whole_model
        ]
    settings = {key: value for _, recorded in files.values() for key, value in recorded.items()}
    settings = _settings_of_alpha_keys(weights, parsed) | settings
    contents = [content for file in files if isinstance(content := folder.peek(file).content, Safetensors)]
    header = {key: text for content in contents for key, text in (content.metadata or {}).items()}
    return SavedLora(tuple(weights), parsed, settings, keeps_order=not contents, header=header)


def _settings_of_alpha_keys(weights: Iterable[Weight], parsed: Mapping[str, Key]) -> dict[str, float]:
    """Return the alpha that a converter's `.alpha` keys record, for each component whose layers all have the same."""
    found: dict[str, set[float | None]] = {}
    for weight in weights:
        if weight.key.endswith(".alpha") and (key := parsed.get(f"{weight.key.removesuffix('alpha')}lora_A.weight")):
            found.setdefault(key.name.component, set()).add(values.number(weight.tensor))
    alphas = {component: alike.pop() for component, alike in found.items() if len(alike) == 1}
    return {f"{component}.lora_alpha": alpha for component, alpha in alphas.items() if alpha}


def _with_foreign_keys(lora: SavedLora, transformer: str | None) -> SavedLora:
    """Return the LoRA with names for its weights, if it is a transformer's in another tool's spelling or a bare one."""
    if any(key.prefix or key.name.component != "transformer" for key in lora.keys.values()):
        return lora
    from ckptfix.models.lora import reading  # Few checkpoints need it, and it takes time to import.

    found = reading.renamed({weight.key: weight.tensor for weight in lora.weights}, transformer, lora.header)
    if not found:
        return lora
    names, spelled_for = found
    named = {text: name for text, name in names.items() if name}
    return replace(
        lora,
        weights=tuple(replace(weight, name=named[weight.key]) for weight in lora.weights if weight.key in named),
        keys={text: lora.keys.get(text) or Key(name, Dialect.FOREIGN, "", False, "") for text, name in named.items()},
        is_foreign=True,
        alpha_keys=frozenset(names.keys() - named.keys()),
        spelled_for=spelled_for,
    )


def _norm_or_bias_name(key: str) -> Name | None:
    """Return the name of a norm or a bias that is trained with the LoRA, or None for any other key.

    Flux's control LoRA may also train the norms, and a bias for each B. It gives the norms two prefixes.
    """
    match = re.fullmatch(r"(?:transformer\.)+(.*\.(?:lora_B|norm\w*))\.(weight|bias)", key)
    return Name("transformer", match[1], match[2]) if match else None
