"""Tell whose spelling a LoRA's keys have, and which tools load all of it as it is, at its own strength."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from ckptfix.models import catalog
from ckptfix.models.lora import comfyui, foreign_keys, keys, kohya, paths, peft_keys, single_file, stems
from ckptfix.models.lora.base_models import BaseModel
from ckptfix.models.lora.foreign_keys import Alphas
from ckptfix.models.lora.known_models import FLUX, SD, SDXL, KnownModel
from ckptfix.models.lora.layers import T5, Layer, Lora, RefusalError, Site

_FLUX_WIDTH = 3072
_SPELLINGS = {
    ("lora_unet_", "lora_te"): "kohya",
    ("diffusion_model.", "model.diffusion_model.", "text_encoders."): "comfyui",
    ("lora_transformer_",): "onetrainer",
    ("lycoris_",): "lycoris",
    (peft_keys.PREFIX,): "peft",
    ("unet.", "transformer.", "text_encoder", "controlnet."): "diffusers",
}


def spellings(lora: Lora) -> list[str]:
    """Return the tools whose prefixes the keys have, with "bare" for a model's own state dict."""
    found = (
        next((tool for prefixes, tool in _SPELLINGS.items() if key.startswith(prefixes)), "bare") for key in _keys(lora)
    )
    return sorted(set(found))


def has_diffusers_keys(lora: Lora) -> bool:
    """Return whether every key of every layer is in a spelling of some release of diffusers, and so is no alpha."""
    parsed = keys.parse_all(_keys(lora))
    return all(
        key in parsed and parsed[key].name.module == module
        for (_, module), layer in lora.layers.items()
        for key in layer.keys
    )


def is_as_diffusers_saves(lora: Lora) -> bool:
    """Return whether every key also has its component's prefix, and no leaked wrapper or adapter name."""
    return has_diffusers_keys(lora) and all(
        set(key.prefix.split(".")) == {key.name.component, ""} and key.suffix in ("", ".weight")
        for key in keys.parse_all(_keys(lora)).values()
    )


def tools(lora: Lora, model: BaseModel) -> list[str]:
    """Return the tools that are known to load every layer of the file at its own strength, as `--to` names them."""
    if lora.strays or lora.frozen:
        return []
    families = model.choices or ((SD, SDXL) if "unet" in lora.components else ())
    found = [tool for tool in ("kohya", "musubi") if _kohya_loads(lora, model, tool)]
    if families and all(_comfyui_loads(lora, family) for family in families):
        found.append("comfyui")
    if _diffusers_loads(lora, model):
        found.append("diffusers")
    if spellings(lora) == ["peft"] and (has_diffusers_keys(lora) or not _is_renamed(lora)):
        found.append("peft")
    return found


def _keys(lora: Lora) -> set[str]:
    return {key for layer in lora.layers.values() for key in layer.keys}


def _has_alpha(layer: Layer) -> bool:
    return any(key.endswith(f".{stems.ALPHA}") for key in layer.keys)


def _is_renamed(lora: Lora) -> bool:
    """Return whether any layer's keys have another path than diffusers' own."""
    return any(paths.flat(module) not in paths.flat(layer.keys[0]) for (_, module), layer in lora.layers.items())


def _kohya_loads(lora: Lora, model: BaseModel, tool: str) -> bool:
    """Return whether the file has just the keys that export would give it, and kohya's network takes them all."""
    if spellings(lora) != ["kohya"] or any(layer.magnitude for layer in lora.layers.values()):
        return False
    with suppress(RefusalError):
        written = (kohya.for_musubi if tool == "musubi" else kohya.for_kohya)(lora, model, "")
        is_skipped = any(kohya.skipped_by_kohya(lora, family) for family in model.choices)
        return not is_skipped and all(content.tensors.keys() == _keys(lora) for content in written.weights.values())
    return False


def _comfyui_loads(lora: Lora, family: KnownModel) -> bool:
    """Return whether ComfyUI maps every layer's keys. It reads an alpha only from a key, and has its own DoRA."""
    return single_file.supports(family, "comfyui") and all(
        (layer.scale == 1 or _has_alpha(layer))
        and (layer.is_by_input or not layer.magnitude)
        and all(_stem(key) in _comfyui_stems(site, family, lora) for key in layer.keys)
        for site, layer in lora.layers.items()
    )


def _stem(key: str) -> str:
    """Return all that comes before the part in a key, also in that of an attention processor."""
    return stems.layer_text(key) or re.sub(r"_lora\.(down|up)\.weight$", "", key)


def _comfyui_stems(site: Site, family: KnownModel, lora: Lora) -> Collection[str | None]:
    """Return each way in which ComfyUI lets the keys of a layer begin."""
    component, module = site
    if stem := single_file.encoder_stem(site, family):
        return stem, f"{component}.{keys.TEXT_MODEL}{module}"
    if component == "unet":
        path = paths.original_unet(lora.blocks or 2).path(module) or module
        in_processor = module.replace(".to_out.0", ".to_out").replace(".to_", ".processor.to_")
        of_diffusers = (
            single_file.flat_stem(module),
            f"lycoris_{paths.flat(module)}",
            in_processor,
            f"unet.{in_processor}",
        )
        return *of_diffusers, single_file.flat_stem(path), f"diffusion_model.{path}"
    if component != "transformer" or not (family.comfyui and (own := family.comfyui.path(module))):
        return ()
    prefixes = comfyui.comfyui_prefixes(family, module)
    mapped = (prefix + (paths.flat(module) if prefix.endswith("_") else module) for prefix in prefixes)
    return single_file.flat_stem(own), *(prefix + own for prefix in ("diffusion_model.", *family.own_prefixes)), *mapped


def _diffusers_loads(lora: Lora, model: BaseModel) -> bool:
    """Return whether `load_lora_weights` takes the keys, as its own or through a converter that has been checked."""
    spelled, layers = spellings(lora), lora.layers.values()
    known = catalog.classes().get(model.name or "")
    if T5 in lora.components or stems.OTHER in lora.components or (known and known.loads_no_lora):
        return False
    if spelled == ["diffusers"] and has_diffusers_keys(lora):
        return is_as_diffusers_saves(lora)
    if any(layer.magnitude for layer in layers):
        return False
    encoders = (lora.of(component) for component in lora.components if keys.is_text_encoder(component))
    if not all(any(module.endswith(".out_proj") for module in encoder) for encoder in encoders):
        return False  # diffusers tells the spelling of a converted text encoder by that layer.
    if "unet" in lora.components:
        is_skipped = any(kohya.skipped_by_kohya(lora, family) for family in model.choices)
        return spelled == ["kohya"] and not is_skipped and _has_usual_alpha_in_attention(lora.of("unet"))
    if lora.components != ["transformer"] and not (spelled == ["kohya"] and model.family is FLUX):
        return False  # Only Flux's loader converts a text encoder's keys along with a transformer's.
    fused = (layer for module, layer in lora.of("transformer").items() if module.endswith(".proj_mlp"))
    if model.family is FLUX and spelled != ["diffusers"] and any(layer.shape[1] != _FLUX_WIDTH for layer in fused):
        return False  # Its converters split that layer at the published model's width.
    alphas = _alphas(layers)
    matrices = {
        module: next(filter(foreign_keys.is_matrix, layer.keys), "") for module, layer in lora.of("transformer").items()
    }
    if alphas is None or not matrices:
        return False
    families: Sequence[KnownModel | None] = [model.family] if model.family else model.choices or [None]
    return all(
        foreign_keys.are_converted(matrices, alphas, family.class_name if family else model.name, family)
        for family in families
    )


def _has_usual_alpha_in_attention(layers: Mapping[str, Layer]) -> bool:
    """Return whether a UNet's attention has its most common alpha, which diffusers gives it whatever the keys say."""
    alphas = {module: f"{layer.scale * layer.rank:.7g}" for module, layer in layers.items()}
    (usual, _), *_ = Counter(alphas.values()).most_common()
    return all(alpha == usual for module, alpha in alphas.items() if ".to_" in module)


def _alphas(layers: Collection[Layer]) -> Alphas | None:
    """Return what a loader must do with the `.alpha` keys, or None if the keys don't give every layer's scale."""
    is_scaled = any(layer.scale != 1 for layer in layers)
    if all(map(_has_alpha, layers)):
        return Alphas.APPLIED if is_scaled else Alphas.REMOVED
    return None if is_scaled or any(map(_has_alpha, layers)) else Alphas.ABSENT
