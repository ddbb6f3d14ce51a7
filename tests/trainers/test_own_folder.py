"""Folders that a plain loop fills with `save_pretrained` and `torch.save`."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support import Report, cli, contents
from tests.trainers import folder_script

WAYS = [
    ("pretrained", "apart", "checkpoint-"),
    ("lora", "together", "step_"),
    ("torch", "apart", "epoch_"),
    ("subfolder", "together", "checkpoint-"),
]


@pytest.fixture(autouse=True)
def _script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(folder_script.__file__, "train.py")


def trained(weights, state, name):
    """Train for 6 steps, and return the last save and the command that resumes it."""
    flags, folder = ["--weights", weights, "--state", state, "--name", name], Path(f"out/{name}6")
    folder_script.main(flags)
    return folder, ["--", sys.executable, "train.py", *flags, "--steps", "8", "--resume", folder]


@pytest.mark.parametrize("way", WAYS)
def test_a_healthy_run_is_judged_and_left_alone(way):
    folder, command = trained(*way)
    before = contents(folder.parent)
    for path in (folder, folder.parent):
        for words in (["inspect", path, "--strict"], ["repair", path, "--lossy"], ["inspect", path, *command]):
            report = Report(*words)
            assert (report.exit_code, report["verdict"]) == (0, "resumes")
    assert (cli("latest", "out").stdout, contents(folder.parent)) == (f"{folder}\n", before)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fault", ["cut", "gone", "stale"])
def test_a_fault_in_any_file_is_named_and_the_save_before_is_taken(way, fault):
    folder, _ = trained(*way)
    before = folder.with_name(f"{way[2]}4")
    files = [file for file in folder.rglob("*") if file.suffix in (".pt", ".pth", ".safetensors")]
    assert len(files) > 1
    for file in files:
        kept = file.rename("kept")
        if fault == "cut":
            file.write_bytes(kept.read_bytes()[:-100])
        elif fault == "stale":
            shutil.copy(before / file.relative_to(folder), file)
        report = Report("repair", folder, "--lossy")
        finding = report.finding("state-mixed" if fault == "stale" else "file-damaged")
        assert (report.exit_code, file.name in finding["file"], finding["fix"]) == (1, True, None)
        assert cli("latest", "out").stdout == f"{before}\n"
        kept.replace(file)


def test_a_file_of_counters_may_be_called_trainer_state():
    folder, _ = trained(*WAYS[0])
    (folder / "trainer_state.json").write_text('{"global_step": 12, "train_batch_size": 2, "log_history": []}')
    before = contents(folder)
    assert (Report("repair", folder).exit_code, contents(folder)) == (0, before)


def test_repairing_the_run_goes_back_to_a_save_that_the_script_resumes():
    folder, command = trained(*WAYS[1])
    (folder / "training_state.pt").unlink()
    assert (Report("repair", "out", "--lossy").exit_code, folder.exists()) == (0, False)
    folder_script.main([*command[3:-1], "out/step_4"])
    assert "step 8" in cli("inspect", "out/step_8").stdout


@pytest.mark.parametrize(("flags", "code"), [(["--r", "4"], "command-differs"), (["--alpha", "8"], "alpha-differs")])
def test_a_command_with_another_adapter_is_reported(flags, code):
    folder, command = trained(*WAYS[1])
    report = Report("inspect", folder, *command, *flags)
    assert (report.exit_code, code in report.codes) == (1, True)


@pytest.mark.parametrize(("flags", "exit_code"), [([], 0), (["--forgets_optimizer"], 1)])
def test_verify_sees_what_the_script_loads(flags, exit_code):
    folder, command = trained(*WAYS[1])
    assert Report("verify", folder, *command, *flags).exit_code == exit_code
