"""ZeRO's files under another rank's name, or from another run."""

import shutil

import pytest
import torch

from tests.support import Report, editing
from tests.trainers.sharded.support import PARTITION, edit_states, sample

ADAPTER = "adapter_model.safetensors"


def ranks(folder, kind="optim"):
    return sorted(folder.glob(f"*/*zero_pp_rank_*_{kind}_states.pt"))


def swap(one, other):
    first, second = one.read_bytes(), other.read_bytes()
    one.write_bytes(second)
    other.write_bytes(first)


def forget_names(folder):
    """As when torch.save is given an open file."""
    for file in ranks(folder):
        edit_states(file.relative_to(folder), lambda _: None)(folder)


def assert_refused(folder, words):
    report = Report("inspect", folder)
    assert (report.exit_code, words in report.finding("shards-mixed")["message"]) == (1, True)
    plain = folder.parent / "plain"
    assert (Report("consolidate", folder, "--output", plain, "--lossy").exit_code, plain.exists()) == (1, False)


@pytest.mark.parametrize("cause", [swap, shutil.copyfile])
@pytest.mark.parametrize(
    ("name", "kind"),
    [("zero3-trainer-lora", "optim"), ("zero3-trainer", "optim"), ("zero2-bf16", "optim"), ("zero3-trainer", "model")],
)
def test_a_file_keeps_the_name_that_it_was_saved_under(tmp_path, name, kind, cause):
    folder = sample(name)(tmp_path / "checkpoint-2")
    cause(*ranks(folder, kind))
    assert_refused(folder, "was saved by rank")
    assert "shards-mixed" in Report("inspect", "--quick", folder).codes


@pytest.mark.parametrize("cause", [swap, shutil.copyfile])
@pytest.mark.parametrize(("name", "copy"), [("zero3-trainer-lora", ADAPTER), ("zero2-bf16", "model_states.pt")])
def test_without_names_a_copy_of_the_weights_tells(tmp_path, name, copy, cause):
    folder = sample(name)(tmp_path / "checkpoint-2")
    forget_names(folder)
    report = Report("inspect", folder)
    assert (report.codes, any("named for" in text for text in report["assumptions"])) == (set(), False)
    cause(*ranks(folder))
    assert_refused(folder, copy)


def test_with_no_evidence_the_names_are_an_assumption_but_twins_are_seen(tmp_path):
    folder = sample("zero3-trainer")(tmp_path / "checkpoint-2")
    forget_names(folder)
    assert any("named for" in text for text in Report("inspect", folder)["assumptions"])
    assert "named for" in str(Report("consolidate", folder, "--output", tmp_path / "trusted")["findings"])
    shutil.copyfile(*ranks(folder))
    assert_refused(folder, "hold the same weights")


def test_a_file_of_another_run_under_the_right_name_is_seen(tmp_path):
    folder = sample("zero3-trainer-lora")(tmp_path / "checkpoint-2")

    def other_weights(saved):
        partition = saved["optimizer_state_dict"]
        partition["fp32_flat_groups"][0] = partition["optimizer_state_dict"]["state"][0]["exp_avg"]

    edit_states(PARTITION.format(1), other_weights)(folder)
    assert_refused(folder, "holds other weights")


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.bfloat16,
        torch.Tensor.half,
        torch.zeros_like,
        lambda tensor: tensor * 1.5,
        lambda tensor: tensor + 1e-3,
    ],
)
def test_a_copy_that_is_rounded_or_of_other_weights_is_no_alarm(tmp_path, change):
    folder = sample("zero3-trainer-lora")(tmp_path / "checkpoint-2")
    with editing(folder / ADAPTER) as adapter:
        adapter.update({key: change(tensor) for key, tensor in adapter.items()})
    assert Report("inspect", folder).codes == set()
