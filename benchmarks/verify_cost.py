"""What verify's fp16 step costs on a CPU, beside the same load and step in fp32.

    python benchmarks/verify_cost.py WORK

Makes a UNet of SD 1.5's size with random weights (3.4 GB) and a LoRA checkpoint in the folder WORK. Then it times whole
processes, in turn, and reports medians.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 3


def run_by_hand(work, resumes):
    """The script that one would write: fp32, with no checks."""
    import torch
    from accelerate import Accelerator
    from diffusers import StableDiffusionPipeline, UNet2DConditionModel
    from diffusers.optimization import get_scheduler
    from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict

    if not resumes:
        UNet2DConditionModel(sample_size=64, cross_attention_dim=768).save_pretrained(work / "base/unet")
    unet = UNet2DConditionModel.from_pretrained(work / "base", subfolder="unet").requires_grad_(False)
    unet.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    optimizer = torch.optim.AdamW([parameter for parameter in unet.parameters() if parameter.requires_grad], lr=1e-4)
    accelerator, folder = Accelerator(cpu=True), str(work / "checkpoint-2")
    optimizer, scheduler = accelerator.prepare(optimizer, get_scheduler("constant", optimizer))
    if resumes:
        saved = StableDiffusionPipeline.lora_state_dict(folder)[0]
        set_peft_model_state_dict(unet, {key.removeprefix("unet."): value for key, value in saved.items()})
        accelerator.load_state(folder)
    for _ in range(1 if resumes else 2):
        noise = torch.randn(1, 4, 16, 16)
        accelerator.backward(torch.nn.functional.mse_loss(unet(noise, 500, torch.randn(1, 77, 768)).sample, noise))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if not resumes:
        accelerator.save_state(folder)
        StableDiffusionPipeline.save_lora_weights(folder, get_peft_model_state_dict(unet))


def measure(words):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or (output and json.loads(output)["verdict"] != "proved"):
        sys.exit(f"{words} failed: {output.decode()}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main(work):
    if not (work / "checkpoint-2").exists():
        subprocess.run([sys.executable, __file__, work, "prepare"], check=True)
    verify = ["-m", "ckptfix", "verify", work / "checkpoint-2", "--json", "--device", "cpu"]
    commands = {
        "The load and step by hand, in fp32": [__file__, work, "resume"],
        "`verify --base`, in fp32": [*verify, "--base", work / "base", "--mixed-precision", "no"],
        "`verify --base`, in fp16": [*verify, "--base", work / "base"],
        "`verify` on stand-ins, in fp16": verify,
    }
    rounds = [{label: measure(words) for label, words in commands.items()} for _ in range(ROUNDS)]
    medians = {label: [*map(statistics.median, zip(*(r[label] for r in rounds), strict=True))] for label in commands}
    baseline = next(iter(medians.values()))[0]
    print("| Process | Time | Against the first | Peak memory |\n|---|---|---|---|")
    for label, (seconds, memory) in medians.items():
        print(f"| {label} | {seconds:.1f} s | {seconds / baseline:.2f} x | {memory / 1e9:.1f} GB |")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        run_by_hand(Path(sys.argv[1]), sys.argv[2] == "resume")
    elif len(sys.argv) == 2:
        main(Path(sys.argv[1]))
    else:
        sys.exit(__doc__)
