"""Checkpoints that SimpleTuner's hooks, optimizer, EMA and manager wrote."""

import json
import shutil

import pytest
import torch

from tests.support import WEIGHTS, Report, cli, contents, editing, editing_json
from tests.trainers import foreign_runs

STATE, EMA = "training_state.json", "transformer_ema/ema_model.pt"


@pytest.fixture
def folder(tmp_path):
    return foreign_runs.simpletuner(tmp_path / "any")


def latest(folder):
    foreign_runs.age(folder.parent)
    return cli("latest", folder.parent).stdout.strip().rpartition("/")[2]


def test_a_healthy_run_is_judged_and_left_alone(folder):
    before = contents(folder.parent)
    for path in (folder, folder.parent):
        assert Report("inspect", path, "--strict").exit_code == Report("repair", path, "--lossy").exit_code == 0
    assert (contents(folder.parent), latest(folder)) == (before, "checkpoint-4")


def test_a_copy_of_an_earlier_save_under_a_higher_name_shows_its_own_step(folder):
    copy = shutil.copytree(folder, folder.with_name("checkpoint-6"))
    with editing_json(folder / STATE) as state:
        state["global_step"] = 5
    with editing(folder / "optimizer.bin") as saved:
        for slot in saved["state"].values():
            slot["step"] += 1
    message = Report("inspect", copy.parent).finding("latest-fails")["message"]
    assert message == "checkpoint-6 is at step 4, and checkpoint-4 has got to 5"


def test_its_optimizer_without_a_state_is_not_called_8_bit(folder):
    with editing(folder / "optimizer.bin") as saved:
        saved["state"].clear()
    assert "a kind of Adam" in cli("inspect", folder).stdout


def test_a_name_without_a_number_makes_it_start_a_new_run(folder):
    shutil.copytree(folder, folder.with_name("checkpoint-best"))
    assert "start a new run" in Report("inspect", folder.parent).finding("latest-fails")["message"]


def test_latest_leaves_out_a_temporary_save_and_takes_a_rolling_one_for_the_same_step(folder):
    shutil.copytree(folder, folder.with_name("checkpoint-4-rolling"))
    (folder.with_name("checkpoint-6-tmp")).mkdir()
    assert (Report("inspect", folder.parent).exit_code, latest(folder)) == (0, "checkpoint-4")


@pytest.mark.parametrize("text", ["", "{}", None])
def test_a_step_file_without_the_step_is_written_again(folder, text):
    (folder / "training_state-photos.json").write_text('{"current_epoch": 3}')
    (folder / STATE).unlink() if text is None else (folder / STATE).write_text(text)
    assert Report("inspect", folder).exit_code == 1
    assert Report("repair", folder, "--lossy").exit_code == 0
    assert json.loads((folder / STATE).read_text()) == {"global_step": 4, "epoch_step": 4, "epoch": 3}


def test_a_step_file_from_an_earlier_save_gets_all_of_its_counts_back(folder):
    (folder / "training_state-photos.json").write_text('{"current_epoch": 3}')
    (folder / STATE).write_text(json.dumps({"global_step": 2, "epoch_step": 2, "epoch": 1}))
    assert Report("repair", folder).exit_code == 0
    assert json.loads((folder / STATE).read_text()) == {"global_step": 4, "epoch_step": 4, "epoch": 3}


def test_the_step_comes_from_the_file_and_the_scheduler_may_be_anywhere(folder):
    with editing(folder / "scheduler.bin") as scheduler:
        scheduler["last_epoch"] = 3
    report = Report("inspect", folder.rename(folder.with_name("best")), "--strict")
    assert (report.exit_code, report["checkpoint"]["step"]) == (0, 4)


def spoil(file):
    with editing(file) as ema:
        ema["shadow_params.3"].fill_(torch.nan)


@pytest.mark.parametrize(
    ("damage", "code"),
    [(foreign_runs.cut, "file-damaged"), (spoil, "weights-not-finite"), (lambda file: file.unlink(), "state-skipped")],
)
def test_an_ema_that_would_start_again_takes_a_decision(folder, damage, code):
    damage(folder / EMA)
    report = Report("inspect", folder)
    assert (report["verdict"], report.finding(code)["file"], latest(folder)) == ("needs-decision", EMA, "checkpoint-2")
    assert (Report("repair", folder, "--lossy")["verdict"], (folder / EMA).exists()) == ("resumes", False)


def test_a_datasets_state_is_missed_by_the_manifest(folder):
    with editing_json(folder / "checkpoint_manifest.json") as manifest:
        manifest["files"].append("training_state-photos.json")
    assert Report("inspect", folder).finding("state-skipped")["file"] == "training_state-photos.json"


def test_lycoris_weights_are_weights(folder):
    (folder / "lycoris_config.json").write_text('{"algo": "lokr"}')
    with editing(folder / WEIGHTS) as weights:
        parts = {"lora_A.weight": "lokr_w1", "lora_B.weight": "lokr_w2"}
        for key in list(weights):
            weights[f"lycoris_{key[12:-14].replace('.', '_')}.{parts[key[-13:]]}"] = weights.pop(key)
    shutil.rmtree(folder.with_name("checkpoint-2"))
    before, report = contents(folder), Report("repair", folder, "--lossy")
    assert (report["verdict"], report["checkpoint"]["kind"]) == ("resumes", "SimpleTuner LyCORIS")
    assert contents(folder) == before
    with editing(folder / WEIGHTS) as weights:
        weights[min(weights)].fill_(torch.nan)
    assert Report("inspect", folder)["verdict"] == "lost"


def test_another_scripts_training_state_is_not_taken_for_simpletuners(healthy):
    (healthy / STATE).write_text('{"step": 2}')
    assert "SimpleTuner" not in Report("inspect", healthy)["checkpoint"]["kind"]


def test_the_ema_of_the_save_before_is_found(folder):
    shutil.copy(folder.with_name("checkpoint-2") / EMA, folder / EMA)
    assert Report("inspect", folder).finding("state-mixed")["file"] == EMA
    assert Report("inspect", folder.with_name("checkpoint-2")).exit_code == 0
