"""A script that chooses by itself which parameters it trains."""

import shutil
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

from tests.support import CASES, Report, contents

MINE = "--", "python", "mine.py"


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("restoring", "exit_code"), [("", 1), ("scale.data.copy_(torch.load(beside))", 0)])
def test_a_parameter_outside_the_model_never_costs_the_optimizer(restoring, exit_code):
    accelerator, scale = Accelerator(cpu=True), torch.nn.Parameter(torch.ones(()))
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW([*model.parameters(), scale]))
    accelerator.backward(scale * model(torch.ones(3)).sum())
    optimizer.step()
    folder = Path(accelerator.save_state("checkpoint-1"))
    Path("mine.py").write_text(f"scale = nn.Parameter(torch.ones(()))\naccelerator.load_state(path)\n{restoring}")
    before = contents(folder)
    assert (Report("repair", folder, "--lossy", *MINE).exit_code, contents(folder)) == (exit_code, before)


@pytest.mark.parametrize("has_own_weights", [False, True])
def test_a_file_of_further_weights_rules_out_the_stock_scripts_optimizer(has_own_weights):
    folder = Path(shutil.copytree(CASES / "dblora-0.19.3-te/checkpoint-2", "checkpoint-2"))
    (folder / "optimizer.bin").unlink()
    if has_own_weights:
        torch.save(torch.nn.Conv2d(8, 4, 1).state_dict(), folder / "conv_in.pt")
    Report("repair", folder)
    assert (folder / "optimizer.bin").exists() != has_own_weights
