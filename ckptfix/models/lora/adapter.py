"""An adapter's rank and alpha, from its tensors and from the settings that diffusers puts in the file's header."""

import json
import math
from collections.abc import Mapping
from typing import Any

from ckptfix.core.checkpoint import Adapter, Name, State
from ckptfix.core.file_errors import DamagedFileError
from ckptfix.core.target import WantedAdapter
from ckptfix.core.tensor import Tensor
from ckptfix.models.lora.keys import MAGNITUDE, PARTS, A

METADATA_KEY = "lora_adapter_metadata"


def is_same_strength(first: float, second: float) -> bool:
    """Return whether two alphas or scales are equal to the six digits that a report prints and a user types."""
    return math.isclose(first, second, rel_tol=1e-5)


def describe(tensors: Mapping[Name, Tensor], settings: State) -> Adapter:
    """Return the ranks, layers and alphas of the LoRA adapter that has these tensors and header settings."""
    ranks: dict[str, frozenset[int]] = {}
    for name, tensor in tensors.items():
        if name.part == A and tensor.shape:
            ranks[name.component] = ranks.get(name.component, frozenset()) | {tensor.shape[0]}
    layers = [name for name in tensors if name.part in PARTS]
    modules = {c: tuple(sorted({_ending(name.module) for name in layers if name.component == c})) for c in ranks}
    is_dora = any(name.part == MAGNITUDE for name in tensors)
    # A model's own `save_lora_adapter` records its settings without a component's prefix.
    settings = {**{f"{c}.{key}": value for c in ranks for key, value in settings.items() if "." not in key}, **settings}
    is_stabilized = any(key.endswith(".use_rslora") and value for key, value in settings.items())
    return Adapter(dict(sorted(ranks.items())), modules, is_dora, _alphas(settings), is_stabilized)


def _ending(module: str) -> str:
    """Return a path's last word, or its last two if the last alone says too little: `to_q`, `to_out.0`, `0.proj`."""
    words = module.split(".")
    return ".".join(words[-2:] if words[-1].isdecimal() or words[-1] in ("proj", "conv") else words[-1:])


def header_settings(metadata: Mapping[str, str] | None) -> dict[str, Any]:
    """Return PEFT's settings from a file's header, each under its component's prefix. Raise if they are damaged."""
    try:
        settings = json.loads((metadata or {}).get(METADATA_KEY) or "{}")
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        remedy = f"save the same tensors again without {METADATA_KEY}, which diffusers can't parse"
        raise DamagedFileError(f"has a {METADATA_KEY} in its header that is not a JSON object", remedy)
    return settings


def readable_settings(metadata: Mapping[str, str] | None) -> dict[str, Any]:
    """Return PEFT's settings from a file's header, or no settings if the header's entry is damaged."""
    try:
        return header_settings(metadata)
    except DamagedFileError:
        return {}


def alpha_patterns(settings: State) -> dict[str, dict[str, Any]]:
    """Return, by component, the patterns of the layers whose alpha is not the component's `lora_alpha`."""
    patterns = {}
    for key, pattern in settings.items():
        component, _, setting = key.partition(".")
        if setting == "alpha_pattern" and isinstance(pattern, dict):
            usual = settings.get(f"{component}.lora_alpha")
            patterns[component] = {layers: alpha for layers, alpha in pattern.items() if alpha != usual}
    return {component: pattern for component, pattern in patterns.items() if pattern}


def _alphas(settings: State) -> dict[str, float]:
    """Return, by component, the alpha that gives a plain LoRA the recorded scale, which is alpha / rank."""
    alphas = {}
    for key, alpha in settings.items():
        component, _, setting = key.partition(".")
        if setting == "lora_alpha" and isinstance(alpha, int | float) and 0 < alpha < 1e18:
            rank = settings.get(f"{component}.r")
            is_stabilized = settings.get(f"{component}.use_rslora") and isinstance(rank, int) and 0 < rank < 1e18
            alphas[component] = alpha * math.sqrt(rank or 1) if is_stabilized else float(alpha)
    varying = alpha_patterns(settings)  # These components have no single alpha, and `alpha-varies` judges them.
    return {component: alpha for component, alpha in alphas.items() if component not in varying}


def header_with_alphas(
    settings: State, tensors: Mapping[Name, Tensor], wanted: Mapping[str, WantedAdapter]
) -> dict[str, str]:
    """Return the header entry that records the alphas of these adapters.

    diffusers builds an adapter from the entry, so it needs the rank and the layers too.
    """
    adapter, recorded = describe(tensors, settings), dict(settings)
    for component, script_adapter in wanted.items():
        alpha = script_adapter.lora_alpha(script_adapter.alpha)
        layers = sorted({name.module for name in tensors if name.component == component and name.part == A})
        needed = {"r": max(adapter.ranks[component]), "target_modules": layers, "use_dora": adapter.is_dora}
        recorded = {f"{component}.{key}": value for key, value in needed.items()} | recorded
        recorded[f"{component}.lora_alpha"] = int(alpha) if alpha == int(alpha) else alpha
        recorded[f"{component}.use_rslora"] = script_adapter.is_stabilized
    return {METADATA_KEY: json.dumps(recorded, sort_keys=True)}
