"""What the hook's record still says of a checkpoint that `set` has changed."""

import pytest

from tests.live.guard.test_saving import FIRST
from tests.support import Report, editing

TWO = ["--", "torchrun", "--nproc_per_node", 2, "train.py"]


def order(folder):
    return Report("inspect", folder)["checkpoint"]["optimizers"][0]["order"]


def test_the_recorded_names_outlast_set_and_no_other_change(train):
    train("--steps", 2, "--order", "reversed")
    Report("set", FIRST, "--lr", 0.5)
    report = Report("set", FIRST, "--step", 7)
    assert (report["checkpoint"]["optimizers"][0]["order"], order("out/checkpoint-7")) == ("decided", "decided")
    Report("undo", FIRST)
    assert order(FIRST) == "decided"
    with editing(FIRST.with_name("checkpoint-7") / "optimizer.bin") as optimizer:
        optimizer["state"][0]["exp_avg"] += 1
    assert order("out/checkpoint-7") == "unchecked"


def test_the_recorded_count_of_processes_gives_way_to_set_and_comes_back_with_undo(train):
    train("--steps", 2)
    Report("set", FIRST, "--lr", 0.5)
    assert "processes-differ" in Report("inspect", FIRST, *TWO).codes
    Report("set", FIRST, "--num-processes", 2)
    assert "processes-differ" not in Report("inspect", FIRST, *TWO).codes
    Report("undo", FIRST)
    assert "processes-differ" in Report("inspect", FIRST, *TWO).codes


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "files": 3}', '{"version": 2, "files": {}}'])
def test_a_list_of_heirs_that_is_not_sound_is_none(train, text):
    train("--steps", 2, "--order", "reversed")
    Report("set", FIRST, "--lr", 0.5)
    (FIRST / ".ckptfix/record-v1/heirs.json").write_text(text)
    assert order(FIRST) == "unchecked"
