"""The keys of PEFT's own file, for any model: `base_model.model.`, the layer's path in that model, and the part."""

import re
from collections.abc import Collection

from ckptfix.models.lora import keys, leaks

PREFIX = "base_model.model."
_DOTTED_KOHYA = re.compile(r"\.lora_(down|up)\.weight$")
# diffusers puts one of these before a path. In GPT-2 and its kin, `transformer.h` is the model's own.
_COMPONENT = re.compile(r"^(unet|text_encoder(_\d+)?|transformer(?!\.h\.))\.")
_SURELY_COMPONENT = re.compile(r"transformer\.(model\.layers|transformer|(single_)?transformer_blocks)\.")
_PEFT_MODEL = "base_model."  # What is shared between layers, such as VeRA's projections, lies directly under this.
_PROMPTS = ("prompt_embeddings", "prefix_task_")
# kohya's and ComfyUI's keys name a layer in another way than the model does, so no prefix makes them load.
_FOREIGN = re.compile(r"lora_(unet|te\d*|transformer)_|(model\.)?diffusion_model\.")
_INNER_WRAPPER = re.compile(r"base_model\.model\.((.*\.)?_orig_mod\.|module\.|base_model\.model\.)")


def parse(path: str) -> keys.Key | None:
    """Parse a LoRA key of any model. The result's module is `x.` followed by the layer's whole path."""
    return keys.parse(f"transformer.x.{path}")


def is_own_file(name: str, texts: Collection[str]) -> bool:
    """Return whether a file is PEFT's own adapter file, judged by its name or else by its keys.

    The keys of a whole model differ in that they have the adapter's name in them.
    """
    is_spelled = all(text.startswith(PREFIX) and ".default." not in text for text in texts)
    return name.rpartition("/")[2].startswith("adapter_model.") or is_spelled


def spellings(texts: Collection[str]) -> dict[str, str]:
    """Return, for each key of one file, the key that PEFT loads that tensor by."""
    paths = {text: re.sub(r"^(base_model\.model\.)+", "", leaks.stripped(text, adapter_name=True)) for text in texts}
    parsed = {text: parse(_DOTTED_KOHYA.sub(r".lora.\1.weight", path)) for text, path in paths.items()}
    is_converted = any(key and key.dialect is not keys.Dialect.PEFT for key in parsed.values())
    for text, key in parsed.items():
        if key is None:
            continue
        if key.name.part != keys.MAGNITUDE:
            paths[text] = f"{key.name.module.removeprefix('x.')}.{key.name.part}.weight"
        is_bare = PREFIX not in text and (is_converted or _SURELY_COMPONENT.match(paths[text]))
        if is_bare or key.dialect is not keys.Dialect.PEFT:
            paths[text] = _COMPONENT.sub("", paths[text])
    return {text: _outside_the_model(text) or PREFIX + path for text, path in paths.items()}


def loaded_keys(texts: Collection[str]) -> dict[str, str]:
    """Return the same as `spellings`, but leave each key as it is unless its spelling is understood."""
    spelled = spellings(texts)
    is_lora = any(parse(key.removeprefix(PREFIX)) for key in spelled.values())

    def is_understood(text: str) -> bool:
        bare = leaks.stripped(text)
        return bare.startswith(_PEFT_MODEL) or (is_lora and not _FOREIGN.match(bare))

    return {text: key if is_understood(text) else text for text, key in spelled.items()}


def is_loadable(key: str) -> bool:
    """Return whether a `PeftModel` could have a place for this key."""
    return key.startswith((_PEFT_MODEL, *_PROMPTS))


def may_be_wrapped(key: str) -> bool:
    """Return whether this is the key of a model that was compiled or wrapped before it was given to PEFT."""
    return bool(_INNER_WRAPPER.match(key))


def _outside_the_model(text: str) -> str | None:
    """Return the key of a tensor that is no part of the wrapped model, such as a learned prompt."""
    bare = leaks.stripped(text)
    is_shared = bare.startswith(_PEFT_MODEL) and not bare.startswith(PREFIX) and ".lora_" not in bare
    return bare if is_shared or bare.startswith(_PROMPTS) else None
