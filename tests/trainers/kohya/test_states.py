"""kohya's `*-state` folders, from one that `train_network.py` wrote."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from ckptfix.models import kohya_keys
from ckptfix.models.optimizers import unordered
from tests.support import Report, cli, editing, environment, load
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


def test_the_output_folder_is_answered_with_its_states(folder):
    assert f"name one of them: {folder}" in Report("inspect", folder.parent)["error"]
