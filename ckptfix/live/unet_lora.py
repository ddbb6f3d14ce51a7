"""An SD or SDXL LoRA run in the process: its models, the scripts' way of loading it, and its loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import DDPMScheduler, UNet2DConditionModel
from diffusers.loaders import StableDiffusionLoraLoaderMixin
from diffusers.training_utils import _set_state_dict_into_text_encoder
from diffusers.utils import convert_unet_state_dict_to_peft
from peft import LoraConfig, set_peft_model_state_dict
from transformers import CLIPTextModel, CLIPTextModelWithProjection

from ckptfix.checkpoint import Name
from ckptfix.lora import keys
from ckptfix.target import Base, WantedAdapter

_LATENT_SIZE = 16


@dataclass(frozen=True)
class UnetLora:
    models: Mapping[str, Any]  # The UNet, then the text encoders. Frozen ones are loaded only beside a trained one.
    noise_scheduler: Any

    @classmethod
    def from_base(cls, base: Base, with_text_encoders: bool, dtype: torch.dtype) -> "UnetLora":
        source = {"revision": base.revision, "variant": base.variant}
        models = {"unet": UNet2DConditionModel.from_pretrained(base.location, subfolder="unet", **source)}
        if with_text_encoders:
            classes = {"text_encoder": CLIPTextModel}
            if models["unet"].config.addition_embed_type == "text_time":
                classes["text_encoder_2"] = CLIPTextModelWithProjection
            for component, encoder in classes.items():
                models[component] = encoder.from_pretrained(base.location, subfolder=component, **source)
        for model in models.values():
            model.requires_grad_(False).to(dtype=dtype)
        scheduler = DDPMScheduler.from_pretrained(base.location, subfolder="scheduler", revision=base.revision)
        return cls(models, scheduler)

    def add_adapters(self, adapters: Mapping[str, WantedAdapter]) -> None:
        for component, adapter in adapters.items():
            config = LoraConfig(
                r=adapter.rank,
                lora_alpha=adapter.alpha,
                target_modules=list(adapter.modules),
                init_lora_weights="gaussian",
                **({"use_dora": True} if adapter.is_dora else {}),
            )
            self.models[component].add_adapter(config)

    def trained(self) -> dict[Name, torch.nn.Parameter]:
        """In the order that the models give them, which is the order of the scripts' optimizer."""
        return {
            key.name: parameter
            for component, model in self.models.items()
            for path, parameter in model.named_parameters()
            if parameter.requires_grad and (key := keys.parse(f"{component}.{path}"))
        }

    def load_hook(self, models: list[Any], folder: str) -> None:
        """Load through the library calls that the scripts' hooks use, with all their silence about what is missed."""
        models.clear()  # Else accelerate would look for whole models too.
        saved = StableDiffusionLoraLoaderMixin.lora_state_dict(folder)[0]
        for component in dict.fromkeys(name.component for name in self.trained()):
            prefix, model = f"{component}.", self.models[component]
            if keys.is_text_encoder(component):
                _set_state_dict_into_text_encoder(saved, prefix, model)
            else:
                own = {key.replace(prefix, ""): value for key, value in saved.items() if key.startswith(prefix)}
                set_peft_model_state_dict(model, convert_unet_state_dict_to_peft(own))

    def loss(self, sample: int, noise_seed: int) -> torch.Tensor:
        """The denoising loss on a synthetic latent and prompt, which `sample` seeds."""
        unet, scheduler = self.models["unet"], self.noise_scheduler
        data, chance = torch.Generator().manual_seed(sample), torch.Generator().manual_seed(noise_seed + 2**32)
        size = max(_LATENT_SIZE, 2 ** len(unet.config.block_out_channels))
        latents = torch.randn(1, unet.config.in_channels, size, size, generator=data)
        noise = torch.randn(latents.shape, generator=chance)
        timesteps = torch.randint(scheduler.config.num_train_timesteps, (1,), generator=chance)
        wanted = noise
        if scheduler.config.prediction_type == "v_prediction":
            wanted = scheduler.get_velocity(latents, noise, timesteps)

        device, dtype = unet.conv_in.weight.device, unet.conv_in.weight.dtype
        noisy = scheduler.add_noise(latents, noise, timesteps).to(device, dtype)
        prediction = unet(noisy, timesteps.to(device), **self._conditioning(data, device, dtype)).sample
        channels = min(prediction.shape[1], wanted.shape[1])  # Inpainting models take more than they predict.
        return torch.nn.functional.mse_loss(prediction[:, :channels].float(), wanted[:, :channels].to(device))

    def _conditioning(self, data: torch.Generator, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        config = self.models["unet"].config
        is_xl = config.addition_embed_type == "text_time"
        outputs = [
            encoder(_token_ids(encoder.config, data).to(device), output_hidden_states=True)
            for component, encoder in self.models.items()
            if keys.is_text_encoder(component)
        ]
        if not outputs:
            states = torch.randn(1, 77, config.cross_attention_dim, generator=data).to(device, dtype)
        elif is_xl:
            states = torch.cat([output.hidden_states[-2] for output in outputs], dim=-1)
        else:
            states = outputs[0].last_hidden_state
        if not is_xl:
            return {"encoder_hidden_states": states}
        sizes = torch.tensor([[1024, 1024, 0, 0, 1024, 1024]], device=device, dtype=dtype)
        width = config.projection_class_embeddings_input_dim - sizes.numel() * config.addition_time_embed_dim
        pooled = outputs[-1].text_embeds if outputs else torch.randn(1, width, generator=data).to(device, dtype)
        return {"encoder_hidden_states": states, "added_cond_kwargs": {"text_embeds": pooled, "time_ids": sizes}}


def _token_ids(config: Any, data: torch.Generator) -> torch.Tensor:
    return torch.randint(config.vocab_size, (1, config.max_position_embeddings), generator=data)
