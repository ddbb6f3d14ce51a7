"""A save that has lost a part of the run's state gives way to the whole one before it."""

import json
import shutil

import pytest
import torch

from ckptfix import targets
from ckptfix.live.guard import fallback
from ckptfix.targets import TargetOptions
from tests import tiny_models
from tests.runs import FolderRun, PlainRun
from tests.support import Report, cli, contents


def latest(run, *more):
    result = cli("latest", run, *more)
    return result.exit_code, result.stdout.strip().rpartition("/")[2]


@pytest.fixture
def by_hand(tmp_path):
    """A run whose script saves files of its own beside accelerate's."""
    run = PlainRun({"unet": tiny_models.unet()})
    for step in (2, 4, 6):
        folder = run.train(2).save(tmp_path / f"checkpoint-{step}")
        for name in ("meta.json", "eval_results.json"):
            (folder / name).write_text(json.dumps({"global_step": step, "epoch": 0}))
        for name in ("head.pt", "best_head.pt"):
            torch.save({"weight": torch.randn(4, 4)}, folder / name)
    return tmp_path


@pytest.mark.parametrize("name", ["meta.json", "head.pt"])
@pytest.mark.parametrize("is_gone", [False, True])
def test_latest_skips_a_save_whose_own_file_is_cut_or_gone(by_hand, name, is_gone):
    file = by_hand / "checkpoint-6" / name
    file.write_bytes(file.read_bytes()[:12])
    if is_gone:
        file.unlink()
    assert latest(by_hand) == (0, "checkpoint-4")
    assert name in cli("latest", by_hand).stderr


@pytest.mark.parametrize("name", ["eval_results.json", "best_head.pt"])
def test_a_file_that_only_some_saves_have_is_no_reason_to_go_back(by_hand, name):
    (by_hand / "checkpoint-6" / name).unlink()
    assert latest(by_hand) == (0, "checkpoint-6")


def test_a_script_that_never_loads_the_file_keeps_its_newest_save(by_hand, tmp_path_factory):
    script = tmp_path_factory.mktemp("code") / "mine.py"
    script.write_text("accelerator.load_state(path)\n")
    (by_hand / "checkpoint-6/meta.json").unlink()
    assert latest(by_hand, "--", "python", script) == (0, "checkpoint-6")


def test_a_lost_ema_is_not_started_anew_while_the_save_before_has_one(tmp_path):
    run = FolderRun({"unet": tiny_models.unet()}).with_ema()
    for step in (2, 4):
        run.train(2).save(tmp_path / f"checkpoint-{step}")
    shutil.rmtree(tmp_path / "checkpoint-4/unet_ema")
    command = ("python", "train_text_to_image.py", "--use_ema")
    before = contents(tmp_path)
    assert Report("repair", tmp_path / "checkpoint-4", "--", *command)["verdict"] == "needs-decision"
    assert contents(tmp_path) == before
    assert latest(tmp_path, "--", *command) == (0, "checkpoint-2")
    target = targets.resolve(TargetOptions(command=command))
    assert fallback.pick(tmp_path, target, lossy=True).path.name == "checkpoint-2"
    assert Report("repair", tmp_path, "--lossy", "--", *command).exit_code == 0
    assert not (tmp_path / "checkpoint-4").exists()


def test_weights_whose_name_the_script_puts_together_may_be_needed(by_hand, tmp_path_factory):
    script = tmp_path_factory.mktemp("code") / "mine.py"
    script.write_text("accelerator.load_state(path)\nfor name in parts:\n    torch.load(f'{path}/{name}.pt')\n")
    (by_hand / "checkpoint-6/head.pt").unlink()
    assert latest(by_hand, "--", "python", script) == (0, "checkpoint-4")


@pytest.mark.parametrize("older", [[], [2, 4]])
def test_a_step_file_that_the_script_tries_to_load_is_needed(by_hand, tmp_path_factory, older):
    for step in {2, 4}.difference(older):
        shutil.rmtree(by_hand / f"checkpoint-{step}")
    script = tmp_path_factory.mktemp("code") / "mine.py"
    script.write_text("""
accelerator.load_state(path)
try:
    step = json.load(open(f"{path}/meta.json"))["global_step"]
except FileNotFoundError:
    step = 0
accelerator.save_state(folder)
json.dump({"global_step": step}, open(f"{folder}/meta.json", "w"))
""")
    (by_hand / "checkpoint-6/meta.json").unlink()
    result = cli("inspect", by_hand / "checkpoint-6", "--", "python", script)
    assert (result.exit_code, "WRONGLY, with no error" in result.output) == (1, True)


def test_a_scheduler_without_an_optimizer_is_a_sign_of_a_lost_file(tmp_path):
    model = tiny_models.unet()
    run, parameters = PlainRun({"unet": model}), list(model.parameters())
    run.optimizers = [torch.optim.AdamW(parameters[:4], 1e-3), torch.optim.AdamW(parameters[4:], 1e-4)]
    run.schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 5) for optimizer in run.optimizers]
    folder = run.train(2).save(tmp_path / "step_2")
    assert Report("inspect", folder)["verdict"] == "resumes"
    (folder / "optimizer_1.bin").unlink()
    assert "optimizer_1.bin may be lost" in Report("inspect", folder).finding("file-missing")["message"]


def test_a_scheduler_that_stops_after_its_warm_up_is_no_reason_to_go_back(tmp_path):
    run = PlainRun({"unet": tiny_models.unet()})
    scheduler = torch.optim.lr_scheduler.LinearLR(run.optimizers[0], total_iters=4)
    for step in (2, 4, 6):
        run.schedulers = [scheduler] if step <= 4 else []
        run.train(2).schedulers = [scheduler]
        run.save(tmp_path / f"out/checkpoint-{step}")
    (tmp_path / "mine.py").write_text("optimizer.step()\nif step <= 4:\n    scheduler.step()\n")
    assert latest(tmp_path / "out", "--", "python", tmp_path / "mine.py") == (0, "checkpoint-6")
