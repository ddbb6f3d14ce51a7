"""Folders of checkpoints."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from ckptfix.store import activity
from tests.models import SD
from tests.support import WEIGHTS, Report, cli, contents, editing
from tests.trainer import Trainer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    run, trainer = tmp_path_factory.mktemp("saved"), Trainer(SD)
    for steps, step in ((2, 2), (7, 9), (1, 10)):
        trainer.train(steps).save(run / f"checkpoint-{step}")
    return run


@pytest.fixture
def run(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(activity, "_WATCH", 0.05)
    return shutil.copytree(saved, tmp_path / "out")


def spoil(*folders):
    for folder in folders:
        with editing(folder / WEIGHTS) as weights:
            next(iter(weights.values())).fill_(torch.nan)


def latest(run):
    result = cli("latest", run)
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
    for step in (9, 10):
        os.truncate(run / f"checkpoint-{step}/optimizer.bin", 100)
    assert Report("repair", run, "--lossy")["repaired"] == ["checkpoint-10"]


def test_with_none_yet_latest_prints_nothing_and_with_none_sound_a_path_that_fails(run, tmp_path):
    assert latest(tmp_path / "not-yet") == latest(tmp_path) == (0, "")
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
