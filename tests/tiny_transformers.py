"""Tiny real models of the families that diffusers' scripts train, and of Wan, with random weights.

`BUILDERS[class_name](**overrides)` builds one, and skips the test if the installed diffusers lacks the class.
"""

from functools import partial

import diffusers
import pytest

_HEADS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8}
_ROPE = {"axes_dims_rope": (2, 2, 4)}
_FLUX = {**_HEADS, "num_single_layers": 2, "joint_attention_dim": 8, "in_channels": 4}
CONFIGS = {
    "FluxTransformer2DModel": {**_FLUX, **_ROPE, "pooled_projection_dim": 8},
    "SD3Transformer2DModel": {
        **_HEADS,
        "joint_attention_dim": 8,
        "caption_projection_dim": 16,
        "pooled_projection_dim": 8,
        "sample_size": 8,
        "pos_embed_max_size": 8,
    },
    "Flux2Transformer2DModel": {**_FLUX, "axes_dims_rope": (2, 2, 2, 2), "timestep_guidance_channels": 8},
    "QwenImageTransformer2DModel": {**_HEADS, **_ROPE, "joint_attention_dim": 8, "in_channels": 16, "out_channels": 4},
    "ZImageTransformer2DModel": {
        "in_channels": 4,
        "dim": 16,
        "n_layers": 2,
        "n_refiner_layers": 1,
        "n_heads": 2,
        "n_kv_heads": 2,
        "cap_feat_dim": 8,
        "axes_dims": (2, 2, 4),
        "axes_lens": (64, 16, 16),
    },
    "SanaTransformer2DModel": {
        "num_layers": 2,
        "num_attention_heads": 1,
        "attention_head_dim": 32,  # In a narrower head, ReLU may zero a whole query, and fp16 then divides 0 by 0.
        "in_channels": 4,
        "out_channels": 4,
        "num_cross_attention_heads": 2,
        "cross_attention_head_dim": 8,
        "cross_attention_dim": 32,
        "caption_channels": 8,
    },
    "Lumina2Transformer2DModel": {
        "in_channels": 4,
        "hidden_size": 16,
        "num_layers": 2,
        "num_refiner_layers": 1,
        "num_attention_heads": 2,
        "num_kv_heads": 1,
        "multiple_of": 8,
        "axes_dim_rope": (2, 2, 4),
        "cap_feat_dim": 8,
    },
    "HiDreamImageTransformer2DModel": {
        **_HEADS,
        **_ROPE,
        "num_single_layers": 2,
        "patch_size": 2,
        "in_channels": 4,
        "caption_channels": (8, 12),
        "text_emb_dim": 8,
        "num_routed_experts": 2,
        "llama_layers": (0, 1, 2, 2),
    },
    "Krea2Transformer2DModel": {
        **_HEADS,
        **_ROPE,
        "in_channels": 4,
        "num_key_value_heads": 1,
        "intermediate_size": 16,
        "timestep_embed_dim": 8,
        "text_hidden_dim": 8,
        "num_text_layers": 3,
        "text_num_attention_heads": 2,
        "text_num_key_value_heads": 2,
        "text_intermediate_size": 16,
        "num_layerwise_text_blocks": 1,
        "num_refiner_text_blocks": 1,
    },
    "Ideogram4Transformer2DModel": {
        **_HEADS,
        "in_channels": 4,
        "intermediate_size": 16,
        "adaln_dim": 8,
        "llm_features_dim": 12,
        "mrope_section": (2, 1, 1),
    },
    "CogView4Transformer2DModel": {
        **_HEADS,
        "in_channels": 4,
        "out_channels": 4,
        "text_embed_dim": 8,
        "time_embed_dim": 8,
        "condition_dim": 4,
    },
    "UVit2DModel": {
        "hidden_size": 16,
        "cond_embed_dim": 8,
        "micro_cond_encode_dim": 2,
        "micro_cond_embed_dim": 10,
        "encoder_hidden_size": 8,
        "vocab_size": 17,
        "codebook_size": 16,
        "in_channels": 8,
        "block_out_channels": 8,
        "num_res_blocks": 1,
        "block_num_heads": 2,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    },
    "PriorTransformer": {**_HEADS, "embedding_dim": 8, "num_embeddings": 7},
    "T2IAdapter": {"channels": (4, 8), "num_res_blocks": 1, "downscale_factor": 2},
    "WanTransformer3DModel": {**_HEADS, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "rope_max_seq_len": 8},
    "CogVideoXTransformer3DModel": {
        **_HEADS,
        "attention_head_dim": 16,
        "in_channels": 4,
        "out_channels": 4,
        "time_embed_dim": 8,
        "text_embed_dim": 8,
        "sample_height": 4,
        "sample_width": 6,
        "sample_frames": 9,
        "max_text_seq_length": 5,
    },
    "CosmosTransformer3DModel": {
        **_HEADS,
        "attention_head_dim": 12,
        "in_channels": 4,
        "out_channels": 4,
        "text_embed_dim": 8,
        "adaln_lora_dim": 4,
        "max_size": (4, 16, 16),
        "concat_padding_mask": False,  # The mask needs torchvision.
    },
}
# These have no training script, and so no builder.
EXPORTED_ONLY = {
    "HunyuanDiT2DModel": {
        **_HEADS,
        "num_layers": 4,
        "in_channels": 4,
        "patch_size": 2,
        "hidden_size": 16,
        "cross_attention_dim": 8,
        "cross_attention_dim_t5": 8,
        "pooled_projection_dim": 8,
    },
    "AceStepTransformer1DModel": {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
    },
    "Flux3Transformer2DModel": {**_FLUX, "cond_in_channels": 4, "axes_dims_rope": (2, 2, 2, 2), "flow_map": True},
    "MiniMaxH3Transformer3DModel": {
        **_HEADS,
        "hidden_size": 12,
        "ffn_dim": 16,
        "text_dim": 8,
        "time_embed_hidden_dim": 8,
        "time_embed_dim": 8,
        "rope_freq_dim": 1,
    },
    "MiniMaxMusic3Transformer1DModel": _HEADS,
    "WanAnimateTransformer3DModel": {
        **CONFIGS["WanTransformer3DModel"],
        "image_dim": 8,
        "added_kv_proj_dim": 16,
        "motion_encoder_channel_sizes": {"4": 8, "8": 8},
        "motion_encoder_size": 8,
        "motion_style_dim": 8,
        "motion_encoder_dim": 8,
        "face_encoder_hidden_dim": 8,
        "inject_face_latents_blocks": 1,
    },
    "WanAnimate2Transformer3DModel": {"dim": 24, "ffn_dim": 16, "text_dim": 8, "num_heads": 2, "num_layers": 2},
}


def _build(name, **overrides):
    kind = getattr(diffusers, name, None) or pytest.skip(f"this diffusers has no {name}")
    return kind(**CONFIGS[name] | overrides)


BUILDERS = {name: partial(_build, name) for name in CONFIGS}
