"""What verify and the hook cost, beside the plain script that loads the same checkpoint and takes a step.

    python benchmarks/verify_cost.py WORK

Fine-tunes a whole UNet of 2 GB in fp32 with AdamW, which leaves a checkpoint of 6 GB in the folder WORK. Then it times
whole processes, in turn, and reports medians. It needs 12 GB of memory.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 4  # Each process takes each place in the order once.
# A virtual machine may hand freed memory back to its host within seconds, and it is then slow to use again. Without a
# rest, the process that asks for its memory soonest after the last one has ended would look the fastest.
REST_SECONDS = 20
SIZES = {"sample_size": 64, "cross_attention_dim": 768, "block_out_channels": (256, 480, 960, 960)}


def train(folder, resumes):
    """The script that one would write, with the hooks of diffusers' own and no checks."""
    import torch
    from accelerate import Accelerator
    from diffusers import UNet2DConditionModel
    from diffusers.optimization import get_scheduler

    def save(_, weights, out):
        weights.clear()
        unet.save_pretrained(Path(out, "unet"))

    def load(models, source):
        models.clear()
        unet.load_state_dict(UNet2DConditionModel.from_pretrained(source, subfolder="unet").state_dict())

    base = folder.with_name("base")
    if not resumes:
        UNet2DConditionModel(**SIZES).save_pretrained(base)
    accelerator, unet = Accelerator(cpu=True), UNet2DConditionModel.from_pretrained(base).train()
    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-5)
    unet, optimizer, scheduler = accelerator.prepare(unet, optimizer, get_scheduler("constant", optimizer))
    if resumes:
        accelerator.load_state(str(folder))
    for _ in range(1 if resumes else 2):
        noise = torch.randn(1, 4, 16, 16)
        accelerator.backward(torch.nn.functional.mse_loss(unet(noise, 500, torch.randn(1, 77, 768)).sample, noise))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if not resumes:
        accelerator.save_state(str(folder))


def measure(words):
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or (output and json.loads(output)["verdict"] != "proved"):
        sys.exit(f"{words} failed: {output.decode()}")
    return time.perf_counter() - start, usage.ru_utime, usage.ru_maxrss * 1024


def main(folder):
    os.environ["HF_HUB_OFFLINE"] = "1"
    if not folder.exists():
        subprocess.run([sys.executable, __file__, folder, "prepare"], check=True)
    script = [__file__, folder, "resume"]
    verify = ["-m", "ckptfix", "verify", folder, "--json", "--device", "cpu"]
    commands = {
        "The plain script": script,
        "The same script under `ckptfix run`": ["-m", "ckptfix", "run", "--", sys.executable, *script],
        "`verify --mixed-precision no`": [*verify, "--mixed-precision", "no"],
        "`verify`, whose step is fp16": verify,
    }
    orders = [[list(commands)[(place + turn) % 4] for place in (0, 1, 3, 2)] for turn in range(ROUNDS)]
    rounds = [{label: measure(commands[label]) for label in order} for order in orders]
    medians = {label: [*map(statistics.median, zip(*(r[label] for r in rounds), strict=True))] for label in commands}
    plain_seconds, plain_cpu, plain_memory = medians["The plain script"]
    print("| Process | Time | Its range | User CPU time | Peak memory |\n|---|---|---|---|---|")
    for label, (seconds, cpu, memory) in medians.items():
        times = [measured[label][0] for measured in rounds]
        cells = [
            f"{seconds:.1f} s, {seconds / plain_seconds:.2f} x",
            f"{min(times):.0f} to {max(times):.0f} s",
            f"{cpu:.1f} s, {cpu / plain_cpu:.2f} x",
            f"{memory / 1e9:.1f} GB, {memory / plain_memory:.2f} x",
        ]
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        train(Path(sys.argv[1]), sys.argv[2] == "resume")
    elif len(sys.argv) == 2:
        main(Path(sys.argv[1], "checkpoint-2"))
    else:
        sys.exit(__doc__)
