"""Convert a `Lora` to the single file, with an alpha for each layer, that kohya's scripts or ComfyUI load."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count, listed
from ckptfix.formats import assembled
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.families import Family
from ckptfix.models.lora import base_models, fusing, keys, paths
from ckptfix.models.lora.base_models import BaseModel
from ckptfix.models.lora.fusing import MisfitError
from ckptfix.models.lora.layers import T5, Layer, Lora, RefusalError, Site
from ckptfix.models.lora.writing import Written

_NETWORKS = {Family.FLUX: "networks.lora_flux", Family.SD3: "networks.lora_sd3"}
_ENCODERS = {"text_encoder": "lora_te1", "text_encoder_2": "lora_te2", T5: "lora_te3"}
_NO_NAME = "{} has no name for"
_SKIPPED_BY_KOHYA = re.compile(r"conv_in|conv_out|(time|add)_embedding\..*|text_projection")
_DORA_IN_KOHYA = (
    "kohya's own networks, and diffusers when it loads a kohya file, drop DoRA's magnitudes and so change its effect; "
    "ComfyUI reads them"
)
_DORA_IN_COMFYUI = (
    "ComfyUI (as of 0.3.64) divides DoRA's magnitudes by the norms of the base weight, and PEFT by those of the "
    "adapted one, so the effect is not quite the same in both"
)


def for_kohya(lora: Lora, model: BaseModel, name: str) -> Written:
    """Return the LoRA as the file that kohya's scripts load.

    kohya trains SD with diffusers' UNet, and the other families with their original models.
    """
    family, assumed = _family(model, "kohya"), ""
    if family is Family.SDXL:
        model, assumed = _with_blocks(lora, model)
        table = paths.original_unet(model.layers_per_block or 2, model.without_attention)
    else:
        table = paths.ORIGINAL.get(family) or paths.unet()
    main = "transformer" if family in paths.ORIGINAL else "unet"
    main_layers = lora.of(main)
    layers: dict[str, Layer] = {}
    left_out: dict[Site, str] = {}
    for site, layer in lora.layers.items():
        if stem := _encoder_stem(site, family):
            layers[stem] = layer
        elif site[0] != main or not (path := table.path(site[1])):
            left_out[site] = _NO_NAME.format(f"kohya's {family}")
        elif _stem(path) not in layers:
            try:
                layers[_stem(path)] = fusing.fuse(main_layers, table.members(path))
            except MisfitError as error:
                left_out[site] = str(error)

    notes = _kohya_notes(lora, layers, family)
    header = _kohya_header(layers, family)
    content = Safetensors(
        {key: t for stem, layer in layers.items() for key, t in _tensors_by_key(stem, layer).items()}, header
    )
    assumptions = (assumed,) if assumed else ()
    return Written({f"{name}.safetensors": content}, {}, left_out, notes, assumptions, model.layers_per_block)


def _kohya_notes(lora: Lora, layers: Mapping[str, Layer], family: Family) -> tuple[Finding, ...]:
    """Return warnings for what the loaders of a kohya file drop or apply differently."""
    notes = _dora_note(layers)
    if any(layer.magnitude for layer in layers.values()):
        notes = (Finding("loader-differs", Severity.WARNING, _DORA_IN_KOHYA), *notes)
    final = ("proj_out", "norm_out.linear") if family is Family.FLUX else ()
    if skipped := [module for _, module in lora.layers if module in final or _SKIPPED_BY_KOHYA.fullmatch(module)]:
        message = f"kohya's own networks skip {count(len(skipped), 'layer')} that ComfyUI loads: {listed(skipped)}"
        notes += (Finding("loader-differs", Severity.WARNING, message),)
    return notes


def _kohya_header(layers: Mapping[str, Layer], family: Family) -> dict[str, str]:
    """Return the header that names kohya's network module, with the most common pair of rank and alpha."""
    header = {"ss_network_module": _NETWORKS.get(family, "networks.lora")}
    for (rank, scale), _ in Counter((layer.rank, layer.scale) for layer in layers.values()).most_common(1):
        header |= {"ss_network_dim": str(rank), "ss_network_alpha": f"{scale * rank:.7g}"}
    return header


def for_comfyui(lora: Lora, model: BaseModel, name: str) -> Written:
    """Return the LoRA as the file that ComfyUI loads.

    ComfyUI knows diffusers' paths too, and applies a separate q, k or v to its rows, so nothing need be fused.
    """
    family = _family(model, "ComfyUI") if "transformer" in lora.components or model.name else model.family
    tensors: dict[str, Tensor] = {}
    layers: dict[str, Layer] = {}
    left_out: dict[Site, str] = {}
    for (component, module), layer in lora.layers.items():
        stem = _encoder_stem((component, module), family)
        original = paths.ORIGINAL[family].path(module) if family in paths.ORIGINAL else None
        if component == "unet" and paths.unet().path(module):
            stem = _stem(module)
        elif component == "transformer" and original:
            stem = f"{component}.{module}"
            # Under diffusers' path, ComfyUI would swap the halves of everything but the magnitudes.
            if layer.magnitude and fusing.has_swapped_halves(module, layer):
                stem, layer = _stem(original), fusing.fuse({module: layer}, [module])
        elif stem and family in paths.ORIGINAL and module.startswith("encoder.layers."):
            stem = f"{component}.{keys.TEXT_MODEL}{module}"  # One key in kohya's style would mislead diffusers.
        if stem:
            layers[stem] = layer
            tensors |= _tensors_by_key(stem, layer)
        else:
            left_out[component, module] = _NO_NAME.format("ComfyUI")
    content = Safetensors(tensors, {})
    return Written({f"{name}.safetensors": content}, left_out=left_out, notes=_dora_note(layers))


def _family(model: BaseModel, tool: str) -> Family:
    """Return the model's family, or refuse the export if it is not known."""
    if model.name:
        message = f"it is for a {model.name}, and ckptfix knows {tool}'s names only for SD, SDXL, SD3 and Flux"
        raise RefusalError("model-unknown", message, "export it for diffusers or peft")
    if model.family is None:
        message = f"{tool}'s names depend on the model, and its layers don't tell which it is for"
        raise RefusalError("model-unknown", message, base_models.NEEDS_MODEL)
    return model.family


def _with_blocks(lora: Lora, model: BaseModel) -> tuple[BaseModel, str]:
    """Return the model with its `layers_per_block` filled in, and the assumption to report, or "" for none."""
    outputs = {
        module: layer.shape[0]
        for module, layer in lora.of("unet").items()
        if module.startswith(("down_blocks.", "up_blocks.")) and paths.unet().path(module)
    }
    if model.layers_per_block or lora.blocks:
        return replace(model, layers_per_block=model.layers_per_block or lora.blocks), ""
    size, assumed = base_models.layers_per_block(
        outputs, lambda size: [paths.original_unet(size).path(module) and module for module in outputs]
    )
    return replace(model, layers_per_block=size), assumed


def _stem(path: str) -> str:
    """Return how kohya's keys begin for a layer of the UNet or the transformer."""
    return f"lora_unet_{path.replace('.', '_')}"


def _encoder_stem(site: Site, family: Family | None) -> str | None:
    """Return how kohya's keys begin for a text encoder's layer, or None for any other layer."""
    component, module = site
    if component not in _ENCODERS or not (paths.T5_ENCODER if component == T5 else paths.CLIP).path(module):
        return None
    nested = keys.TEXT_MODEL if module.startswith("encoder.layers.") else ""
    return f"{'lora_te' if family is Family.SD else _ENCODERS[component]}.{nested}{module}".replace(".", "_")


def _tensors_by_key(stem: str, layer: Layer) -> dict[str, Tensor]:
    """Return a layer's tensors and its alpha by their keys. A stem with dots gets PEFT's names for the matrices."""
    down, up = ("lora_A", "lora_B") if "." in stem else ("lora_down", "lora_up")
    tensors = {
        f"{stem}.{down}.weight": layer.down,
        f"{stem}.{up}.weight": layer.up,
        f"{stem}.alpha": assembled.scalar(layer.scale * layer.rank),
    }
    if magnitude := layer.magnitude:  # Its shape tells the axis, and has to broadcast over the weight.
        shape = [1] * len(layer.shape)
        shape[layer.is_by_input] = magnitude.numel
        tensors[f"{stem}.dora_scale"] = assembled.reshaped(magnitude, tuple(shape))
    return tensors


def _dora_note(layers: Mapping[str, Layer]) -> tuple[Finding, ...]:
    """Return a warning if ComfyUI would apply any layer's DoRA magnitudes differently from PEFT."""
    is_affected = any(layer.magnitude and not layer.is_by_input for layer in layers.values())
    return (Finding("loader-differs", Severity.WARNING, _DORA_IN_COMFYUI),) if is_affected else ()
