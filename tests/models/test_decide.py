"""Who owns each optimizer slot, on real runs whose true order is known."""

import random
from functools import partial

import prodigyopt
import pytest
import safetensors.torch
import torch

from tests.support import BASES, WEIGHTS, Report, Sample, contents, editing, rename_keys, swap_layers
from tests.trainer import Trainer

STOCK = ["--layout", "dreambooth-lora"]
SD = BASES / "tiny-sd"
UNET_LAYERS = 32


def to_old_clip_order(folder):
    """k, v, q becomes q, k, v."""
    for first in (UNET_LAYERS, UNET_LAYERS + 4):
        swap_layers(folder, first, first + 2)
        swap_layers(folder, first + 1, first + 2)


def test_moments_that_are_noise_end_in_an_error(healthy):
    with editing(healthy / "optimizer.bin") as optimizer:
        for state in optimizer["state"].values():
            state["exp_avg"] = torch.randn_like(state["exp_avg"]) * state["exp_avg"].std()
    assert Report("inspect", healthy).codes == {"optimizer-mismatch"}


def evidence(folder, *options):
    return Report("inspect", folder, *options)["checkpoint"]["optimizers"][0]["evidence"]


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        (1, {}),
        (2, {}),
        (60, {"lr": 1e-3}),
        (20, {"r": 1, "lr": 1e-4}),
        (20, {"r": 16, "lora_dropout": 0.1}),
        (10, {"optimizer": prodigyopt.Prodigy, "lr": 1.0}),
        (10, {"dtype": torch.bfloat16}),
        (10, {"optimizer": partial(torch.optim.SGD, momentum=0.9)}),
    ],
)
def test_the_numbers_alone_tell_the_two_clip_orders_apart(tmp_path, steps, options):
    run = Trainer(SD, text=True, **options).train(steps)
    folder = run.save(tmp_path / f"checkpoint-{steps}")
    assert Report("inspect", folder).codes <= {"script-custom"}
    to_old_clip_order(folder)
    assert "how the moments fit" in Report("repair", folder).finding("moments-misplaced")["message"]
    assert Trainer(SD, text=True, seed=2, **options).resume(folder).digests() == run.digests()


def test_the_numbers_overrule_the_spelling_of_the_keys(healthy):
    rename_keys(healthy, lambda key: key.replace("unet.", "unet.unet."))
    assert "moments-misplaced" in Report("inspect", healthy, "--quick").codes
    assert Report("repair", healthy)["written"] == [WEIGHTS]


@pytest.mark.usefixtures("for_newer_libraries")
def test_keys_renamed_by_hand_do_not_hide_the_old_order(copy_of):
    folder = copy_of("dblora-0.24.0-te-long")
    rename_keys(folder, lambda key: key.replace("unet.unet.", "unet.").replace("text_model.", ""))
    assert Report("inspect", folder).codes == {"moments-misplaced", "random-state-outdated"}


def test_without_the_numbers_each_other_kind_of_evidence_is_named(copy_of, healthy):
    assert "order of the keys" in evidence(copy_of("dblora-0.17.1-te"), "--quick")
    assert "release" in evidence(copy_of("dblora-0.24.0-te-long"), "--quick")
    assert "order-unconfirmed" in Report("inspect", healthy, "--quick").codes
    with editing(healthy / "optimizer.bin") as optimizer:
        optimizer["param_groups"][0]["param_names"] = Sample("sd-lora-te").facts["saved_optimizer_order"][0]
    assert "names that it records" in evidence(healthy, "--quick")


def test_the_sorted_keys_of_a_converted_bin_are_no_evidence(healthy):
    weights = safetensors.torch.load((healthy / WEIGHTS).read_bytes())
    (healthy / WEIGHTS).unlink()
    torch.save(dict(sorted(weights.items())), healthy / "pytorch_lora_weights.bin")
    assert Report("repair", healthy, *STOCK)["written"] == [WEIGHTS]


def test_where_nothing_decides_the_order_is_left_alone_with_a_note(tmp_path):
    folder = Trainer(SD, text=True, lr=0.0).train(1).save(tmp_path / "checkpoint-1")
    before = contents(folder)
    report = Report("repair", folder)
    assert (report.exit_code, report.codes) == (0, {"order-unconfirmed", "adapter-untrained"})
    assert contents(folder) == before


@pytest.mark.parametrize("seed", range(3))
def test_an_order_that_no_release_had_is_the_scripts_own_until_the_script_is_known(tmp_path, seed):
    run = Trainer(SD, text=True, lr=1e-4, seed=seed).train(20)
    folder = run.save(tmp_path / "checkpoint-20")
    layers = random.Random(seed).sample(range(40), 40)
    with editing(folder / "optimizer.bin") as saved:
        saved["state"] = {2 * i + part: saved["state"][2 * j + part] for i, j in enumerate(layers) for part in (0, 1)}
    report = Report("repair", folder)
    assert (report["verdict"], report.codes, report["written"]) == ("resumes", {"order-unconfirmed"}, [])
    assert Report("repair", folder, *STOCK).exit_code == 0
    assert Trainer(SD, text=True).resume(folder).digests() == run.digests()


def test_two_layers_that_traded_states_are_found(healthy):
    swap_layers(healthy, 0, 1)
    assert Report("inspect", healthy, *STOCK).finding("moments-misplaced")["message"].startswith("4 optimizer states")


def test_an_optimizer_from_another_run_is_not_accepted(tmp_path, healthy):
    other = Trainer(SD, text=True, seed=7).train(2).save(tmp_path / "checkpoint-2")
    (other / "optimizer.bin").replace(healthy / "optimizer.bin")
    report = Report("inspect", healthy)
    assert (report["verdict"], report.codes) == ("needs-decision", {"optimizer-mismatch"})


def test_a_run_that_went_on_from_a_warm_start_is_healthy(tmp_path, copy_of):
    folder = copy_of("dblora-0.17.0.dev0-apr28")
    Report("repair", folder)
    report = Report("inspect", Trainer(SD).resume(folder).train(2).save(tmp_path / "checkpoint-4"))
    assert (report["verdict"], report.codes) == ("resumes", {"counters-differ"})


def test_an_optimizer_of_an_unknown_kind_is_reordered_whole_or_not_at_all(copy_of):
    folder = copy_of("dblora-0.19.3-te")
    with editing(folder / "optimizer.bin") as saved:
        for slot, state in saved["state"].items():
            state["mine"] = [slot, {"history": state.pop("exp_avg")}]
    assert Report("repair", folder)["checkpoint"]["optimizers"][0]["kind"] == "an unknown optimizer"
    moved = torch.load(folder / "optimizer.bin")["state"]
    assert [moved[slot]["mine"][0] for slot in range(64, 72)] == [66, 67, 68, 69, 64, 65, 70, 71]
    assert all(
        torch.equal(s["mine"][1]["history"], saved["state"][s["mine"][0]]["mine"][1]["history"]) for s in moved.values()
    )
