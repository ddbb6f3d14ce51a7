"""Real models, from the base or from a checkpoint's own configs. No code is taken from either."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from ckptfix.proof import UnverifiableError
from ckptfix.target import Base
from ckptfix.targets import base_model


def class_of(config: Mapping[str, Any]) -> Any:
    """None for a class that the installed libraries don't have."""
    library, name = (diffusers, config["_class_name"]) if "_class_name" in config else (transformers, None)
    found = getattr(library, str(name or (config.get("architectures") or ["CLIPTextModel"])[0]), None)
    return found if isinstance(found, type) and issubclass(found, torch.nn.Module) else None


def untrained(config: Mapping[str, Any], kind: Any = None) -> Any:
    kind = kind or class_of(config)
    return kind.from_config(config) if "_class_name" in config else kind(kind.config_class.from_dict(dict(config)))


def saved_config(folder: Path, component: str) -> Mapping[str, Any] | None:
    """None unless it is of a class that can be built."""
    path = folder / component / "config.json"
    config: Mapping[str, Any] = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
    return config if config and class_of(config) else None


def base_config(base: Base, component: str) -> Mapping[str, Any]:
    if not Path(base.location).is_dir() and not base_model.is_hub_id(base.location):
        raise UnverifiableError(f"the base model {base.location} is neither a folder nor a Hub id")
    config = base_model.read_config(base, component)
    if config is None or class_of(config) is None:
        raise UnverifiableError(
            f"the base model {base.location} can't be loaded: it has no {component} of a known class"
        )
    return config


def pretrained(base: Base, component: str, dtype: torch.dtype) -> Any:
    kind = class_of(base_config(base, component))
    model = kind.from_pretrained(
        base.location, subfolder=component, revision=base.revision, variant=base.variant, torch_dtype=dtype
    )
    return model.requires_grad_(False)


def noise_scheduler(base: Base | None) -> Any:
    """It only says how much noise a timestep has, and what is predicted, so the default serves where there is none."""
    if base:
        try:
            return diffusers.DDPMScheduler.from_pretrained(base.location, subfolder="scheduler", revision=base.revision)
        except (OSError, ValueError, NotImplementedError):
            pass
    return diffusers.DDPMScheduler()
