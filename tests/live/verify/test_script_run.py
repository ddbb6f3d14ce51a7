"""verify with the user's own script, in real processes."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ckptfix.live.launch import watched
from ckptfix.targets import command
from tests import tiny_models
from tests.runs import PlainRun
from tests.support import Report, contents, editing

SCRIPT = Path(__file__).with_name("train.py")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = PlainRun({"model": tiny_models.small()}).train().save(tmp_path / "out/checkpoint-2")
    Report("repair", folder, "--mixed-precision", "fp16")
    return folder


def verify(folder, *flags, launcher=(sys.executable,)):
    before = contents(folder.parent)
    report = Report("verify", folder, "--device", "cpu", "--", *launcher, SCRIPT, "--output_dir", "out", *flags)
    assert contents(folder.parent) == before
    return report


@pytest.fixture
def quick_verify(forks):
    """`verify`, with a fork in place of the script's new Python, which would spend seconds on its imports."""

    def run(folder, *flags):
        before = contents(folder.parent)
        command = [sys.executable, SCRIPT, "--output_dir", "out", *flags]
        output = forks("verify", "--json", folder, "--device", "cpu", "--", *command)
        assert contents(folder.parent) == before
        return Report.of(output.report, output.status)

    return run


def two_ranks():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    options = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
    return ["ACCELERATE_USE_CPU=true", sys.executable, "-m", "accelerate.commands.launch", *options.split()]


def test_a_scripts_own_way_to_find_the_latest_is_not_proved(folder, quick_verify):
    assert "which save `latest` is" in quick_verify(folder, "--resume_from_checkpoint", "latest")["guessed"]
    assert "which save `latest` is" not in quick_verify(folder, "--resume_from_checkpoint", folder)["guessed"]


def test_a_sound_script_is_proved_and_leaves_no_trace(folder, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    (tmp_path / "out/history.txt").write_text("so far")
    flags = ["--mixed_precision=fp16", "--accumulation=3", "--fault=own schedule", "--notes", "out", "--push_to_hub"]
    report = verify(folder, *flags)
    assert (report.exit_code, report["strength"], report["step_precision"]) == (0, "script", "fp16"), report
    assert len(report["proved"]) == 6
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fault", "precision", "code", "text"),
    [
        ("half parameters", "fp16", "fp16-gradients", "Attempting to unscale FP16 gradients"),
        ("replaces parameters", "fp16", "optimizer-detached", "No inf checks were recorded"),
        ("replaces parameters", "no", "optimizer-detached", "stop learning"),
        ("pure fp16", "no", "fp16-adam", "round to zero"),
        ("large inputs", "fp16", "fp16-overflow", "Sequential.0 (Linear), whose output reaches"),
        ("skips the weights", "no", "weights-left-initial", "initial values"),
        ("never loads", "no", "load-failed", "never called load_state"),
        ("new optimizer", "no", "moments-not-restored", "lack their own"),
        ("unprepared scheduler", "no", "state-not-restored", "scheduler"),
        ("new scheduler state", "no", "state-not-restored", "scheduler"),
        ("gradient not finite", "no", "step-failed", "gradients are not finite"),
        ("undoes the step", "no", "step-failed", "moved the weights by 0"),
        ("no gradient", "no", "step-failed", "every gradient is zero"),
    ],
)
def test_each_fault_of_a_script_gets_its_own_diagnosis(quick_verify, folder, fault, precision, code, text):
    if fault == "pure fp16":  # As at the start of a run, or for a token that is new.
        with editing(folder / "optimizer.bin") as saved:
            saved["state"].clear()
    report = quick_verify(folder, "--fault", fault, "--mixed_precision", precision)
    assert (report.exit_code, report["verdict"]) == (1, "failed"), report
    assert text in str(report.finding(code))
    assert code != "fp16-overflow" or "same step succeeds" in report.finding(code)["needs"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--unknown"], "unrecognized arguments"),
        (["--steps=0"], "ended before its first step"),
        (["--fault", "out of memory"], "ran out of memory"),
        (["--fault", "too many files"], "error of this machine"),
        (["--fault", "generator fails"], "error of the device"),
        (["--fault", "needs more"], "OUTPUT/settings.json"),
        (["--fault", "raw optimizer"], "never gave to accelerate"),
        (["--fault", "truncates"], "lets the script change nothing"),
    ],
)
def test_what_stops_the_script_is_no_verdict_on_the_checkpoint(quick_verify, folder, flags, cause):
    report = quick_verify(folder, *flags)
    assert (report.exit_code, cause in report["obstacle"]) == (3, True), report


def test_a_script_finds_the_checkpoint_where_accelerate_named_it(quick_verify, folder):
    (folder.parent / "checkpoints").mkdir()
    moved = folder.rename(folder.parent / "checkpoints/checkpoint_0")
    assert quick_verify(moved, "--fault", "automatic names")["verdict"] == "proved"


def test_no_part_of_a_secret_in_an_exception_is_printed_back(quick_verify, folder):
    report = quick_verify(folder, "--fault", "leaks", "--hub_token", "swordfish-0123456789-0123456789")
    assert ("ValueError" in report["obstacle"], "swordfish" in str(report)) == (True, False)


def test_a_command_that_changes_folder_first_runs_there(folder, tmp_path, monkeypatch):
    shutil.copy(SCRIPT, tmp_path)
    monkeypatch.chdir(tmp_path.parent)
    text = f"cd {tmp_path.name} && {sys.executable} train.py --output_dir out --resume_from_checkpoint checkpoint-2"
    report = Report("verify", folder, "--device", "cpu", "--", text)
    assert (report["verdict"], report["strength"]) == ("proved", "script")


def test_a_rate_that_stays_at_0_is_not_a_failure(quick_verify, folder):
    with editing(folder / "optimizer.bin") as saved:
        saved["param_groups"][0]["lr"] = 0.0
    report = quick_verify(folder, "--fault", "rate of 0")
    assert (report["verdict"], any("stays at 0" in text for text in report["not_proved"])) == ("proved", True)
    assert "the schedule" in report["guessed"]  # The saved one was at another rate.


def test_two_processes_must_hold_the_same_weights_afterwards(folder):
    assert "the 2 processes hold the same weights after the step" in verify(folder, launcher=two_ranks())["proved"]
    assert "ranks-differ" in verify(folder, "--fault", "changes dtype after prepare", launcher=two_ranks()).codes


def test_a_lora_script_with_another_alpha_fails(tmp_path, healthy, forks):
    script = tmp_path / "mine.py"
    script.write_text(f"""
import sys
sys.path.insert(0, {str(SCRIPT.parents[3])!r})
import torch
from accelerate import Accelerator
from diffusers.loaders import lora_base
from tests.tiny_models import SD
from tests.trainer import Trainer
lora_base.HF_HUB_OFFLINE = False  # As in conftest.py.
run, accelerator = Trainer(SD, text=True), Accelerator()
accelerator.register_load_state_pre_hook(lambda models, folder: (models.clear(), run.load_weights(folder)))
unet, _, optimizer, _ = accelerator.prepare(*run.models.values(), run.optimizer, run.scheduler)
accelerator.load_state({str(healthy)!r})
accelerator.backward(unet(torch.randn(1, 4, 8, 8), 5, torch.randn(1, 7, 12)).sample.square().mean())
optimizer.step()
""")
    report = Report.of(forks("verify", "--json", healthy, "--", sys.executable, script).report, 0)
    assert (report["verdict"], report.codes) == ("proved", {"unchecked"})
    weaker = forks("verify", "--json", healthy, "--lora-alpha", 8, "--", sys.executable, script)
    assert "strength-not-restored" in Report.of(weaker.report, weaker.status).codes


def test_a_script_that_is_not_there_or_cannot_be_watched_is_not_run(folder):
    assert Report("verify", folder, "--", "python", "gone.py")["obstacle"] == "there is no gone.py to run"
    assert "can't be watched" in verify(folder, launcher=[sys.executable, "-E"])["obstacle"]


def test_a_command_that_leads_to_another_checkpoint_fails(folder):
    report = verify(folder, "--resume_from_checkpoint", "checkpoint-9")
    assert (report["verdict"], report.exit_code, "resumes-elsewhere" in report.codes) == ("failed", 1, True)


def test_the_script_ends_with_ckptfix(folder, tmp_path):
    command = [sys.executable, "-m", "ckptfix", "verify", folder, "--", sys.executable, SCRIPT, "--fault", "hangs"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not ((tmp_path / "pid").exists() and (tmp_path / "pid").read_text()):
            time.sleep(0.1)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("rank 1 runs out of memory", "on rank 1, cpu ran out of memory"), ("rank 1 is killed", "rank 1 was killed")],
)
def test_the_ranks_that_wait_for_a_dead_one_are_ended(folder, fault, cause):
    report = verify(folder, "--fault", fault, launcher=two_ranks())
    assert (report.exit_code, cause in report["obstacle"], Path("waited").exists()) == (3, True, False), report


@pytest.mark.parametrize(
    ("visible", "device", "chosen"), [("4,6", "cuda:1", "6"), (None, "cuda:1", "1"), ("GPU-ab", "cuda:0", "GPU-ab")]
)
def test_a_gpu_is_counted_among_the_visible_ones(visible, device, chosen):
    variables = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    assert watched.for_device(device, command.parse(["python", "a.py"]), variables) == {"CUDA_VISIBLE_DEVICES": chosen}


@pytest.mark.parametrize(("visible", "device"), [("4,6", "cuda:2"), ("", "cuda:0"), ("", "cuda")])
def test_a_script_is_not_run_on_another_device_than_the_one_named(folder, monkeypatch, visible, device):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    report = Report("verify", folder, "--device", device, "--", sys.executable, SCRIPT)
    assert (report.exit_code, f"no {device}" in report["obstacle"]) == (3, True), report
