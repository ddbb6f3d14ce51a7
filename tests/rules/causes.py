"""Ways to break a folder, and runs to break."""

import os
import shutil

import safetensors.torch
import torch

from ckptfix.core.process import Record, Setup
from ckptfix.store import record
from tests import tiny_models
from tests.runs import FolderRun, PlainRun
from tests.support import BASES, WEIGHTS, Report, editing, editing_json, rename_keys
from tests.trainer import Trainer


def remove(*names):
    def cause(folder):
        for name in names:
            (folder / name).unlink()

    return cause


def edit(name, change, metadata=None):
    def cause(folder):
        with editing(folder / name, metadata) as value:
            change(value)

    return cause


def cut(name):
    return lambda folder: os.truncate(folder / name, 300)


def copy(source, destination):
    def cause(folder):
        shutil.copy(folder / source, folder / destination)

    return cause


def save(name, value, **options):
    return lambda folder: torch.save(value, folder / name, **options)


def both(first, second):
    def cause(folder):
        first(folder)
        return second(folder)

    return cause


def renamed(name):
    return lambda folder: folder.rename(folder.with_name(name))


def recorded(base=None, is_overwritten=False):
    def cause(folder):
        files = {path.name: record.fingerprint(path) for path in folder.iterdir()}
        record.write(folder, Record(Setup((), ()), "train.py", base, {}, 1, files, is_overwritten))

    return cause


def flip_a_bit(folder):
    moment = torch.load(folder / "optimizer.bin")["state"][3]["exp_avg"].numpy().tobytes()
    data = (folder / "optimizer.bin").read_bytes()
    (folder / "optimizer.bin").write_bytes(data.replace(moment, bytes([moment[0] ^ 1]) + moment[1:]))


def as_torch_file(name):
    return lambda folder: torch.save(safetensors.torch.load((folder / WEIGHTS).read_bytes()), folder / name)


def drop_keys(part):
    return edit(WEIGHTS, lambda weights: [weights.pop(key) for key in list(weights) if part in key])


def write(name, text):
    return lambda folder: (folder / name).write_text(text) and None


def edit_json(name, **changes):
    def cause(folder):
        with editing_json(folder / name) as value:
            value.update(changes)

    return cause


def leak(prefix):
    return lambda folder: rename_keys(folder, lambda key: prefix + key, "model.safetensors")


def repair(folder):
    Report("repair", folder)
    Report("clean", folder)


def spoil(weights):
    weights["conv_in.bias"][0] = torch.nan


def drop_ema(folder):
    shutil.rmtree(folder / "unet_ema")


def drop_from_a_shard(folder):
    with editing(max(folder.glob("unet/*-of-*"))) as weights:
        weights.popitem()


def zero_the_tail(folder):
    data = (folder / WEIGHTS).read_bytes()
    (folder / WEIGHTS).write_bytes(data[:-2000] + bytes(2000))


def full(folder):
    return FolderRun({"unet": tiny_models.unet()}).with_ema().train().save(folder)


def sharded(folder):
    run = FolderRun({"unet": tiny_models.unet()})
    run.shard_size = "80KB"
    return run.train().save(folder)


def logged(folder):
    file = folder.parent / "logs/mine/1000000000.5/hparams.yml"
    file.parent.mkdir(parents=True)
    file.write_text("lr_scheduler: cosine")


def second_of_two(folder):
    run = PlainRun({"model": tiny_models.small()})
    run.registered = [tiny_models.small()]
    run.train(1).save(folder.with_name("checkpoint-1"))
    return run.train(1).save(folder)


def plain(folder):
    return PlainRun({"model": tiny_models.small()}).train().save(folder)


def inversion(folder):
    encoder = tiny_models.clip()
    return PlainRun({"encoder": encoder}, trained=[encoder.get_input_embeddings().weight]).train().save(folder)


def flux_with_text_encoder(folder):
    run = FolderRun({"transformer": tiny_models.flux(), "text_encoder": tiny_models.clip()})
    run.optimizers = [torch.optim.AdamW([{"params": model.parameters()} for model in run.models.values()])]
    run.schedulers = [torch.optim.lr_scheduler.LambdaLR(run.optimizers[0], lambda _: 1)]
    return run.train().save(folder)


def control_flux(folder):
    return FolderRun({"transformer": tiny_models.flux(in_channels=8, out_channels=4)}).train().save(folder)


def train_tokens(saved):
    saved["param_groups"][0]["params"].append(80)
    saved["state"][80] = saved["state"][0] | dict.fromkeys(("exp_avg", "exp_avg_sq"), torch.ones(199, 12))


def attached(folder):
    shutil.copytree(BASES / "tiny-sd", folder)
    Trainer(BASES / "tiny-sd").train(1).models["unet"].save_pretrained(folder / "unet")
    return folder


UNET, EMA = (f"{home}/diffusion_pytorch_model.safetensors" for home in ("unet", "unet_ema"))
INDEX, BASE = f"{UNET}.index.json", f"--base {BASES / 'tiny-sd'}"


def repeat_random_state(folder):
    first, _ = (shutil.copytree(folder, folder.with_name(f"checkpoint-{step}")) for step in (0, 1))
    with editing(first / "random_states_0.pkl") as states:
        states["torch_manual_seed"] = torch.Generator().manual_seed(1).get_state()


def add_twin_with_nan(folder):
    shutil.copy(folder / WEIGHTS, folder / "model.safetensors")
    with editing(folder / "model.safetensors") as weights:
        next(iter(weights.values())).fill_(torch.nan)
