"""Read a LoRA's file with the loader mixin of the model's own pipeline. The mixins convert different key spellings."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from diffusers.loaders import lora_pipeline

_SUFFIX = "LoraLoaderMixin"
# A mixin is named after the start of its model's class name, but for these.
_OTHER_NAMES = {
    "UVit": "Amused",
    "Mochi": "Mochi1",
    "Chroma": "Flux",
    "Bria": "Flux",
    "ChronoEdit": "Wan",
    "AnyFlow": "Wan",
    "ConsisID": "CogVideoX",
}


def mixin_of(model_class: str) -> Any:
    """Return the loader mixin of the pipelines that use this class of model, or None if diffusers has none."""
    by_prefix = {name.removesuffix(_SUFFIX): name for name in vars(lora_pipeline) if name.endswith(_SUFFIX)}
    names = by_prefix | {start: other + _SUFFIX for start, other in _OTHER_NAMES.items()}
    starts = [start for start in names if start and model_class.startswith(start)]
    # The longest start wins, so that Flux2 is not taken for Flux.
    return getattr(lora_pipeline, names[max(starts, key=len)], None) if starts else None


def read(mixin: Any, folder: str) -> dict[str, Any]:
    """Return the state dict that this mixin makes of the LoRA in the folder."""
    with _allowing_lora_file_search():
        result = mixin.lora_state_dict(folder)
    state_dict: dict[str, Any] = result[0] if isinstance(result, tuple) else result  # Some return the alphas too.
    return state_dict


@contextmanager
def _allowing_lora_file_search() -> Iterator[None]:
    """Within the block, turn off offline mode for diffusers' LoRA loader.

    In offline mode, older diffusers won't look for a LoRA's file even in a local folder.
    """
    flags = vars(sys.modules["diffusers.loaders.lora_base"])
    was, flags["HF_HUB_OFFLINE"] = flags.get("HF_HUB_OFFLINE", False), False
    try:
        yield
    finally:
        flags["HF_HUB_OFFLINE"] = was
