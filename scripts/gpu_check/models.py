"""SDXL's UNet and Flux's transformer with random weights, at their real size or small, and a batch for each."""

from typing import Any

import torch

_SDXL = {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "block_out_channels": (320, 640, 1280),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
_SMALL_SDXL = {
    "block_out_channels": (16, 16, 16),
    "transformer_layers_per_block": 1,
    "attention_head_dim": 2,
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
_SMALL_FLUX = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
FOLDERS = {"sdxl": "unet", "flux": "transformer"}


def class_of(family: str) -> Any:
    import diffusers

    return diffusers.UNet2DConditionModel if family == "sdxl" else diffusers.FluxTransformer2DModel


def build(family: str, size: str, device: torch.device, dtype: torch.dtype) -> Any:
    """Each weight is made on the device and in this dtype, so that the host never holds the model."""
    config, small = (_SDXL, _SMALL_SDXL) if family == "sdxl" else ({"guidance_embeds": True}, _SMALL_FLUX)
    with torch.device("meta"):
        model = class_of(family)(**config | (small if size == "small" else {}))
    if device.type == "meta":
        return model
    torch.nn.Module.to(model, dtype).to_empty(device=device)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
        else:
            for weight in module.parameters(recurse=False):  # These are the scales of diffusers' own norms.
                torch.nn.init.ones_(weight)
    return model


def count_parameters(family: str, size: str) -> int:
    model = build(family, size, torch.device("meta"), torch.float16)
    return sum(parameter.numel() for parameter in model.parameters())


def batch(family: str, device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, dict[str, Any]]:
    """Return noisy latents and the model's other inputs, drawn from the device's own generator."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device).to(dtype)

    if family == "sdxl":
        added = {"text_embeds": random(1, 1280), "time_ids": random(1, 6)}
        return random(1, 4, 8, 8), {
            "timestep": 500,
            "encoder_hidden_states": random(1, 8, 2048),
            "added_cond_kwargs": added,
        }
    return random(1, 16, 64), {
        "timestep": random(1).sigmoid(),
        "guidance": random(1).sigmoid(),
        "encoder_hidden_states": random(1, 8, 4096),
        "pooled_projections": random(1, 768),
        "img_ids": random(16, 3),
        "txt_ids": random(8, 3),
    }
