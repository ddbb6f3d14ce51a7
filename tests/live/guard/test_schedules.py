"""The hook warns when the script's schedule is not the one that the run had."""

import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from diffusers.optimization import get_scheduler

import ckptfix


def prepared(kind):
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 4)
    ckptfix.guard(accelerator)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = get_scheduler(kind, optimizer, num_warmup_steps=0, num_training_steps=4)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler)


def step(accelerator, model, optimizer, scheduler):
    accelerator.backward(model(torch.randn(2, 4)).square().mean())
    optimizer.step()
    scheduler.step()


@pytest.mark.parametrize(("kind", "warns"), [("cosine", False), ("constant", True)])
def test_another_schedule_gets_a_warning(capfd, kind, warns):
    run = prepared("cosine")
    step(*run)
    run[0].save_state("out/checkpoint-1")
    resumed = prepared(kind)
    resumed[0].load_state("out/checkpoint-1")
    step(*resumed)
    assert ("the run had another schedule" in capfd.readouterr().err) == warns


@pytest.mark.parametrize("is_registered", [True, False])
def test_a_rate_that_the_run_itself_lowered_gets_no_warning(capfd, is_registered):
    def built():
        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 4)
        ckptfix.guard(accelerator)
        optimizer = torch.optim.AdamW(model.parameters())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        accelerator.register_for_checkpointing(*[plateau] if is_registered else [])
        return accelerator, *accelerator.prepare(model, optimizer), plateau

    accelerator, model, optimizer, plateau = built()
    for number in (1, 2):
        accelerator.backward(model(torch.randn(2, 4)).square().mean())
        optimizer.step()
        plateau.step(1.0)
        if number == 2 or not is_registered:
            accelerator.save_state(f"out/checkpoint-{number}")
    built()[0].load_state("out/checkpoint-2")
    assert "--lr" not in capfd.readouterr().err


def test_a_rate_that_the_script_sets_at_each_step_gets_no_warning(forks):
    Path("by_hand.py").write_text("""
import sys, torch
from accelerate import Accelerator
accelerator, model = Accelerator(cpu=True), torch.nn.Linear(3, 3)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
if sys.argv[1:]:
    accelerator.load_state(sys.argv[1])
optimizer.param_groups[0]["lr"] = 0.005
accelerator.backward(model(torch.ones(3)).sum())
optimizer.step()
accelerator.save_state(f"step_{len(sys.argv)}")
""")
    forks("run", "--", sys.executable, "by_hand.py")
    said = forks("run", "--", sys.executable, "by_hand.py", "step_1").stderr
    assert ("restored" in said, "warning" in said) == (True, False)


@pytest.mark.parametrize(("length", "warns"), [(8, False), (12, True)])
def test_a_new_length_that_the_load_replaces_gets_a_warning(capfd, length, warns):
    def one_cycle(total_steps):
        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 2)
        ckptfix.guard(accelerator)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps)
        return accelerator, *accelerator.prepare(model, optimizer, scheduler)

    run = one_cycle(8)
    step(*run)
    run[0].save_state("out/checkpoint-1")
    one_cycle(length)[0].load_state("out/checkpoint-1")
    assert ("has put back total_steps=8, in place of the script's 12" in capfd.readouterr().err) == warns


def test_a_lost_scheduler_is_rebuilt_by_names_that_count_steps_where_the_optimizer_has_no_count():
    def built():
        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return accelerator, *accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3))

    run = built()
    for number in range(1, 5):
        step(*run)
        if number % 2 == 0:
            run[0].save_state(f"out/step_{number}")
    Path("out/step_4/scheduler.bin").unlink()
    resumed = built()
    ckptfix.guard(resumed[0])
    resumed[0].load_state("out/step_4")
    assert resumed[3].state_dict() == run[3].state_dict()


def test_layers_that_take_turns_are_not_told_to_raise_their_step_counts(capfd):
    def built():
        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 4)
        return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    accelerator, model, optimizer = built()
    for parameter in (model.weight, model.bias) * 2:
        accelerator.backward(parameter.square().sum())
        optimizer.step()
        optimizer.zero_grad()
    accelerator.save_state("out/checkpoint-4")
    resumed = built()[0]
    ckptfix.guard(resumed)
    resumed.load_state("out/checkpoint-4")
    assert "--step" not in capfd.readouterr().err
