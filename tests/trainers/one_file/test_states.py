"""Checkpoints that a plain loop saves as one file."""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import Report, cli, contents, editing
from tests.trainers.one_file import plain_script


def resumed(file="out/ckpt_4.pt", steps=8):
    return plain_script.main(["--out", "resumed", "--steps", str(steps), "--resume", str(file)])


def unbroken(steps=8):
    return plain_script.main(["--out", "unbroken", "--steps", str(steps)])


def spoil(file):
    with editing(file) as saved:
        saved["model"]["0.weight"][0, 0] = torch.nan


def cut(file):
    file.write_bytes(file.read_bytes()[:-100])


def test_a_healthy_run_is_judged_and_left_alone(out, command):
    before = contents(out)
    for path in (out, out / "ckpt_4.pt"):
        for words in (["inspect", path, "--strict"], ["repair", path, "--lossy"], ["inspect", path, *command]):
            report = Report(*words)
            assert (report.exit_code, report["verdict"]) == (0, "resumes")
    assert (cli("latest", out).stdout, contents(out)) == ("out/ckpt_4.pt\n", before)


@pytest.mark.parametrize(
    ("name", "arrange"),
    [
        ("checkpoint.pth.tar", lambda m, o: {"state_dict": m, "optimizer": o, "epoch": 3, "best_acc1": torch.ones(())}),
        ("gan.pth", lambda m, o: {"G": m, "D": m, "opts": [o, o], "iter_num": 4}),
        ("a.ckpt", lambda m, o: {"models": {"unet": m}, "optim": {"unet": o}, "rng": {"cpu": torch.get_rng_state()}}),
        ("b.pt", lambda m, o: {"net": m, "opt": o, "metrics": {"loss": torch.full([2], torch.nan)}}),
        ("c.pt", lambda m, o: {"model_state_dict": m, "epoch": 3}),
        ("checkpoint-4/state.pt", lambda m, o: {"model": m, "optimizer": o}),
    ],
)
def test_the_parts_are_found_by_their_form(out, name, arrange):
    saved, file = torch.load(out / "ckpt_4.pt"), out.parent / "other" / name
    file.parent.mkdir(parents=True)
    torch.save(arrange(saved["model"], saved["optimizer"]), file)
    assert Report("inspect", file, "--strict")["verdict"] == "resumes"
    next(iter(saved["model"].values())).fill_(torch.nan)
    torch.save(arrange(saved["model"], saved["optimizer"]), file)
    assert Report("inspect", file).codes >= {"weights-not-finite"}


@pytest.mark.parametrize(("damage", "code"), [(cut, "file-damaged"), (spoil, "weights-not-finite")])
def test_a_lost_newest_file_is_passed_over_and_can_be_set_aside(out, damage, code):
    damage(out / "ckpt_4.pt")
    for file in out.iterdir():  # A file that has just changed is watched for a while, to see if it is being written.
        os.utime(file, (1000, 1000))
    before, report = contents(out), Report("inspect", out / "ckpt_4.pt")
    assert (report["verdict"], report.finding(code)["severity"]) == ("lost", "error")
    assert "ckptfix latest out" in cli("inspect", out / "ckpt_4.pt").stdout
    assert cli("latest", out).stdout == "out/ckpt_2.pt\n"
    assert (Report("repair", out).exit_code, contents(out)) == (1, before)
    assert Report("repair", out, "--lossy")["set_aside"] == ["ckpt_4.pt"]
    assert not (out / "ckpt_4.pt").exists()
    assert (Report("undo", out).exit_code, contents(out)) == (0, before)


def test_latest_goes_by_the_steps_in_the_files_and_not_by_names_or_times(out):
    (out / "ckpt_4.pt").rename(out / "a.pt")
    (out / "ckpt_2.pt").rename(out / "z.pt")
    os.utime(out / "z.pt")
    torch.save({"latents": torch.ones(3)}, out / "0001.pt")
    assert cli("latest", out).stdout == "out/a.pt\n"


def test_latest_does_not_choose_between_runs(out):
    os.utime(out / "ckpt_4.pt", (1, 1))
    result = cli("latest", out)
    assert (result.exit_code, "ckpt_2.pt was saved later" in " ".join(result.stderr.split())) == (2, True)


def test_nan_moments_become_a_warm_start_that_trains(out):
    with editing(out / "ckpt_4.pt") as saved:
        saved["optimizer"]["state"][0]["exp_avg"].fill_(torch.nan)
    assert np.isnan(resumed()["weights"]).any()
    assert Report("repair", out / "ckpt_4.pt").exit_code == 1
    assert Report("repair", out / "ckpt_4.pt", "--lossy").exit_code == 0
    result = resumed()
    assert (np.isfinite(result["weights"]).all(), result["rates"]) == (True, unbroken()["rates"][4:])


def test_a_wrappers_prefix_is_a_condition_that_rename_keys_removes(out):
    with editing(out / "ckpt_4.pt") as saved:
        saved["model"] = {f"_orig_mod.{key}": tensor for key, tensor in saved["model"].items()}
    before = contents(out)
    assert (Report("repair", out / "ckpt_4.pt")["verdict"], contents(out)) == ("resumes-if", before)
    assert Report("rename-keys", out / "ckpt_4.pt")["written"] == ["ckpt_4.pt"]
    assert resumed()["weights"] == unbroken()["weights"]


def test_what_the_safe_loader_refuses_is_changed_only_for_a_script_that_uses_it(out, command, tmp_path):
    with editing(out / "ckpt_4.pt") as saved:
        saved["best"] = np.float64(0.5)
    before = contents(out)
    assert (Report("repair", out / "ckpt_4.pt")["verdict"], contents(out)) == ("resumes-if", before)
    source = (tmp_path / "train.py").read_text()
    (tmp_path / "train.py").write_text(source.replace("load(args.resume)", "load(args.resume, weights_only=False)"))
    assert (Report("repair", out / "ckpt_4.pt", *command)["verdict"], contents(out)) == ("resumes", before)
    (tmp_path / "train.py").write_text(source)
    assert Report("repair", out / "ckpt_4.pt", *command)["written"] == ["ckpt_4.pt"]
    assert resumed()["weights"] == unbroken()["weights"]


def test_upcast_widens_weights_and_moments_and_keeps_the_scripts_objects(out):
    with editing(out / "ckpt_4.pt") as saved:
        saved["model"] = {key: tensor.bfloat16() for key, tensor in saved["model"].items()}
        saved["optimizer"]["state"][0]["exp_avg"] = saved["optimizer"]["state"][0]["exp_avg"].bfloat16()
        saved |= {"args": argparse.Namespace(lr=0.01), "numpy": np.random.get_state()}
    assert Report("upcast", out / "ckpt_4.pt").exit_code == 0
    widened = torch.load(out / "ckpt_4.pt", weights_only=False)
    assert widened["model"]["0.bias"].dtype == widened["optimizer"]["state"][0]["exp_avg"].dtype == torch.float32
    assert (widened["args"], list(widened["numpy"][1])) == (saved["args"], list(saved["numpy"][1]))


def test_set_moves_the_rate_and_the_step_of_a_cosine_schedule(out):
    shutil.copy(out / "ckpt_4.pt", out / "copy.pt")
    assert Report("set", out / "ckpt_4.pt", "--lr", 0.02).exit_code == 0
    assert resumed()["rates"] == pytest.approx([2 * rate for rate in unbroken()["rates"][4:]])
    assert Report("set", out / "copy.pt", "--step", 6).exit_code == 0
    assert resumed(out / "copy.pt")["rates"] == pytest.approx(unbroken()["rates"][6:])


def test_a_change_to_an_older_file_does_not_make_it_the_newest(out):
    os.utime(out / "ckpt_2.pt", (1000, 1000))
    os.utime(out / "ckpt_4.pt", (2000, 2000))
    assert Report("set", out / "ckpt_2.pt", "--lr", 0.02).exit_code == 0
    assert 1000 < (out / "ckpt_2.pt").stat().st_mtime < 2000
    assert (Report("undo", out).exit_code, (out / "ckpt_2.pt").stat().st_mtime) == (0, 1000)


def test_verify_without_the_script_steps_the_saved_optimizer_on_stand_ins(out):
    report = Report("verify", out / "ckpt_4.pt")
    assert (report.exit_code, report["strength"]) == (0, "stand-in")
    assert "AdamW takes the 4 saved states" in report["proved"]


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ([], None),
        (["--habit", "saves-first"], None),
        (["--habit", "clips"], None),
        (["--habit", "initialises-again"], "weights-not-restored"),
        (["--habit", "no-model"], "weights-not-restored"),
        (["--habit", "no-optimizer"], "moments-not-restored"),
        (["--habit", "no-scheduler"], "state-not-restored"),
        (["--resume", "out/ckpt_2.pt"], "load-failed"),
    ],
)
def test_verify_by_the_script_compares_what_it_has_loaded(out, command, forks, flags, code):
    before, done = contents(out), forks("verify", "--json", out / "ckpt_4.pt", *command, *flags)
    report = Report.of(done.report, done.status)
    errors = [finding["code"] for finding in report["findings"] if finding["severity"] == "error"]
    assert (report.exit_code, errors, contents(out)) == (int(bool(code)), [code] if code else [], before)


def test_verify_finds_a_weight_that_is_saved_as_python_numbers(out, command, forks):
    with editing(out / "ckpt_4.pt") as saved:
        saved["bias"] = [0.25, 0.5]
    assert forks("verify", "--json", out / "ckpt_4.pt", *command, "--habit", "takes-a-list").status == 0


def test_verify_names_the_parts_that_the_script_seems_not_to_load(out, command, forks):
    with editing(out / "ckpt_4.pt") as saved:
        saved["ema"] = {key: tensor / 2 for key, tensor in saved["model"].items()}
        saved["scaler"] = torch.amp.GradScaler("cpu").state_dict()
    unproved = forks("verify", "--json", out / "ckpt_4.pt", *command).report["not_proved"]
    assert [text.partition(",")[0] for text in unproved[:-1]] == [
        "ckpt_4.pt['ema']",
        "ckpt_4.pt['scaler']",
    ]


@pytest.mark.parametrize(("name", "beside"), [("teacher", {"n_averaged": torch.tensor(4)}), ("model_ema", {})])
def test_the_module_of_an_average_is_no_wrapper(out, name, beside):
    with editing(out / "ckpt_4.pt") as saved:
        saved[name] = beside | {f"module.{key}": tensor / 2 for key, tensor in saved["model"].items()}
    assert Report("inspect", out / "ckpt_4.pt")["verdict"] == "resumes"
    assert Report("rename-keys", out / "ckpt_4.pt")["written"] == []


def test_an_observer_that_has_seen_no_data_is_healthy(out):
    with editing(out / "ckpt_4.pt") as saved:
        saved["model"]["0.weight_fake_quant.activation_post_process.min_val"] = torch.tensor(torch.inf)
    assert Report("inspect", out / "ckpt_4.pt")["verdict"] == "resumes"


@pytest.mark.parametrize("kind", ["CosineAnnealingLR", "StepLR"])
def test_a_group_that_was_added_after_the_scheduler_is_no_fault(tmp_path, kind):
    model = plain_script.build()[0]
    optimizer = torch.optim.AdamW(model[2].parameters())
    scheduler = getattr(torch.optim.lr_scheduler, kind)(optimizer, 8)
    optimizer.add_param_group({"params": model[0].parameters()})
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": 1}, tmp_path / "last.pt")
    assert Report("inspect", tmp_path / "last.pt").exit_code == 0


def test_the_rate_is_set_under_a_plateau_scheduler(out):
    with editing(out / "ckpt_4.pt") as saved:
        saved["scheduler"] = torch.optim.lr_scheduler.ReduceLROnPlateau(plain_script.build()[1]).state_dict()
        saved["scheduler"]["_last_lr"] = [saved["optimizer"]["param_groups"][0]["lr"]]
        del saved["optimizer"]["param_groups"][0]["initial_lr"]
    assert Report("set", out / "ckpt_4.pt", "--lr", 0.5).exit_code == 0
    assert torch.load(out / "ckpt_4.pt")["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.5)


def test_latest_does_not_pass_over_the_save_of_a_second_attempt(out):
    (out / "ckpt_4.pt").rename(out / "last.ckpt")
    (out / "ckpt_2.pt").rename(out / "last-v1.ckpt").touch()
    assert "last-v1.ckpt was saved later" in " ".join(cli("latest", out).stderr.split())


@pytest.mark.parametrize(
    ("flags", "exit_code", "told"),
    [("", 0, None), ("--strength 32", 1, "--strength was 8 and is 32"), ("--width 7", 0, "--width was 6 and is 7")],
)
def test_the_command_is_compared_with_the_arguments_in_the_file(out, flags, exit_code, told):
    with editing(out / "ckpt_4.pt") as saved:
        saved["model"] = {key.replace("0.", "0.lora_A."): tensor for key, tensor in saved["model"].items()}
        saved["args"] = {"strength": 8, "width": 6}
    (out / "ckpt_2.pt").unlink()
    declared = "p.add_argument('--strength', type=int, default=8)\np.add_argument('--width', type=int, default=6)\n"
    Path("mine.py").write_text(f"{declared}LoraConfig(lora_alpha=args.strength)")
    report = Report("inspect", out / "ckpt_4.pt", "--", "python", "mine.py", *flags.split())
    notes = [found["message"] for found in report["findings"] if "run's arguments" in found["message"]]
    assert (report.exit_code, [told in note for note in notes]) == (exit_code, [True] if told else [])
    Path("mine.py").write_text(f"{declared}args = saved['args']\nLoraConfig(lora_alpha=args.strength)")
    assert Report("inspect", out / "ckpt_4.pt", "--", "python", "mine.py", *flags.split()).exit_code == 0


@pytest.mark.parametrize(("name", "exit_code"), [("adamw", 0), ("sgd", 1)])
def test_a_flag_that_names_another_optimizer_is_found(out, name, exit_code):
    Path("mine.py").write_text("parser.add_argument('--opt')")
    assert Report("inspect", out / "ckpt_4.pt", "--", "python", "mine.py", "--opt", name).exit_code == exit_code
