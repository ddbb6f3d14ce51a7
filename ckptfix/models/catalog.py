"""Look up the model classes of diffusers and transformers in the data that `make models` writes."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ckptfix.models import architectures
from ckptfix.models.architectures import Architecture, unnumbered

DATA = Path(__file__).with_name("catalog.json")
_UNETS = ("UNet2DConditionModel", "UNet2DModel", "ControlNetModel")
_CLIPS = ("CLIPTextModel", "CLIPTextModelWithProjection")
_TITLES = {"QwenImage": "Qwen-Image", "ZImage": "Z-Image", "HiDreamImage": "HiDream"}
# These published models have the depth and width of another class's default config, and not those of their own:
# Sana 600M has PixArt's, CogView4-6B and Cosmos-Predict2 2B have LTX-Video's, and LTX-Video 13B has LTX-2's.
# No published SD3 has its class's default sizes.
# The third number is the width of the text that their cross-attention takes.
_OTHER_SIZES = {
    "SanaTransformer2DModel": [(28, 1152, 1152)],
    "CogView4Transformer2DModel": [(28, 4096, 4096)],
    "CosmosTransformer3DModel": [(28, 2048, 1024)],
    "LTXVideoTransformer3DModel": [(48, 4096, 4096)],
    "SD3Transformer2DModel": [(24, 1536, 1536), (38, 2432, 2432)],
}
_TAKES_TEXT = (".attn2.to_k", ".attn2.to_v")


@dataclass(frozen=True, eq=False)
class ModelClass:
    """A model class, and the sizes that its default config gives it, which are usually a published model's."""

    name: str
    architecture: Architecture
    kind: str = "transformer"  # This is transformer, unet, controlnet, text encoder or language model.
    depths: Mapping[str, int] | None = None  # This has the length of each list of blocks.
    widths: Collection[int] = ()  # Every dimension of its weights is among these.
    model_type: str | None = None  # Only the classes of transformers have this.
    # Its pipeline's `lora_state_dict` converts each of these spellings of `foreign_keys`, but for the layers listed.
    converts: Mapping[str, Collection[str]] = field(default_factory=dict)
    # It converts these only if no block is skipped, and each has exactly one of the listed sets of layers.
    converts_blocks: Mapping[str, Collection[Collection[str]]] = field(default_factory=dict)
    loads_no_lora: bool = False  # diffusers has no LoRA loader for it.

    @property
    def title(self) -> str:
        return title(self.name)

    def has_layers(self, layers: Collection[str]) -> bool:
        return self.architecture.layers.issuperset(map(unnumbered, layers))

    def loads(self, spelling: str, layers: Collection[str]) -> bool:
        """Return whether its pipeline converts the keys of all these layers from another tool's spelling."""
        if spelling in self.converts:
            return set(map(unnumbered, layers)).isdisjoint(self.converts[spelling])
        blocks, complete = by_block(layers), list(map(set, self.converts_blocks.get(spelling, ())))
        has_no_gap = len(blocks) == sum(depths_of(layers).values())
        return has_no_gap and all(set(map(unnumbered, block)) in complete for block in blocks.values())

    def depths_at(self, widths: Collection[int]) -> Mapping[str, int]:
        """Return the lengths of the block lists of the published model that has these widths, if any has."""
        if set(widths).issubset(self.widths):
            return self.depths or {}
        depths = [depth for depth, width, _ in _OTHER_SIZES.get(self.name, ()) if width in widths]
        return {"transformer_blocks": depths[0]} if depths else {}

    def has_sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Return whether these weights, by their layers' paths, are as wide and as deep as the published model's."""
        depths = depths_of(shapes)
        widths = {width for shape in shapes.values() for width in shape[:2]}
        text_widths = {size for path, shape in shapes.items() if path.endswith(_TAKES_TEXT) for size in shape[1:2]}
        for depth, width, text_width in _OTHER_SIZES.get(self.name, ()):
            if depths == {"transformer_blocks": depth} and width in widths and text_widths <= {text_width}:
                return True
        return bool(depths) and depths.items() <= (self.depths or {}).items() and widths.issubset(self.widths)


def title(class_name: str) -> str:
    """Return the name that people know a class by, such as "Qwen-Image"."""
    short = re.sub(r"Transformer([123]D)?(Model)?$", "", class_name) or class_name
    return _TITLES.get(short, short)


def depths_of(paths: Collection[str]) -> dict[str, int]:
    """Return the length of each outermost list of blocks that these paths go through."""
    depths: dict[str, int] = {}
    for name, index in filter(None, by_block(paths)):
        depths[name] = max(depths.get(name, 0), index + 1)
    return depths


def by_block(paths: Collection[str]) -> dict[tuple[str, int] | None, list[str]]:
    """Return the paths by their outermost list of blocks and their index in it, or under None if they are in none."""
    blocks: dict[tuple[str, int] | None, list[str]] = {}
    for path in paths:
        match = re.match(r"(.+?)\.([0-9]{1,9})\.", path)
        blocks.setdefault((match[1], int(match[2])) if match else None, []).append(path)
    return blocks


@cache
def classes() -> Mapping[str, ModelClass]:
    """Return every known class by its name."""
    entries = json.loads(DATA.read_text(encoding="utf-8"))["classes"]
    return {
        name: ModelClass(name, Architecture(**entry.pop("architecture")), **entry) for name, entry in entries.items()
    }


def architecture_of(class_name: str | None) -> Architecture | None:
    """Return a class's architecture. The classes whose weights look alike share `unet()` or `clip()`."""
    if class_name in _UNETS or class_name in _CLIPS:
        return unet() if class_name in _UNETS else clip()
    return known.architecture if (known := classes().get(class_name or "")) else None


def with_layers(layers: Collection[str], kind: str = "transformer") -> list[ModelClass]:
    """Return the classes of this kind that have all of these layers."""
    paths = set(map(unnumbered, layers))
    return [known for known in classes().values() if known.kind == kind and paths <= known.architecture.layers]


def other_unets(layers: Collection[str]) -> list[ModelClass]:
    """Return the UNets that have these layers, if Stable Diffusion's lacks some, as it lacks a video model's."""
    if unet().layers.issuperset(map(unnumbered, layers)):
        return []
    return [known for known in with_layers(layers, "unet") if known.name != "MotionAdapter"]  # It only holds weights.


def is_for_another(layers: Collection[str], class_name: str | None) -> bool:
    """Return whether this transformer class lacks some of a LoRA's layers, while another class has them all."""
    fitting = [known.name for known in with_layers(layers)]
    return class_name in classes() and bool(layers and fitting) and class_name not in fitting


@cache
def unet() -> Architecture:
    """Return the architecture of SD's and SDXL's UNets, of the unconditional one, and of their ControlNets."""
    return architectures.merged([classes()[name].architecture for name in _UNETS])


@cache
def clip() -> Architecture:
    """Return the architecture of CLIP's text encoder, with or without its projection, and without `text_model.`."""
    both = architectures.merged([classes()[name].architecture for name in _CLIPS])
    return Architecture(both.children, buffers=["embeddings.position_ids"])  # transformers saved that up to 4.30.
