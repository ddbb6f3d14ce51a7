"""The order in which each release of a known model gives its parameters to an optimizer."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from ckptfix.core.checkpoint import Name

_LEAVES = "weight bias lora_A lora_B lora_magnitude_vector"
_EMBEDDING = "linear_1 cond_proj linear_2"
# diffusers' own `Attention`, which Flux had too up to 0.34.
_ATTENTION = (
    "group_norm norm_q norm_k norm_cross to_q to_k to_v add_k_proj add_v_proj add_q_proj to_out to_add_out"
    " norm_added_q norm_added_k"
)


@dataclass(frozen=True)
class Architecture:
    siblings: tuple[str, ...]  # For each kind of module, its parameters and children in the order that they are made.
    buffers: str = ""  # A pattern for the keys that are no parameters.
    changed: tuple[int, int] | None = None  # The release of diffusers that began today's order.
    before: tuple[str, ...] = ()  # What went ahead of `siblings` until then.

    @property
    def old(self) -> "Architecture":
        return replace(self, siblings=(*self.before, *self.siblings))

    def is_buffer(self, name: Name) -> bool:
        return bool(re.fullmatch(self.buffers, f"{name.module}.{name.part}"))

    def sort(self, names: Iterable[Name]) -> tuple[Name, ...] | None:
        """None if some module has children that this architecture doesn't."""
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


# UNet2DConditionModel, UNet2DModel and ControlNetModel. The up blocks are made before the middle one.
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
        "to_q to_k to_v to_out",  # The pairs that April and May 2023 hung on each projection.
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
    """The components go as `architectures` lists them. None unless each is known and has only what is known."""
    components: dict[str, list[Name]] = {component: [] for component in architectures}
    for name in names:
        components.setdefault(name.component, []).append(name)
    ordered: list[Name] = []
    for component, own in components.items():
        architecture = architectures.get(component)
        part = _sorted(architecture, tuple(own)) if architecture else None
        if own and part is None:
            return None
        ordered += part or ()
    return tuple(ordered)
