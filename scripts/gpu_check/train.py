"""Train a LoRA on random data, saving and loading as diffusers' scripts do. The last line printed is JSON."""

import argparse
import json
import resource
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers.loaders import FluxLoraLoaderMixin, StableDiffusionLoraLoaderMixin
from diffusers.optimization import get_scheduler
from diffusers.utils import convert_unet_state_dict_to_peft
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict

from scripts.gpu_check import models

FILE = "pytorch_lora_weights.safetensors"


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=["sdxl", "flux"], default="sdxl")
    parser.add_argument("--new_base", choices=["small", "real"], help="make the folder `base` first")
    parser.add_argument("--mixed_precision", choices=["fp16", "bf16"], default="fp16")
    parser.add_argument("--optimizer_class", choices=["plain", "fused", "8bit", "paged"], default="plain")
    parser.add_argument("--rank", type=int, default=64)  # bitsandbytes pages only tensors of 100,000 numbers.
    parser.add_argument("--max_train_steps", type=int, default=6)
    parser.add_argument("--output_dir", default="out")
    parser.add_argument("--resume_from_checkpoint")
    parser.add_argument("--fault", choices=["half", "replace"], help="a bug that real load hooks have had")
    return parser.parse_args()


def base_model(args: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Any:
    folder = Path("base", models.FOLDERS[args.family])
    if args.new_base:
        model = models.build(args.family, args.new_base, device, dtype)
        model.save_pretrained(folder, max_shard_size="2GB")
        return model
    return models.class_of(args.family).from_pretrained(folder, torch_dtype=dtype).to(device)


def optimizer_for(parameters: list[torch.nn.Parameter], kind: str) -> torch.optim.Optimizer:
    if kind in ("plain", "fused"):
        return torch.optim.AdamW(parameters, lr=1e-3, fused=kind == "fused" or None)
    from bitsandbytes.optim import AdamW8bit, PagedAdamW8bit

    optimizer: torch.optim.Optimizer = (AdamW8bit if kind == "8bit" else PagedAdamW8bit)(parameters, lr=1e-3)
    return optimizer


def register_hooks(accelerator: Any, model: Any, args: argparse.Namespace) -> None:
    loader = StableDiffusionLoraLoaderMixin if args.family == "sdxl" else FluxLoraLoaderMixin
    prefix = f"{models.FOLDERS[args.family]}."

    def save(_: list[Any], weights: list[Any], folder: str) -> None:
        weights.clear()
        loader.save_lora_weights(folder, get_peft_model_state_dict(model))

    def load(prepared: list[Any], folder: str) -> None:
        prepared.clear()
        saved = loader.lora_state_dict(folder, weight_name=FILE)
        saved = saved[0] if isinstance(saved, tuple) else saved
        layers = {key.removeprefix(prefix): value for key, value in saved.items() if key.startswith(prefix)}
        set_peft_model_state_dict(model, convert_unet_state_dict_to_peft(layers))
        if args.fault == "half":
            model.half()
        elif args.fault == "replace":
            model.load_state_dict({key: value.clone() for key, value in model.state_dict().items()}, assign=True)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def main() -> None:
    args = parse_args()
    accelerator = Accelerator(mixed_precision=args.mixed_precision)
    device, dtype = accelerator.device, torch.float16 if args.mixed_precision == "fp16" else torch.bfloat16
    if dtype is torch.float16 and accelerator.scaler is None:  # accelerate makes none on a CPU.
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler(device.type)
    set_seed(0)
    model = base_model(args, device, dtype).requires_grad_(False)
    layers = ["to_q", "to_k", "to_v", "to_out.0"]
    model.add_adapter(LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules=layers))
    model.enable_gradient_checkpointing()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    optimizer = optimizer_for(trained, args.optimizer_class)
    register_hooks(accelerator, model, args)
    scheduler = get_scheduler("cosine", optimizer, num_warmup_steps=0, num_training_steps=10)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

    first, losses = 0, []
    if args.resume_from_checkpoint:
        accelerator.load_state(args.resume_from_checkpoint)
        first = int(args.resume_from_checkpoint.rpartition("-")[2])
    for step in range(first + 1, args.max_train_steps + 1):
        latents, inputs = models.batch(args.family, device, dtype)
        loss = (model.train()(latents, **inputs).sample.float() - latents.float()).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step % 2 == 0:
            accelerator.save_state(f"{args.output_dir}/checkpoint-{step}")

    ups = [weight.detach().flatten() for name, weight in model.named_parameters() if "lora_B" in name]
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else resident
    print(json.dumps({"losses": losses, "norm": torch.cat(ups).norm().item(), "peak_memory": peak}))


if __name__ == "__main__":
    main()
