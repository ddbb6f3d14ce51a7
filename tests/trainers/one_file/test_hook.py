"""The hook around a script that saves by itself."""

import json
import sys
from pathlib import Path

import pytest
import torch

from tests.support import Report, contents
from tests.trainers.one_file import plain_script


def test_a_healthy_resume_is_confirmed_and_ends_as_it_does_alone(out, command, forks):
    done = forks("run", *command)
    assert (done.status, "warning" in done.stderr, done.stderr.count("NOT guarded")) == (0, False, 1)
    assert (
        "resumed from ckpt_4.pt: the optimizer's state is that of ckpt_4.pt['optimizer']; the files hold its 4"
        in done.stderr
    )
    unbroken = plain_script.main(["--out", "unbroken", "--steps", "8"])
    assert json.loads((out / "result.json").read_text())["weights"] == unbroken["weights"]


@pytest.mark.parametrize("habit", ["nan", "nan-rotates-first", "nan-only-rotates", "overflows"])
def test_a_nan_run_is_stopped_before_it_writes_or_rotates(out, command, forks, habit):
    before, done = contents(out), forks("run", *command, "--habit", habit)
    assert (done.status != 0, "of 4 trained weights have become NaN" in done.stderr, contents(out)) == (
        True,
        True,
        before,
    )


def test_a_sweep_may_delete_the_save_of_a_trial_that_it_gives_up(out, command, forks):
    done = forks("run", *command, "--habit", "nan-gives-up")
    assert (done.status, (out / "ckpt_4.pt").exists(), Path("next-trial/ckpt_4.pt").exists()) == (0, False, True)


def test_a_sweep_goes_on_after_a_trial_that_diverges_late_and_its_last_sound_save_is_kept(out, forks):
    Path("sweep.py").write_text("""
import torch
def trial(name):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(4):
        (model(torch.ones(2)).sum() * (torch.nan if step > 1 and name == "a" else 1)).backward()
        optimizer.step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, name + ".pt")
for name in "ab":
    trial(name)
""")
    done = forks("run", "--", sys.executable, "sweep.py")
    assert (done.status, done.stderr.count("have become NaN"), torch.load("b.pt")["step"]) == (0, 1, 3)
    assert [torch.load(file)["step"] for file in Path(".ckptfix").rglob("*.pt")] == [1]


def test_a_nan_run_does_not_empty_the_file_that_it_saves_over(out, command, forks):
    done = forks("run", *command[:-2], "--habit", "nan-opens")
    assert (done.status != 0, Report("inspect", out / "last.pt")["checkpoint"]["step"]) == (True, 4)


def test_a_nan_run_does_not_empty_the_file_that_it_saved_again_before_its_first_step(out, command, forks):
    last = (out / "ckpt_4.pt").rename(out / "last.pt")
    done = forks("run", *command[:-1], last, "--habit", "saves-first,nan-opens")
    assert (done.status != 0, torch.load(last)["step"]) == (True, 4)


@pytest.mark.parametrize("habit", ["nan-makes-a-file", "nan-renames"])
def test_after_a_stop_the_last_good_save_is_the_newest_and_has_its_name(out, command, forks, habit):
    before, done = (out / "ckpt_4.pt").read_bytes(), forks("run", *command, "--habit", habit)
    assert (done.status != 0, (out / "ckpt_4.pt").read_bytes(), (out / "step_6").exists()) == (True, before, False)


def test_a_nan_run_may_write_a_sound_copy_over_its_save(out, command, forks):
    done = forks("run", *command, "--habit", "nan-saves-a-copy")
    assert (done.status, torch.load(out / "ckpt_4.pt")["step"]) == (0, 6)


def test_a_script_may_dump_its_nan_state_to_look_at(out, command, forks):
    assert (forks("run", *command, "--habit", "nan-dumps").status, (out / "nan_dump.pt").exists()) == (0, True)


@pytest.mark.parametrize(
    ("habit", "told"),
    [
        ("no-optimizer", "the optimizer is empty, although the script read it from ckpt_4.pt"),
        ("saves-first,no-optimizer", "the optimizer is empty"),
        ("saves-first,opens,no-optimizer", "the optimizer is empty"),
        ("saves-first", "resumed from ckpt_4.pt"),
        ("resets-rate", "the learning rate, which is NOT the saved one"),
        ("no-model", "4 of 4 trained weights are not those of ckpt_4.pt"),
        ("clips", "Not confirmed: 1 trained weight that the script loaded, and then changed"),
        ("has-longer-schedule", "the load has put back T_max=16, in place of the script's 32"),
        ("no-scheduler", "the scheduler is at 0, and was saved at 4"),
    ],
)
def test_what_came_of_the_load_is_reported(out, command, forks, habit, told):
    done = forks("run", *command, "--habit", habit)
    assert (done.status, told in done.stderr) == (0, True)


@pytest.mark.parametrize(("habit", "cause"), [("copies-model", "copied or replaced"), ("freezes", "is_trainable=True")])
def test_a_resume_that_trains_nothing_is_stopped_before_it_saves(out, command, forks, habit, cause):
    before, done = contents(out), forks("run", *command, "--habit", habit)
    assert (done.status != 0, contents(out)) == (True, before)
    assert cause in done.stderr.partition("this resume trains nothing")[2]


def test_steps_that_only_wind_a_scheduler_forward_are_no_stall(out, command, forks):
    assert forks("verify", out / "ckpt_4.pt", *command, "--habit", "no-scheduler,winds").status == 0
    done = forks("run", *command, "--habit", "no-scheduler,winds")
    assert (done.status, "warning" in done.stderr, "resumed from ckpt_4.pt" in done.stderr) == (0, False, True)


def test_another_alpha_than_in_the_files_copy_of_the_arguments_is_reported(out, forks):
    Path("lora.py").write_text("""
import argparse, os, peft, torch
parser = argparse.ArgumentParser()
parser.add_argument("--lora_alpha", type=int, default=4)
args = parser.parse_args()
config = peft.LoraConfig(r=2, lora_alpha=args.lora_alpha, target_modules=["0"])
model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), config)
optimizer = torch.optim.Adam(model.parameters())
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
model(torch.ones(4)).sum().backward()
optimizer.step()
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "args": vars(args)}, "last.pt")
""")
    said = [forks("run", "--", sys.executable, "lora.py", "--lora_alpha", alpha).stderr for alpha in (4, 4, 8)]
    assert ["the run had --lora_alpha 4" in text for text in said] == [False, False, True]


def test_a_load_that_failed_in_silence_is_reported(out, command, forks):
    Path("out/ckpt_4.pt").write_bytes(b"PK\x03\x04")
    assert "could not load" in forks("run", *command).stderr
    assert "warning" not in forks("run", *command[:-1], "out/absent.pt").stderr


def test_a_skipped_batch_that_spoils_running_statistics_is_stopped_before_the_save(out, forks):
    Path("norm.py").write_text("""
import torch
model = torch.nn.BatchNorm1d(2)
optimizer = torch.optim.Adam(model.parameters())
for step in range(2):
    model(torch.randn(3, 2)).square().sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "last.pt")
    model(torch.full((3, 2), torch.nan))
""")
    done = forks("run", "--", sys.executable, "norm.py")
    assert ("running statistics of 1 norm layer" in done.stderr, torch.load("last.pt")["step"]) == (True, 0)


def test_spoiled_statistics_do_not_stop_a_run_with_several_optimizers(out, forks):
    Path("gan.py").write_text("""
import torch
models = torch.nn.ModuleList([torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)])
optimizers = [torch.optim.Adam(model.parameters()) for model in models]
for step in range(3):
    models[1](models[0](torch.randn(3, 2))).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    torch.save({"model": models.state_dict(), "optimizer": optimizers[0].state_dict(), "step": step}, "last.pt")
    models[1](torch.full((3, 2), torch.nan))
""")
    done = forks("run", "--", sys.executable, "gan.py")
    assert (done.status, done.stderr.count("NaN in eval mode"), torch.load("last.pt")["step"]) == (0, 1, 2)


def test_verify_lets_a_script_go_on_with_a_file_that_it_has_just_written(out, command, forks):
    before = "import os\nopen('out/a.txt', 'w').close()\nos.chmod('out/a.txt', 0o600)\nos.stat('out/a.txt')\n"
    before += "os.symlink('a.txt', 'out/b.txt')\nos.utime('out/ckpt_4.pt', (0, 0))\n"
    Path("train.py").write_text(before + Path("train.py").read_text())
    names = sorted(out.iterdir())
    assert forks("verify", out / "ckpt_4.pt", *command).status == 0
    assert (sorted(out.iterdir()), (out / "ckpt_4.pt").stat().st_mtime > 0) == (names, True)


SWEEP = """
import torch
for trial, rate in enumerate((torch.nan, 0.1)):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for step in range({saves}):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        torch.save(model.state_dict(), f"trial-{{trial}}-{{step}}.pt")
"""


@pytest.mark.parametrize(("saves", "goes_on"), [(1, True), (2, False)])
def test_a_run_that_diverges_at_once_may_write_its_first_save_and_no_second(out, command, forks, saves, goes_on):
    lone = SWEEP.replace("for trial, rate in enumerate((torch.nan, 0.1)):", "trial, rate = 0, torch.nan\nif True:")
    Path("train.py").write_text(lone.format(saves=saves))
    done = forks("run", *command[:3])
    assert (done.status == 0, Path("trial-0-0.pt").exists()) == (goes_on, True)
    assert ("have become NaN" in done.stderr, Path("trial-0-1.pt").exists()) == (True, False)


def test_a_sweep_goes_on_after_a_trial_that_diverges_at_once(out, command, forks):
    Path("train.py").write_text(SWEEP.format(saves=2))
    assert (forks("run", *command[:3]).status, Path("trial-1-1.pt").exists()) == (0, True)


@pytest.mark.parametrize(("after_load", "status"), [("", 1), ("; scheduler.total_steps = 32", 0)])
def test_verify_fails_a_one_cycle_that_the_load_makes_too_short(out, command, forks, after_load, status):
    script = Path("train.py")
    source = script.read_text().replace("CosineAnnealingLR(optimizer, 16)", "OneCycleLR(optimizer, 0.01, 16)")
    script.write_text(source)
    assert forks("run", *command[:3]).status == 0
    source = source.replace("0.01, 16)", "0.01, 32)")
    script.write_text(source.replace('step = saved["step"]', f'step = saved["step"]{after_load}'))
    done = forks("verify", out / "ckpt_4.pt", *command)
    assert ("it would raise there" in " ".join(done.stdout.split())) == bool(status)


ADVERSARIAL = """
import os, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
noise = torch.ones(8, 4, requires_grad=True)
model(noise).sum().backward()
torch.optim.Adam([noise]).step()
optimizer.step()
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
"""


def test_an_optimizer_for_an_input_is_not_taken_for_the_runs(forks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(ADVERSARIAL)
    forks("run", "--", sys.executable, "mine.py")
    resumed = forks("run", "--", sys.executable, "mine.py")
    assert ("resumed from last.pt" in resumed.stderr, "warning" in resumed.stderr) == (True, False)
    assert forks("verify", "last.pt", "--", sys.executable, "mine.py").status == 0


PHASES = """
import sys, torch
model, saved = torch.nn.Linear(2, 2), sys.argv[1:] and torch.load("last.pt")
optimizer = torch.optim.Adam([model.bias])
if saved:
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    optimizer = torch.optim.Adam(model.parameters() if sys.argv[1] == "unfreezes" else [model.bias])
model(torch.ones(2)).sum().backward()
optimizer.step()
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}, "last.pt")
"""


@pytest.mark.parametrize(("habit", "status"), [("unfreezes", 0), ("builds-it-again", 1)])
def test_a_new_optimizer_after_the_load_is_right_only_for_other_parameters(out, forks, habit, status):
    Path("phases.py").write_text(PHASES)
    forks("run", "--", sys.executable, "phases.py")
    assert forks("verify", "last.pt", "--", sys.executable, "phases.py", habit).status == status
