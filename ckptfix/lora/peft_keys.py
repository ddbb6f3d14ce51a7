"""The keys of PEFT's own file, for any model: `base_model.model.`, the layer's path in that model, and the part."""

import re
from collections.abc import Collection

from ckptfix.lora import keys, leaks

PREFIX = "base_model.model."
_DOTTED_KOHYA = re.compile(r"\.lora_(down|up)\.weight$")
# What diffusers puts before a path. In GPT-2 and its kin, `transformer.h` is the model's own.
_COMPONENT = re.compile(r"^(unet|text_encoder(_\d+)?|transformer(?!\.h\.))\.")
_SURELY_COMPONENT = re.compile(r"transformer\.(model\.layers|transformer|(single_)?transformer_blocks)\.")


def parse(path: str) -> keys.Key | None:
    """Its module is the whole path, whatever that starts with, after `x.`."""
    return keys.parse(f"transformer.x.{path}")


def is_own_file(name: str, texts: Collection[str]) -> bool:
    """By its name, or else by its keys. Those of a whole model have the adapter's name in them."""
    is_spelled = all(text.startswith(PREFIX) and ".default." not in text for text in texts)
    return name.rpartition("/")[2].startswith("adapter_model.") or is_spelled


def spellings(texts: Collection[str]) -> dict[str, str]:
    """For each key of one file, the key that PEFT loads that tensor by."""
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
    # Learned prompts are no part of the wrapped model.
    return {text: text if text.startswith("prompt_") else PREFIX + path for text, path in paths.items()}
