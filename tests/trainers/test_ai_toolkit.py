"""A real ai-toolkit job. `taken` restates its choice of a file, and `inspect` must agree with that."""

import os
import re
import shutil
from functools import partial

import pytest
import torch
from safetensors import safe_open

from tests.support import Report, cli, contents, editing
from tests.trainers import foreign_runs

SECOND, FOURTH, FINAL = foreign_runs.JOB_FILES


@pytest.fixture
def job(tmp_path):
    return foreign_runs.ai_toolkit(tmp_path / "output" / "mylora")


def taken(job):
    return max(job.glob("mylora*"), key=os.path.getctime).name


def spoil(file, value=torch.nan):
    with safe_open(file, "pt") as opened:
        header = opened.metadata()
    with editing(file, header) as weights:
        weights[min(weights)].fill_(value)


def count_steps(job, steps):
    with editing(job / "optimizer.pt") as optimizer:
        for state in optimizer["state"].values():
            state["step"].fill_(steps)


def written_at(job, **hours):
    for name, hour in zip((SECOND, FOURTH, FINAL, "optimizer.pt"), hours.values(), strict=True):
        os.utime(job / name, (0, 3600 * hour))
    foreign_runs.renew(job / SECOND, job / FOURTH, job / FINAL)


def test_a_healthy_job_is_judged_and_left_alone(job):
    before, times = contents(job), [file.stat().st_ctime for file in job.iterdir()]
    for path in (job, job.parent):
        assert Report("inspect", path, "--strict").exit_code == Report("repair", path, "--lossy").exit_code == 0
        assert cli("latest", path).stdout == f"{job / FINAL}\n"
    assert (contents(job), [file.stat().st_ctime for file in job.iterdir()]) == (before, times)


def test_the_file_that_latest_prints_stands_for_its_job(job):
    assert Report("inspect", job / FINAL).exit_code == Report("verify", job / FINAL).exit_code == 0
    spoil(job / FINAL)
    before = contents(job)
    assert Report("repair", job / FINAL, "--lossy").exit_code == 0
    assert (cli("undo", job).exit_code, contents(job)) == (0, before)


def test_a_checkpoint_that_was_rebuilt_in_a_job_does_not_hide_the_job(job, healthy):
    shutil.copytree(healthy, job / "checkpoint-2")
    spoil(job / FINAL)
    assert "weights-not-finite" in Report("inspect", job).codes


def test_an_exact_copy_of_the_newest_save_may_be_taken_in_its_place(job):
    foreign_runs.renew(shutil.copy(job / FINAL, job / "mylora (copy).safetensors"))
    assert (taken(job), Report("inspect", job).exit_code) == ("mylora (copy).safetensors", 0)


@pytest.mark.parametrize("name", [SECOND, "mylora_backup.zip"])
def test_a_file_that_a_copy_made_the_newest_is_put_behind_without_changing_a_byte(job, name):
    (job / name).touch()
    foreign_runs.renew(job / name)
    before = contents(job)
    assert (taken(job), Report("inspect", job).finding("newest-wrong")["file"]) == (name, name)
    assert cli("latest", job).exit_code == 1
    assert (Report("repair", job)["verdict"], taken(job), contents(job)) == ("resumes", FINAL, before)
    assert sorted(job.glob("*.safetensors"), key=os.path.getctime) == [job / SECOND, job / FOURTH, job / FINAL]


def test_a_change_to_an_older_file_its_undo_and_an_export_leave_the_right_one_newest(job):
    assert (Report("upcast", job / SECOND)["written"], taken(job)) == ([SECOND], FINAL)
    assert (Report("undo", job / SECOND).exit_code, taken(job)) == (0, FINAL)
    exported = Report("export", job / SECOND, "--to", "diffusers", "--output", job / "mylora-2")
    assert (exported.exit_code, taken(job)) == (0, FINAL)


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (spoil, "weights-not-finite"),
        (foreign_runs.cut, "file-damaged"),
        (partial(spoil, value=900), "weights-exploded"),
    ],
)
def test_unfit_saves_are_set_aside_with_their_optimizer_and_undo_brings_them_back(job, damage, code):
    for name in (FOURTH, FINAL):
        damage(job / name)
    before, report = contents(job), Report("inspect", job)
    assert {finding["file"] for finding in report["findings"] if finding["code"] == code} == {FOURTH, FINAL}
    assert (report["verdict"], Report("repair", job).exit_code, contents(job)) == ("needs-decision", 1, before)
    assert (Report("repair", job, "--lossy")["verdict"], taken(job)) == ("resumes", SECOND)
    assert not (job / "optimizer.pt").exists()
    assert (Report("undo", job).exit_code, contents(job), taken(job)) == (0, before, FINAL)


@pytest.mark.parametrize(("value", "verdict"), [(torch.nan, "lost"), (20_000, "needs-decision")])
def test_a_job_with_no_sound_save_is_not_repaired(job, value, verdict):
    for name in foreign_runs.JOB_FILES:
        spoil(job / name, value)
    assert Report("repair", job, "--lossy")["verdict"] == verdict


def test_a_damaged_optimizer_takes_a_decision_and_a_copy_resumes_from_the_right_file(job, tmp_path):
    foreign_runs.cut(job / "optimizer.pt")
    assert Report("inspect", job).finding("file-damaged")["file"] == "optimizer.pt"
    assert "It would resume WRONGLY" in cli("inspect", job).output
    assert Report("repair", job, "--lossy", "--output", tmp_path / "copy")["verdict"] == "resumes"
    assert (taken(tmp_path / "copy"), Report("inspect", tmp_path / "copy").exit_code) == (FINAL, 0)


def test_an_optimizer_that_is_a_save_behind_takes_the_job_back_to_that_save(job):
    count_steps(job, 3)
    assert SECOND in Report("inspect", job).finding("optimizer-stale")["message"]
    assert (Report("repair", job, "--lossy")["verdict"], taken(job)) == ("resumes", SECOND)
    assert (job / "optimizer.pt").exists()


@pytest.mark.parametrize("steps", [3, 40])
def test_the_times_that_training_left_outweigh_the_optimizers_count(job, steps):
    count_steps(job, steps)
    assert Report("inspect", job).exit_code == 1
    written_at(job, second=1, fourth=2, final=2.001, optimizer=2.002)
    assert Report("inspect", job).exit_code == 0


def test_each_resume_may_put_the_optimizer_one_step_ahead(job):
    count_steps(job, 7)
    report = Report("inspect", job)
    assert (report.exit_code, "has been resumed" in report.finding("unchecked")["message"]) == (0, True)


def test_saves_that_are_seconds_apart_tell_whose_the_optimizer_is_unless_a_copy_explains_them(job):
    count_steps(job, 40)
    written_at(job, second=1, fourth=1.001, final=1.002, optimizer=1.00201)
    assert Report("inspect", job).exit_code == 0
    written_at(job, second=1, fourth=1.001, final=1.002, optimizer=1.004)
    assert Report("inspect", job).exit_code == 1


def test_a_renamed_copy_is_a_job_of_its_own(job):
    for name in foreign_runs.JOB_FILES:
        (job / name).rename(job / name.replace("mylora", "v2"))
    foreign_runs.renew(job / SECOND.replace("mylora", "v2"))
    assert "newest-wrong" in Report("inspect", job.rename(job.with_name("v2"))).codes


def test_a_job_that_went_back_and_trained_on_stays_at_its_newest_save(job):
    written_at(job, second=3, fourth=1, final=1.001, optimizer=3.001)
    assert (Report("repair", job)["verdict"], taken(job)) == ("resumes", SECOND)


def test_a_folder_of_downloaded_loras_is_no_job(job, tmp_path):
    shutil.copytree(job, tmp_path / "loras", ignore=shutil.ignore_patterns("*.pt", "*.yaml"))
    assert "ai-toolkit job" not in cli("inspect", tmp_path / "loras").output


def test_a_folder_of_several_jobs_asks_for_one(job):
    other = foreign_runs.ai_toolkit(job.parent / "other")
    assert f"several runs; name one of them: {job} or {other}" in Report("inspect", job.parent)["error"]


@pytest.mark.parametrize(
    ("old", "new", "needs"),
    [
        ("steps: 5", "steps: 50", None),
        ("name: mylora", "name: other", "set `name: mylora`"),
        ("training_folder: output", "training_folder: other", "set `training_folder: /"),
        ("steps: 5", "steps: 50\n      start_step: 0", "take out `start_step`"),
        ("type: lora", "type: lora\n      transformer_only: false", "set `transformer_only: true`"),
        ("train_text_encoder: false", "train_text_encoder: true", "set `train_text_encoder: false`"),
        ("type: lora", "type: lora\n      network_kwargs: {only_if_contains: [single]}", "set `only_if_contains: []`"),
    ],
)
def test_a_config_that_leads_elsewhere_or_to_other_layers_is_named(job, tmp_path, monkeypatch, old, new, needs):
    monkeypatch.chdir(tmp_path)
    text = re.sub("training_folder: .*", "training_folder: output", (job / "config.yaml").read_text())
    (tmp_path / "run.py").touch()
    (tmp_path / "job.yaml").write_text(text.replace(old, new))
    report = Report("inspect", job, "--", "python", "run.py", "job.yaml")
    assert report.finding("config-differs")["needs"].startswith(needs) if needs else report.exit_code == 0


def test_a_training_folder_with_lora_in_its_path_hides_the_saves(job):
    text = (job / "config.yaml").read_text()
    (job / "config.yaml").write_text(re.sub("training_folder: .*", "training_folder: Flux_LoRA", text))
    assert "has `_LoRA` in its path" in Report("inspect", job).finding("config-differs")["message"]


def test_a_copy_under_a_new_name_does_not_find_the_saves_of_the_old_one(job):
    copy = shutil.copytree(job, job.with_name("mylora_v2"))
    (copy / "config.yaml").write_text((job / "config.yaml").read_text().replace("name: mylora", "name: mylora_v2"))
    assert "would not find the saves of mylora" in Report("inspect", copy).finding("config-differs")["message"]
    for file in copy.glob("mylora*"):
        file.rename(file.with_name(file.name.replace("mylora", "mylora_v2")))
    assert Report("repair", copy)["verdict"] == "resumes"
