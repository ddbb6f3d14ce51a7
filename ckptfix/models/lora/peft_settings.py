"""Convert PEFT's settings, as in `adapter_config.json` and in diffusers' header, to each layer's scale and back."""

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
_DEFAULT = 8  # This is PEFT's default for both `r` and `lora_alpha`.


def of_component(header: State, component: str) -> State:
    """Return the settings in a header that apply to one component.

    A pipeline's file has each setting under its component's prefix. A single model's file has no prefixes.
    """
    prefixed = {key.partition(".")[2]: value for key, value in header.items() if key.startswith(f"{component}.")}
    return prefixed or {key: value for key, value in header.items() if "." not in key}


class Scales:
    """The scale that PEFT's settings give each layer. Settings of anything but a plain LoRA or DoRA are refused."""

    def __init__(self, settings: State, origin: str) -> None:
        self._settings, self._origin = settings, origin
        self.is_stabilized = bool(settings.get("use_rslora"))
        if (kind := settings.get("peft_type") or "LORA") != "LORA":
            raise RefusalError("not-plain-lora", f"{origin} describes an adapter of the type {kind}, not a LoRA")
        if variant := next((name for name in VARIANTS if settings.get(name)), None):
            raise RefusalError("not-plain-lora", f"{origin} sets {variant}, which changes what a layer computes")
        if start := change_of_base(settings.get("init_lora_weights")):
            raise RefusalError(
                "not-plain-lora",
                f"it was started with {start}, so it fits only the base model as that changed it",
                "save it again with PEFT's path_initial_model_for_weight_conversion, where that supports it",
            )
        self._patterns = {name: self._compiled(name) for name in ("rank_pattern", "alpha_pattern")}

    def of(self, module: str, rank: int) -> float | None:
        """Return a layer's scale, or None if the settings say nothing of alpha. Raise if they give it another rank."""
        if not self._settings.keys() & {"lora_alpha", "peft_type"}:
            return None
        alpha = self._number(module, "alpha_pattern", self._settings.get("lora_alpha", _DEFAULT))
        recorded = self._number(module, "rank_pattern", self._settings.get("r", rank))
        if recorded != rank:
            raise self._malformed(f"gives {module} the rank {recorded:g}, and its weights have {rank}")
        return alpha / (math.sqrt(rank) if self.is_stabilized else rank)

    def _number(self, module: str, name: str, default: object) -> float:
        """Return a layer's rank or alpha: from the first pattern of the named setting that fits, or `default`."""
        spellings = module, TEXT_MODEL + module
        number = next((value for pattern, value in self._patterns[name] if any(map(pattern.match, spellings))), default)
        if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < abs(number) < 1e18:
            raise self._malformed(f"gives {module} the {name.removesuffix('_pattern')} {number!r}")
        return float(number)

    def _compiled(self, name: str) -> list[tuple[re.Pattern[str], object]]:
        """Return the patterns of the named setting, compiled, each with its value.

        As in PEFT, a pattern matches the end of a layer's path, from a dot on, and the first that matches applies.
        """
        patterns = self._settings.get(name) or {}
        try:
            return [(re.compile(rf"(.*\.)?({key})$"), value) for key, value in patterns.items()]
        except (AttributeError, re.error):
            raise self._malformed(f"has a malformed {name}") from None

    def _malformed(self, cause: str) -> RefusalError:
        return RefusalError("settings-malformed", f"{self._origin} {cause}", "correct it, or put back the original")


def settings_for(layers: Mapping[str, Layer], is_stabilized: bool = False) -> dict[str, Any]:
    """Return the PEFT settings that describe these layers.

    They include only settings that PEFT has long had, since it refuses or warns of those that it doesn't know.
    """
    ranks = {module: layer.rank for module, layer in layers.items()}
    alphas = {
        module: _rounded(layer.scale * (math.sqrt(layer.rank) if is_stabilized else layer.rank))
        for module, layer in layers.items()
    }
    rank, alpha = (Counter(by_module.values()).most_common(1)[0][0] for by_module in (ranks, alphas))
    # PEFT matches the ends of paths, so Flux's last `proj_out` would stand for that of every single block too.
    is_ambiguous = any("." not in module for module in layers)

    def pattern(module: str) -> str:
        return f"^{module}" if "." not in module and any(other.endswith(f".{module}") for other in layers) else module

    settings = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {pattern(module): value for module, value in ranks.items() if value != rank},
        "alpha_pattern": {pattern(module): value for module, value in alphas.items() if value != alpha},
        "target_modules": sorted(layers),
    }
    if is_ambiguous:
        settings["target_modules"] = f"({re.escape(TEXT_MODEL)})?({'|'.join(map(re.escape, sorted(layers)))})"
    used = {"use_rslora": is_stabilized, "use_dora": any(layer.magnitude for layer in layers.values())}
    return settings | {name: True for name, is_used in used.items() if is_used}


def _rounded(number: float) -> float:
    """Return the number rounded to 14 digits, as an int if it is whole.

    Dividing by the rank and multiplying again leaves noise in the last digit.
    """
    number = float(f"{number:.14g}")
    return int(number) if number.is_integer() else number


def change_of_base(start: object) -> str | None:
    """Return the method that an `init_lora_weights` names, if that method also changes the base model's weights."""
    return found[0].lower() if (found := _CHANGES_BASE.match(str(start))) else None
