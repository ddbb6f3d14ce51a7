"""The sharded samples, and ways to break them."""

import os
import pickle
import runpy
import shutil
import warnings
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

from ckptfix.formats import torchzip
from tests.support import ROOT

SAMPLES = ROOT / "samples/sharded"
NAMES = sorted(path.name for path in SAMPLES.iterdir() if (path / "truth-2.safetensors").exists())
MODEL, OPTIMIZER = "pytorch_model_fsdp_0", "optimizer_0"
PARTITION = "global_step2/zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def source(name):
    return next(path for path in (SAMPLES / name).iterdir() if path.is_dir())


def sample(name):
    """What copies it to a folder."""
    return lambda folder: Path(shutil.copytree(source(name), folder))


def truth(name, step):
    return safetensors.torch.load_file(SAMPLES / name / f"truth-{step}.safetensors")


def resumed_plainly(name, folder):
    """The weights after the sample's own script has taken a step from the folder, in this one process."""
    output = folder.parent / "resumed"
    words = (["--loop", "trainer"] if "trainer" in name else []) + (["--lora"] if "lora" in name else [])
    try:
        main = runpy.run_path(SAMPLES / "train.py")["main"]
        main([*words, "--output_dir", str(output), "--resume_from_checkpoint", str(folder)])
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    return safetensors.torch.load_file(output / "truth-3.safetensors")


def load_store(folder):
    """By torch itself."""
    state = {}
    _load_state_dict(state, dcp.FileSystemReader(folder), planner=_EmptyStateDictLoadPlanner(), no_dist=True)
    return state


def save_store(state, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That there is only one process.
        dcp.save(state, checkpoint_id=folder)
    return folder


def edit_store(name, change):
    def cause(folder):
        state = load_store(folder / name)
        change(next(iter(state.values())))
        shutil.rmtree(folder / name)
        save_store(state, folder / name)

    return cause


@contextmanager
def editing_index(path):
    index = pickle.loads(path.read_bytes())
    yield index
    path.write_bytes(pickle.dumps(index))


def edit_states(name, change):
    """DeepSpeed's classes are not installed, so this goes through ckptfix's inert objects."""

    def cause(folder):
        value = torchzip.read(folder / name).value
        change(value)
        with (folder / "new").open("wb") as stream:
            torchzip.write(stream, value)
        (folder / "new").replace(folder / name)

    return cause


def delete(name):
    return lambda folder: shutil.rmtree(folder / name)


def shorten(name, by):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size - by)


def flip_a_weight(folder):
    row = truth("fsdp", 2)["model.embed_tokens.weight"][-1].numpy().tobytes()
    shard = folder / MODEL / "__1_0.distcp"
    assert row in shard.read_bytes()
    shard.write_bytes(shard.read_bytes().replace(row, bytes([row[0] ^ 1]) + row[1:]))


def age_a_shard(folder):
    """Each step count that rank 1 wrote becomes the one before."""
    index, shard = pickle.loads((folder / OPTIMIZER / ".metadata").read_bytes()), folder / OPTIMIZER / "__1_0.distcp"
    with shard.open("r+b") as stream:
        for key, place in index.storage_data.items():
            if key.fqn.endswith(".step") and place.relative_path == shard.name:
                stream.seek(place.offset)
                torch.save(torch.tensor(1.0), stream)
                assert stream.tell() == place.offset + place.length
