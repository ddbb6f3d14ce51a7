"""The position in the record: what inspect and verify make of it, and what it outlasts."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from ckptfix.store import record
from tests.live.data import train as script
from tests.support import Report, cli

SAVED = Path("out/checkpoint-7")
COMMAND = ["--", sys.executable, script.__file__, "--resume_from_checkpoint", SAVED]


def data(*words):
    return Report("inspect", SAVED, *words)["checkpoint"]["data"]


def test_inspect_says_where_it_goes_on_and_whether_exactly(train):
    train("--stop_at", 7)
    assert data() == {"exact": True, "next_batch": 3, "batches": 5, "reasons": []}
    shown = " ".join(cli("inspect", SAVED).stdout.split())
    assert "it goes on at batch 3 of 5, unless the script finds its own place or the hook finds" in shown
    assert data(*COMMAND, "--batch_size", 3)["reasons"] == ["the batch size is 3, and was 2"]


@pytest.mark.parametrize(
    ("loop", "exact", "inexact"),
    [("stepping_by_epoch", 7, 5), ("stepping_on_the_same_line", 7, 5), ("decaying_by_hand", 5, 7)],
)
def test_a_save_on_the_wrong_side_of_an_epochs_own_step_is_not_called_exact(train, loop, exact, inexact):
    train("--loop", loop, "--stop_at", 7)
    found = {step: Report("inspect", f"out/checkpoint-{step}")["checkpoint"]["data"] for step in (5, 7)}
    assert (found[exact]["exact"], "once an epoch" in found[inexact]["reasons"][0]) == (True, True)


@pytest.mark.parametrize(
    ("flags", "guard", "next_batch", "reason"),
    [
        ([], False, None, "only a save under `ckptfix run`"),
        (["--validates"], True, 3, "it was stopped before its next step"),
        (["--loop", "reordering_its_dataset", "--samples", 20], True, 8, "the script changes its dataset"),
        (["--loop", "with_a_curriculum"], True, 3, "the script changes its dataset"),
        (["--loop", "with_negative_samples"], True, 3, "the script changes its dataset"),
        (["--loop", "with_a_second_stream"], True, 3, "also takes data from `extra`"),
        (["--loop", "drawing_on_first_use"], True, 3, "draws `noise` when it first needs it"),
        (["--loop", "freezing_once"], True, 3, "changed its frozen layers"),
        (["--loop", "validating_a_batch_at_a_time"], True, 3, "another data loader starts again"),
        (["--loop", "staying_in_eval_mode"], True, 3, "between train and eval mode"),
        (["--unseeded"], True, 3, "the script sets no seed"),
        (["--loop", "skipping_with_accelerate"], True, None, "the script skips batches itself"),
    ],
)
def test_inspect_says_why_it_will_not_be_exact(train, flags, guard, next_batch, reason):
    train("--stop_at", 7, *flags, guard=guard)
    found = data()
    assert (found["exact"], found["next_batch"], reason in found["reasons"][-1]) == (False, next_batch, True)


def test_the_position_outlasts_a_repair_in_a_copy(train, twin):
    train("--stop_at", 7, "--output_dir", "first")
    Path("first/checkpoint-7/optimizer.bin").rename("first/checkpoint-7/optimizer (1).bin")
    assert Report("repair", "first/checkpoint-7", "--output", SAVED)["written"] == ["optimizer.bin"]
    assert train()["weights"] == twin()["weights"]


def test_a_warm_start_goes_on_with_the_right_samples_and_is_not_called_exact(train, twin):
    train("--stop_at", 7)
    (SAVED / "optimizer.bin").unlink()
    assert Report("repair", SAVED).exit_code == 0
    assert data()["reasons"] == ["the optimizer has no history"]
    assert train()["seen"] == twin()["seen"][7:]


def test_the_record_stands_in_for_a_lost_random_state(train, twin):
    train("--stop_at", 7)
    (SAVED / "random_states_0.pkl").unlink()
    assert train()["weights"] == twin()["weights"]


def test_the_record_of_another_save_gives_no_position(train):
    train("--stop_at", 7)
    shutil.copy(Path("out/checkpoint-6", record.FILE), SAVED / record.FILE)
    assert data()["next_batch"] is None


@pytest.mark.parametrize("spoilt", [{"taken": "2"}, {"taken": 9}, {"at_start": {"torch": "AAAA"}}, {"at_start": []}])
def test_a_malformed_position_is_none_and_the_rest_of_the_record_still_counts(train, spoilt):
    train("--stop_at", 7)
    value = json.loads((SAVED / record.FILE).read_text())
    value["position"]["ranks"][0]["place"] |= spoilt
    (SAVED / record.FILE).write_text(json.dumps(value))
    checkpoint = Report("inspect", SAVED)["checkpoint"]
    assert (checkpoint["data"]["next_batch"], checkpoint["optimizers"][0]["order"]) == (None, "decided")


def test_the_record_holds_no_path_even_where_the_sampler_does(train, monkeypatch):
    real = script.Buckets.__iter__

    def with_paths(self):
        self.by_file = {str(Path.cwd()): self.batches}
        self.labelled = [(self.batches[0][0], str(Path.cwd()))]
        return real(self)

    monkeypatch.setattr(script.Buckets, "__iter__", with_paths)
    train("--stop_at", 7, "--sampler", "buckets")
    assert Path.cwd().name not in repr(record.read(SAVED))
    assert "sampler.batches" in record.read(SAVED).position.place.at_start


@pytest.mark.parametrize(
    ("flags", "key", "text"),
    [
        ([], "proved", "the data goes on at batch 3 of 5, with the recorded samples and values"),
        (["--shift", "1"], "not_proved", "the same indices give other values"),
    ],
)
def test_verify_checks_the_next_batch(train, forks, flags, key, text):
    train("--stop_at", 7)
    output = forks("verify", "--json", SAVED, *COMMAND, "--output_dir", "out", *flags)
    assert any(text in line for line in json.loads(output.stdout)[key]), output.stdout
    assert ("an exact resume" in json.loads(output.stdout)["guessed"]) == (key == "not_proved")


def test_verify_takes_the_seed_at_the_same_moment_as_the_hook(train, forks):
    train("--stop_at", 7, "--seeds_again")
    output = forks("verify", "--json", SAVED, *COMMAND, "--output_dir", "out", "--seeds_again")
    assert "the data goes on at batch 3 of 5" in str(output.report["proved"])
