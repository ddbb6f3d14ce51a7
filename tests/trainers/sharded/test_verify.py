"""Real FSDP processes, on the CPU."""

import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from tests.support import Report, contents
from tests.trainers.sharded.support import OPTIMIZER, edit_store, load_store, sample, save_store, source

# It loads the weights and forgets the optimizer. One process of FSDP needs no launcher, which halves the cost.
FORGETFUL = """
import sys, torch, torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(3, 2)
fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
optimizer = torch.optim.AdamW(model.parameters())
dcp.load({"model": model.state_dict()}, checkpoint_id=sys.argv[1])
model(torch.ones(3)).sum().backward()
optimizer.step()
"""


def test_shards_are_loaded_and_stepped_under_torchrun(tmp_path):
    folder = sample("fsdp-trainer-lora")(tmp_path / "checkpoint-2")
    before = contents(folder)
    report = Report("verify", folder)
    assert (report.exit_code, report["verdict"], report["strength"]) == (0, "proved", "stand-in")
    assert "each of 4 optimizer states is on its owner" in report["proved"]
    assert contents(folder) == before


def test_a_script_that_leaves_the_optimizer_unloaded_fails(tmp_path):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    folder = save_store(
        dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), tmp_path / "out/1"
    )
    (tmp_path / "train.py").write_text(FORGETFUL)
    report = Report("verify", folder, "--", sys.executable, tmp_path / "train.py", folder)
    assert (report.exit_code, report.codes) == (1, {"moments-not-restored", "unchecked"})
    assert any("all 2 saved parameters" in text for text in report["proved"])


def test_zero_is_not_called_proved():
    report = Report("verify", source("zero2-bf16"))
    assert (report.exit_code, "consolidate" in report["obstacle"]) == (3, True)


def test_torch_refuses_the_shards_that_are_said_to_lack_a_setting(tmp_path):
    folder = sample("fsdp")(tmp_path / "checkpoint-2")
    wanted = load_store(folder / OPTIMIZER)
    edit_store(OPTIMIZER, lambda store: store["param_groups"][0].pop("decoupled_weight_decay"))(folder)
    assert "settings-absent" in Report("inspect", folder).codes
    with pytest.raises(dcp.CheckpointException, match="Missing key in checkpoint state_dict"):
        dcp.load(wanted, checkpoint_id=folder / OPTIMIZER, no_dist=True)
