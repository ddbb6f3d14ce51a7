"""Real runs of transformers' Trainer, each made once, and a real state of kohya's."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import accelerate
import peft
import torch
from accelerate.state import AcceleratorState

from tests.support import ROOT, editing_json
from tests.trainers.transformers import train

ADAPTER, MODEL, STATE = "adapter_model.safetensors", "model.safetensors", "trainer_state.json"
KOHYA = ROOT / "samples/trainers/lora-step00000002-state"
KINDS = {"full": None, "lora": {}}


@cache
def _saved(kind):
    run = Path(tempfile.mkdtemp(prefix="ckptfix-test-"))
    atexit.register(shutil.rmtree, run)
    return run, train.finish(run, train.model(KINDS[kind]))


def ending(kind):
    """That of the run that was never stopped."""
    return _saved(kind)[1]


def stopped(kind, into, *steps):
    """Its checkpoints at these steps. Returns the last."""
    return [Path(shutil.copytree(_saved(kind)[0] / f"checkpoint-{n}", into / f"checkpoint-{n}")) for n in steps][-1]


def resumed(kind, folder, resume=None, **options):
    return train.finish(folder.parent, train.model(KINDS[kind], seed=1), resume or str(folder), **options)


def whole(folder):
    return stopped("full", folder.parent, 2)


def adapted(folder):
    return stopped("lora", folder.parent, 2)


def kohya(folder):
    return Path(shutil.copytree(KOHYA, folder.with_name(KOHYA.name)))


def vit(folder):
    """With the keys that transformers 4 has, and that 5 saves."""
    trainer = train.trainer(folder.parent, train.base("ViTModel", image_size=8, patch_size=4), max_steps=2)
    trainer.compute_loss = lambda model, *_, **__: model(torch.ones(1, 3, 8, 8)).pooler_output.sum()
    trainer.train()
    return folder


def p_tuned(folder):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4)
    train.finish(folder.parent, train.model(config), max_steps=2)
    return folder


class FourBit(torch.nn.Linear):
    """Like bitsandbytes' layer, which CI lacks, it saves keys that it doesn't take back."""

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for part in ("absmax", "quant_map", "quant_state.bitsandbytes__nf4"):
            destination[f"{prefix}weight.{part}"] = torch.ones(3, dtype=torch.uint8 if "state" in part else None)


def four_bit_process():
    AcceleratorState._reset_state(reset_partial_state=True)
    model = torch.nn.Sequential(FourBit(4, 4).requires_grad_(False), torch.nn.Linear(4, 2))
    accelerator = accelerate.Accelerator(cpu=True)
    return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model[1].parameters()))


def four_bit(folder):
    accelerator, model, optimizer = four_bit_process()
    for _ in range(2):
        model(torch.ones(1, 4)).sum().backward()
        optimizer.step()
    accelerator.save_state(folder)
    return folder


def stating(file=STATE, **entries):
    def cause(folder):
        with editing_json(folder / file) as saved:
            saved.update(entries)

    return cause


def long_ago(folder):
    """So that it is not watched for a writer."""
    for path in (folder, *folder.iterdir()):
        os.utime(path, (0, 0))
