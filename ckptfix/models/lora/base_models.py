"""Work out which model a LoRA is for, and how its UNet is built, as far as its layers tell."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ckptfix.core.checkpoint import State
from ckptfix.models import families
from ckptfix.models.families import Family
from ckptfix.models.lora import paths
from ckptfix.models.lora.layers import Lora, RefusalError

MODEL_KEY = "ckptfix.model"  # Export writes this key to a file's header.
NEEDS_MODEL = f"give --model {'|'.join(family.value for family in Family)}, or --base"
_BY_HEADER = {"sd_v": Family.SD, "sdxl": Family.SDXL, "sd3": Family.SD3, "flux1": Family.FLUX}
_STOCK_UNIT, _STOCK_LAYERS = 320, 2  # Every width in SD's and SDXL's blocks is a multiple of the first.
_NUMBERED = re.compile(r"(down|up)_blocks\.(\d+)\.(attentions|resnets)\.(\d+)\.")


@dataclass(frozen=True)
class BaseModel:
    """What is known of the model that a LoRA is for."""

    family: Family | None = None
    is_guess: bool = False
    name: str | None = None  # This is the model's class, if that is known and belongs to no family.
    layers_per_block: int | None = None
    without_attention: frozenset[int] = frozenset()  # These are the indices of the up blocks with no attention.


def of_config(config: State) -> BaseModel:
    """Return the base model that a diffusers config describes."""
    name = str(config.get("_class_name"))
    if name != "UNet2DConditionModel":
        return of_class(name)
    layers, kinds = config.get("layers_per_block", _STOCK_LAYERS), config.get("up_block_types")
    return BaseModel(
        Family.SDXL if config.get("addition_embed_type") == "text_time" else Family.SD,
        layers_per_block=layers if type(layers) is int and 0 < layers < 7 else None,
        without_attention=frozenset(
            index for index, kind in enumerate(kinds if isinstance(kinds, list) else ()) if "Attn" not in str(kind)
        ),
    )


def of_class(name: str) -> BaseModel:
    """Return the base model that the name of a diffusers class stands for."""
    family = families.of_class(name)
    return BaseModel(family) if family else BaseModel(name=name)


def recognise(lora: Lora, metadata: Mapping[str, str]) -> BaseModel:
    """Return the base model that a LoRA's header and layers point to. Its family is None unless the signs agree."""
    recorded = metadata.get("ss_base_model_version", "")
    stated = {family for family in Family if family.value == metadata.get(MODEL_KEY)}
    stated = stated or {family for start, family in _BY_HEADER.items() if recorded.startswith(start)}
    if stated and (family := stated.pop()) in possible(lora):
        return BaseModel(family)
    if "transformer" in lora.components and len(named := lora.hints & possible(lora)) == 1:
        return BaseModel(next(iter(named)))  # Its keys were those of the original model.
    signs = (_of_unet(lora) if "unet" in lora.components else _of_transformer(lora)) or set(lora.hints)
    signs &= possible(lora)
    return BaseModel(signs.pop(), is_guess=True) if len(signs) == 1 else BaseModel()


def possible(lora: Lora) -> set[Family]:
    """Return the families that have all of the LoRA's components."""
    owners = {
        "unet": {Family.SD, Family.SDXL},
        "transformer": {Family.SD3, Family.FLUX},
        "text_encoder_2": {Family.SDXL, Family.SD3},
        "text_encoder_3": {Family.SD3, Family.FLUX},
    }
    return set(Family).intersection(*(owners[component] for component in lora.components if component in owners))


def _of_unet(lora: Lora) -> set[Family]:
    """Return the families that the components, widths or layer names of a UNet's LoRA point to."""
    return families.of_unet({module: layer.shape[1] for module, layer in lora.of("unet").items()}, lora.components)


def _of_transformer(lora: Lora) -> set[Family]:
    """Return the families that the layer names or widths of a transformer's LoRA point to."""
    layers = lora.of("transformer")
    fitting = {family for family, table in paths.TRANSFORMERS.items() if all(map(table.path, layers))}
    if not layers or len(fitting & possible(lora)) == 1:
        return fitting if layers else set()
    if family := families.of_transformer(layers):
        return {family}
    is_sd3 = families.has_width_of_sd3({module: layer.shape[1] for module, layer in layers.items()})
    return {Family.SD3} if is_sd3 else set()


def layers_per_block(outputs: Mapping[str, int], modules_for: Callable[[int], list[str | None]]) -> tuple[int, str]:
    """Return `layers_per_block` for a UNet with no config at hand, and the assumption to report, or "" for none.

    `outputs` has the widths of the layers inside its blocks. `modules_for` gives their paths in diffusers' model if it
    had so many layers in a block, with None for those that it would lack.
    """
    if all(width % _STOCK_UNIT == 0 for width in outputs.values()) and all(modules_for(_STOCK_LAYERS)):
        return _STOCK_LAYERS, ""
    fitting = [count for count in range(1, 5) if _fills_blocks(modules_for(count), count)]
    if len(fitting) != 1:
        raise RefusalError(
            "model-unknown",
            "its UNet is not the stock one, and how the original names its layers depends on the size of its blocks",
            "give --base",
        )
    return fitting[0], f"The UNet has layers_per_block = {fitting[0]}, as the LoRA's layers suggest (else give --base)."


def _fills_blocks(modules: list[str | None], count: int) -> bool:
    """Return whether the modules all exist, span down and up blocks, and fill their blocks at this block size."""
    found = defaultdict(set)
    for match in filter(None, (_NUMBERED.match(module or "") for module in modules)):
        found[match[1], match[2], match[3]].add(int(match[4]))
    is_full = all(indices == set(range(count + (side == "up"))) for (side, _, _), indices in found.items())
    return all(modules) and is_full and {side for side, _, _ in found} == {"down", "up"}
