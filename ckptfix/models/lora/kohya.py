"""Convert a `Lora` to the file that kohya's sd-scripts or musubi-tuner loads."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.wording import count, listed
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.lora import base_models, fusing, paths
from ckptfix.models.lora.base_models import BaseModel
from ckptfix.models.lora.fusing import MisfitError
from ckptfix.models.lora.known_models import SDXL, KnownModel
from ckptfix.models.lora.layers import Layer, Lora, Site
from ckptfix.models.lora.single_file import (
    MODULE_KEY,
    NO_NAME,
    dora_note,
    encoder_stem,
    flat_stem,
    for_each_choice,
    tensors_of,
)
from ckptfix.models.lora.writing import Written

_DORA_IN_KOHYA = (
    "kohya's own networks, and diffusers when it loads a kohya file, drop DoRA's magnitudes and so change its effect; "
    "ComfyUI reads them"
)


def for_kohya(lora: Lora, model: BaseModel, name: str) -> Written:
    """Return the LoRA as the file that sd-scripts loads, or musubi-tuner for the models that only it trains."""
    return for_each_choice(model, "kohya", lambda family: _kohya_file(lora, model, family, name))


def for_musubi(lora: Lora, model: BaseModel, name: str) -> Written:
    """Return the same file as `for_kohya`, but only for a model that musubi-tuner trains."""
    return for_each_choice(model, "musubi", lambda family: _kohya_file(lora, model, family, name))


def _kohya_file(lora: Lora, model: BaseModel, family: KnownModel, name: str) -> Written:
    """Return kohya's file for one family. kohya trains SD with diffusers' UNet, and the others with the originals."""
    network, assumed = family.kohya, ""
    assert network
    if family is SDXL:
        model, assumed = _with_blocks(lora, model)
        table = paths.original_unet(model.layers_per_block or 2, model.without_attention)
    else:
        table = network.table or paths.unet()
    main = "transformer" if family.class_name else "unet"
    main_layers = lora.of(main)
    layers: dict[str, Layer] = {}
    left_out: dict[Site, str] = {}
    for site, layer in lora.layers.items():
        if stem := encoder_stem(site, family):
            layers[stem] = layer
        elif site[0] != main or not (path := table.path(site[1])):
            left_out[site] = NO_NAME.format(f"kohya's {family}")
        elif flat_stem(path) not in layers:
            try:
                layers[flat_stem(path)] = fusing.fuse(main_layers, table.members(path), table, family)
            except MisfitError as error:
                left_out[site] = str(error)

    notes = dora_note(layers)
    if any(layer.magnitude for layer in layers.values()):
        notes = (Finding("loader-differs", Severity.WARNING, _DORA_IN_KOHYA), *notes)
    if skipped := [site[1] for site in skipped_by_kohya(lora, family) if site not in left_out]:
        message = f"kohya's own networks skip {count(len(skipped), 'layer')} of the file: {listed(skipped)}"
        notes += (Finding("loader-differs", Severity.WARNING, message),)
    content = Safetensors(tensors_of(layers), _kohya_header(layers, network.module))
    assumptions = (assumed,) if assumed else ()
    return Written({f"{name}.safetensors": content}, {}, left_out, notes, assumptions, model.layers_per_block)


def skipped_by_kohya(lora: Lora, family: KnownModel) -> list[Site]:
    """Return the layers that kohya's network for this family doesn't load."""
    skips = family.kohya and family.kohya.skips
    return [site for site in lora.layers if skips and re.fullmatch(skips, site[1])]


def _kohya_header(layers: Mapping[str, Layer], module: str) -> dict[str, str]:
    """Return the header that names kohya's network module, with the most common pair of rank and alpha."""
    header = {MODULE_KEY: module}
    for (rank, scale), _ in Counter((layer.rank, layer.scale) for layer in layers.values()).most_common(1):
        header |= {"ss_network_dim": str(rank), "ss_network_alpha": f"{scale * rank:.7g}"}
    return header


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
