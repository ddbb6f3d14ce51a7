"""kohya's `*-state` folders, from one that `train_network.py` wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ckptfix.models import kohya_keys
from ckptfix.models.optimizers import unordered
from tests.support import Report, cli, editing, environment, load
from tests.trainers.kohya.outputs import musubi, with_notes
from tests.trainers.transformers.runs import KOHYA, kohya, stating

NOTE = "train_state.json"


@pytest.fixture
def folder():
    return kohya(Path("out/any"))


def test_a_real_state_is_healthy_and_its_order_is_that_of_the_live_run():
    report = Report("inspect", KOHYA, "--strict")
    assert (report.exit_code, report["findings"], report["checkpoint"]["step"]) == (0, [], 2)
    assert "moments fit" in report["checkpoint"]["optimizers"][0]["evidence"]
    true = [kohya_keys.name(key) for key in KOHYA.with_name("kohya-order.txt").read_text().split()]
    assert list(kohya_keys.order(sorted(true, key=str))) == true


@pytest.mark.parametrize(
    ("recorded", "taken", "position", "verdict", "step"),
    [
        (2, 500, 500, "repairable", 500),  # It was resumed at 498.
        (2, 500, 2000, "repairable", 500),  # On four processes.
        (900, 500, 500, "repairable", 500),
        (500, 500, 1000, "resumes", 500),
        (500, 100, 500, "resumes", 500),  # The optimizer was started again.
        (2, 500, 700, "needs-decision", 2),
    ],
)
def test_the_step_is_corrected_only_where_the_counters_agree(folder, recorded, taken, position, verdict, step):
    stating(NOTE, current_step=recorded)(folder)
    with editing(folder / "optimizer.bin") as optimizer, editing(folder / "scheduler.bin") as scheduler:
        scheduler["last_epoch"] = position
        for state in optimizer["state"].values():
            state["step"].fill_(taken)
    assert Report("repair", folder)["verdict"] == verdict.replace("repairable", "resumes")
    assert json.loads((folder / NOTE).read_text()) == {"current_epoch": 1, "current_step": step}


def test_random_states_become_what_accelerate_0_33_can_load_beside_a_new_torch(folder):
    """That release calls torch.load with its defaults, and then needs `step`."""
    with editing(folder / "random_states_0.pkl") as saved:
        del saved["step"]
    old = environment(Path("old"), transformers="4.44.0", accelerate="0.33.0", torch="2.6.0", numpy="1.26.4")
    assert Report("inspect", folder).codes == set()
    assert Report("repair", folder, *old).finding("random-state-outdated")["severity"] == "error"
    repaired, generators = torch.load(folder / "random_states_0.pkl"), [np.random.RandomState() for _ in range(2)]
    for generator, state in zip(generators, (saved, repaired), strict=True):
        generator.set_state(state["numpy_random_seed"])
    assert (repaired["step"], generators[0].rand()) == (0, generators[1].rand())
    assert repaired["torch_manual_seed"].equal(saved["torch_manual_seed"])


def test_lora_plus_groups_are_left_alone(folder):
    with editing(folder / "optimizer.bin") as optimizer, editing(folder / "scheduler.bin") as scheduler:
        parts = [(group, group["params"][side::2]) for group in optimizer["param_groups"] for side in (0, 1)]
        slots = {old: new for new, old in enumerate(slot for _, members in parts for slot in members)}
        optimizer["param_groups"] = [group | {"params": [slots[slot] for slot in members]} for group, members in parts]
        optimizer["state"] = {slots[slot]: state for slot, state in optimizer["state"].items()}
        scheduler.update({key: scheduler[key] * 2 for key in ("base_lrs", "_last_lr", "lr_lambdas")})
    report = Report("inspect", folder)
    assert (report["verdict"], report.codes) == ("resumes", {"order-unconfirmed"})


@pytest.mark.parametrize(("blocks", "is_a_fork"), [(slice(1), False), (slice(None), True)])
def test_layers_that_changed_places_in_every_block_are_taken_for_a_forks_own_order(blocks, is_a_fork):
    usual = [kohya_keys.name(key) for key in KOHYA.with_name("kohya-order.txt").read_text().split()]
    found = list(usual)
    for first in [slot for slot, name in enumerate(usual) if str(name).endswith("attn1_to_k.lora_A")][blocks]:
        found[first : first + 4] = usual[first + 2 : first + 4] + usual[first : first + 2]
    assert (found != usual, unordered.is_systematic(found, usual)) == (True, is_a_fork)


def test_a_rebuilt_state_has_kohyas_groups_and_loads_through_accelerate(folder):
    for name in ("optimizer.bin", NOTE):
        (folder / name).unlink()
    assert Report("rebuild", folder)["written"] == ["optimizer.bin", NOTE]
    new, old = (load(checkpoint / "optimizer.bin")["param_groups"] for checkpoint in (folder, KOHYA))
    assert [group["params"] for group in new] == [group["params"] for group in old]
    assert f"Next: train with --resume {folder}" in cli("verify", folder, "--mixed-precision", "no").output


def test_the_states_of_several_runs_in_one_folder_are_named(folder):
    shutil.copytree(folder, folder.with_name("other-state"))
    assert "several runs; name one of them" in Report("inspect", folder.parent)["error"]


def counting(folder, recorded, taken, position, epoch=1):
    stating(NOTE, current_step=recorded, current_epoch=epoch)(folder)
    with editing(folder / "optimizer.bin") as optimizer, editing(folder / "scheduler.bin") as scheduler:
        scheduler["last_epoch"] = position
        for state in optimizer["state"].values():
            state["step"].fill_(taken)


@pytest.mark.parametrize(
    ("position", "epoch", "notes", "step"),
    [
        (8, 2, {"num_batches_per_epoch": 4}, 8),
        (8, 1, {"num_batches_per_epoch": 4}, 4),  # On two processes.
        (8, 1, {"total_batch_size": 1, "batch_size_per_device": 1}, 8),
        (20, 1, {"total_batch_size": 6, "batch_size_per_device": 3}, 10),
        (7, 1, {}, 7),
        (10, 1, {}, None),  # It may be 5 or 10.
    ],
)
def test_after_a_warm_start_only_the_scheduler_has_the_step(folder, position, epoch, notes, step):
    counting(folder, 4, 4, position, epoch)
    with_notes(folder, **notes)
    report = Report("repair", folder)
    assert (report["checkpoint"]["step"], report.exit_code) == (step, 0 if step else 1)
    assert json.loads((folder / NOTE).read_text())["current_step"] == (step or 4)


def test_a_last_state_that_repeats_the_one_before_does_not_dispute_its_step(folder):
    counting(folder, 4, 4, 7)
    shutil.copytree(folder, folder.with_name("lora-state"))
    assert Report("repair", folder)["verdict"] == "resumes"


def test_the_output_folder_is_in_the_order_of_the_true_steps(folder):
    later = Path(shutil.copytree(folder, folder.with_name("lora-step00000001-state")))
    counting(later, 3, 3, 3)
    with editing(later / "model.safetensors") as weights:
        weights.update({key: value * 1.001 for key, value in weights.items() if "lora_up" in key})
    report = Report("inspect", folder.parent)
    assert [(row["path"], row["step"]) for row in report["checkpoints"]] == [(str(folder), 2), (str(later), 3)]
    assert (report.exit_code, cli("latest", folder.parent).stdout.strip()) == (0, str(later))


@pytest.mark.parametrize("code", ["file-damaged", "weights-not-finite"])
def test_a_spoiled_lora_file_beside_a_sound_state_is_named_in_the_run(code):
    run = musubi().parent
    file = run / "lora-000002.safetensors"
    assert Report("inspect", run)["findings"] == []
    if code == "file-damaged":
        file.write_bytes(file.read_bytes()[:-10])
    else:
        with editing(file) as tensors:
            next(tensor for key, tensor in tensors.items() if "lora_up" in key).fill_(torch.nan)
    report = Report("inspect", run)
    assert (report.exit_code, report.finding(code)["file"]) == (0, file.name)


def test_the_step_of_a_resumed_run_is_found_without_its_optimizer(folder):
    stating(NOTE, current_step=4, current_epoch=2)(folder)
    with_notes(folder, num_batches_per_epoch=4, epoch=2)
    with editing(folder / "scheduler.bin") as scheduler:
        scheduler["last_epoch"] = 8
    (folder / "optimizer.bin").unlink()
    assert Report("inspect", folder).finding("step-misrecorded")["message"].endswith("had reached 8")
