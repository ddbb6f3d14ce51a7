"""Build real models, from the base or from a checkpoint's own configs. No code is taken from either."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from accelerate.hooks import remove_hook_from_module

from ckptfix.core.proof import UnverifiableError
from ckptfix.core.target import Base
from ckptfix.live.verify.built.placement import Placement
from ckptfix.targets import base_model

_UNTRAINED = 0.004321


def class_of(config: Mapping[str, Any]) -> Any:
    """Return the model class that a config names, or None if the installed libraries don't have it."""
    library, name = (diffusers, config["_class_name"]) if "_class_name" in config else (transformers, None)
    found = getattr(library, str(name or (config.get("architectures") or ["CLIPTextModel"])[0]), None)
    return found if isinstance(found, type) and issubclass(found, torch.nn.Module) else None


def untrained(config: Mapping[str, Any], placement: Placement, kind: Any = None) -> Any:
    """Build a model on the device, with weights unlike any that were trained, so that whatever is not loaded shows."""
    kind = kind or class_of(config)
    if "_class_name" not in config:
        with placement.device:
            return kind._from_config(kind.config_class.from_dict(dict(config)), torch_dtype=placement.trained)
    with init_empty_weights():  # Drawing random numbers would take as long as the load.
        model = kind.from_config(config)
    for module in model.modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            filled = torch.full(empty.shape, _UNTRAINED, dtype=placement.trained, device=placement.device)
            setattr(module, name, torch.nn.Parameter(filled, empty.requires_grad))
    return model


def saved_config(folder: Path, component: str) -> Mapping[str, Any] | None:
    """Return a component's `config.json` from the checkpoint, or None unless it is of a class that can be built."""
    path = folder / component / "config.json"
    config: Mapping[str, Any] = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
    return config if config and class_of(config) else None


def base_config(base: Base, component: str) -> Mapping[str, Any]:
    """Return the config of a component of the base model. Raise if there is none of a known class."""
    if not Path(base.location).is_dir() and not base_model.is_hub_id(base.location):
        raise UnverifiableError(f"the base model {base.location} is neither a folder nor a Hub id")
    config = base_model.read_config(base, component)
    if config is None or class_of(config) is None:
        raise UnverifiableError(
            f"the base model {base.location} can't be loaded: it has no {component} of a known class"
        )
    return config


def pretrained(base: Base, component: str, placement: Placement) -> Any:
    """Load a component of the base model, frozen.

    A base that was saved quantized says so in its config, and is loaded quantized.
    """
    config, options = base_config(base, component), placement.loading
    if placement.quantization and component == "transformer" and "quantization_config" not in config:
        settings = {**placement.quantization, "bnb_4bit_compute_dtype": placement.frozen}
        options["quantization_config"] = diffusers.BitsAndBytesConfig(**settings)
    model = class_of(config).from_pretrained(
        base.location, subfolder=component, revision=base.revision, variant=base.variant, **options
    )
    if "quantization_config" not in {*config, *options}:
        remove_hook_from_module(model, recurse=True)  # Older diffusers adds hooks that break `unwrap_model`.
    return model.requires_grad_(False)


def noise_scheduler(base: Base | None) -> Any:
    """Return the base model's noise scheduler, or the default one if that can't be loaded.

    The default serves because a scheduler only says how much noise a timestep has, and what is predicted.
    """
    if base:
        try:
            return diffusers.DDPMScheduler.from_pretrained(base.location, subfolder="scheduler", revision=base.revision)
        except (OSError, ValueError, NotImplementedError):
            pass
    return diffusers.DDPMScheduler()
