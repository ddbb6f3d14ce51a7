"""After a whole load, a script may change its model or its optimizer on purpose. Only an accident stops it."""

import copy
import sys
from pathlib import Path

import pytest
import torch

from ckptfix import ResumeError
from tests.live.guard.test_habits import adam, start, steps

FOLDER = Path("out/checkpoint-2")


def resumed(change, *, is_guarded=True):
    accelerator, model = start(is_guarded)
    initial = copy.deepcopy(model)
    model, optimizer = accelerator.prepare(model, adam(model))
    if not FOLDER.exists():
        steps(accelerator, model, optimizer)
        accelerator.save_state(FOLDER)
        return resumed(change, is_guarded=is_guarded)
    accelerator.load_state(FOLDER)
    new = change(model, initial)
    steps(accelerator, model, accelerator.prepare(new) if isinstance(new, torch.optim.Optimizer) else optimizer)
    return [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize(
    "change",
    [lambda model, _: torch.optim.SGD(model.parameters(), 0.1), lambda model, _: model[2].reset_parameters()],
    ids=["another kind of optimizer", "a new head"],
)
def test_a_new_phase_at_the_resumed_step_is_only_told(change, capsys):
    assert resumed(change, is_guarded=False) == resumed(change)
    assert "warning: the script" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [lambda model, _: adam(model), lambda model, initial: model[2].load_state_dict(initial[2].state_dict())],
    ids=["the same optimizer again", "its initial weights"],
)
def test_undoing_the_load_is_stopped(change):
    with pytest.raises(ResumeError):
        resumed(change)


PHASES = """
import copy, sys, torch
from accelerate import Accelerator
torch.manual_seed(0)
accelerator, model = Accelerator(cpu=True), torch.nn.Linear(3, 3)
initial = copy.deepcopy(model.state_dict())
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
if start := len(sys.argv) - 1:
    accelerator.load_state(sys.argv[1])
for phase in range(start, start + 1):
    if phase:
        CHANGE
    accelerator.backward(model(torch.ones(3)).square().sum())
    optimizer.step()
    accelerator.save_state(f"phase-{phase}")
"""


@pytest.mark.parametrize(
    "change",
    [
        "model.load_state_dict(initial)",
        "optimizer.state.clear()",
        "optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters()))",
    ],
)
def test_what_the_training_loop_would_also_do_in_an_unbroken_run_is_only_told(change, forks):
    Path("phases.py").write_text(PHASES.replace("CHANGE", change))
    assert forks("run", "--", sys.executable, "phases.py").status == 0
    command = "--", sys.executable, "phases.py", "phase-0"
    proved, done = forks("verify", "phase-0", *command), forks("run", *command)
    assert (proved.status, "new phase" in proved.stdout) == (0, True)
    assert (done.status, "if a new phase of training begins here" in done.stderr) == (0, True)


def test_a_rebuilt_rate_of_zero_gives_way_to_that_of_a_script_with_no_scheduler(monkeypatch):
    Path("mine.py").write_text("accelerator.load_state(folder)")
    monkeypatch.setattr(sys, "argv", ["mine.py"])
    accelerator, model = start(False)
    model, optimizer = accelerator.prepare(model, adam(model))
    rate, optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"], 0.0
    accelerator.save_state(FOLDER)
    accelerator, model = start(True)
    model, optimizer = accelerator.prepare(model, adam(model))
    accelerator.load_state(FOLDER)
    assert optimizer.param_groups[0]["lr"] == rate > 0


RESETS = """
import argparse, torch
from accelerate import Accelerator
parser = argparse.ArgumentParser()
parser.add_argument("--resume")
parser.add_argument("--reset_optimizer", action="store_true")
args = parser.parse_args()
accelerator, model = Accelerator(cpu=True), torch.nn.Linear(3, 3)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
if args.resume:
    accelerator.load_state(args.resume)
    if args.reset_optimizer:
        CHANGE
accelerator.backward(model(torch.ones(3)).square().sum())
optimizer.step()
accelerator.save_state("second" if args.resume else "first")
"""


@pytest.mark.parametrize(
    "change", ["optimizer.state.clear()", "optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters()))"]
)
def test_an_optimizer_that_is_reset_on_request_is_only_told(change, forks):
    Path("resets.py").write_text(RESETS.replace("CHANGE", change))
    assert forks("run", "--", sys.executable, "resets.py").status == 0
    done = forks("run", "--", sys.executable, "resets.py", "--resume", "first", "--reset_optimizer")
    assert (done.status, "if a new phase of training begins here" in done.stderr) == (0, True)
