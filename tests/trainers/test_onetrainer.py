"""Backups that OneTrainer's saver wrote."""

import json
import shutil

import pytest
import torch

from tests.support import Report, cli, contents, editing, editing_json
from tests.trainers import foreign_runs
from tests.trainers.foreign_runs import BACKUPS

LORA, OPTIMIZER, EMA, META = "lora/lora.safetensors", "optimizer/optimizer.pt", "ema/ema.pt", "meta.json"


@pytest.fixture
def backup(tmp_path):
    return foreign_runs.onetrainer(tmp_path / "any")


def latest(backup):
    foreign_runs.age(backup.parent)
    return cli("latest", backup.parents[1]).stdout.strip().rpartition("/")[2]


def configure(backup, **settings):
    (backup / "onetrainer_config").mkdir()
    config = {"training_method": "LORA", "ema": "GPU"} | settings
    (backup / "onetrainer_config/args.json").write_text(json.dumps(config))


def test_a_healthy_workspace_is_judged_and_left_alone(backup):
    before = contents(backup.parents[1])
    for path in (backup, *backup.parents[:2]):
        assert Report("inspect", path, "--strict").exit_code == Report("repair", path, "--lossy").exit_code == 0
    assert (contents(backup.parents[1]), latest(backup)) == (before, BACKUPS[1])


@pytest.mark.parametrize("damage", [foreign_runs.cut, lambda file: file.unlink()])
@pytest.mark.parametrize("file", [LORA, OPTIMIZER, EMA, META])
def test_a_backup_that_is_not_whole_is_named_and_passed_over(backup, file, damage):
    damage(backup / file)
    report = Report("inspect", backup)
    assert (report.exit_code, report["findings"][0]["file"], latest(backup)) == (1, file, BACKUPS[0])
    assert Report("inspect", backup.parent).exit_code == 1


def test_a_backup_that_was_cut_short_is_set_aside_so_that_onetrainer_takes_the_one_before(backup):
    for name in ("optimizer", "ema"):
        shutil.rmtree(backup / name)
    (backup / META).unlink()
    foreign_runs.age(backup.parent)
    assert Report("repair", backup.parent, "--lossy")["set_aside"] == [BACKUPS[1]]
    assert max(folder.name for folder in backup.parent.iterdir()) == BACKUPS[0]


def test_a_lost_step_file_is_written_from_the_name(backup):
    original = json.loads((backup / META).read_text())
    (backup / META).unlink()
    assert (Report("repair", backup).exit_code, json.loads((backup / META).read_text())) == (0, original)


def test_an_earlier_backups_step_file_gets_all_of_its_counts_back(backup):
    original = json.loads((backup / META).read_text())
    shutil.copy(backup.with_name(BACKUPS[0]) / META, backup / META)
    assert (Report("repair", backup).exit_code, json.loads((backup / META).read_text())) == (0, original)


def test_a_whole_backup_beats_a_newer_one_that_has_lost_its_ema(backup):
    (backup / EMA).unlink()
    assert (Report("repair", backup.parent, "--lossy").exit_code, backup.exists()) == (0, False)


def test_an_ema_that_was_turned_off_is_not_missed(backup):
    configure(backup, ema="OFF")
    (backup / EMA).unlink()
    assert Report("inspect", backup, "--strict").exit_code == 0


def test_its_step_counts_batches(backup):
    configure(backup, gradient_accumulation_steps=2)
    with editing_json(backup / META) as meta:
        meta["train_progress"]["global_step"] = 8
    assert Report("inspect", backup.rename(backup.with_name("2026-08-21-backup-8-0-8")), "--strict").exit_code == 0


def test_an_earlier_backups_optimizer_is_found(backup):
    shutil.copy(backup.with_name(BACKUPS[0]) / OPTIMIZER, backup / OPTIMIZER)
    assert Report("inspect", backup).finding("step-disputed")["file"] == OPTIMIZER


def test_nan_moments_are_left_to_onetrainer_to_start_again(backup):
    with editing(backup / OPTIMIZER) as optimizer:
        optimizer["state"][0]["exp_avg"].fill_(torch.nan)
    assert (Report("repair", backup, "--lossy")["verdict"], (backup / OPTIMIZER).exists()) == ("resumes", False)


def test_a_folder_that_onetrainer_would_take_for_its_last_backup_is_named(backup):
    backup.with_name("old").mkdir()
    assert Report("inspect", backup.parent).finding("latest-fails")["file"] == "old"


@pytest.mark.parametrize(("file", "code", "exit_code"), [(LORA, "state-mixed", 1), (EMA, "unchecked", 0)])
def test_a_file_of_the_backup_before_is_named(backup, file, code, exit_code):
    shutil.copy(backup.with_name(BACKUPS[0]) / file, backup / file)
    report = Report("inspect", backup)
    assert any(found["code"] == code and BACKUPS[0] in found["message"] for found in report["findings"])
    assert (report.exit_code, Report("inspect", backup.with_name(BACKUPS[0])).exit_code) == (exit_code, 0)
