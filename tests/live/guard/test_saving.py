"""The hook at each save, and what later commands make of its record."""

import json
import shutil
from pathlib import Path

import pytest

from ckptfix import ResumeError
from tests.support import Report, cli, contents, editing

FIRST = Path("out/checkpoint-2")
RECORD = FIRST / ".ckptfix/record-v2/record.json"


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--fault", "goes NaN"], "4 of 4 trained weights have become NaN"),
        (["--fault", "scaler collapses", "--mixed_precision", "fp16"], "loss scale has fallen to 1e-12"),
    ],
)
@pytest.mark.parametrize("limit", [[], ["--limit", 1]])
def test_a_run_that_went_bad_stops_before_it_deletes_or_saves(train, flags, told, limit):
    with pytest.raises(ResumeError, match=told):
        train(*flags, *limit)
    assert [path.name for path in Path("out").iterdir()] == ["checkpoint-2"]
    assert Report("inspect", FIRST)["verdict"] == "resumes"


def test_a_healthy_run_rotates_as_ever(train):
    train("--steps", 6, "--limit", 1)
    assert [path.name for path in Path("out").iterdir()] == ["checkpoint-6"]


def test_the_record_names_each_slot_while_the_optimizer_is_unchanged(train):
    train("--steps", 2, "--order", "reversed")
    record = json.loads(RECORD.read_text())
    assert [slot["key"] for slot in record["optimizers"][0][0]] == ["2.weight", "2.bias", "0.weight", "0.bias"]
    assert (record["version"], record["processes"], "torch" in record["libraries"]) == (2, 1, True)
    report = Report("repair", FIRST)
    assert (report["checkpoint"]["optimizers"][0]["order"], report["written"], report.codes) == ("decided", [], set())
    with editing(FIRST / "optimizer.bin") as optimizer:
        optimizer["state"][0]["exp_avg"] += 1
    assert Report("inspect", FIRST)["checkpoint"]["optimizers"][0]["order"] == "unchecked"


def test_the_record_outlasts_undo_and_clean(train):
    train("--steps", 2)
    (FIRST / "optimizer.bin").rename(FIRST / "optimizer (1).bin")
    before = contents(FIRST)
    for verb in ("undo", "clean"):
        assert Report("repair", FIRST)["written"] == ["optimizer.bin"]
        assert cli(verb, FIRST).exit_code == 0
        assert verb == "clean" or contents(FIRST) == before
    assert RECORD.exists()


def test_a_record_of_version_1_still_names_the_slots_and_goes_at_the_next_save(train):
    train("--steps", 2, "--order", "reversed")
    record, old = json.loads(RECORD.read_text()), FIRST / ".ckptfix/record-v1/record.json"
    del record["position"]
    RECORD.parent.rename(old.parent)
    old.write_text(json.dumps(record | {"version": 1}))
    assert Report("inspect", FIRST)["checkpoint"]["optimizers"][0]["order"] == "decided"
    train("--steps", 2)
    assert (old.exists(), RECORD.exists()) == (False, True)


@pytest.mark.parametrize("text", ["", "[]", '{"version": 3}', '{"version": 2, "optimizers": [[[{"model": "x"}]]]}'])
def test_a_record_that_is_not_sound_is_none(train, text):
    train("--steps", 2)
    RECORD.write_text(text)
    assert Report("inspect", FIRST).codes == {"order-unconfirmed"}


def test_a_save_that_stops_while_it_overwrites_is_not_taken_for_a_checkpoint(train):
    train("--steps", 2, guard=None)
    shutil.copytree(FIRST, "out/checkpoint-4")
    with pytest.raises(OSError, match="No space"):
        train("--resume_from_checkpoint", "checkpoint-2", "--fault", "disk fills")
    report = Report("inspect", "out/checkpoint-4")
    assert (report["verdict"], report.finding("save-unfinished")["file"]) == ("lost", "model.safetensors")
    train("--resume_from_checkpoint", "checkpoint-2")
    assert Report("inspect", "out/checkpoint-4").codes == set()
