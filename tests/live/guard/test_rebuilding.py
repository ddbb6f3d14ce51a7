"""A lost optimizer or scheduler is rebuilt from the live one, and only where the run then goes on as it would have."""

from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler as kinds

from ckptfix import ResumeError
from tests.live.guard.test_habits import start

FOLDER = Path("checkpoint-20")
# Each has how many steps pass between two calls of the scheduler.
SCHEDULES = {
    "warm restarts": (lambda adam: kinds.CosineAnnealingWarmRestarts(adam, 12), 1),
    "growing restarts": (lambda adam: kinds.CosineAnnealingWarmRestarts(adam, 7, 2), 1),
    "by epoch": (lambda adam: kinds.LambdaLR(adam, lambda epoch: max(0, 1 - epoch / 8)), 5),
    "sequence": (lambda adam: kinds.SequentialLR(adam, [kinds.LinearLR(adam), kinds.ExponentialLR(adam, 0.9)], [5]), 1),
    "one cycle": (lambda adam: kinds.OneCycleLR(adam, 0.1, total_steps=40), 1),
    "stairs": (lambda adam: kinds.MultiStepLR(adam, [25]), 1),
}


def last_rates(name, *, resumes, saves=(20,)):
    build, every = SCHEDULES[name]
    accelerator, model = start(is_guarded=resumes)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, build(optimizer))
    if resumes:
        accelerator.load_state(FOLDER)
    rates = []
    for step in range(21 if resumes else 1, 31):
        accelerator.backward(model(torch.ones(4)).square().mean())
        optimizer.step()
        if step % every == 0:
            scheduler.step()
        if step in saves:
            accelerator.save_state(f"checkpoint-{step}")
        rates.append(optimizer.param_groups[0]["lr"])
    return rates[-10:]


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "stairs"])
def test_the_saved_rate_tells_where_a_lost_scheduler_was(name):
    wanted = last_rates(name, resumes=False)
    (FOLDER / "scheduler.bin").unlink()
    assert last_rates(name, resumes=True) == pytest.approx(wanted)


def test_the_save_before_tells_where_a_lost_scheduler_was_if_its_rate_does_not():
    wanted = last_rates("stairs", resumes=False, saves=(10, 20))
    (FOLDER / "scheduler.bin").unlink()
    assert last_rates("stairs", resumes=True) == pytest.approx(wanted)


@pytest.mark.parametrize(("name", "lost"), [("stairs", []), ("by epoch", ["optimizer.bin"])])
def test_a_scheduler_whose_position_is_not_known_is_not_made_up(name, lost):
    last_rates(name, resumes=False)
    for file in ["scheduler.bin", *lost]:
        (FOLDER / file).unlink()
    with pytest.raises(ResumeError, match="nothing tells how far"):
        last_rates(name, resumes=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda parameters: torch.optim.AdamW(parameters, 0.02, betas=(0.8, 0.9), fused=True),
        lambda parameters: torch.optim.RMSprop(parameters, 0.02, centered=True),
        lambda parameters: torch.optim.SGD([{"params": parameters, "kept_as": torch.bfloat16}], 0.02, momentum=0.5),
    ],
)
def test_a_lost_optimizer_takes_every_setting_of_the_live_one(build):
    def prepared():
        accelerator, model = start()
        return accelerator, *accelerator.prepare(model, build(list(model.parameters())))

    prepared()[0].save_state(FOLDER)
    (FOLDER / "optimizer.bin").unlink()
    accelerator, model, optimizer = prepared()
    wanted = optimizer.state_dict()["param_groups"]
    accelerator.load_state(FOLDER)
    assert optimizer.state_dict()["param_groups"] == wanted
    accelerator.backward(model(torch.ones(4)).sum())
    optimizer.step()


def test_a_rate_of_zero_that_was_left_to_a_lambda_is_raised_for_a_scheduler_that_would_keep_it():
    def prepared(build, **options):
        accelerator, model = start(**options)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        return accelerator, *accelerator.prepare(model, optimizer, build(optimizer))

    prepared(lambda adam: kinds.LambdaLR(adam, lambda _: 0), is_guarded=False)[0].save_state(FOLDER)
    accelerator, _, optimizer, _ = prepared(lambda adam: kinds.ExponentialLR(adam, 0.9))
    accelerator.load_state(FOLDER)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(1e-2 * 0.9**20)
