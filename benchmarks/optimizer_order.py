"""How often ckptfix decides an optimizer's order rightly from the numbers alone.

    python benchmarks/optimizer_order.py RUNS [--short]

Trains LoRAs on a tiny SD model and a tiny Flux, and keeps their checkpoints in the folder RUNS (about 45 minutes on one
core; runs that are already there are reused). Each optimizer is then judged as saved, and disarranged in four ways.
With --short every run stops at step 50, which takes about 5 minutes.
"""

import itertools
import random
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from diffusers import DDPMScheduler, FluxTransformer2DModel, UNet2DConditionModel
from peft import LoraConfig
from transformers import CLIPTextModel

from ckptfix.core.checkpoint import Certainty
from ckptfix.core.target import Libraries
from ckptfix.formats import detect
from ckptfix.models.lora import keys
from ckptfix.models.optimizers import unordered
from ckptfix.models.optimizers.decide import Candidate, identify
from ckptfix.models.optimizers.fit import Fits, Slot
from ckptfix.saves.lora_adapters import CLIP_MODULES, FLUX_MODULES, UNET_MODULES
from ckptfix.saves.lora_order import AdaptedModel
from ckptfix.targets.diffusers_scripts import FLUX, SD

BASE = Path(__file__).parent.parent / "samples/bases/tiny-sd"
WEIGHTS = "pytorch_lora_weights.safetensors"
RANKS, RATES, SEEDS = (1, 4, 16, 64), (1e-4, 1e-3, 1e-2), range(8)
STEPS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
IMAGES = 4
IS_SHORT = "--short" in sys.argv
TRIALS = ("As saved", "In the old order", "All shuffled", "Two layers swapped", "From another run")


def lora(rank, layers):
    return LoraConfig(r=rank, lora_alpha=rank, target_modules=list(layers), init_lora_weights="gaussian")


def trained(model):
    return {keys.parse(name).name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def sd_run(rank):
    unet = UNet2DConditionModel.from_pretrained(BASE, subfolder="unet")
    encoder = CLIPTextModel.from_pretrained(BASE, subfolder="text_encoder")
    scheduler = DDPMScheduler.from_pretrained(BASE, subfolder="scheduler")
    for model, layers in ((unet, UNET_MODULES), (encoder, CLIP_MODULES)):
        model.requires_grad_(False).add_adapter(lora(rank, layers))

    def loss(sample, noise_seed):
        data, chance = torch.Generator().manual_seed(sample), torch.Generator().manual_seed(noise_seed + 2**32)
        latents, noise = (torch.randn(1, 4, 16, 16, generator=source) for source in (data, chance))
        time = torch.randint(scheduler.config.num_train_timesteps, (1,), generator=chance)
        states = encoder(torch.randint(encoder.config.vocab_size, (1, 77), generator=data)).last_hidden_state
        return torch.nn.functional.mse_loss(unet(scheduler.add_noise(latents, noise, time), time, states).sample, noise)

    return trained(unet) | trained(encoder), loss


def flux_run(rank):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8), "in_channels": 16}
        model = FluxTransformer2DModel(
            num_layers=2, num_single_layers=2, joint_attention_dim=32, pooled_projection_dim=16, **sizes
        )
    model.requires_grad_(False).add_adapter(lora(rank, FLUX_MODULES))
    image_ids, text_ids = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0)), torch.zeros(8, 3)

    def loss(sample, noise_seed):
        data, chance = torch.Generator().manual_seed(sample), torch.Generator().manual_seed(noise_seed + 2**32)
        latents, text, pooled = (torch.randn(shape, generator=data) for shape in ((1, 16, 16), (1, 8, 32), (1, 16)))
        noise, time = torch.randn(latents.shape, generator=chance), torch.rand(1, generator=chance)
        flow = model(torch.lerp(latents, noise, time), text, pooled, time, image_ids, text_ids).sample
        return torch.nn.functional.mse_loss(flow, noise - latents)

    return trained(model), loss


def steps_of(seed):
    return STEPS if seed == 0 and not IS_SHORT else STEPS[:6]


def folder_of(runs, family, rank, rate, seed, step):
    return runs / family.split()[0] / f"rank{rank}-lr{rate:g}-seed{seed}" / f"checkpoint-{step}"


def train(runs, family, rank, rate, seed):
    steps = steps_of(seed)
    if (folder_of(runs, family, rank, rate, seed, steps[-1]) / "optimizer.bin").exists():
        return
    torch.manual_seed(seed)
    parameters, loss = {SD: sd_run, FLUX: flux_run}[family](rank)
    optimizer = torch.optim.AdamW(parameters.values(), lr=rate)
    for step in range(1, steps[-1] + 1):
        loss(seed * IMAGES + step % IMAGES, seed * STEPS[-1] + step).backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in steps:
            folder = folder_of(runs, family, rank, rate, seed, step)
            folder.mkdir(parents=True, exist_ok=True)
            safetensors.torch.save_file({keys.spell(n): p.detach() for n, p in parameters.items()}, folder / WEIGHTS)
            torch.save(optimizer.state_dict(), folder / "optimizer.bin")


def slots_of(folder):
    saved = detect.read(folder / "optimizer.bin").value
    return [Slot(state, saved["param_groups"][0]) for _, state in sorted(saved["state"].items())]


def weights_of(folder):
    return {keys.parse(key).name: tensor for key, tensor in detect.read(folder / WEIGHTS).tensors.items()}


def outcome(found, truth, today):
    """right, warned (of an order left alone), refused (as not matching), missed (left as it is) or misplaced."""
    if not found.certainty.has_names:
        return "refused"
    if found.certainty is Certainty.ASSUMED:
        return "warned"
    return "right" if found.order == truth else "missed" if found.order == today else "misplaced"


def judge(family, folder, other_run):
    weights = weights_of(folder)
    today, old = AdaptedModel(family).order(weights, Libraries({})), AdaptedModel(family).order(weights)
    slot_by_name = dict(zip(today, slots_of(folder), strict=True))

    chance = random.Random(f"{folder.parent.name}/{folder.name}")
    layers = [today[i : i + 2] for i in range(0, len(today), 2)]
    shapes = {layer: [weights[name].shape for name in layer] for layer in layers}
    first, second = chance.choice([(a, b) for a, b in itertools.combinations(layers, 2) if shapes[a] == shapes[b]])
    shuffled = tuple(itertools.chain(*chance.sample(layers, len(layers))))
    swapped = tuple(itertools.chain(*({first: second, second: first}.get(layer, layer) for layer in layers)))

    for trial, order in zip(TRIALS, (today, old, shuffled, swapped, None), strict=True):
        slots = [slot_by_name[name] for name in order] if order else slots_of(other_run)
        yield (
            trial,
            outcome(identify(slots, weights, [Candidate(today), Candidate(old)], use_numbers=True), order, today),
        )
    is_rank_1 = folder.parent.name.startswith("rank1-")
    for whose, source in (("its own", folder), ("another run's", other_run)):
        is_refused = unordered.check(slots_of(source), weights, "", use_numbers=True).certainty is Certainty.UNKNOWN
        yield None, f"{whose} {'refused' if is_refused else 'accepted'} at rank {'1' if is_rank_1 else '4-64'}"


def fits_of(family, folder):
    """Each layer's fit with its own state, and with that of the next layer of its shape."""
    weights = weights_of(folder)
    layers, fits = AdaptedModel(family).order(weights, Libraries({}))[::2], Fits(weights, slots_of(folder))
    for index, layer in enumerate(layers):
        others = (fits.score(layer, 2 * ((index + ahead) % len(layers))) for ahead in range(1, len(layers)))
        matched, other = (
            fits.score(layer, 2 * index),
            next((score for score in others if score not in (None, -2)), None),
        )
        if None not in (matched, other):
            yield matched, other


def print_table(header, rows):
    print("\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows]), end="\n\n")


def main(runs):
    torch.set_num_threads(1)
    grid = list(itertools.product((SD, FLUX), RANKS, RATES, SEEDS))
    for settings in grid:
        train(runs, *settings)
    table, scores, unknown_model = defaultdict(lambda: defaultdict(Counter)), defaultdict(list), Counter()
    for family, rank, rate, seed in grid:
        for step in steps_of(seed):
            folder = folder_of(runs, family, rank, rate, seed, step)
            other_run = folder_of(runs, family, rank, rate, (seed + 1) % len(SEEDS), min(step, 50))
            for trial, result in judge(family, folder, other_run):
                counts = table[family.split()[0], "1" if rank == 1 else "4-64", "1-10" if step <= 10 else "20-5,000"]
                (counts[trial] if trial else unknown_model)[result] += 1
            if seed == 0 and step in (2, 20, 200, 1000, 5000):
                scores[step, rate] += fits_of(family, folder)

    def spread(step, rate):
        matched, other = np.percentile(scores[step, rate], (10, 50, 90), axis=0).T
        return f"{matched[1]:.2f} ({matched[0]:.2f}) / {other[1]:.2f} ({other[2]:.2f})".replace("-0.00", "0.00")

    steps = sorted({step for step, _ in scores})
    print_table(["Step", *(f"Rate {rate:g}" for rate in RATES)], [[s, *(spread(s, r) for r in RATES)] for s in steps])
    cells = {k: [", ".join(f"{n} {o}" for o, n in row[t].most_common()) for t in TRIALS] for k, row in table.items()}
    print_table(["AdaptedModel", "Rank", "Steps", *TRIALS], [[*key, *row] for key, row in cells.items()])
    print(f"In an order that is not known: {dict(unknown_model)}")


if __name__ == "__main__":
    if len(sys.argv) != 2 + IS_SHORT:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
