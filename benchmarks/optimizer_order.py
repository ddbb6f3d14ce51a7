"""How often ckptfix decides an optimizer's order rightly from the numbers alone.

    python benchmarks/optimizer_order.py RUNS

Trains LoRAs on the tiny SD sample model and keeps their checkpoints in the folder RUNS (about 40 minutes on one core;
runs that are already there are reused). Each optimizer is then judged as saved, and disarranged in four ways.
"""

import itertools
import random
import sys
from collections import Counter, defaultdict
from pathlib import Path

import safetensors.torch
import torch

from ckptfix.checkpoint import Certainty
from ckptfix.formats import detect
from ckptfix.identity.decide import Candidate, identify
from ckptfix.identity.fit import Slot
from ckptfix.layouts import unet_order
from ckptfix.layouts.unet_scripts import CLIP_MODULES, UNET_MODULES
from ckptfix.live.unet_lora import UnetLora
from ckptfix.lora import keys
from ckptfix.target import Base, WantedAdapter

BASE = Base(str(Path(__file__).parent.parent / "samples/bases/tiny-sd"))
WEIGHTS = "pytorch_lora_weights.safetensors"
RANKS, RATES, SEEDS = (1, 4, 16, 64), (1e-4, 1e-3, 1e-2), range(8)
STEPS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
IMAGES = 4
TRIALS = ("As saved", "Old CLIP order", "All shuffled", "Two layers swapped", "From another run")


def steps_of(seed):
    return STEPS if seed == 0 else STEPS[:6]


def folder_of(runs, rank, rate, seed, step):
    return runs / f"rank{rank}-lr{rate:g}-seed{seed}" / f"checkpoint-{step}"


def train(runs, rank, rate, seed):
    steps = steps_of(seed)
    if (folder_of(runs, rank, rate, seed, steps[-1]) / "optimizer.bin").exists():
        return
    torch.manual_seed(seed)
    run = UnetLora.from_base(BASE, True, torch.float32)
    modules = {"unet": UNET_MODULES, "text_encoder": CLIP_MODULES}
    run.add_adapters({component: WantedAdapter(rank, rank, False, names) for component, names in modules.items()})
    parameters = run.trained()
    optimizer = torch.optim.AdamW(parameters.values(), lr=rate)
    for step in range(1, steps[-1] + 1):
        run.loss(seed * IMAGES + step % IMAGES, seed * STEPS[-1] + step).backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in steps:
            folder = folder_of(runs, rank, rate, seed, step)
            folder.mkdir(parents=True, exist_ok=True)
            safetensors.torch.save_file({keys.spell(n): p.detach() for n, p in parameters.items()}, folder / WEIGHTS)
            torch.save(optimizer.state_dict(), folder / "optimizer.bin")


def slots_of(folder):
    saved = detect.read(folder / "optimizer.bin").value
    return [Slot(state, saved["param_groups"][0]) for _, state in sorted(saved["state"].items())]


def judge(folder, other_run):
    """For each trial: right, warned (of an order left alone), refused (as not matching), or wrong."""
    saved = {keys.parse(key): tensor for key, tensor in detect.read(folder / WEIGHTS).tensors.items()}
    weights = {key.name: tensor for key, tensor in saved.items()}
    today, old = unet_order.today(saved), unet_order.before_peft(saved)
    own = dict(zip(today, slots_of(folder), strict=True))

    chance = random.Random(f"{folder.parent.name}/{folder.name}")
    layers = [today[i : i + 2] for i in range(0, len(today), 2)]
    alike = [
        (a, b)
        for a, b in itertools.combinations(layers, 2)
        if [weights[n].shape for n in a] == [weights[n].shape for n in b]
    ]
    first, second = chance.choice(alike)
    shuffled = tuple(itertools.chain(*chance.sample(layers, len(layers))))
    swapped = tuple(itertools.chain(*({first: second, second: first}.get(layer, layer) for layer in layers)))

    for trial, order in zip(TRIALS, (today, old, shuffled, swapped, None), strict=True):
        slots = [own[name] for name in order] if order else slots_of(other_run)
        found = identify(slots, weights, [Candidate(today), Candidate(old)], use_numbers=True)
        if found.certainty is Certainty.DECIDED:
            yield trial, "right" if found.order == order else "wrong"
        elif found.certainty is Certainty.ASSUMED:
            yield trial, "warned" if found.order == today else "wrong"
        else:
            yield trial, "refused"


def main(runs):
    torch.set_num_threads(1)
    grid = list(itertools.product(RANKS, RATES, SEEDS))
    for settings in grid:
        train(runs, *settings)
    table = defaultdict(lambda: defaultdict(Counter))
    for rank, rate, seed in grid:
        for step in steps_of(seed):
            other_run = folder_of(runs, rank, rate, (seed + 1) % len(SEEDS), min(step, 50))
            for trial, outcome in judge(folder_of(runs, rank, rate, seed, step), other_run):
                table[rank, "1-10" if step <= 10 else "20-5,000"][trial][outcome] += 1
    print(f"| Rank | Steps | {' | '.join(TRIALS)} |\n{'|---' * (2 + len(TRIALS))}|")
    for (rank, steps), row in table.items():
        cells = (", ".join(f"{count} {outcome}" for outcome, count in row[trial].most_common()) for trial in TRIALS)
        print(f"| {rank} | {steps} | {' | '.join(cells)} |")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
