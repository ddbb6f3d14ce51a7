"""An adapter's rank and alpha, from its tensors and from the settings that diffusers puts in the file's header."""

import json
import math
from collections.abc import Mapping

from ckptfix.checkpoint import Adapter, Name
from ckptfix.formats.errors import DamagedFileError, UnknownFormatError
from ckptfix.formats.tensor import Tensor
from ckptfix.lora.keys import MAGNITUDE, A

METADATA_KEY = "lora_adapter_metadata"


def describe(tensors: Mapping[Name, Tensor], alphas: Mapping[str, float]) -> Adapter:
    ranks: dict[str, frozenset[int]] = {}
    for name, tensor in tensors.items():
        if name.part == A and tensor.shape:
            ranks[name.component] = ranks.get(name.component, frozenset()) | {tensor.shape[0]}
    modules = {c: tuple(sorted({_ending(name.module) for name in tensors if name.component == c})) for c in ranks}
    return Adapter(dict(sorted(ranks.items())), modules, any(name.part == MAGNITUDE for name in tensors), alphas)


def _ending(module: str) -> str:
    """A path's last word, with the index before or after it: `to_q`, `to_out.0`, `0.proj`."""
    words = module.split(".")
    return ".".join(words[-2:] if words[-1].isdecimal() or words[-1] in ("proj", "conv") else words[-1:])


def recorded_alphas(metadata: Mapping[str, str] | None) -> dict[str, float]:
    """By component: the alpha that gives a plain LoRA the recorded scale, which is alpha / rank."""
    try:
        settings = json.loads((metadata or {}).get(METADATA_KEY) or "{}")
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise DamagedFileError(f"has a {METADATA_KEY} in its header that is not a JSON object")
    alphas = {}
    for key, alpha in settings.items():
        component, _, setting = key.partition(".")
        if setting == "alpha_pattern" and alpha:
            raise UnknownFormatError("records a different alpha for some layers, which ckptfix can't compare")
        if setting == "lora_alpha" and isinstance(alpha, int | float):
            rank = settings.get(f"{component}.r")
            is_stabilized = settings.get(f"{component}.use_rslora") and isinstance(rank, int) and rank > 0
            alphas[component] = alpha * math.sqrt(rank or 1) if is_stabilized else float(alpha)
    return alphas
