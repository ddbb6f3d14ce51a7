"""Lightning's checkpoints, resumed by Lightning."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.support import Report, cli, contents, editing
from tests.trainers.one_file import lightning_script
from tests.trainers.one_file.lightning_script import fit

pytestmark = pytest.mark.filterwarnings("ignore")
LAST = Path("checkpoints/last.ckpt")


@pytest.fixture(autouse=True)
def stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit("checkpoints", 8)


def test_a_healthy_run_is_judged_and_left_alone():
    before = contents(Path())
    for path in (Path(), LAST):
        assert Report("inspect", path, "--strict").exit_code == Report("repair", path, "--lossy").exit_code == 0
    assert (cli("latest", ".").stdout, contents(Path())) == (f"{LAST}\n", before)


@pytest.mark.parametrize(
    ("words", "is_missing"), [("--ckpt_path=last", True), ("resume_from=last", True), ("--pooling last", False)]
)
def test_last_is_missed_only_if_the_command_resumes_from_it(words, is_missing):
    path = LAST.rename(LAST.with_name("other.ckpt"))
    assert ("last-missing" in Report("inspect", path, "--", "python", "train.py", *words.split()).codes) == is_missing


@pytest.mark.parametrize(("arguments", "exit_code"), [("save_last=True", 1), ("dirpath=FOLDER, save_last=True", 0)])
def test_last_is_not_found_in_an_earlier_version_folder(arguments, exit_code):
    saved = shutil.copytree("checkpoints", "lightning_logs/version_0/checkpoints")
    Path("train.py").write_text(f"Trainer(callbacks=[ModelCheckpoint({arguments})]).fit(model, ckpt_path='last')")
    assert Report("inspect", saved, "--", "python", "train.py").exit_code == exit_code


def test_last_is_the_file_with_the_newest_time_and_not_the_furthest():
    fit("elsewhere", 12, LAST)
    shutil.copy("elsewhere/last.ckpt", "checkpoints/last-v1.ckpt")
    command = ["--", "python", "train.py", "--ckpt_path", "last"]
    os.utime(LAST, (1, 1))
    assert Report("inspect", "checkpoints", *command).exit_code == 0
    os.utime("checkpoints/last-v1.ckpt", (0, 0))
    assert Report("inspect", "checkpoints", *command).exit_code == 1


def test_latest_leaves_out_files_with_only_weights_and_finds_a_second_last():
    fit("checkpoints", 16, save_weights_only=True, save_last=False, filename="best")
    assert cli("latest", ".").stdout == f"{LAST}\n"
    fit("elsewhere", 12, LAST)
    shutil.copy("elsewhere/last.ckpt", "checkpoints/last-v1.ckpt")
    assert cli("latest", ".").stdout == "checkpoints/last-v1.ckpt\n"


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda saved: saved.pop("loops"), "loops-differ"),
        (lambda saved: saved["optimizer_states"].clear(), "optimizer-missing"),
        (lambda saved: saved["optimizer_states"][0]["state"][0]["exp_avg"].fill_(torch.nan), "moments-not-finite"),
        (lambda saved: saved["state_dict"]["net.weight"].fill_(torch.nan), "weights-not-finite"),
    ],
)
def test_what_lightning_swallows_is_an_error(change, code):
    with editing(LAST) as saved:
        change(saved)
    report = Report("inspect", LAST)
    assert (report.exit_code, report.finding(code)["severity"]) == (1, "error")
    assert not torch.equal(fit("resumed", 12, LAST).net.weight, fit("unbroken", 12).net.weight)


def test_a_file_with_only_weights_is_said_to_stop_fit():
    fit("weights", 4, save_weights_only=True)
    assert Report("inspect", "weights/last.ckpt").finding("optimizer-missing")["severity"] == "error"
    with pytest.raises(KeyError, match="contains only the model"):
        fit("resumed", 8, "weights/last.ckpt")


def test_set_moves_the_step_that_lightning_counts_by():
    with editing(LAST) as saved:
        saved["global_step"] = 10
    assert Report("inspect", LAST).finding("loops-differ")["severity"] == "warning"
    assert Report("set", LAST, "--step", 10, "--lr", 0.02).exit_code == 0
    assert "loops-differ" not in Report("inspect", LAST).codes
    assert fit("resumed", 12, LAST).rates == pytest.approx([2 * rate for rate in fit("unbroken", 16).rates[10:14]])


def test_keys_of_a_compiled_module_are_renamed_and_the_run_goes_on_to_the_bit():
    with editing(LAST) as saved:
        saved["state_dict"] = {key.replace("net.", "net._orig_mod."): t for key, t in saved["state_dict"].items()}
    assert Report("inspect", LAST)["verdict"] == "resumes-if"
    assert Report("rename-keys", LAST).exit_code == 0
    assert torch.equal(fit("resumed", 12, LAST).net.weight, fit("unbroken", 12).net.weight)


def test_verify_proves_it_by_the_script_and_the_hook_stops_it_at_nan(forks):
    shutil.copy(lightning_script.__file__, "train.py")
    command = ["--", sys.executable, "train.py", LAST]
    done = forks("verify", "--json", LAST, *command)
    assert (done.status, done.report["strength"], len(done.report["proved"])) == (0, "script", 4)
    done = forks("run", *command)
    assert ("resumed from last.ckpt" in done.stderr, "STOPPED" in done.stderr) == (True, True)
    assert (Report("inspect", LAST).exit_code, torch.load(LAST)["global_step"]) == (0, 12)
