import json
import shlex

import pytest
import torch

from tests import tiny_models
from tests.runs import FolderRun
from tests.support import Report, cli, contents, editing, load
from tests.tiny_models import SD
from tests.trainer import Trainer


def stride(resumed):
    before = resumed.weights()
    resumed.train(1)
    return (resumed.weights() - before).abs().mean().item()


@pytest.mark.parametrize("step", [0, 3, 12])
def test_the_run_goes_on_from_that_point_of_its_schedule(tmp_path, run, step):
    old = run()
    folder = old.saved(tmp_path / "checkpoint-6", 6)
    before = contents(folder)
    report = Report("set", folder, "--step", step)
    assert (report["output"], contents(folder)) == (str(tmp_path / f"checkpoint-{step}"), before)
    assert "counters-differ" not in report.codes
    resumed = run().resume(report["output"])
    assert {state["step"].item() for state in resumed.optimizer.state.values()} == {step}
    assert torch.equal(resumed.moments(), old.moments()) == (step < 6)
    assert resumed.train(4)[2:] == pytest.approx(run().train(step + 4)[2 * step + 2 :])


def test_a_higher_count_beside_young_moments_makes_no_wild_step(tmp_path, run):
    folder = run().saved(tmp_path / "checkpoint-6", 6)
    usual = stride(run().resume(folder))
    Report("set", folder, "--step", 5000)
    assert stride(run().resume(tmp_path / "checkpoint-5000")) == pytest.approx(usual, rel=0.2)
    with editing(folder / "optimizer.bin") as saved:
        for state in saved["state"].values():
            state["step"].fill_(5000)
    assert stride(run().resume(folder)) > 4 * usual  # What writing the count alone would do.


def test_the_finding_of_counters_that_differ_names_a_command_that_cures_it(copy_of):
    folder = copy_of("sd-lora-ddp")
    folder = folder.rename(folder.with_name("checkpoint-901"))
    before = contents(folder)
    assert Report("inspect", folder).finding("counters-differ")["command"] is None  # The name may count batches.
    offered = Report("inspect", folder, "--layout", "dreambooth-lora").finding("counters-differ")["command"]
    assert cli(*shlex.split(offered)[1:]).exit_code == 0
    assert Report("inspect", folder).codes == set()
    assert Trainer(SD, text=True).resume(folder).scheduler.last_epoch == 2 * 901
    assert Report("set", folder, "--step", 901)["written"] == []
    Report("undo", folder)
    assert contents(folder) == before


def test_all_three_are_one_change(healthy):
    report = Report("set", healthy, "--step", 10, "--lr", 1e-3, "--num-processes", 3)
    scheduler = load(healthy.with_name("checkpoint-10") / "scheduler.bin")
    assert (report["verdict"], scheduler["last_epoch"], scheduler["base_lrs"]) == ("resumes", 30, [1e-3])


def test_an_ema_counts_on_and_keeps_its_average(tmp_path):
    old = FolderRun({"unet": tiny_models.unet()}).with_ema().train()
    Report("set", old.save(tmp_path / "checkpoint-2"), "--step", 40)
    resumed = FolderRun({"unet": tiny_models.unet()}).with_ema().resume(tmp_path / "checkpoint-40")
    assert resumed.ema.optimization_step == 40
    assert all(map(torch.equal, resumed.ema.shadow_params, old.ema.shadow_params))
    Report("set", tmp_path / "checkpoint-40", "--step", 0)
    assert json.loads((tmp_path / "checkpoint-0/unet_ema/config.json").read_text())["optimization_step"] == 40


def test_no_other_checkpoint_is_overwritten_or_misnamed(healthy):
    assert "`latest` takes checkpoint-2" in Report("set", healthy, "--step", 1)["findings"][-1]["message"]
    before = contents(healthy.parent)
    assert "checkpoint-1 already exists" in Report("set", healthy, "--step", 1)["error"]
    assert "contradicts" in Report("set", healthy, "--step", 3, "--output", healthy.with_name("checkpoint-4"))["error"]
    assert Report("set", healthy, "--step", 3, "--dry-run").exit_code == 0
    assert contents(healthy.parent) == before
