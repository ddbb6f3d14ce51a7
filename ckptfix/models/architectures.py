"""The order in which each release of a known model gives its parameters to an optimizer."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from ckptfix.core.checkpoint import Name

_LEAVES = "weight bias lora_A lora_B lora_magnitude_vector"
_EMBEDDING = "linear_1 cond_proj linear_2"
# This is the order in diffusers' `Attention` class, which Flux also used up to 0.34.
_ATTENTION = (
    "group_norm norm_q norm_k norm_cross to_q to_k to_v add_k_proj add_v_proj add_q_proj to_out to_add_out"
    " norm_added_q norm_added_k"
)


@dataclass(frozen=True)
class Architecture:
    """The order in which a kind of model creates its modules and parameters."""

    siblings: tuple[str, ...]  # Each string lists one kind of module's parameters and children in order of creation.
    buffers: str = ""  # This pattern matches the keys that are not parameters.
    changed: tuple[int, int] | None = None  # The current order began with this release of diffusers.
    before: tuple[str, ...] = ()  # Before that release, these orders took precedence over `siblings`.

    @property
    def old(self) -> "Architecture":
        """The architecture as it was before the release in `changed`."""
        return replace(self, siblings=(*self.before, *self.siblings))

    def is_buffer(self, name: Name) -> bool:
        return bool(re.fullmatch(self.buffers, f"{name.module}.{name.part}"))

    def sort(self, names: Iterable[Name]) -> tuple[Name, ...] | None:
        """Return the names in the model's order, or None if a module has children that this architecture lacks."""
        paths = {name: tuple(filter(None, [*name.module.split("."), name.part])) for name in names}
        children = defaultdict(set)
        for path in paths.values():
            for depth, word in enumerate(path):
                children[path[:depth]].add(word)
        known = [siblings.split() for siblings in (*self.siblings, _LEAVES)]
        positions: dict[tuple[str, ...], Mapping[str, int]] = {}
        for parent, words in children.items():
            if all(re.fullmatch(r"[0-9]{1,9}", word) for word in words):
                positions[parent] = {word: int(word) for word in words}
            elif order := next((siblings for siblings in known if words.issubset(siblings)), None):
                positions[parent] = {word: order.index(word) for word in words}
            else:
                return None
        return tuple(sorted(paths, key=lambda n: [positions[paths[n][:i]][word] for i, word in enumerate(paths[n])]))


# This covers UNet2DConditionModel, UNet2DModel and ControlNetModel. The up blocks are made before the middle one.
UNET = Architecture(
    (
        "conv_in time_embedding encoder_hid_proj class_embedding add_embedding controlnet_cond_embedding down_blocks"
        " up_blocks controlnet_down_blocks controlnet_mid_block mid_block conv_norm_out conv_out",
        "conv_in blocks conv_out",
        "attentions resnets downsamplers upsamplers",
        "norm1 conv1 time_emb_proj norm2 conv2 conv_shortcut",
        "norm proj_in transformer_blocks proj_out",
        "norm1 attn1 norm2 attn2 norm3 ff",
        "norm1 pool proj norm2",
        "positional_embedding k_proj q_proj v_proj",
        *("conv", "net", _ATTENTION, _EMBEDDING),
    ),
    changed=(0, 15),
    before=("attn1 ff attn2 norm1 norm2 norm3",),
)
CLIP = Architecture(
    (
        "embeddings encoder final_layer_norm text_projection",
        "token_embedding position_embedding",
        "self_attn layer_norm1 mlp layer_norm2",
        "k_proj v_proj q_proj out_proj",
        "to_q to_k to_v to_out",  # The scripts of April and May 2023 put these pairs on each projection.
        *("layers", "fc1 fc2"),
    ),
    buffers=r"embeddings\.position_ids",
)
# From 0.17.1 until PEFT came in, the LoRA scripts listed CLIP's projections by hand.
CLIP_LORA = replace(CLIP, changed=(0, 25), before=("q_proj k_proj v_proj out_proj",))
_JOINT = (
    "timestep_embedder guidance_embedder text_embedder",
    "norm1 norm1_context attn attn2 ff ff_context",
    *("net", "proj", "linear", _EMBEDDING),
)
FLUX = Architecture(
    (
        "time_text_embed context_embedder x_embedder transformer_blocks single_transformer_blocks norm_out proj_out",
        "time_text_embed context_embedder x_embedder transformer_blocks single_transformer_blocks controlnet_blocks"
        " controlnet_single_blocks controlnet_x_embedder",
        "norm proj_mlp proj_out attn",
        "norm_q norm_k to_q to_k to_v to_out norm_added_q norm_added_k add_q_proj add_k_proj add_v_proj to_add_out",
        *_JOINT,
    ),
    changed=(0, 35),
    before=(_ATTENTION,),
)
SD3 = Architecture(
    (
        "pos_embed time_text_embed context_embedder transformer_blocks norm_out proj_out",
        "pos_embed time_text_embed context_embedder transformer_blocks controlnet_blocks pos_embed_input",
        *(_ATTENTION, *_JOINT),
    ),
    buffers=r"pos_embed\.pos_embed",
)
PIXART = Architecture(
    (
        "scale_shift_table pos_embed transformer_blocks proj_out adaln_single caption_projection",
        "scale_shift_table attn1 attn2 ff",
        "timestep_embedder resolution_embedder aspect_ratio_embedder",
        *("emb linear", "net", "proj", _ATTENTION, _EMBEDDING),
    )
)
BY_CLASS = {
    **dict.fromkeys(("UNet2DConditionModel", "UNet2DModel", "ControlNetModel"), UNET),
    **dict.fromkeys(("CLIPTextModel", "CLIPTextModelWithProjection"), CLIP),
    **dict.fromkeys(("FluxTransformer2DModel", "FluxControlNetModel"), FLUX),
    **dict.fromkeys(("SD3Transformer2DModel", "SD3ControlNetModel"), SD3),
    "PixArtTransformer2DModel": PIXART,
}


_sorted = lru_cache(maxsize=8)(Architecture.sort)  # One inspection asks for the same order several times.


def order(names: Iterable[Name], architectures: Mapping[str, Architecture | None]) -> tuple[Name, ...] | None:
    """Return the names in parameter order, with the components in the order that `architectures` lists them.

    Return None if a component's architecture is not known, or the component has a module that the architecture lacks.
    """
    components: dict[str, list[Name]] = {component: [] for component in architectures}
    for name in names:
        components.setdefault(name.component, []).append(name)
    ordered: list[Name] = []
    for component, component_names in components.items():
        architecture = architectures.get(component)
        sorted_names = _sorted(architecture, tuple(component_names)) if architecture else None
        if component_names and sorted_names is None:
            return None
        ordered += sorted_names or ()
    return tuple(ordered)
