"""After a whole load, a script may change its model or its optimizer on purpose. Only an accident stops it."""

import copy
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
