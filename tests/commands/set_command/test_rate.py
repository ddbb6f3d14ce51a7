import shlex

import pytest
import torch
from prodigyopt import Prodigy
from torch.optim import lr_scheduler as schedules

from tests.support import Report, Sample, cli, contents, editing, load
from tests.tiny_models import SD
from tests.trainer import Trainer

SCHEDULES = {
    "cosine annealing": lambda o, _: schedules.CosineAnnealingLR(o, 20, eta_min=o.defaults["lr"] / 10),
    "steps": lambda o, _: schedules.StepLR(o, 3, 0.5),
    "one cycle": lambda o, _: schedules.OneCycleLR(o, [group["lr"] for group in o.param_groups], total_steps=20),
    "sequence": lambda o, _: schedules.SequentialLR(
        o, [schedules.LinearLR(o, total_iters=6), schedules.CosineAnnealingLR(o, 14)], [6]
    ),
}


@pytest.mark.parametrize("schedule", [None, *SCHEDULES])
def test_the_run_goes_on_at_the_rates_of_one_that_had_the_new_rate_from_the_start(tmp_path, run, schedule):
    options = {"schedule": SCHEDULES[schedule]} if schedule else {}
    old = run(1e-2, **options)
    folder = old.saved(tmp_path / "checkpoint-4", 4)
    expected = run(3e-3, **options).train(10)[8:]
    assert run(3e-3, **options).resume(folder).train(1) != pytest.approx(expected[:2])  # The saved rate wins.
    assert Report("set", folder, "--lr", 3e-3).exit_code == 0
    resumed = run(1.0, **options).resume(folder)
    assert torch.equal(resumed.weights(), old.weights())
    assert all(torch.equal(resumed.moments(key), old.moments(key)) for key in ("exp_avg", "exp_avg_sq"))
    assert resumed.train(6) == pytest.approx(expected)


def test_prodigy_keeps_its_estimate_and_a_usual_rate_gets_a_warning(tmp_path, run):
    old = run(1.0, ratio=1, optimizer=Prodigy)
    folder = old.saved(tmp_path / "checkpoint-8", 8)
    plain = run(1.0, ratio=1, optimizer=Prodigy).resume(folder)
    plain.train(1)
    warned = Report("set", folder, "--lr", 1e-4, "--dry-run")["findings"]
    assert [f["severity"] for f in warned if "multiplier" in f["message"]] == ["warning"]
    Report("set", folder, "--lr", 0.5)
    halved = run(1.0, ratio=1, optimizer=Prodigy).resume(folder)
    assert halved.optimizer.param_groups[0]["d"] == old.optimizer.param_groups[0]["d"]
    halved.train(1)
    moved = [(resumed.weights() - old.weights()).norm().item() for resumed in (halved, plain)]
    assert moved[0] == pytest.approx(moved[1] / 2, rel=0.05)


def test_it_shows_before_and_after_and_is_undone_to_the_byte(copy_of, tmp_path):
    folder = copy_of("sdxl-lora-te")
    before, rates = contents(folder), load(folder / "scheduler.bin")["base_lrs"]
    assert "Dry run" in cli("set", folder, "--lr", "2e-3", "--dry-run").output
    Report("set", folder, "--lr", "2e-3", "--output", tmp_path / "checkpoint-2")
    assert contents(folder) == before
    report = Report("set", folder, "--lr", "2e-3")
    assert (report["verdict"], report["written"]) == ("resumes", ["optimizer.bin", "scheduler.bin"])
    assert [(row["before"], row["after"]) for row in report["settings"]] == [
        (rate, pytest.approx(rate * 2e-3 / rates[0])) for rate in rates
    ]
    assert contents(folder, backups=False) == contents(tmp_path / "checkpoint-2")
    assert "Nothing to set" in cli("set", folder, "--lr", "2e-3").output
    Report("undo", folder)
    assert contents(folder) == before


def test_the_finding_of_an_overridden_rate_names_a_command_that_cures_it(healthy):
    command = [*Sample("sd-lora-te").command, "--learning_rate", "3e-5"]
    offer = Report("inspect", healthy, *command).finding("settings-overridden")["command"]
    assert offer in cli("inspect", healthy, *command).output
    assert cli(*shlex.split(offer)[1:]).exit_code == 0
    assert Report("inspect", healthy, *command).codes == {"unchecked"}
    assert Trainer(SD, text=True).resume(healthy).train(1).scheduler.get_last_lr() == [3e-5]


def test_a_rebuilt_scheduler_which_had_no_rate_gets_one(copy_of):
    folder = copy_of("dblora-0.17.0.dev0-apr28")
    refusal = Report("set", folder, "--lr", 3e-5)
    assert (refusal.exit_code, refusal["written"]) == (1, [])
    Report("repair", folder)
    assert Report("set", folder, "--lr", 3e-5).exit_code == 0
    assert Trainer(SD, lr=1.0).resume(folder).train(1).scheduler.get_last_lr() == [3e-5]


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("optimizer.bin", lambda saved: saved["param_groups"][0].update(relative_step=True), "computes its own"),
        ("scheduler.bin", lambda saved: saved.update(peak_lr=1.0), "a scheduler that ckptfix doesn't know"),
    ],
)
def test_a_rate_that_would_not_hold_is_refused(healthy, file, change, cause):
    with editing(healthy / file) as saved:
        change(saved)
    before = contents(healthy)
    result = cli("set", healthy, "--lr", 1e-3)
    assert (result.exit_code, contents(healthy)) == (1, before)
    assert cause in " ".join(result.output.split())


@pytest.mark.parametrize("words", ["", "--lr 0", "--lr -1", "--lr nan", "--lr inf", "--num-processes 0", "--step -1"])
def test_a_wrong_call_changes_nothing(healthy, words):
    before = contents(healthy)
    assert (cli("set", healthy, *words.split()).exit_code, contents(healthy)) == (2, before)
