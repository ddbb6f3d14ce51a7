"""Describe how another tool spelled a transformer's LoRA, in a form that the catalog can tell of each loader."""

import re
from collections.abc import Mapping

from ckptfix.core.checkpoint import Name
from ckptfix.models.lora.keys import A

ORIGINAL = "{original}"  # This stands for ComfyUI's spelling with the original model's own names for its layers.
_ENDING = re.compile(r"\.(lora_A|lora_down|lora\.down)(\.[^.]+)?\.weight$")


def is_matrix(key: str) -> bool:
    """Return whether this is the key of a LoRA layer's first matrix, in any tool's spelling."""
    return bool(_ENDING.search(key))


def spelling(names: Mapping[str, Name | None]) -> str | None:
    """Return the keys' spelling, such as "diffusion_model.{path}.lora_A.weight", or None if they have several.

    `names` has the name of each key, or None for an alpha. " alpha" is added if there are any of those.
    """
    found = {_template(key, name.module) for key, name in names.items() if name and name.part == A}
    if ORIGINAL in found or len(found) != 1:
        return ORIGINAL if ORIGINAL in found else None
    return found.pop() + (" alpha" if None in names.values() else "")


def _template(key: str, module: str) -> str:
    stem = _ENDING.sub("", key)
    for field, path in (("{path}", module), ("{flat}", module.replace(".", "_"))):
        if stem.endswith(path):
            return stem.removesuffix(path) + field + key.removeprefix(stem)
    return ORIGINAL if key.startswith("diffusion_model.") else key
