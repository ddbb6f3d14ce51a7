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
from accelerate.optimizer import AcceleratedOptimizer
from diffusers import UNet2DConditionModel
from peft import LoraConfig
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader

import ckptfix
from ckptfix.store import record

BASE = Path(__file__).parents[1] / "samples/bases/tiny-sd"
PLAIN_BACKWARD, PLAIN_STEP, PLAIN_ITER = Accelerator.backward, AcceleratedOptimizer.step, DataLoader.__iter__


def tiny_lora():
    unet = UNet2DConditionModel.from_pretrained(BASE, subfolder="unet").requires_grad_(False)
    unet.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    text = torch.randn(1, 77, unet.config.cross_attention_dim)
    return unet, torch.randn(100, 4, 16, 16), lambda batch: unet(batch, 500, text).sample.square().mean()


def one_layer():
    """Next to no work, so that the hook's own time shows."""
    layer = torch.nn.Linear(4, 4)
    return layer, torch.randn(100, 4), lambda batch: layer(batch).square().mean()


def forever(loader):
    while True:
        yield from loader


def stepper(build, is_guarded):
    torch.manual_seed(0)
    accelerator, (model, samples, loss) = Accelerator(cpu=True), build()
    if is_guarded:
        ckptfix.guard(accelerator)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loader = DataLoader(samples, shuffle=True)
    _, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(trained, lr=1e-4), loader)
    hooked = Accelerator.backward, AcceleratedOptimizer.step, DataLoader.__iter__
    backward, take_step, iterate = hooked if is_guarded else (PLAIN_BACKWARD, PLAIN_STEP, PLAIN_ITER)
    batches = forever(loader)

    def step(save_to=None):
        hooks = optimizers._global_optimizer_pre_hooks  # The hook leaves one there, for every optimizer.
        others = {} if is_guarded else dict(hooks)
        for key in others:
            del hooks[key]
        DataLoader.__iter__ = iterate
        start = time.process_time()
        for _ in range(1):  # The hook follows only batches that are taken in a loop.
            backward(accelerator, loss(next(batches)))
        take_step(optimizer)
        optimizer.zero_grad()
        seconds = time.process_time() - start
        DataLoader.__iter__ = hooked[2]
        if save_to:
            accelerator.save_state(save_to)
        hooks.update(others)
        return seconds

    with tempfile.TemporaryDirectory() as folder:
        step(folder)
        assert not is_guarded or record.read(Path(folder)).position.place, "the hook is not following the data"
    return step


def main():
    torch.set_num_threads(1)
    print("| Model | Step | The hook adds | Share |\n|---|---|---|---|")
    for name, build, pairs in [("Tiny UNet with a LoRA", tiny_lora, 1000), ("One 4 x 4 layer", one_layer, 20000)]:
        steps = [stepper(build, bool(which)) for which in (0, 1)]
        plain, added = [], []
        for pair in range(pairs):
            seconds = {which: steps[which]() for which in ((0, 1) if pair % 2 else (1, 0))}
            plain.append(seconds[0])
            added.append(seconds[1] - seconds[0])
        step, cost = statistics.median(plain), statistics.median(added)
        print(f"| {name} | {step * 1e3:.2f} ms | {cost * 1e6:.0f} µs | {cost / step:.2%} |")


if __name__ == "__main__":
    main()
