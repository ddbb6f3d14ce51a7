"""An adapter's rank and alpha, from its tensors and from the settings that diffusers puts in the file's header."""

import json
import math
from collections.abc import Mapping
from typing import Any

from ckptfix.checkpoint import Adapter, Name, State
from ckptfix.formats.errors import DamagedFileError, UnknownFormatError
from ckptfix.formats.tensor import Tensor
from ckptfix.lora.keys import MAGNITUDE, PARTS, A

METADATA_KEY = "lora_adapter_metadata"


def describe(tensors: Mapping[Name, Tensor], settings: State) -> Adapter:
    ranks: dict[str, frozenset[int]] = {}
    for name, tensor in tensors.items():
        if name.part == A and tensor.shape:
            ranks[name.component] = ranks.get(name.component, frozenset()) | {tensor.shape[0]}
    layers = [name for name in tensors if name.part in PARTS]
    modules = {c: tuple(sorted({_ending(name.module) for name in layers if name.component == c})) for c in ranks}
    is_dora = any(name.part == MAGNITUDE for name in tensors)
    is_stabilized = any(key.endswith(".use_rslora") and value for key, value in settings.items())
    return Adapter(dict(sorted(ranks.items())), modules, is_dora, _alphas(settings), is_stabilized)


def _ending(module: str) -> str:
    """A path's last word, with the index before or after it: `to_q`, `to_out.0`, `0.proj`."""
    words = module.split(".")
    return ".".join(words[-2:] if words[-1].isdecimal() or words[-1] in ("proj", "conv") else words[-1:])


def header_settings(metadata: Mapping[str, str] | None) -> dict[str, Any]:
    """PEFT's settings, each under its component's prefix."""
    try:
        settings = json.loads((metadata or {}).get(METADATA_KEY) or "{}")
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise DamagedFileError(f"has a {METADATA_KEY} in its header that is not a JSON object")
    return settings


def settings_in(metadata: Mapping[str, str] | None) -> dict[str, Any]:
    """The same, for a resume, which compares one alpha for each component."""
    settings = header_settings(metadata)
    if any(key.endswith(".alpha_pattern") and pattern for key, pattern in settings.items()):
        raise UnknownFormatError("records a different alpha for some layers, which ckptfix can't compare")
    return settings


def _alphas(settings: State) -> dict[str, float]:
    """By component: the alpha that gives a plain LoRA the recorded scale, which is alpha / rank."""
    alphas = {}
    for key, alpha in settings.items():
        component, _, setting = key.partition(".")
        if setting == "lora_alpha" and isinstance(alpha, int | float) and 0 < alpha < 1e18:
            rank = settings.get(f"{component}.r")
            is_stabilized = settings.get(f"{component}.use_rslora") and isinstance(rank, int) and 0 < rank < 1e18
            alphas[component] = alpha * math.sqrt(rank or 1) if is_stabilized else float(alpha)
    return alphas


def recording(settings: State, tensors: Mapping[Name, Tensor], alphas: Mapping[str, float]) -> dict[str, str]:
    """A header with these alphas. diffusers builds an adapter from it, so it needs the rank and the layers too."""
    adapter, recorded = describe(tensors, settings), dict(settings)
    for component, alpha in alphas.items():
        layers = sorted({name.module for name in tensors if name.component == component and name.part == A})
        own = {"r": max(adapter.ranks[component]), "target_modules": layers, "use_dora": adapter.is_dora}
        recorded = {f"{component}.{key}": value for key, value in own.items()} | recorded
        recorded[f"{component}.lora_alpha"] = int(alpha) if alpha == int(alpha) else alpha
        recorded[f"{component}.use_rslora"] = False
    return {METADATA_KEY: json.dumps(recorded, sort_keys=True)}
