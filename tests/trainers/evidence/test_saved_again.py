"""A script may save the same weights twice, or count otherwise than before. A real copy is still found."""

import json
import os
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

import ckptfix
from tests import tiny_models
from tests.runs import FolderRun, PlainRun
from tests.support import Report, cli

MINE = ["--", "python", "mine.py"]
LOOP = "for batch in data:\n    loss.backward()\n    {}\n"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def set_times(*, in_turn):
    """Give the saves the times of a real run, or all one time, as an archive without times does."""
    order = ("model", "unet", "optimizer", "scheduler", "random", "")
    for file in Path().glob("checkpoint-*/**/*.*"):
        turn = next(at for at, start in enumerate(order) if file.parts[1].startswith(start))
        time = 1e9 + (1000 * int(file.parts[0].split("-")[1]) + turn / 10 if in_turn else 0)
        os.utime(file, (time, time))


def reverted(models=1):
    run = PlainRun({f"model{at}": torch.nn.Linear(8 + at, 12 + at) for at in range(models)}, separate=True)
    run.train().save(Path("checkpoint-2"))
    run.train().save(Path("checkpoint-4"))
    best = deepcopy(run.main.state_dict())
    run.train().main.load_state_dict(best)
    return run.save(Path("checkpoint-6"))


@pytest.mark.parametrize("models", [1, 2])
def test_weights_that_were_written_in_their_turn_are_only_noted(models):
    folder = reverted(models)
    set_times(in_turn=True)
    report = Report("inspect", folder)
    assert (report.exit_code, "went back" in report.finding("unchecked")["message"]) == (0, True)
    assert cli("latest", ".").stdout.strip().endswith("checkpoint-6")


@pytest.mark.parametrize(
    ("source", "exit_code"),
    [
        (LOOP.format("if worse: model.load_state_dict(best)"), 0),
        ("def back(): model.load_state_dict(best)\n" + LOOP.format("back()"), 0),
        (LOOP.format("pass") + "model.load_state_dict(best)\naccelerator.save_state(last)", 0),
        ("model.load_state_dict(base)\n" + LOOP.format("accelerator.save_state(folder)"), 1),
        (LOOP.format("optimizer.load_state_dict(fresh)"), 1),
    ],
)
def test_without_times_the_scripts_source_decides(source, exit_code):
    folder = reverted()
    set_times(in_turn=False)
    Path("mine.py").write_text(source)
    assert "-- COMMAND" in Report("inspect", folder).finding("state-mixed")["needs"]
    assert Report("inspect", folder, *MINE).exit_code == exit_code


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
def test_a_copy_is_found_even_if_the_script_may_go_back(copy):
    folder = reverted()
    set_times(in_turn=True)
    Path("mine.py").write_text(LOOP.format("model.load_state_dict(best)"))
    copy("checkpoint-2/model.safetensors", folder)
    assert Report("inspect", folder, *MINE).finding("state-mixed")["file"] == "model.safetensors"


def test_what_the_hook_recorded_at_one_save_is_not_mixed():
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 4)
    ckptfix.guard(accelerator)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    best = deepcopy(model.state_dict())
    for step in (1, 2, 3):
        accelerator.backward(model(torch.randn(2, 4)).square().mean())
        optimizer.step()
        if step > 1:
            model.load_state_dict(best)
        accelerator.save_state(f"checkpoint-{step}")
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    set_times(in_turn=False)
    assert Report("inspect", "checkpoint-3").exit_code == 0
    shutil.copy("checkpoint-1/model.safetensors", "checkpoint-3")
    assert "state-mixed" in Report("inspect", "checkpoint-3").codes


@pytest.mark.parametrize("in_turn", [True, False])
def test_an_ema_with_a_decay_of_one_stays_the_same(in_turn):
    run = FolderRun({"unet": tiny_models.unconditional()}).with_ema()
    run.train().save(Path("checkpoint-2"))
    run.ema.decay = run.ema.min_decay = 1.0
    folder = run.train().save(Path("checkpoint-4"))
    set_times(in_turn=in_turn)
    assert "state-mixed" not in Report("inspect", folder).codes


@pytest.mark.parametrize(("in_turn", "decay", "exit_code"), [(True, "0.9", 0), (False, "1.0", 0), (False, "0.9", 1)])
def test_an_ema_that_is_saved_by_hand_may_stop_moving(in_turn, decay, exit_code):
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    ema = deepcopy(run.main)
    for step in (2, 4, 6):
        folder = run.train().save(Path(f"checkpoint-{step}"))
        ema.weight.detach().lerp_(run.main.weight.detach(), 0.1 if step < 6 else 0)
        torch.save(ema.state_dict(), folder / "ema.pt")
    set_times(in_turn=in_turn)
    Path("mine.py").write_text("parser.add_argument('--ema_decay', type=float)\ntorch.load(folder / 'ema.pt')")
    assert Report("inspect", folder, *MINE, "--ema_decay", decay).exit_code == exit_code


@pytest.mark.parametrize(("in_turn", "line"), [(True, ""), (False, "Accelerator(gradient_accumulation_steps=2)")])
def test_a_count_of_batches_may_part_from_the_step(in_turn, line):
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    for step, batches in ((2, 2), (4, 4), (6, 8)):
        folder = run.train().save(Path(f"checkpoint-{step}"))
        (folder / "meta.json").write_text(json.dumps({"global_step": batches}))
    set_times(in_turn=in_turn)
    Path("mine.py").write_text(f"open(folder / 'meta.json')\n{line}")
    assert Report("inspect", folder, *MINE).exit_code == 0
    (folder / "meta.json").touch()
    assert Report("inspect", folder, *MINE).finding("state-mixed")["file"] == "meta.json"
