"""PEFT's settings, as in `adapter_config.json` and in diffusers' header: to each layer's scale, and back."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ckptfix.core.checkpoint import State
from ckptfix.models.lora.keys import TEXT_MODEL
from ckptfix.models.lora.layers import Layer, RefusalError

# With any of these, a layer does more than add scale x B x A to the base model's weight.
VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "fan_in_fan_out", "kasa_config", "layer_replication"),
    *("target_parameters", "use_bdlora", "use_qalora"),
)
_CHANGES_BASE = re.compile(r"pissa|olora|corda|loftq|lora_ga|astra", re.IGNORECASE)
_DEFAULT = 8  # Of both `r` and `lora_alpha`.


def of_component(header: State, component: str) -> State:
    """A pipeline's file has each setting under its component's prefix. A single model's has none."""
    own = {key.partition(".")[2]: value for key, value in header.items() if key.startswith(f"{component}.")}
    return own or {key: value for key, value in header.items() if "." not in key}


class Scales:
    def __init__(self, settings: State, origin: str) -> None:
        self._settings, self._origin = settings, origin
        self.is_stabilized = bool(settings.get("use_rslora"))
        if (kind := settings.get("peft_type") or "LORA") != "LORA":
            raise RefusalError("not-plain-lora", f"{origin} describes an adapter of the type {kind}, not a LoRA")
        if variant := next((name for name in VARIANTS if settings.get(name)), None):
            raise RefusalError("not-plain-lora", f"{origin} sets {variant}, which changes what a layer computes")
        if _CHANGES_BASE.match(start := str(settings.get("init_lora_weights"))):
            raise RefusalError(
                "not-plain-lora",
                f"it was started with {start}, so it fits only the base model as that changed it",
                "save it again with PEFT's path_initial_model_for_weight_conversion, where that supports it",
            )
        self._patterns = {name: self._compiled(name) for name in ("rank_pattern", "alpha_pattern")}

    def of(self, module: str, rank: int) -> float | None:
        """None if the settings say nothing of alpha."""
        if not self._settings.keys() & {"lora_alpha", "peft_type"}:
            return None
        alpha = self._number(module, "alpha_pattern", self._settings.get("lora_alpha", _DEFAULT))
        recorded = self._number(module, "rank_pattern", self._settings.get("r", rank))
        if recorded != rank:
            raise self._malformed(f"gives {module} the rank {recorded:g}, and its weights have {rank}")
        return alpha / (math.sqrt(rank) if self.is_stabilized else rank)

    def _number(self, module: str, name: str, default: object) -> float:
        spellings = module, TEXT_MODEL + module
        own = next((value for pattern, value in self._patterns[name] if any(map(pattern.match, spellings))), default)
        if isinstance(own, bool) or not isinstance(own, int | float) or not 0 < abs(own) < 1e18:
            raise self._malformed(f"gives {module} the {name.removesuffix('_pattern')} {own!r}")
        return float(own)

    def _compiled(self, name: str) -> list[tuple[re.Pattern[str], object]]:
        """As PEFT takes them: the first that matches the end of a layer's path, from a dot on."""
        patterns = self._settings.get(name) or {}
        try:
            return [(re.compile(rf"(.*\.)?({key})$"), value) for key, value in patterns.items()]
        except (AttributeError, re.error):
            raise self._malformed(f"has a malformed {name}") from None

    def _malformed(self, cause: str) -> RefusalError:
        return RefusalError("settings-malformed", f"{self._origin} {cause}", "correct it, or put back the original")


def describing(layers: Mapping[str, Layer], is_stabilized: bool = False) -> dict[str, Any]:
    """Only settings that PEFT has long had, since it refuses or warns of those that it doesn't know."""
    ranks = {module: layer.rank for module, layer in layers.items()}
    alphas = {m: _tidy(own.scale * (math.sqrt(own.rank) if is_stabilized else own.rank)) for m, own in layers.items()}
    rank, alpha = (Counter(own.values()).most_common(1)[0][0] for own in (ranks, alphas))
    # PEFT matches the ends of paths, so Flux's last `proj_out` would stand for that of every single block too.
    is_ambiguous = any("." not in module for module in layers)

    def pattern(module: str) -> str:
        return f"^{module}" if "." not in module and any(other.endswith(f".{module}") for other in layers) else module

    settings = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {pattern(module): own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {pattern(module): own for module, own in alphas.items() if own != alpha},
        "target_modules": sorted(layers),
    }
    if is_ambiguous:
        settings["target_modules"] = f"({re.escape(TEXT_MODEL)})?({'|'.join(map(re.escape, sorted(layers)))})"
    used = {"use_rslora": is_stabilized, "use_dora": any(layer.magnitude for layer in layers.values())}
    return settings | {name: True for name, is_used in used.items() if is_used}


def _tidy(number: float) -> float:
    """Dividing by the rank and multiplying again leaves noise in the last digit."""
    number = float(f"{number:.14g}")
    return int(number) if number.is_integer() else number
