"""Where releases have put a LoRA in a checkpoint folder, and how diffusers' LoRA loader treats each file and key."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ckptfix.core.checkpoint import Name, State, Weight
from ckptfix.core.target import Libraries, Reception
from ckptfix.core.tensor import Tensor
from ckptfix.formats.detect import Content, state_dict
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.lora import adapter, keys, peft_keys
from ckptfix.models.lora.keys import Dialect, Key
from ckptfix.saves.accelerate_state import CUSTOM, STATE_FILES
from ckptfix.saves.folder import TENSOR_SUFFIXES, Folder
from ckptfix.saves.model_files import tensors_of
from ckptfix.targets import diffusers_scripts as stock

WEIGHTS = "pytorch_lora_weights.safetensors"
_OLD_WEIGHTS = "pytorch_lora_weights.bin"
OWN_FILES = (WEIGHTS, _OLD_WEIGHTS)
# Scripts without a save hook left it to accelerate, which writes a file for each model.
_BY_ACCELERATE = (r"model(_\d+)?\.safetensors", r"pytorch_model(_\d+)?\.bin")


@dataclass(frozen=True)
class SavedLora:
    weights: tuple[Weight, ...]
    keys: Mapping[str, Key]  # For those keys that parse.
    settings: State  # PEFT's, from the header.
    keeps_order: bool  # safetensors sorts its keys; `torch.save` doesn't.
    spares: frozenset[str] = frozenset()

    @cached_property
    def tensors(self) -> Mapping[Name, Tensor]:
        return {weight.name: weight.tensor for weight in self.weights if weight.name}

    @property
    def is_by_accelerate(self) -> bool:
        return any(re.fullmatch("|".join(_BY_ACCELERATE), weight.file) for weight in self.weights)


def find(folder: Folder) -> SavedLora | None:
    """The most trusted sound copy. None if there are weights but no LoRA; no weights if all are damaged or gone."""
    others = [
        name
        for name in folder.names(r"[^/]*\.(safetensors|bin)")
        if name not in OWN_FILES
        and not re.fullmatch("|".join([r"\._.*", r"(optimizer|scheduler|sampler|dl_state).*", *_BY_ACCELERATE]), name)
    ]
    places = [[WEIGHTS], [_OLD_WEIGHTS], *map(folder.names, _BY_ACCELERATE)]
    places += [[name] for name in (folder.files if folder.is_lone else others)] + [folder.names(CUSTOM)]
    has_other_weights = any(
        name.endswith(TENSOR_SUFFIXES) and ("/" in name or not name.endswith((".safetensors", ".bin")))
        for name in folder.files
        if not re.fullmatch(STATE_FILES, name)
    )
    for place in places:
        present = [name for name in place if name in folder.files]
        damaged = [name for name in present if folder.peek(name).damage]
        holders = [name for name in present if _holds_lora(folder, name)]
        is_own = place in ([WEIGHTS], [_OLD_WEIGHTS])
        has_other_weights |= not is_own and not holders and any(state_dict(folder.peek(n).content) for n in present)
        found = {name: folder.use(name, _lora_of) for name in (present if is_own else holders + damaged)}
        if found and all(found.values()):
            lora = _merged(folder, {name: held for name, held in found.items() if held})
            spares = [
                name for name in others if present[0] in others and name not in found and _holds_lora(folder, name)
            ]
            return replace(lora, spares=frozenset(spares))
    is_lora_folder = any(name in folder.files for name in OWN_FILES)
    if is_lora_folder or (not has_other_weights and folder.names(STATE_FILES)):
        return SavedLora((), {}, {}, False)
    return None


def opened_by_loader(listing: Iterable[str]) -> frozenset[str]:
    """`lora_state_dict(folder)` guesses. If it is left with several files, the directory's order decides."""
    for suffix, usual in ((".safetensors", WEIGHTS), (".bin", _OLD_WEIGHTS)):
        if names := [name for name in listing if name.endswith(suffix) and "/" not in name]:
            names = [name for name in names if not re.search("scheduler|optimizer|checkpoint", name)]
            return frozenset([name for name in names if name.endswith(usual)] or names)
    return frozenset()


def wants_text_model(component: str, family: str, libraries: Libraries) -> bool:
    """transformers 5.6 flattened CLIPTextModel, but not CLIPTextModelWithProjection: SDXL's second, and both SD3's."""
    is_flat = component == "text_encoder" and family != stock.SD3 and libraries.at_least("transformers", 5, 6)
    return keys.is_text_encoder(component) and not is_flat


def reception(key: Key, text_model: bool, libraries: Libraries) -> Reception:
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
    needs_text_model = text_model and key.name.module.startswith("encoder.")
    if (
        key.suffix not in suffixes
        or key.has_text_model != needs_text_model
        or key.dialect not in (*current, *[Dialect.PROCESSOR] * is_converted)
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
    parsed = keys.parse_all([text for tensors, _ in files.values() for text in tensors])
    weights = []
    for file, (tensors, _) in files.items():
        # A whole model's file also has the frozen base, which is no part of what the run learned.
        frozen = (text for text in tensors if not _is_lora(text))
        is_whole_model = file != WEIGHTS and any(re.search(r"conv_in\.|embeddings\.position_", t) for t in frozen)
        weights += [
            Weight(file, text, tensor, parsed[text].name if text in parsed else _trained_beside(text))
            for text, tensor in tensors.items()
            if _is_lora(text) or not is_whole_model
        ]
    settings = {key: value for _, recorded in files.values() for key, value in recorded.items()}
    keeps_order = not any(isinstance(folder.peek(file).content, Safetensors) for file in files)
    return SavedLora(tuple(weights), parsed, settings, keeps_order)


def _trained_beside(key: str) -> Name | None:
    """Flux's control LoRA may also train the norms, and a bias for each B. It gives the norms two prefixes."""
    match = re.fullmatch(r"(?:transformer\.)+(.*\.(?:lora_B|norm\w*))\.(weight|bias)", key)
    return Name("transformer", match[1], match[2]) if match else None
