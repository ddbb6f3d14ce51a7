"""The synthetic inputs of a training step, and the errors that every family measures."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import mse_loss

from ckptfix.models.lora.keys import is_text_encoder

SIZE = 16  # This is the height and width of a latent image.
TOKENS = 16  # This is the length of a prompt, unless the model fixes it.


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

    def integers(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, generator=self.chance).to(self.device)

    def positions(self, *sizes: int) -> torch.Tensor:
        """Return the coordinates of each token in a grid of these sizes, a row per token."""
        return torch.cartesian_prod(*(torch.arange(float(size)) for size in sizes)).to(self.device)

    def diffused(self, *shape: int, predicts: str | None = None) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return a noisy latent, its timestep, and what the model should predict.

        `predicts` is the prediction type of a script that doesn't take it from the scheduler.
        """
        scheduler, latents, noise = self.noise_scheduler, self.random(*shape).float(), self.random(*shape).float()
        time = self.integers(scheduler.config.num_train_timesteps, 1)
        targets = {"v_prediction": scheduler.get_velocity(latents, noise, time), "sample": latents}
        wanted = targets.get(predicts or scheduler.config.prediction_type, noise)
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


def error(prediction: torch.Tensor, wanted: torch.Tensor, axis: int = 1) -> torch.Tensor:
    """Return the mean squared error over the channels that both tensors have.

    Inpainting models take more channels than they predict, and some others predict a variance too.
    """
    channels = min(prediction.shape[axis], wanted.shape[axis])
    return mse_loss(prediction.narrow(axis, 0, channels).float(), wanted.narrow(axis, 0, channels).float())


def residual_loss(batch: Batch, outputs: Any) -> torch.Tensor:
    """Return a loss on the residuals of a ControlNet or T2I-Adapter, for when there is no model for it to steer."""
    residuals = [
        tensor
        for part in outputs
        if part is not None
        for tensor in (part if isinstance(part, list | tuple) else [part])
    ]
    return torch.stack([error(residual, batch.random(*residual.shape)) for residual in residuals]).mean()
