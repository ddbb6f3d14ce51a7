"""Convert a `Lora` to the file that ComfyUI loads."""

import re
from collections.abc import Collection, Mapping

from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.lora import fusing, keys, paths
from ckptfix.models.lora.base_models import BaseModel
from ckptfix.models.lora.fusing import MisfitError
from ckptfix.models.lora.known_models import KnownModel
from ckptfix.models.lora.layers import Layer, Lora, Site
from ckptfix.models.lora.single_file import NO_NAME, dora_note, encoder_stem, flat_stem, for_each_choice, tensors_of
from ckptfix.models.lora.writing import Written


def for_comfyui(lora: Lora, model: BaseModel, name: str) -> Written:
    """Return the LoRA as the file that ComfyUI loads."""
    if not (model.choices or model.name or "transformer" in lora.components):
        return _comfyui_file(lora, None, name)  # SD's and SDXL's layers have the same names there.
    return for_each_choice(model, "comfyui", lambda family: _comfyui_file(lora, family, name))


def _comfyui_file(lora: Lora, family: KnownModel | None, name: str) -> Written:
    """Return ComfyUI's file for one family, or for any UNet if that is None."""
    of_transformer = lora.of("transformer")
    layers: dict[str, Layer] = {}
    left_out: dict[Site, str] = {}
    for (component, module), layer in lora.layers.items():
        stem = encoder_stem((component, module), family)
        if component == "unet" and paths.unet().path(module):
            layers[flat_stem(module)] = layer
        elif component == "transformer" and family:
            try:
                layers |= _in_comfyui(of_transformer, module, family)
            except MisfitError as error:
                left_out[component, module] = str(error)
        elif stem and family and family.class_name and module.startswith("encoder.layers."):
            # One key in kohya's style would mislead diffusers.
            layers[f"{component}.{keys.TEXT_MODEL}{module}"] = layer
        elif stem:
            layers[stem] = layer
        else:
            left_out[component, module] = NO_NAME.format("ComfyUI")
    content = Safetensors(tensors_of(layers), {})
    return Written({f"{name}.safetensors": content}, left_out=left_out, notes=dora_note(layers))


def _in_comfyui(layers: Mapping[str, Layer], module: str, family: KnownModel) -> dict[str, Layer]:
    """Return one layer of a transformer as ComfyUI takes it, by the start of its keys.

    Where ComfyUI knows diffusers' paths, it applies a separate q, k or v to its rows, so nothing need be fused.
    """
    table, layer = family.comfyui, layers[module]
    if not (table and (path := table.path(module))):
        raise MisfitError(NO_NAME.format("ComfyUI"))
    if "transformer." not in comfyui_prefixes(family, module):
        return {f"diffusion_model.{path}": fusing.fuse(layers, table.members(path), table, family)}
    # Under diffusers' path, ComfyUI would swap the halves of everything but the magnitudes.
    if layer.magnitude and fusing.has_swapped_halves(module, layer, table):
        return {flat_stem(path): fusing.fuse(layers, [module], table, family)}
    return {f"transformer.{module}": layer}


def comfyui_prefixes(family: KnownModel, module: str) -> Collection[str]:
    """Return the prefixes after which ComfyUI takes diffusers' path of this layer."""
    return () if family.unmapped and re.fullmatch(family.unmapped, module) else family.prefixes
