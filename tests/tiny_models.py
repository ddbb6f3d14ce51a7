"""Tiny real models of each kind, with random weights."""

import diffusers
import pytest
import torch
import transformers

from tests.support import BASES

SD = BASES / "tiny-sd"
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
JOINT = [f"attn.{layer}" for layer in (*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")]
FLUX_LAYERS = [*JOINT, "ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2"]
_HEADS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8}
_FLUX = {**_HEADS, "num_single_layers": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8, "in_channels": 4}
_SD3 = {**_HEADS, "joint_attention_dim": 8, "caption_projection_dim": 16, "pooled_projection_dim": 8}


def unet(**changes):
    return diffusers.UNet2DConditionModel.from_config(diffusers.UNet2DConditionModel.load_config(SD / "unet") | changes)


def unconditional():
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    return diffusers.UNet2DModel(block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, **blocks)


def controlnet():
    return diffusers.ControlNetModel.from_unet(unet(), conditioning_embedding_out_channels=(4, 4))


def clip(kind=transformers.CLIPTextModel, **changes):
    config = transformers.CLIPTextConfig.from_pretrained(SD / "text_encoder")
    config.update(changes)
    return kind(config)


def flux(kind=diffusers.FluxTransformer2DModel, **changes):
    return kind(**_FLUX | {"axes_dims_rope": (2, 2, 4)} | changes)


def sd3(kind=diffusers.SD3Transformer2DModel, **changes):
    return kind(**_SD3 | {"sample_size": 8, "pos_embed_max_size": 8} | changes)


def pixart():
    return diffusers.PixArtTransformer2DModel(
        sample_size=16, **_HEADS, cross_attention_dim=16, caption_channels=8, norm_num_groups=4
    )


def _newer(name):
    return getattr(diffusers, name, None) or pytest.skip(f"this diffusers has no {name}")


def wan():
    return _newer("WanTransformer3DModel")(**_HEADS, text_dim=8, freq_dim=8, ffn_dim=16, rope_max_seq_len=8)


def qwen():
    """Its attention layers have Flux's names, in the order that Flux had before 0.35."""
    return _newer("QwenImageTransformer2DModel")(**_HEADS, joint_attention_dim=8, axes_dims_rope=(2, 2, 4))


def hunyuan():
    """So have these, and it has single blocks too."""
    sizes = {"text_embed_dim": 8, "pooled_projection_dim": 8, "rope_axes_dim": (2, 2, 4), "num_refiner_layers": 1}
    return diffusers.HunyuanVideoTransformer3DModel(**_HEADS, num_single_layers=2, **sizes)


def small(width=6):
    """Nothing that ckptfix knows, with buffers."""
    return torch.nn.Sequential(torch.nn.Linear(5, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 3))
