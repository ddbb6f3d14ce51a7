"""Add the adapter that the target script would, with PEFT."""

from dataclasses import fields
from typing import Any

import torch
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, LoraConfig, get_peft_model, inject_adapter_in_model

from ckptfix.core.checkpoint import State
from ckptfix.core.target import Method, Resume
from ckptfix.models.lora.keys import TEXT_MODEL, A, B
from ckptfix.saves import lora_adapters

# These settings only choose the values that an adapter starts from, and may need data, a tokenizer or the network.
_INIT_SETTINGS = {"init_lora_weights": True, "prompt_tuning_init": "RANDOM"}
# PEFT would import the module that the first names, and read the adapters that the second names.
_EXTERNAL_SETTINGS = ("megatron_config", "adapters")


def can_build(saved: State) -> bool:
    """Return whether the installed PEFT can build the adapter of this `adapter_config.json` from that alone."""
    is_known = str(saved.get("peft_type", "LORA")) in PEFT_TYPE_TO_CONFIG_MAPPING
    return bool(saved) and is_known and not any(map(saved.get, _EXTERNAL_SETTINGS))


def add_as_saved(model: Any, saved: State, adapter_name: str = "default") -> Any:
    """Add the adapter that an `adapter_config.json` describes, of any of PEFT's methods."""
    kind: Any = PEFT_TYPE_TO_CONFIG_MAPPING[saved.get("peft_type", "LORA")]
    known = {field.name for field in fields(kind) if field.init}
    settings = {key: _INIT_SETTINGS.get(key, value) for key, value in saved.items() if key in known}
    return get_peft_model(model, kind(**settings | {"inference_mode": False}), adapter_name)


def add(model: Any, component: str, resume: Resume, *, is_stand_in: bool, adapter_name: str = "default") -> Any:
    """Add the LoRA adapter that the script would add to this component, and return the model to train."""
    loader, wanted = resume.loader, resume.loader.adapters[component]
    saved = {name: resume.checkpoint.tensors[name] for name in loader.weights if name.component == component}
    ranks = {name.module: tensor.shape[0] for name, tensor in saved.items() if name.part == A}
    # Without the command, a transformer's script is taken to be given the layers that were saved.
    is_as_saved = loader.choice.is_custom or (component == "transformer" and "lora_layers" not in loader.script.options)
    is_as_saved |= is_stand_in or (component == "transformer" and resume.target.command is None)
    is_as_saved |= component == "unet" and not lora_adapters.adapts_every_block(resume.target)
    options: dict[str, Any] = {"use_dora": True} if wanted.is_dora else {}
    if any(name.module.endswith(B) for name in saved):
        options["lora_bias"] = True
    if loader.choice.is_custom and len(set(ranks.values())) > 1:
        options["rank_pattern"] = ranks
    if not is_stand_in:
        _widen_input(model, {name.module: tensor.shape[1] for name, tensor in saved.items() if name.part == A})
    modules = list(ranks) if is_as_saved and ranks else list(wanted.modules)
    if is_as_saved and ranks:  # PEFT matches a list by endings, and `proj_out` is the end of many.
        paths = [path for path, _ in model.named_modules() if path.removeprefix(TEXT_MODEL) in ranks]
        modules = "|".join(path.replace(".", r"\.") for path in paths) or modules  # type: ignore[assignment]
    config = LoraConfig(r=wanted.rank, lora_alpha=wanted.alpha, target_modules=modules, **options)
    if loader.method in (Method.PEFT, Method.BY_MODEL):
        return get_peft_model(model, config, adapter_name)
    inject_adapter_in_model(config, model)
    saved_base_paths = {f"{name.module}.{name.part}" for name in saved if "lora_" not in str(name)}
    for path, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad or path in saved_base_paths)
    return model


def _widen_input(model: Any, inputs: dict[str, int]) -> None:
    """Double the inputs of the first layer if the saved adapter has twice as many.

    Flux's control scripts do that, to take the control image beside the latents.
    """
    layer = getattr(model, "x_embedder", None)
    if isinstance(layer, torch.nn.Linear) and inputs.get("x_embedder") == 2 * layer.in_features:
        layer.weight.data = torch.nn.functional.pad(layer.weight.data, (0, layer.in_features))
        layer.in_features *= 2
        model.register_to_config(in_channels=layer.in_features)
