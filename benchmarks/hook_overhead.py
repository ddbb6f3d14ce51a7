"""What the hook costs between loads and saves.

    python benchmarks/hook_overhead.py

One process trains the same model under two accelerators, one of them guarded, and takes their steps in turn, so that
both meet the same noise. The unguarded one runs accelerate's own methods, as they were before the hook wrapped them.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import UNet2DConditionModel
from peft import LoraConfig
from torch.optim import optimizer as optimizers

import ckptfix

BASE = Path(__file__).parents[1] / "samples/bases/tiny-sd"
PLAIN_BACKWARD = Accelerator.backward


def tiny_lora():
    unet = UNet2DConditionModel.from_pretrained(BASE, subfolder="unet").requires_grad_(False)
    unet.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    inputs = torch.randn(1, 4, 16, 16), 500, torch.randn(1, 77, unet.config.cross_attention_dim)
    return unet, lambda: unet(*inputs).sample.square().mean()


def one_layer():
    """Next to no work, so that the hook's own time shows."""
    layer, inputs = torch.nn.Linear(4, 4), torch.randn(1, 4)
    return layer, lambda: layer(inputs).square().mean()


def stepper(build, folder, is_guarded):
    torch.manual_seed(0)
    accelerator, (model, loss) = Accelerator(cpu=True), build()
    if is_guarded:
        ckptfix.guard(accelerator)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    _, optimizer = accelerator.prepare(model, torch.optim.AdamW(trained, lr=1e-4))
    backward = Accelerator.backward if is_guarded else PLAIN_BACKWARD

    def step():
        hooks = optimizers._global_optimizer_pre_hooks  # The hook leaves one there, for every optimizer.
        others = {} if is_guarded else dict(hooks)
        for key in others:
            del hooks[key]
        start = time.perf_counter()
        backward(accelerator, loss())
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
        hooks.update(others)
        return seconds

    step()
    accelerator.save_state(folder)
    accelerator.load_state(folder)
    step()
    return step


def main():
    torch.set_num_threads(1)
    print("| Model | Step | The hook adds | Share |\n|---|---|---|---|")
    for name, build, pairs in [("Tiny UNet with a LoRA", tiny_lora, 2000), ("One 4 x 4 layer", one_layer, 20000)]:
        with tempfile.TemporaryDirectory() as work:
            steps = [stepper(build, Path(work, f"{which}/checkpoint-1"), bool(which)) for which in (0, 1)]
        plain, added = [], []
        for pair in range(pairs):
            seconds = {which: steps[which]() for which in ((0, 1) if pair % 2 else (1, 0))}
            plain.append(seconds[0])
            added.append(seconds[1] - seconds[0])
        step, cost = statistics.median(plain), statistics.median(added)
        print(f"| {name} | {step * 1e3:.2f} ms | {cost * 1e6:.0f} µs | {cost / step:.2%} |")


if __name__ == "__main__":
    main()
