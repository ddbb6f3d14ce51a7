"""The training losses of transformers that make images."""

import inspect
from typing import Any

import torch
from torch.nn.functional import cross_entropy, pad

from ckptfix.live.verify.built.families.batch import SIZE, TOKENS, Batch, error, residual_loss

_SIDE = SIZE // 2  # This is the height and width in tokens, for a model that is given its latent in 2 x 2 patches.


def _full_mask(batch: Batch, length: int = TOKENS) -> torch.Tensor:
    """Return the attention mask of a prompt that has no padding."""
    return torch.ones(1, length, dtype=torch.bool, device=batch.device)


def flux(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of Flux, or of the residuals of its ControlNet."""
    config, prompts = model.config, batch.prompts()
    noisy, time, wanted = batch.flowed(1, _SIDE * _SIDE, config.in_channels)
    inputs = {
        "encoder_hidden_states": batch.random(1, TOKENS, config.joint_attention_dim),
        "pooled_projections": prompts[0].pooler_output if prompts else batch.random(1, config.pooled_projection_dim),
        "img_ids": batch.positions(1, _SIDE, _SIDE),
        "txt_ids": torch.zeros(TOKENS, 3, device=batch.device),
        "guidance": torch.full_like(time, 3.5) if config.guidance_embeds else None,
    }
    if hasattr(model, "controlnet_blocks"):
        return residual_loss(
            batch, model(noisy, batch.random(*noisy.shape), timestep=time, return_dict=False, **inputs)
        )
    return error(model(noisy, timestep=time, **inputs).sample, wanted, axis=2)


def sd3(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of SD3, or of the residuals of its ControlNet."""
    config, prompts = model.config, batch.prompts()
    noisy, time, wanted = batch.flowed(1, config.in_channels, SIZE, SIZE)
    states = batch.random(1, TOKENS, config.joint_attention_dim)
    pooled = batch.random(1, config.pooled_projection_dim)
    if prompts:
        clips = torch.cat([prompt.hidden_states[-2] for prompt in prompts], -1).to(states.dtype)
        states = torch.cat([pad(clips, (0, states.shape[-1] - clips.shape[-1])), states], 1)
        pooled = torch.cat([prompt.text_embeds for prompt in prompts], -1)
    inputs = {"timestep": time * 1000, "encoder_hidden_states": states, "pooled_projections": pooled}
    if hasattr(model, "controlnet_blocks"):
        image = batch.random(1, config.in_channels + config.extra_conditioning_channels, SIZE, SIZE)
        return residual_loss(batch, model(noisy, image, return_dict=False, **inputs))
    return error(model(noisy, **inputs).sample, wanted)


def pixart(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of PixArt, which is a diffusion model and not a flow."""
    noisy, time, wanted = batch.diffused(1, model.config.in_channels, SIZE, SIZE)
    sizes = {"resolution": torch.full((1, 2), 1024.0).to(noisy), "aspect_ratio": torch.ones(1, 1).to(noisy)}
    states = batch.random(1, TOKENS, model.config.caption_channels or model.config.cross_attention_dim)
    return error(model(noisy, encoder_hidden_states=states, timestep=time, added_cond_kwargs=sizes).sample, wanted)


def flux2(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of Flux2 or Klein, whose fourth coordinate is the position in the prompt."""
    config = model.config
    noisy, time, wanted = batch.flowed(1, _SIDE * _SIDE, config.in_channels)
    inputs = {
        "encoder_hidden_states": batch.random(1, TOKENS, config.joint_attention_dim),
        "img_ids": batch.positions(1, _SIDE, _SIDE, 1),
        "txt_ids": batch.positions(1, 1, 1, TOKENS),
        "guidance": torch.full_like(time, 3.5) if config.get("guidance_embeds", True) else None,
    }
    return error(model(noisy, timestep=time, **inputs).sample, wanted, axis=2)


def qwen_image(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of Qwen-Image."""
    config = model.config
    noisy, time, wanted = batch.flowed(1, _SIDE * _SIDE, config.in_channels)
    inputs: dict[str, Any] = {
        "encoder_hidden_states": batch.random(1, TOKENS, config.joint_attention_dim),
        "encoder_hidden_states_mask": _full_mask(batch),
        "img_shapes": [[(1, _SIDE, _SIDE)]],
    }
    if "txt_seq_lens" in inspect.signature(type(model).forward).parameters:  # Older diffusers need it.
        inputs["txt_seq_lens"] = [TOKENS]
    if config.get("use_additional_t_cond"):
        inputs["additional_t_cond"] = batch.integers(1, 1)
    return error(model(noisy, timestep=time, **inputs).sample, wanted, axis=2)


def z_image(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of Z-Image, which takes lists of one-frame videos, and whose time runs from noise to image."""
    noisy, time, wanted = batch.flowed(model.config.in_channels, 1, SIZE, SIZE)
    states = batch.random(TOKENS, model.config.cap_feat_dim)
    [prediction] = model([noisy], 1 - time, [states], return_dict=False)[0]
    return error(prediction, -wanted, axis=0)


def sana(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of Sana."""
    config = model.config
    noisy, time, wanted = batch.flowed(1, config.in_channels, SIZE, SIZE)
    states = batch.random(1, TOKENS, config.caption_channels)
    guidance = {"guidance": torch.full_like(time, 0.45)} if config.get("guidance_embeds") else {}
    return error(model(noisy, states, time * 1000, encoder_attention_mask=_full_mask(batch), **guidance).sample, wanted)


def lumina2(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of Lumina2, whose time runs from noise to image."""
    noisy, time, wanted = batch.flowed(1, model.config.in_channels, SIZE, SIZE)
    states = batch.random(1, TOKENS, model.config.cap_feat_dim)
    return error(model(noisy, 1 - time, states, _full_mask(batch)).sample, -wanted)


def hidream(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of HiDream, which is prompted by T5 and by Llama's layers, and predicts the negated flow."""
    config = model.config
    noisy, time, wanted = batch.flowed(1, config.in_channels, SIZE, SIZE)
    t5_width, llama_width = config.caption_channels
    inputs = {
        "encoder_hidden_states_t5": batch.random(1, TOKENS, t5_width),
        "encoder_hidden_states_llama3": batch.random(max(config.llama_layers) + 1, 1, TOKENS, llama_width),
        "pooled_embeds": batch.random(1, config.text_emb_dim),
    }
    prediction = model(noisy, timesteps=time * 1000, **inputs).sample
    if model.training and not config.get("force_inference_output"):  # The prediction is then left in patches.
        patch = config.patch_size
        wanted = wanted.unfold(2, patch, patch).unfold(3, patch, patch).flatten(4).flatten(2, 3)
    return error(prediction, -wanted)


def krea2(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of Krea2, which is prompted by several layers of its text encoder."""
    config = model.config
    noisy, time, wanted = batch.flowed(1, _SIDE * _SIDE, config.in_channels)
    states = batch.random(1, TOKENS, config.num_text_layers, config.text_hidden_dim)
    positions = pad(batch.positions(1, _SIDE, _SIDE), (0, 0, TOKENS, 0))  # The prompt comes first, at the origin.
    return error(model(noisy, states, time, positions, _full_mask(batch)).sample, wanted, axis=2)


def ideogram4(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of Ideogram4, whose time runs from noise to image.

    Each of its inputs spans the prompt and then the image, and `indicator` tells the two apart.
    """
    from diffusers.models.transformers import transformer_ideogram4 as layout  # Older diffusers lack it.

    config, patches = model.config, _SIDE * _SIDE
    noisy, time, wanted = batch.flowed(1, patches, config.in_channels)
    text_positions = batch.positions(TOKENS, 1)[:, :1].expand(-1, 3)
    image_positions = batch.positions(1, _SIDE, _SIDE) + layout.IMAGE_POSITION_OFFSET
    roles = [layout.LLM_TOKEN_INDICATOR] * TOKENS + [layout.OUTPUT_IMAGE_INDICATOR] * patches
    inputs = {
        "hidden_states": pad(noisy, (0, 0, TOKENS, 0)),
        "encoder_hidden_states": pad(batch.random(1, TOKENS, config.llm_features_dim), (0, 0, 0, patches)),
        "position_ids": torch.cat([text_positions, image_positions]).long()[None],
        "segment_ids": _full_mask(batch, TOKENS + patches).long(),
        "indicator": torch.tensor([roles], device=batch.device),
    }
    return error(model(timestep=1 - time, **inputs).sample[:, TOKENS:], -wanted, axis=2)


def cogview4(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of CogView4, which is told the image's size and crop as SDXL is."""
    noisy, time, wanted = batch.flowed(1, model.config.in_channels, SIZE, SIZE)
    states, size = batch.random(1, TOKENS, model.config.text_embed_dim), torch.full((1, 2), 1024.0).to(noisy)
    sizes = {"original_size": size, "target_size": size, "crop_coords": torch.zeros_like(size)}
    return error(model(noisy, states, time * 1000, **sizes).sample, wanted)


def amused(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of aMUSEd, which predicts the codebook entries of the image's masked tokens."""
    config, prompts = model.config, batch.prompts()
    tokens, is_masked = batch.integers(config.codebook_size, 1, SIZE, SIZE), batch.integers(2, 1, SIZE, SIZE).bool()
    states = prompts[0].hidden_states[-2] if prompts else batch.random(1, 77, config.encoder_hidden_size)
    pooled = prompts[0].text_embeds if prompts else batch.random(1, config.cond_embed_dim)
    size_crop_and_score = torch.tensor([[512.0, 512, 0, 0, 6]], device=batch.device)
    logits = model(tokens.masked_fill(is_masked, config.vocab_size - 1), states, pooled, size_crop_and_score)
    return cross_entropy(logits.float(), tokens.masked_fill(~is_masked, -100), ignore_index=-100)


def prior(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of Kandinsky's prior, which predicts an image's clean CLIP embedding."""
    config = model.config
    noisy, time, wanted = batch.diffused(1, config.embedding_dim, predicts="sample")
    pooled = batch.random(1, config.embedding_proj_dim or config.embedding_dim)
    states = batch.random(1, config.num_embeddings, config.embedding_dim)
    output = model(noisy, time, pooled, states, _full_mask(batch, config.num_embeddings))
    return error(output.predicted_image_embedding, wanted)
