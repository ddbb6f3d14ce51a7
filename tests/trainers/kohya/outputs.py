"""Real output of musubi-tuner, and the notes that both trainers write into a LoRA file."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support import ROOT


def musubi():
    """Return a copy of the state after the second of four epochs, with the rest of its output folder."""
    return (
        Path(shutil.copytree(ROOT / "samples/trainers/musubi", "out", copy_function=shutil.copy)) / "lora-000002-state"
    )


def with_notes(state, **notes):
    header = {f"ss_{key}": str(value) for key, value in notes.items()} | {"ss_sd_scripts_commit_hash": "(unknown)"}
    save_file({"weight": torch.ones(1)}, state.with_name(f"{state.name.removesuffix('-state')}.safetensors"), header)
