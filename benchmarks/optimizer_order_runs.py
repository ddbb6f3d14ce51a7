"""Train the LoRAs that optimizer_order.py judges."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import diffusers
import peft
import safetensors.torch
import torch
import transformers
from torch.nn.functional import interpolate, layer_norm, mse_loss

from ckptfix.core.checkpoint import Name
from ckptfix.models.lora import keys

ROOT = Path(__file__).parent.parent
SAMPLES = 4
ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
JOINT_ATTENTION = (*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
FEED_FORWARD = ("ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2")
LLAMA_LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")

Parameters = dict[Name, torch.nn.Parameter]
# A loss draws its sample from the first generator, and its noise from the second.
Loss = Callable[[torch.Generator, torch.Generator], torch.Tensor]


def adapt(model: torch.nn.Module, component: str, rank: int, layers: Iterable[str], **options: bool) -> Parameters:
    """Add a LoRA to the model, and return its parameters in the model's own order."""
    config = peft.LoraConfig(
        r=rank, lora_alpha=rank, target_modules=list(layers), init_lora_weights="gaussian", **options
    )
    peft.inject_adapter_in_model(config, model.requires_grad_(False))
    return {
        Name(component, name.partition(".lora_")[0], keys.A if ".lora_A" in name else keys.B): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def with_fixed_weights(build: Callable[..., torch.nn.Module], *args: object, **sizes: object) -> torch.nn.Module:
    """Return a model whose random weights are the same in every run."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build(*args, **sizes)


def sd(rank: int) -> tuple[Parameters, Loss]:
    base = ROOT / "samples/bases/tiny-sd"
    unet = diffusers.UNet2DConditionModel.from_pretrained(base, subfolder="unet")
    encoder = transformers.CLIPTextModel.from_pretrained(base, subfolder="text_encoder")
    scheduler = diffusers.DDPMScheduler.from_pretrained(base, subfolder="scheduler")

    def loss(data: torch.Generator, chance: torch.Generator) -> torch.Tensor:
        latents, noise = (torch.randn(1, 4, 16, 16, generator=source) for source in (data, chance))
        time = torch.randint(scheduler.config.num_train_timesteps, (1,), generator=chance)
        states = encoder(torch.randint(encoder.config.vocab_size, (1, 77), generator=data)).last_hidden_state
        return mse_loss(unet(scheduler.add_noise(latents, noise, time), time, states).sample, noise)

    parameters = adapt(unet, "unet", rank, ATTENTION)
    return parameters | adapt(encoder, "text_encoder", rank, ("q_proj", "k_proj", "v_proj", "out_proj")), loss


def flux(rank: int, blocks: int = 2) -> tuple[Parameters, Loss]:
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8), "in_channels": 16}
    sizes |= {"num_layers": blocks, "num_single_layers": blocks, "joint_attention_dim": 32, "pooled_projection_dim": 16}
    model = with_fixed_weights(diffusers.FluxTransformer2DModel, **sizes)
    image_ids, text_ids = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0)), torch.zeros(8, 3)

    def loss(data: torch.Generator, chance: torch.Generator) -> torch.Tensor:
        latents, text, pooled = (torch.randn(shape, generator=data) for shape in ((1, 16, 16), (1, 8, 32), (1, 16)))
        noise, time = torch.randn(latents.shape, generator=chance), torch.rand(1, generator=chance)
        flow = model(torch.lerp(latents, noise, time), text, pooled, time, image_ids, text_ids).sample
        return mse_loss(flow, noise - latents)

    return adapt(model, "transformer", rank, JOINT_ATTENTION + FEED_FORWARD), loss


def sd3(rank: int) -> tuple[Parameters, Loss]:
    """Return a LoRA of a tiny SD3, whose last block lacks a layer, and has another that gets no gradient."""
    sizes = {"sample_size": 8, "in_channels": 4, "out_channels": 4, "attention_head_dim": 16, "num_attention_heads": 2}
    sizes |= {"num_layers": 6, "joint_attention_dim": 32, "caption_projection_dim": 32, "pooled_projection_dim": 16}
    model = with_fixed_weights(diffusers.SD3Transformer2DModel, **sizes)

    def loss(data: torch.Generator, chance: torch.Generator) -> torch.Tensor:
        latents, text, pooled = (torch.randn(shape, generator=data) for shape in ((1, 4, 8, 8), (1, 8, 32), (1, 16)))
        noise, time = torch.randn(latents.shape, generator=chance), torch.rand(1, generator=chance)
        return mse_loss(model(torch.lerp(latents, noise, time), text, pooled, 1000 * time).sample, noise - latents)

    return adapt(model, "transformer", rank, JOINT_ATTENTION), loss


def llama(rank: int, blocks: int = 8) -> tuple[Parameters, Loss]:
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=blocks, num_attention_heads=2
    )
    model = with_fixed_weights(transformers.LlamaForCausalLM, config)
    text = torch.tensor(list((ROOT / "LICENSE").read_bytes()))
    return adapt(model, "model", rank, ("q_proj", "k_proj", "v_proj", "o_proj")), partial(text_loss, model, text)


def pretrained(model_id: str, layers: Iterable[str], rank: int, **options: bool) -> tuple[Parameters, Loss]:
    """Return a LoRA of a language model from the Hub."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    words = " ".join((ROOT / "LICENSE").read_text().split())
    text = torch.tensor(transformers.AutoTokenizer.from_pretrained(model_id)(words).input_ids)
    return adapt(model, "model", rank, layers, **options), partial(text_loss, model, text)


def text_loss(model: torch.nn.Module, text: torch.Tensor, _: torch.Generator, chance: torch.Generator) -> torch.Tensor:
    """Return a language model's loss on 16 tokens from anywhere in the text."""
    start = int(torch.randint(len(text) - 16, (), generator=chance))
    tokens = text[None, start : start + 16]
    return model(tokens, labels=tokens, use_cache=False).loss


def ddpm(rank: int) -> tuple[Parameters, Loss]:
    model = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    scheduler = diffusers.DDPMScheduler.from_pretrained("google/ddpm-cifar10-32")

    def loss(data: torch.Generator, chance: torch.Generator) -> torch.Tensor:
        image = interpolate(2 * torch.rand(1, 3, 4, 4, generator=data) - 1, size=16, mode="bilinear")
        noise, time = torch.randn(image.shape, generator=chance), torch.randint(1000, (1,), generator=chance)
        return mse_loss(model(scheduler.add_noise(image, noise, time), time).sample, noise)

    return adapt(model, "unet", rank, ATTENTION), loss


def wide_stack(rank: int, blocks: int) -> tuple[Parameters, Loss]:
    """Return a LoRA of residual blocks as wide as Flux's. The frozen layers only shift their input, which is cheap."""
    width, kinds = 3072, ("query", "gate", "value", "out")
    layers = [Name("model", f"blocks.{block}.{kind}", keys.A) for block in range(blocks) for kind in kinds]
    parameters = {}
    for layer in layers:
        parameters[layer] = torch.nn.Parameter(torch.randn(rank, width) / width**0.5)
        parameters[layer.sibling(keys.B)] = torch.nn.Parameter(torch.zeros(width, rank))

    def apply(index: int, states: torch.Tensor) -> torch.Tensor:
        a, b = parameters[layers[index]], parameters[layers[index].sibling(keys.B)]
        return states.roll(index + 1, -1) + states @ a.T @ b.T

    def loss(data: torch.Generator, chance: torch.Generator) -> torch.Tensor:
        sample, noise = (torch.randn(4, width, generator=source) for source in (data, chance))
        states = sample + noise
        for first in range(0, len(layers), len(kinds)):
            query, gate, value = (apply(first + offset, layer_norm(states, (width,))) for offset in range(3))
            states = states + apply(first + 3, query * gate.sigmoid() + value) / blocks**0.5
        return mse_loss(states, noise)

    return parameters, loss


MODELS: dict[str, Callable[[int], tuple[Parameters, Loss]]] = {
    "SD": sd,
    "Flux": flux,
    "Flux-6": partial(flux, blocks=6),
    "SD3": sd3,
    "Llama": llama,
    "DDPM": ddpm,
    "distilgpt2": partial(pretrained, "distilbert/distilgpt2", ("c_attn", "c_proj", "c_fc"), fan_in_fan_out=True),
    "SmolLM2": partial(pretrained, "HuggingFaceTB/SmolLM2-135M-Instruct", LLAMA_LAYERS),
    "Llama-152": partial(llama, blocks=38),
    "Llama-1520": partial(llama, blocks=380),
    "Wide-152": partial(wide_stack, blocks=38),
    "Wide-1520": partial(wide_stack, blocks=380),
}


def train(model: str, rank: int, rate: float, seed: int, folders: dict[int, Path]) -> None:
    """Train a LoRA with AdamW, and save it at each of these steps, with the true order of its optimizer."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    parameters, loss = MODELS[model](rank)
    optimizer = torch.optim.AdamW(parameters.values(), lr=rate)
    for step in range(1, max(folders) + 1):
        data = torch.Generator().manual_seed(seed * SAMPLES + step % SAMPLES)
        loss(data, torch.Generator().manual_seed(seed * 5000 + step + 2**32)).backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if folder := folders.get(step):
            folder.mkdir(parents=True, exist_ok=True)
            weights = {str(name): parameter.detach() for name, parameter in parameters.items()}
            safetensors.torch.save_file(weights, folder / "weights.safetensors")
            torch.save(optimizer.state_dict(), folder / "optimizer.bin")
            (folder / "order.json").write_text(json.dumps(list(parameters)))
