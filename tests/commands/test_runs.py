"""Folders of checkpoints."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import ckptfix
from ckptfix.cli import dispatch
from ckptfix.cli.main import main
from ckptfix.commands import latest as newest
from ckptfix.store import activity
from tests.support import WEIGHTS, Report, cli, contents, editing, load
from tests.tiny_models import SD
from tests.trainer import Trainer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    run, trainer = tmp_path_factory.mktemp("saved"), Trainer(SD)
    for steps, step in ((2, 2), (7, 9), (1, 10)):
        trainer.train(steps).save(run / f"checkpoint-{step}")
    return run


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "out")


def test_automatic_names_are_not_taken_for_steps(run):
    for number, step in enumerate((2, 9, 10)):
        (run / f"checkpoint-{step}").rename(run / f"checkpoint_{number}")
    assert [row["step"] for row in Report("inspect", run)["checkpoints"]] == [2, 9, 10]


def spoil(*folders):
    for folder in folders:
        with editing(folder / WEIGHTS) as weights:
            next(iter(weights.values())).fill_(torch.nan)


def latest(run, *more):
    result = cli("latest", run, *more)
    return result.exit_code, result.stdout.strip()


def as_the_scripts_pick(run):
    names = (name for name in os.listdir(run) if name.startswith("checkpoint"))  # noqa: PTH208
    return max(names, key=lambda name: int(name.split("-")[1]))


def test_a_healthy_run_has_a_row_for_each_checkpoint_in_the_order_of_their_steps(run):
    report = Report("inspect", run, "--strict")
    assert (report.exit_code, report["latest"], latest(run)) == (0, str(run / "checkpoint-10"), (0, report["latest"]))
    assert [(row["step"], row["verdict"]) for row in report["checkpoints"]] == [(n, "resumes") for n in (2, 9, 10)]
    trained = Trainer(SD).resume(run / "checkpoint-9").parameters().values()
    norm = torch.cat([parameter.detach().flatten() for parameter in trained]).norm()
    assert report["checkpoints"][1]["weight_norm"] == pytest.approx(float(norm), rel=1e-5)
    assert cli("inspect", run).output.count("####") >= 3


def test_lost_checkpoints_are_skipped_and_set_aside_only_with_lossy(run):
    spoil(run / "checkpoint-9", run / "checkpoint-10")
    (run / "checkpoint-11").mkdir()
    (run / "checkpoint-2/scheduler.bin").unlink()
    before = contents(run)
    assert (Report("repair", run, "--lossy", "--dry-run").exit_code, contents(run)) == (0, before)
    report = Report("repair", run)
    assert (report.exit_code, report["repaired"], report["set_aside"]) == (1, ["checkpoint-2"], [])
    assert latest(run) == (0, str(run / "checkpoint-2"))
    assert "went bad by checkpoint-9" in " ".join(cli("inspect", run).output.split())

    report = Report("repair", run, "--lossy")
    assert (report.exit_code, report["set_aside"]) == (0, ["checkpoint-9", "checkpoint-10", "checkpoint-11"])
    assert as_the_scripts_pick(run) == "checkpoint-2"
    assert (Report("undo", run).exit_code, contents(run)) == (0, before)


def test_undo_never_overwrites_a_checkpoint_that_was_saved_again_and_clean_keeps_it(saved, run):
    spoil(run / "checkpoint-10")
    Report("repair", run, "--lossy")
    shutil.copytree(saved / "checkpoint-10", run / "checkpoint-10")
    before = contents(run)
    assert ("saved again since" in Report("undo", run)["error"], contents(run)) == (True, before)
    assert Report("clean", run)["bytes"] > 0
    assert contents(run) == contents(saved)


def test_only_the_checkpoint_to_go_on_from_gets_a_lossy_fix(run):
    for folder in run.iterdir():
        os.truncate(folder / "optimizer.bin", 100)
    assert Report("repair", run, "--lossy")["repaired"] == ["checkpoint-10"]


@pytest.mark.parametrize("kept", [[WEIGHTS], [WEIGHTS, "scheduler.bin", "random_states_0.pkl"]])
def test_a_whole_older_checkpoint_beats_a_warm_start(run, kept):
    for file in (run / "checkpoint-10").iterdir():
        if file.name not in kept:
            file.unlink()
    before = contents(run)
    result = cli("repair", run)
    assert (result.exit_code, contents(run)) == (1, before)
    assert f"Next: ckptfix repair {run} --lossy" in result.output
    assert latest(run) == (0, str(run / "checkpoint-9"))
    assert ckptfix.prepare_resume(run, lossy=True) == run / "checkpoint-9"
    assert (Report("repair", run, "--lossy").exit_code, as_the_scripts_pick(run)) == (0, "checkpoint-9")


def test_nan_moments_yield_to_a_whole_checkpoint_and_a_warm_start_is_told(run, tmp_path):
    with editing(run / "checkpoint-10/optimizer.bin") as saved:
        saved["state"][0]["exp_avg"].fill_(torch.nan)
    shutil.copytree(run / "checkpoint-10", tmp_path / "alone/checkpoint-10")
    assert (Report("repair", run, "--lossy").exit_code, as_the_scripts_pick(run)) == (0, "checkpoint-9")
    assert "Lossy: warm start" in " ".join(cli("repair", tmp_path / "alone", "--lossy").output.split())


def test_a_silent_fault_of_an_earlier_checkpoint_may_have_been_inherited(run):
    spoil(run / "checkpoint-9")
    assert "resumed from checkpoint-9" in Report("inspect", run).finding("unchecked")["message"]


def test_a_wrong_flag_stops_latest_and_the_run_and_never_causes_a_fallback(run):
    command = ["--", "python", "train_dreambooth_lora.py", "--output_dir", run, "--resume_from_checkpoint=latest"]
    command += (
        ["--train_text_encoder"] if any("text_encoder" in key for key in load(run / "checkpoint-2" / WEIGHTS)) else []
    )
    assert latest(run, *command) == (0, str(run / "checkpoint-10"))
    assert [Report(verb, run, *command).exit_code for verb in ("inspect", "repair")] == [0, 0]
    for verb in (["inspect"], ["repair"], ["repair", "--dry-run"]):
        assert Report(*verb, run, *command, "--rank=64").exit_code == 1
    torch.save(torch.amp.GradScaler("cpu").state_dict(), run / "checkpoint-9/scaler.pt")
    for flag in ("--rank=64", "--mixed_precision=fp16", f"--output_dir={run.parent}"):
        exit_code, path = latest(run, *command, flag)
        assert (exit_code, Path(path).name) == (1, "checkpoint-none")


def test_latest_does_not_go_back_past_a_checkpoint_that_only_needs_repair(run):
    (run / "checkpoint-10" / WEIGHTS).rename(run / "checkpoint-10" / WEIGHTS.replace(".", " (1)."))
    result = cli("latest", run)
    assert (result.exit_code, f"Next: ckptfix repair {run / 'checkpoint-10'}" in result.stderr) == (1, True)
    assert (Report("repair", run).exit_code, latest(run)) == (0, (0, str(run / "checkpoint-10")))


def test_a_run_is_judged_by_the_checkpoint_that_the_command_names(run):
    spoil(run / "checkpoint-10")
    command = ["--", "python", "train_dreambooth_lora.py", "--output_dir", run, "--resume_from_checkpoint"]
    command[3:3] = (
        ["--train_text_encoder"] if any("text_encoder" in key for key in load(run / "checkpoint-2" / WEIGHTS)) else []
    )
    names = ("checkpoint-9", "checkpoint-10", "checkpoint-9/", "checkpoint-8")
    assert [Report("inspect", run, *command, name).exit_code for name in names] == [0, 1, 1, 1]


@pytest.mark.parametrize(
    "names",
    [
        ["checkpoint_3", "checkpoint_4", "checkpoint_0"],
        ["a-000002-state", "a-000009-state", "a-000001-state"],
        ["epoch_2", "epoch_3", "epoch_1"],
        ["checkpoint-2", "checkpoint-9", "checkpoint-1"],
    ],
)
def test_the_save_that_has_trained_furthest_beats_the_highest_name(run, names):
    for name, step in zip(names, (2, 9, 10), strict=True):
        (run / f"checkpoint-{step}").rename(run / name)
    assert latest(run) == (0, str(run / names[-1]))
    assert ckptfix.prepare_resume(run) == run / names[-1]
    if "state" not in names[0]:
        assert "trained further" in Report("inspect", run).finding("latest-fails")["message"]


@pytest.mark.parametrize(
    "name",
    [
        "ckpt_4.pt",
        "checkpoints/epoch=0-step=4.ckpt",
        "backup/fourth/optimizer/optimizer.pt",
        "first-try/checkpoint-4/model.safetensors",
        "optimizer.pt",
        "checkpoint-500.zip",
    ],
)
def test_saves_of_other_trainers_are_never_taken_for_none_yet(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"step": 4}, tmp_path / name)
    exit_code, path = latest(tmp_path)
    assert (exit_code, Path(path).name) == (2, "checkpoint-none")


@pytest.mark.parametrize("name", ["checkpoint-11/state.msgpack", "checkpoint-11.zip"])
def test_a_newer_save_that_cannot_be_judged_is_not_skipped(run, name):
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).write_bytes(b"small")
    assert latest(run)[0] == 2
    assert Report("repair", run, "--lossy")["set_aside"] == []


def test_latest_prints_a_path_in_any_encoding_and_after_any_failure(run, monkeypatch):
    run = run.rename(run.with_name("\u732b"))
    result = CliRunner(charset="cp1252").invoke(main, ["latest", str(run)])
    assert result.stdout_bytes.strip() == os.fsencode(run / "checkpoint-10")
    strict = dispatch.LatestCommand("latest", params=main.commands["latest"].params)
    for words in ([], [""], [str(run), "--typo"]):
        assert "checkpoint-none" in CliRunner().invoke(strict, words).stdout
    monkeypatch.setattr(newest, "find", lambda *_: 1 / 0)
    assert "checkpoint-none" in CliRunner().invoke(main, ["latest", str(run)]).stdout


def test_with_none_yet_latest_prints_nothing_and_with_none_sound_a_path_that_fails(run, tmp_path):
    for name in ("logs/events", "latent_cache/0.pt", "learned_embeds-steps-5.safetensors"):
        (tmp_path / "new" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "new" / name).touch()
    assert latest(tmp_path / "not-yet") == latest(tmp_path / "new") == (0, "")
    spoil(*run.iterdir())
    before = contents(run)
    exit_code, path = latest(run)
    assert (exit_code, bool(path), (run / Path(path).name).exists()) == (1, True, False)
    assert (Report("repair", run, "--lossy")["verdict"], contents(run)) == ("lost", before)
    assert cli("latest", run, "--layout", "mine").stdout.strip() == path


@pytest.mark.parametrize("name", ["checkpoint-9.bak", "checkpoints", "checkpoint-10.zip"])
def test_a_name_that_crashes_latest_is_found(run, name):
    (run / name).mkdir()
    with pytest.raises((ValueError, IndexError)):
        as_the_scripts_pick(run)
    assert f"would crash on {name}" in Report("inspect", run).finding("latest-fails")["message"]
    assert latest(run) == (0, str(run / "checkpoint-10"))


def test_a_tie_and_a_run_that_stopped_learning_are_found(run):
    shutil.copytree(run / "checkpoint-10", run / "checkpoint-10-fixed")
    assert Report("inspect", run).codes == {"latest-fails"}
    (run / "checkpoint-10-fixed").rename(run / "checkpoint-20")
    assert "checkpoint-10 to checkpoint-20" in Report("inspect", run).finding("run-stalled")["message"]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="only Linux tells who has a file open")
def test_a_folder_that_is_being_written_is_never_touched(run):
    (run / "checkpoint-12").mkdir()
    with (run / "checkpoint-12" / WEIGHTS).open("wb"):
        before = contents(run)
        report = Report("repair", run, "--lossy")
        assert (report.exit_code, report["checkpoints"][-1]["being_written"], contents(run)) == (1, True, before)
        assert latest(run) == (0, str(run / "checkpoint-10"))
    assert Report("repair", run, "--lossy")["set_aside"] == ["checkpoint-12"]


def test_a_folder_that_changes_while_it_is_watched_is_being_written(run, monkeypatch):
    monkeypatch.setattr(activity.time, "sleep", lambda _: (run / "checkpoint-10/more").touch())
    assert activity.is_being_written(run / "checkpoint-10")
    assert not activity.is_being_written(run / "checkpoint-9")


def test_nothing_is_left_among_accelerates_automatic_names(run, tmp_path):
    folder = run.rename(tmp_path / "checkpoints")
    for index, step in enumerate((2, 9, 10)):
        (folder / f"checkpoint-{step}").rename(folder / f"checkpoint_{index}")
    spoil(folder / "checkpoint_2")
    assert Report("repair", folder, "--lossy")["set_aside"] == ["checkpoint_2"]
    assert sorted(path.name for path in folder.iterdir()) == ["checkpoint_0", "checkpoint_1"]
    assert Report("undo", folder)["restored"] == ["checkpoint_2"]


@pytest.mark.parametrize("time_of", [os.path.getctime, os.path.getmtime])
def test_a_script_that_takes_the_newest_folder_takes_the_same_one_after_each_change(run, time_of):
    def by_age():
        return [entry.name for entry in sorted(run.iterdir(), key=time_of)]

    (run / "checkpoint-2/scheduler.bin").unlink()
    spoil(run / "checkpoint-10")
    names = ["checkpoint-2", "checkpoint-9", "checkpoint-10"]
    for name in names:
        time.sleep(0.02)
        os.utime(run / name)
    for verb in ("repair", "undo", "repair", "clean"):
        assert (Report(verb, run / "checkpoint-2").exit_code, by_age()) == (0, names)
    assert (Report("repair", run, "--lossy").exit_code, by_age()) == (0, [".ckptfix", *names[:2]])
    assert (Report("undo", run).exit_code, by_age()) == (0, names)


def test_saves_with_other_names_are_not_taken_for_one_checkpoint(run):
    for number, step in enumerate((2, 9, 10)):
        (run / f"checkpoint-{step}").rename(run / f"fold_{number}")
    assert f"name one of them: {run / 'fold_2'}" in Report("inspect", run)["error"]


def test_a_temporary_folder_of_an_unfinished_save_does_not_hide_the_series(run):
    for step, name in ((2, "epoch_0"), (9, "epoch_1"), (10, "epoch_2.tmp")):
        (run / f"checkpoint-{step}").rename(run / name)
    (run / "epoch_2.tmp/random_states_0.pkl").unlink()
    assert latest(run) == (0, str(run / "epoch_1"))


def test_a_stray_name_is_only_a_note_for_a_script_that_finds_its_newest_save_by_itself(run, tmp_path):
    (run / "checkpoint-12.tmp").mkdir()
    (script := tmp_path / "mine.py").write_text("accelerator.load_state(my_newest(args.output_dir))")
    assert "latest-fails" in Report("inspect", run).codes
    assert Report("inspect", run, "--", "python", script).exit_code == 0


def test_the_report_on_a_run_says_how_its_newest_checkpoint_goes_on_in_the_data(run):
    assert "Data: The position in it is left to the script" in cli("inspect", run).output
