"""Parse any tool's key into the layer that it belongs to and the part of that layer that it holds."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from ckptfix.models.lora import keys, known_models, originals, paths, peft_keys
from ckptfix.models.lora.keys import A, B
from ckptfix.models.lora.known_models import KnownModel
from ckptfix.models.lora.layers import T5

ALPHA, DORA_SCALE, MID = "alpha", "dora_scale", "lora_mid"
# These two stand in place of a component.
ORIGINAL = "original"  # The path is the original model's, and is not yet translated.
OTHER = "model"  # The layer is no part of a diffusion model, and its path is as PEFT has it.

_PART = re.compile(r"(.+)\.(?:(lora_down|lora_up|lora_mid|lora_A|lora_B)(?:\.default)?\.weight|(alpha|dora_scale))")
_PARTS = {"lora_down": A, "lora_up": B}
_IN_ORIGINAL = re.compile(r"(?:lora_unet__?|lora_transformer_|lycoris_|(?:model\.)?diffusion_model\.)(.+)")
_ORIGINAL_BLOCK = re.compile(r"(base_model\.model\.)?(double|single|joint)_blocks\.")
_TEXT = re.compile(r"(?:lora_te([123]?)_|text_encoders\.(clip_[lgh]|t5xxl)\.transformer\.)(?:text_model[._])?(.+)")
_FOREIGN = re.compile(r"lora_(unet|te|transformer|prior)|lycoris_|(model\.)?diffusion_model\.|text_encoders\.")


@dataclass(frozen=True)
class Stem:
    """The layer that a key belongs to."""

    component: str
    path: str


def is_lora(key: str) -> bool:
    """Return whether a key looks like part of an adapter, and not like a weight of the base model."""
    return "lora" in key or key.endswith((f".{ALPHA}", f".{DORA_SCALE}")) or bool(_FOREIGN.match(key))


def hint(key: str) -> KnownModel | None:
    """Return the family that a key's spelling points to, if any. kohya numbers the text encoders of all but SD."""
    return known_models.SD if key.startswith("lora_te_") else None


def parse_all(texts: Collection[str], component: str | None = None) -> dict[str, tuple[Stem, str]]:
    """Return the layer and the part for each key of one file that belongs to a LoRA layer.

    `component` is used for a file whose keys name none.
    """
    found = [key for text in texts if (key := keys.parse(text))]
    is_transformer = any(
        key.name.module.startswith(("transformer_blocks.", "single_transformer_blocks.")) for key in found
    )
    owners = {key.name.component for key in found}
    if any(f"{key.name.component}." in key.prefix for key in found):
        component = None
    elif not component and len(found) < len(texts) and _is_bare_transformer(texts):
        component, is_transformer = "transformer", True
    elif not component:  # In a model's own state dict, some layers tell whose the others are.
        component = "transformer" if is_transformer else owners.pop() if len(owners) == 1 else None
    # Only its blocks tell that a model is an original one: `img_in` is diffusers' own name in other models.
    is_original = any(map(_ORIGINAL_BLOCK.match, texts))
    parsed = {}
    for text in texts:
        if stem_and_part := _parse(text, component, is_original):
            stem, part = stem_and_part
            is_mislabelled = is_transformer and stem.component == "unet"  # PixArt's script saves it that way.
            parsed[text] = (Stem("transformer", stem.path), part) if is_mislabelled else stem_and_part
    return _without_false_unet(parsed)


def layer_text(key: str) -> str | None:
    """Return all that comes before the part in a key such as `….lora_up.weight` or `….alpha`, or else None."""
    match = _PART.fullmatch(_with_plain_part(key))
    return match[1] if match else None


def _with_plain_part(key: str) -> str:
    """Return the key with `lora_down` and `lora_up` in place of diffusers' older `lora.down` and `lora.up`."""
    return re.sub(r"\.lora(?:_linear_layer)?\.(down|up)\.weight$", r".lora_\1.weight", key)


def _is_bare_transformer(texts: Collection[str]) -> bool:
    """Return whether keys that name no component are all for the layers of one known transformer."""
    matrices = (layer_text(text) for text in texts if "lora" in text and not _FOREIGN.match(text))
    parsed = (keys.parse(f"{path}.{A}.weight", "transformer") for path in set(matrices) if path)
    modules = {key.name.module for key in parsed if key}
    return bool(modules) and originals.are_of_one_transformer(modules)


def _without_false_unet(parsed: dict[str, tuple[Stem, str]]) -> dict[str, tuple[Stem, str]]:
    """Return the keys with a transformer's `time_embedding`, which has the name of a UNet's, among its other layers."""
    of_unet = {text: stem.path for text, (stem, _) in parsed.items() if stem.component == "unet"}
    has_others = any(stem.component == ORIGINAL for stem, _ in parsed.values())
    if has_others and all(path.startswith("time_embedding.") for path in of_unet.values()):
        return parsed | {text: (Stem(ORIGINAL, paths.flat(path)), parsed[text][1]) for text, path in of_unet.items()}
    return parsed


def of_other_model(texts: Collection[str], task: object) -> dict[str, tuple[Stem, str]]:
    """Return the layer and the part for each key of a PEFT adapter, if it is for a language model or the like.

    For any other adapter the result is empty. `task` is the adapter's `task_type`.
    """
    spelled = peft_keys.spellings(texts)
    bare = {text: key.removeprefix(peft_keys.PREFIX) for text, key in spelled.items()}
    is_other = task not in (None, "FEATURE_EXTRACTION") or any(p.startswith("transformer.h.") for p in bare.values())
    if not is_other and (parse_all(spelled.values()) or any(map(_FOREIGN.match, texts))):
        return {}
    parsed = {text: key.name for text, path in bare.items() if (key := peft_keys.parse(path))}
    return {text: (Stem(OTHER, name.module.removeprefix("x.")), name.part) for text, name in parsed.items()}


def _parse(key: str, component: str | None, is_original: bool) -> tuple[Stem, str] | None:
    """Return the layer and the part for a key in any tool's spelling, or None if it is not recognised."""
    if not (match := _PART.fullmatch(_with_plain_part(key) if _FOREIGN.match(key) else key)):
        return _in_diffusers(key, component)
    text, part = match[1], _PARTS.get(match[2], match[2] or match[3])
    stem: Stem | None = None
    if main := _IN_ORIGINAL.fullmatch(text):
        members = paths.unet().members(main[1])
        stem = Stem("unet", members[0]) if members else Stem(ORIGINAL, main[1].replace(".", "_"))
    elif encoder := _TEXT.fullmatch(text):
        stem = _of_encoder(encoder[1] or encoder[2], encoder[3])
    elif is_original and not text.startswith("text_encoder"):
        stem = Stem(ORIGINAL, text.removeprefix(peft_keys.PREFIX).replace(".", "_"))
    elif not _FOREIGN.match(text):
        # An alpha may be named for its layer, for a processor's pair, or for one of the pair's weights.
        spellings = text, f"{text}.down.weight", f"{text}{'_lora.down' if '.processor.' in text else '.lora_A'}.weight"
        stem = next((found[0] for spelling in spellings if (found := _in_diffusers(spelling, component))), None)
    return (stem, part) if stem else None


def _of_encoder(which: str | None, path: str) -> Stem | None:
    """Return the text encoder's layer at this path, if any. `which` is kohya's number or ComfyUI's name for it."""
    if members := paths.T5_ENCODER.members(path):
        return Stem(T5, members[0])
    if which in ("3", "t5xxl") or not (members := paths.CLIP.members(path)):
        return None
    return Stem("text_encoder_2" if which in ("2", "clip_g") else "text_encoder", members[0])


def _in_diffusers(key: str, component: str | None) -> tuple[Stem, str] | None:
    """Return the layer and the part for a key in one of diffusers' spellings, or None for any other key."""
    parsed = keys.parse(key, component or ("text_encoder" if "encoder.block." in key else None))
    if parsed is None:
        return None
    owner, module = parsed.name.layer
    if paths.T5_ENCODER.path(module):
        owner = T5
    elif component and keys.is_text_encoder(component) and keys.is_text_encoder(owner):
        owner = component  # Nothing in a bare key says which CLIP it is.
    return Stem(owner, module), parsed.name.part
