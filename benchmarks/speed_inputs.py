"""The checkpoints that `speed.py` measures on, written by torch and safetensors, and the scripts that people write.

python benchmarks/speed_inputs.py make WORK SCALE | check FOLDER | upcast FOLDER OUTPUT
"""

import itertools
import re
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

GB = 10**9
CASES = Path(__file__).parent.parent / "samples/cases"
SMALL, OLD = CASES / "sd-lora-te/checkpoint-2", CASES / "dblora-0.24.0-te-long/checkpoint-200"
MODEL, LORA = "model.safetensors", "pytorch_lora_weights.safetensors"
ADAMW = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-4, "weight_decay": 0.01, "amsgrad": False}


def check_by_hand(folder):
    tensors = list(load_file(folder / MODEL).values())
    tensors += [tensor for state in torch.load(folder / "optimizer.bin")["state"].values() for tensor in state.values()]
    sys.exit(not all(torch.isfinite(tensor).all() for tensor in tensors))


def upcast_by_hand(folder, output):
    output.mkdir()
    save_file({key: tensor.float() for key, tensor in load_file(folder / MODEL).items()}, output / MODEL)
    optimizer = torch.load(folder / "optimizer.bin")
    optimizer["state"] = {i: {k: v.float() for k, v in state.items()} for i, state in optimizer["state"].items()}
    torch.save(optimizer, output / "optimizer.bin")


def noise(count, shift=0.0):
    """A block of random fp16 numbers over and over, since drawing billions would take minutes."""
    block = torch.randn(min(count, 9_999_991)) * 0.01
    block, whole = (block.abs() + shift if shift else block).half(), torch.empty(count, dtype=torch.float16)
    for part in whole.split(len(block)):
        part.copy_(block[: len(part)])
    return whole


def save(folder, weights, optimizer):
    folder.mkdir(parents=True)
    save_file(weights, folder / MODEL, {"format": "pt"})
    torch.save(optimizer, folder / "optimizer.bin")
    torch.save({"last_epoch": 2, "_step_count": 3, "lr_lambdas": [None]}, folder / "scheduler.bin")
    shutil.copyfile(SMALL / "random_states_0.pkl", folder / "random_states_0.pkl")


def model(folder, size, layers=686):
    """A third each of weights and of Adam's two moments, in as many layers as an SD UNet has weights."""
    count = max(int(size / 6 / layers), 1)
    first, second = noise(count), noise(count, 1e-3)
    step = torch.tensor(2.0)
    state = {i: {"step": step.clone(), "exp_avg": first.clone(), "exp_avg_sq": second.clone()} for i in range(layers)}
    weights = {f"layers.{i}.weight": first.clone() for i in range(layers)}
    save(folder, weights, {"state": state, "param_groups": [{**ADAMW, "params": list(state)}]})


def one_tensor(folder, size):
    """With plain SGD, which has no state."""
    groups = [{"lr": 1e-4, "momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False, "params": [0]}]
    save(folder, {"embedding.weight": noise(int(size / 2))}, {"state": {}, "param_groups": groups})


def old_lora(folder, depth, width=1, rank=1):
    """A real run of diffusers 0.24, which today needs other keys and another order, made deeper and wider.

    Each UNet block is repeated `depth` times, and each tensor is tiled, so the moments still fit the weights.
    """
    shutil.copytree(OLD, folder)
    weights, optimizer = load_file(OLD / LORA), torch.load(OLD / "optimizer.bin")

    def tiled(tensor):
        return tensor.repeat((rank, width) if len(tensor) == 4 else (width, rank)) if tensor.dim() else tensor.clone()

    grown = {
        key.replace("transformer_blocks.0.", f"transformer_blocks.{block}."): tiled(tensor)
        for key, tensor in weights.items()
        for block in range(depth if key.startswith("unet") else 1)
    }
    blocks = {match[0] for key in weights if (match := re.match(r".*transformer_blocks\.0\.", key))}
    in_unet = sum(key.startswith("unet") for key in weights)
    each = in_unet // len(blocks)
    runs = [range(first, first + each) for first in range(0, in_unet, each) for _ in range(depth)]
    slots = itertools.chain(*runs, range(in_unet, len(weights)))
    state = {new: {k: tiled(v) for k, v in optimizer["state"][old].items()} for new, old in enumerate(slots)}
    groups = [{**optimizer["param_groups"][0], "params": list(state)}]
    save_file(grown, folder / LORA, {"format": "pt"})
    torch.save({"state": state, "param_groups": groups}, folder / "optimizer.bin")


def make(work, scale):
    torch.manual_seed(0)
    shutil.copytree(SMALL, work / "small/checkpoint-2")
    model(work / "fp16/checkpoint-2", 2 * GB * scale)
    model(work / "tiny/checkpoint-2", 2 * GB * scale / 1000)
    one_tensor(work / "one/checkpoint-2", 2.5 * GB * scale)
    old_lora(work / "lora/checkpoint-200", 18, max(int(120 * scale), 1), 32)
    for tensors in (2_000, 20_000):  # With `step`, there are four for each weight.
        old_lora(work / f"{tensors}/checkpoint-200", round((tensors / 4 - 16) / 64))


if __name__ == "__main__":
    verb, folder, *rest = sys.argv[1:]
    if verb == "make":
        make(Path(folder), float(rest[0]))
    else:
        {"check": check_by_hand, "upcast": upcast_by_hand}[verb](Path(folder), *map(Path, rest))
