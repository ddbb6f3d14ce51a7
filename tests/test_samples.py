"""Real checkpoints of old releases, repaired and then resumed by a real trainer."""

import json

import pytest
import torch

from tests.support import CASES, Report, Sample, contents, samples
from tests.trainer import Trainer, digest


def truth(name):
    return json.loads((CASES / name / "truth.json").read_text())


@pytest.mark.parametrize("name", samples(expect=["exact", "warm"]))
def test_after_repair_a_trainer_holds_what_the_original_run_held(copy_of, name):
    sample, folder, original = Sample(name), copy_of(name), truth(name)
    assert Report("repair", folder, *sample.lossy, *sample.target).exit_code == 0
    trainer = Trainer.for_sample(sample).resume(folder)
    random_state, live = digest(torch.get_rng_state()), trainer.digests()
    columns = 2 if sample.facts["expect"] == "exact" else 1
    assert {n: live[n][:columns] for n in original["parameters"]} == {
        n: hashes[:columns] for n, hashes in original["parameters"].items()
    }
    assert trainer.scheduler.last_epoch == original["scheduler_step"]
    if sample.facts["expect"] == "exact":
        assert random_state == original["rng"]
        assert sorted({group["lr"] for group in trainer.optimizer.param_groups}) == original["lrs"]
    else:
        assert not trainer.optimizer.state


@pytest.mark.parametrize("name", samples(unrepaired=["resumes wrongly, with no error"]))
def test_what_is_said_to_resume_wrongly_in_silence_does(copy_of, name):
    sample, folder = Sample(name), copy_of(name)
    assert Report("inspect", folder, *sample.target)["verdict"] == ("resumes" if sample.is_native else "repairable")
    assert (Trainer.for_sample(sample).resume(folder).digests() == truth(name)["parameters"]) is sample.is_native


@pytest.mark.parametrize("name", samples(state=["healthy"]))
def test_a_healthy_checkpoint_has_no_findings_and_is_not_touched(copy_of, name):
    folder = copy_of(name)
    before = contents(folder)
    for words in (["inspect", folder, "--strict"], ["repair", folder, "--lossy"]):
        report = Report(*words)
        assert (report.exit_code, report["verdict"], report["findings"]) == (0, "resumes", [])
    assert contents(folder) == before


@pytest.mark.parametrize("name", samples(lossy=[True]) + samples(expect=["refusal"]))
def test_a_repair_that_would_leave_an_error_changes_nothing(copy_of, name):
    folder = copy_of(name)
    before = contents(folder)
    report = Report("repair", folder)
    assert (report.exit_code, report["verdict"]) == (1, "needs-decision" if Sample(name).lossy else "lost")
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("name", "layout", "groups"),
    [("sdxllora-0.21.4-te", "dreambooth-lora-sdxl", 3), ("t2ixllora-0.21.4-te", "text-to-image-lora-sdxl", 1)],
)
def test_old_sdxl_groups_are_not_guessed(copy_of, name, layout, groups):
    folder = copy_of(name)
    assert f"--layout {layout}" in Report("repair", folder, "--lossy").finding("script-ambiguous")["needs"]
    assert Report("repair", folder, "--layout", layout).exit_code == 0
    assert len(torch.load(folder / "optimizer.bin")["param_groups"]) == groups
    assert len(torch.load(folder / "scheduler.bin")["base_lrs"]) == groups
    assert Report("inspect", folder, "--strict").exit_code == 0
