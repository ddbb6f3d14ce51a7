"""The training loss of each kind of real model, on a small synthetic batch. Another family is one function here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import mse_loss, pad

from ckptfix.models.lora.keys import is_text_encoder

_SIZE, _TOKENS = 16, 16


@dataclass(frozen=True)
class Batch:
    """A source of synthetic inputs for one training step."""

    models: Mapping[str, Any]
    noise_scheduler: Any
    chance: torch.Generator
    device: torch.device
    dtype: torch.dtype

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.chance).to(self.device, self.dtype)

    def diffused(self, *shape: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return a noisy latent, its timestep, and what the model should predict."""
        scheduler, latents, noise = self.noise_scheduler, self.random(*shape).float(), self.random(*shape).float()
        time = torch.randint(scheduler.config.num_train_timesteps, (1,), generator=self.chance).to(self.device)
        is_velocity = scheduler.config.prediction_type == "v_prediction"
        wanted = scheduler.get_velocity(latents, noise, time) if is_velocity else noise
        return scheduler.add_noise(latents, noise, time).to(self.dtype), time, wanted

    def flowed(self, *shape: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return a noisy latent, its time from 0 to 1, and what a flow-matching model should predict."""
        latents, noise, time = self.random(*shape), self.random(*shape), torch.rand(1, generator=self.chance)
        return torch.lerp(latents, noise, time.item()), time.to(self.device), noise - latents

    def prompts(self) -> list[Any]:
        """Return the CLIP text encoders' outputs for random tokens. They are loaded only if they are trained."""
        outputs = []
        for component, encoder in self.models.items():
            if is_text_encoder(component) and type(encoder).__name__.startswith("CLIP"):
                config = encoder.config
                ids = torch.randint(config.vocab_size, (1, config.max_position_embeddings), generator=self.chance)
                ids[0, 1] = config.vocab_size - 1  # This is the token that textual inversion adds.
                outputs.append(encoder(ids.to(self.device), output_hidden_states=True))
        return outputs


def _error(prediction: torch.Tensor, wanted: torch.Tensor, axis: int = 1) -> torch.Tensor:
    """Return the mean squared error over the channels that both tensors have.

    Inpainting models take more channels than they predict, and some others predict a variance too.
    """
    channels = min(prediction.shape[axis], wanted.shape[axis])
    return mse_loss(prediction.narrow(axis, 0, channels).float(), wanted.narrow(axis, 0, channels).float())


def _residual_loss(batch: Batch, outputs: Any) -> torch.Tensor:
    """Return a loss on a ControlNet's residuals, for when there is no model for it to steer."""
    residuals = [
        tensor
        for part in outputs
        if part is not None
        for tensor in (part if isinstance(part, list | tuple) else [part])
    ]
    return torch.stack([_error(residual, batch.random(*residual.shape)) for residual in residuals]).mean()


def _latent_shape(config: Any) -> tuple[int, int, int, int]:
    size = max(_SIZE, 2 ** len(config.block_out_channels))
    return 1, config.in_channels, size, size


def _conditioning(config: Any, batch: Batch) -> dict[str, Any]:
    """Return a UNet's or ControlNet's text inputs, from the CLIP encoders if there are any, and otherwise random."""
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


def _unet(model: Any, batch: Batch) -> torch.Tensor:
    noisy, time, wanted = batch.diffused(*_latent_shape(model.config))
    return _error(
        model(noisy, time, **_conditioning(model.config, batch), **_class_labels(model.config, batch)).sample, wanted
    )


def _unconditional(model: Any, batch: Batch) -> torch.Tensor:
    noisy, time, wanted = batch.diffused(*_latent_shape(model.config))
    return _error(model(noisy, time, **_class_labels(model.config, batch)).sample, wanted)


def _controlnet(model: Any, batch: Batch) -> torch.Tensor:
    config = model.config
    noisy, time, wanted = batch.diffused(*_latent_shape(config))
    size = noisy.shape[-1] * 2 ** (len(config.conditioning_embedding_out_channels) - 1)
    image, conditioning = batch.random(1, config.conditioning_channels, size, size), _conditioning(config, batch)
    downs, middle = model(noisy, time, controlnet_cond=image, return_dict=False, **conditioning)
    if "unet" not in batch.models:
        return _residual_loss(batch, (downs, middle))
    residuals = {"down_block_additional_residuals": downs, "mid_block_additional_residual": middle}
    return _error(batch.models["unet"](noisy, time, **conditioning, **residuals).sample, wanted)


def _flux(model: Any, batch: Batch) -> torch.Tensor:
    config, prompts, side = model.config, batch.prompts(), _SIZE // 2
    noisy, time, wanted = batch.flowed(1, side * side, config.in_channels)
    inputs = {
        "encoder_hidden_states": batch.random(1, _TOKENS, config.joint_attention_dim),
        "pooled_projections": prompts[0].pooler_output if prompts else batch.random(1, config.pooled_projection_dim),
        "img_ids": torch.cartesian_prod(*(torch.arange(float(n)) for n in (1, side, side))).to(batch.device),
        "txt_ids": torch.zeros(_TOKENS, 3, device=batch.device),
        "guidance": torch.full_like(time, 3.5) if config.guidance_embeds else None,
    }
    if hasattr(model, "controlnet_blocks"):
        return _residual_loss(
            batch, model(noisy, batch.random(*noisy.shape), timestep=time, return_dict=False, **inputs)
        )
    return _error(model(noisy, timestep=time, **inputs).sample, wanted, axis=2)


def _sd3(model: Any, batch: Batch) -> torch.Tensor:
    config, prompts = model.config, batch.prompts()
    noisy, time, wanted = batch.flowed(1, config.in_channels, _SIZE, _SIZE)
    states = batch.random(1, _TOKENS, config.joint_attention_dim)
    pooled = batch.random(1, config.pooled_projection_dim)
    if prompts:
        clips = torch.cat([prompt.hidden_states[-2] for prompt in prompts], -1).to(states.dtype)
        states = torch.cat([pad(clips, (0, states.shape[-1] - clips.shape[-1])), states], 1)
        pooled = torch.cat([prompt.text_embeds for prompt in prompts], -1)
    inputs = {"timestep": time * 1000, "encoder_hidden_states": states, "pooled_projections": pooled}
    if hasattr(model, "controlnet_blocks"):
        image = batch.random(1, config.in_channels + config.extra_conditioning_channels, _SIZE, _SIZE)
        return _residual_loss(batch, model(noisy, image, return_dict=False, **inputs))
    return _error(model(noisy, **inputs).sample, wanted)


def _pixart(model: Any, batch: Batch) -> torch.Tensor:
    noisy, time, wanted = batch.diffused(1, model.config.in_channels, _SIZE, _SIZE)
    sizes = {"resolution": torch.full((1, 2), 1024.0).to(noisy), "aspect_ratio": torch.ones(1, 1).to(noisy)}
    states = batch.random(1, _TOKENS, model.config.caption_channels or model.config.cross_attention_dim)
    return _error(model(noisy, encoder_hidden_states=states, timestep=time, added_cond_kwargs=sizes).sample, wanted)


LOSSES: Mapping[str, Callable[[Any, Batch], torch.Tensor]] = {
    "UNet2DConditionModel": _unet,
    "UNet2DModel": _unconditional,
    "ControlNetModel": _controlnet,
    "FluxTransformer2DModel": _flux,
    "FluxControlNetModel": _flux,
    "SD3Transformer2DModel": _sd3,
    "SD3ControlNetModel": _sd3,
    "PixArtTransformer2DModel": _pixart,
}
