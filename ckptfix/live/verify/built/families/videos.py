"""The training losses of transformers that make videos.

An image-to-video model takes its image as further channels of the latent, which are as random as the others here.
"""

from typing import Any

import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.utils import is_torchvision_available

from ckptfix.core.proof import UnverifiableError
from ckptfix.live.verify.built.families.batch import SIZE, TOKENS, Batch, error

_FRAMES = 2
_WAN_TOKENS = 512  # Wan takes this many tokens for the prompt, and any before them for the image.


def wan(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of Wan, with an image's embedding if it takes one, or those of a first and a last frame."""
    config, image = model.config, None
    noisy, time, wanted = batch.flowed(1, config.in_channels, _FRAMES, SIZE, SIZE)
    if config.image_dim:
        both_lengths = config.get("pos_embed_seq_len")
        count, length = (2, both_lengths // 2) if both_lengths else (1, TOKENS)
        image = batch.random(count, length, config.image_dim)
    states = batch.random(1, _WAN_TOKENS if config.added_kv_proj_dim else TOKENS, config.text_dim)
    return error(model(noisy, time * 1000, states, image).sample, wanted)


def cogvideox(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of CogVideoX. Its scripts weight the clean video's error so that it equals the velocity's."""
    config, inputs = model.config, dict[str, Any]()
    has_fixed_size = config.get("use_learned_positional_embeddings")
    height, width = (config.sample_height, config.sample_width) if has_fixed_size else (SIZE, SIZE)
    noisy, time, wanted = batch.diffused(1, _FRAMES, config.in_channels, height, width, predicts="v_prediction")
    if config.use_rotary_positional_embeddings:
        grid = height // config.patch_size, width // config.patch_size
        frames = _FRAMES // (config.get("patch_size_t") or 1)
        tables = get_3d_rotary_pos_embed(config.attention_head_dim, ((0, 0), grid), grid, frames)
        inputs["image_rotary_emb"] = tuple(table.to(batch.device) for table in tables)
    if config.get("ofs_embed_dim"):
        inputs["ofs"] = torch.full((1,), 2.0).to(noisy)
    states = batch.random(1, config.max_text_seq_length, config.text_embed_dim)
    return error(model(noisy, states, time, **inputs).sample, wanted, axis=2)


def cosmos(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of Cosmos, on a video none of whose frames is given as a condition."""
    config = model.config
    if config.concat_padding_mask and not is_torchvision_available():
        raise UnverifiableError("Cosmos's forward pass needs torchvision, which is not installed")
    takes_mask = config.in_channels > config.out_channels  # One more channel marks the frames that are given.
    noisy, time, wanted = batch.flowed(1, config.in_channels - int(takes_mask), _FRAMES, SIZE, SIZE)
    width = config.crossattn_proj_in_channels if config.get("use_crossattn_projection") else config.text_embed_dim
    states = batch.random(1, TOKENS, width)
    image_width = config.get("img_context_dim_in")
    inputs = {
        "encoder_hidden_states": (states, batch.random(1, TOKENS, image_width)) if image_width else states,
        "condition_mask": torch.zeros_like(noisy[:, :1]) if takes_mask else None,
        "padding_mask": noisy.new_zeros(1, 1, SIZE, SIZE),
    }
    return error(model(noisy, time, **inputs).sample, wanted)
