"""Tell which family a model is of, by its class or by its layers. Every command takes its answer from here."""

import re
from collections.abc import Collection, Iterable, Mapping
from enum import Enum

from ckptfix.models.architectures import unnumbered


class Family(Enum):
    """A family of base models."""

    SD = "sd"
    SDXL = "sdxl"
    SD3 = "sd3"
    FLUX = "flux"

    def __str__(self) -> str:
        return "Flux" if self is Family.FLUX else self.name


_BY_CLASS = {"FluxTransformer2DModel": Family.FLUX, "SD3Transformer2DModel": Family.SD3}
_ONLY_IN = {
    Family.SD: r"(down_blocks\.0|up_blocks\.2)\.attentions|(down|up)_blocks\.3\.",
    Family.SDXL: r"add_embedding|up_blocks\.0\.attentions|.*transformer_blocks\.[1-9]",
}
_BY_TEXT_WIDTH = {768: Family.SD, 1024: Family.SD, 2048: Family.SDXL}


def of_class(name: str | None) -> Family | None:
    """Return the family of one of diffusers' transformer classes."""
    return _BY_CLASS.get(name or "")


def of_unet(widths: Mapping[str, int | None], components: Collection[str]) -> set[Family]:
    """Return the families that some layers of a UNet point to. `widths` has the input width of each, by its path."""
    if "text_encoder_2" in components:
        return {Family.SDXL}
    of_text = [width for module, width in widths.items() if module.endswith(("attn2.to_k", "attn2.to_v"))]
    by_width = {family for width, family in _BY_TEXT_WIDTH.items() if width in of_text}
    return by_width or {family for family, sign in _ONLY_IN.items() if any(re.match(sign, module) for module in widths)}


def likeliest_unet(widths: Mapping[str, int | None], components: Collection[str]) -> Family:
    """Return SD or SDXL, even where the signs don't settle it. Both have their parameters in the same order."""
    if len(signs := of_unet(widths, components)) == 1:
        return signs.pop()
    # SDXL has no attention in its first block. Nor has DeepFloyd, which SD's script trains.
    is_sd = any(module.startswith("down_blocks.0.attentions") or "add_k_proj" in module for module in widths)
    return Family.SD if is_sd else Family.SDXL


def of_transformer(modules: Collection[str]) -> Family | None:
    """Return Flux or SD3 if the names of some layers suggest it. Other models may have the same names."""
    if any(module.startswith("single_transformer_blocks.") for module in modules):
        return Family.FLUX
    # SD3's last block has no output for the text.
    blocks = {module.rpartition(".")[0] for module in modules if module.endswith(".attn.add_q_proj")}
    with_output = sum(f"{block}.to_add_out" in modules for block in blocks)
    return Family.SD3 if 0 < with_output == len(blocks) - 1 else None


def has_default_layers_of_flux(modules: Collection[str]) -> bool:
    """Return whether these are the layers that diffusers' Flux scripts adapt by default.

    Those take the feed-forward layers of the double blocks, and leave out the single blocks' output. The same targets
    would also select layers of HunyuanVideo's text refiner.
    """
    kinds = set(map(unnumbered, modules))
    needed = {"transformer_blocks.#.ff_context.net.#", "single_transformer_blocks.#.attn.to_q"}
    return needed <= kinds and "single_transformer_blocks.#.proj_out" not in kinds


def has_width_of_sd3(widths: Mapping[str, int | None]) -> bool:
    return any(width in (1536, 2432) for module, width in widths.items() if module.endswith(".attn.to_q"))


def is_pixart(class_name: str, modules: Iterable[str]) -> bool:
    return "PixArt" in class_name or any(module.startswith("adaln_single.linear") for module in modules)
