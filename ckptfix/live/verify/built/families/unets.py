"""The training losses of convolutional UNets, and of the models that steer them."""

from typing import Any

import torch

from ckptfix.live.verify.built.families.batch import SIZE, Batch, error, residual_loss


def _latent_shape(config: Any) -> tuple[int, int, int, int]:
    size = max(SIZE, 2 ** len(config.block_out_channels))
    return 1, config.in_channels, size, size


def _conditioning(config: Any, batch: Batch) -> dict[str, Any]:
    """Return a UNet's or ControlNet's prompt, from the CLIP encoders if there are any, and otherwise random."""
    if config.addition_embed_type == "image":  # Kandinsky 2.2's decoder is prompted with an image's embedding.
        embedding = batch.random(1, config.encoder_hid_dim)
        return {"encoder_hidden_states": None, "added_cond_kwargs": {"image_embeds": embedding}}
    prompts, is_xl = batch.prompts(), config.addition_embed_type == "text_time"
    if not prompts:
        width = config.encoder_hid_dim or config.cross_attention_dim
        states = batch.random(1, 77, width if isinstance(width, int) else width[0])
    else:
        states = torch.cat([p.hidden_states[-2] for p in prompts], -1) if is_xl else prompts[0].last_hidden_state
    if not is_xl:
        return {"encoder_hidden_states": states}
    sizes = torch.tensor([[1024, 1024, 0, 0, 1024, 1024]], device=batch.device, dtype=batch.dtype)
    width = config.projection_class_embeddings_input_dim - sizes.numel() * config.addition_time_embed_dim
    pooled = prompts[-1].text_embeds if prompts else batch.random(1, width)
    return {"encoder_hidden_states": states, "added_cond_kwargs": {"text_embeds": pooled, "time_ids": sizes}}


def _class_labels(config: Any, batch: Batch) -> dict[str, torch.Tensor]:
    return {"class_labels": torch.zeros(1, dtype=torch.long, device=batch.device)} if config.num_class_embeds else {}


def conditional(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of Stable Diffusion, SDXL or Kandinsky's decoder."""
    noisy, time, wanted = batch.diffused(*_latent_shape(model.config))
    return error(
        model(noisy, time, **_conditioning(model.config, batch), **_class_labels(model.config, batch)).sample, wanted
    )


def unconditional(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of a UNet that takes no prompt."""
    noisy, time, wanted = batch.diffused(*_latent_shape(model.config))
    return error(model(noisy, time, **_class_labels(model.config, batch)).sample, wanted)


def controlnet(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of the UNet that a ControlNet steers, or of its residuals if there is no UNet."""
    config = model.config
    noisy, time, wanted = batch.diffused(*_latent_shape(config))
    size = noisy.shape[-1] * 2 ** (len(config.conditioning_embedding_out_channels) - 1)
    image, conditioning = batch.random(1, config.conditioning_channels, size, size), _conditioning(config, batch)
    downs, middle = model(noisy, time, controlnet_cond=image, return_dict=False, **conditioning)
    if "unet" not in batch.models:
        return residual_loss(batch, (downs, middle))
    residuals = {"down_block_additional_residuals": downs, "mid_block_additional_residual": middle}
    return error(batch.models["unet"](noisy, time, **conditioning, **residuals).sample, wanted)


def t2i_adapter(model: Any, batch: Batch) -> torch.Tensor:
    """Return the loss of the UNet that a T2I-Adapter steers, or of its residuals if there is no UNet."""
    config, unet = model.config, batch.models.get("unet")
    size = _latent_shape(unet.config)[-1] if unet else SIZE
    # SDXL adds the first residual after it has halved the latent.
    pixels = size * config.downscale_factor // (2 if config.adapter_type == "full_adapter_xl" else 1)
    residuals = model(batch.random(1, config.in_channels, pixels, pixels))
    if unet is None:
        return residual_loss(batch, residuals)
    noisy, time, wanted = batch.diffused(*_latent_shape(unet.config))
    conditioning = _conditioning(unet.config, batch)
    return error(unet(noisy, time, down_intrablock_additional_residuals=residuals, **conditioning).sample, wanted)
