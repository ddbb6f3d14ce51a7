"""Convert each release's spelling of a whole model's keys to one `Name`, and back."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache

from ckptfix.core.checkpoint import Name
from ckptfix.core.target import Libraries
from ckptfix.models import catalog
from ckptfix.models.architectures import Architecture
from ckptfix.models.lora import leaks
from ckptfix.models.lora.keys import TEXT_MODEL

TOKENS, POSITIONS = "embeddings.token_embedding", "embeddings.position_embedding"
# The attention of unconditional UNets had its own names before diffusers 0.17.
_RENAMED = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_OLD_NAMES = {new: old for old, new in _RENAMED.items()}
_OLD_ATTENTION = re.compile(rf"(?<=attentions\.)(\d+\.)({'|'.join(_RENAMED)})(?=\.)")
_NEW_ATTENTION = re.compile(r"(?<=attentions\.)(\d+\.)(to_q|to_k|to_v|to_out\.0)$")


def names(component: str, keys: Collection[str]) -> Mapping[str, Name]:
    """Return the `Name` for each key of a whole model.

    Keys are respelled only if the result is a recognised model, since another model may have a layer that is really
    called `query`.
    """
    return _names(component, tuple(keys))


@lru_cache(maxsize=4)  # Several trainers' readers may look at one model.
def _names(component: str, keys: tuple[str, ...]) -> Mapping[str, Name]:
    # `module` may be a layer's name too, unless every key starts with it.
    is_wrapped = all(key.replace("_orig_mod.", "").startswith("module.") for key in keys)
    clean = {key: leaks.stripped(key) if is_wrapped else leaks.stripped(f"x.{key}")[2:] for key in keys}
    respelled = {
        key: _name(component, _OLD_ATTENTION.sub(lambda m: m[1] + _RENAMED[m[2]], path.removeprefix(TEXT_MODEL)))
        for key, path in clean.items()
    }
    return respelled if recognise(respelled.values()) else {key: _name(component, path) for key, path in clean.items()}


def recognise(model_names: Collection[Name]) -> Architecture | None:
    """Return the architecture, CLIP or the UNet, that these names belong to, or None if they fit neither."""
    modules = {name.module for name in model_names}
    is_unet = {"conv_in", "time_embedding.linear_1"} <= modules
    architecture = catalog.clip() if TOKENS in modules else catalog.unet() if is_unet else None
    if architecture and architecture.sort(name for name in model_names if not architecture.is_buffer(name)):
        return architecture
    return None


def has_old_attention(keys: Collection[str]) -> bool:
    """Return whether any key has the attention names from before diffusers 0.17."""
    return any(map(_OLD_ATTENTION.search, keys))


def spellings(model_names: Collection[Name], libraries: Libraries) -> dict[Name, str]:
    """Return the key that each name has in the model's `state_dict()` under these libraries."""
    architecture, modules = recognise(model_names), {name.module for name in model_names}
    # transformers 5.6 flattened CLIPTextModel, but not CLIPTextModelWithProjection.
    is_nested = architecture is catalog.clip() and (
        "text_projection" in modules or not libraries.at_least("transformers", 5, 6)
    )
    is_old = (
        architecture is catalog.unet()
        and not libraries.at_least("diffusers", 0, 17)
        and not any("add_k" in m for m in modules)
    )

    def spell(name: Name) -> str:
        module = _NEW_ATTENTION.sub(lambda m: m[1] + _OLD_NAMES[m[2]], name.module) if is_old else name.module
        prefix = TEXT_MODEL if is_nested and module != "text_projection" else ""
        return prefix + ".".join(filter(None, (module, name.part)))

    return {name: spell(name) for name in model_names}


def _name(component: str, path: str) -> Name:
    return Name(component, *path.rpartition(".")[::2])
