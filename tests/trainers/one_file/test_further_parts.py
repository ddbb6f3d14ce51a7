"""Plain loops with several optimizers, a pickled scheduler, or parameters that are no layer's."""

import argparse
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.support import Report

GAN = """
import sys, torch
torch.manual_seed(0)
maker, critic = torch.nn.Linear(3, 2), torch.nn.Linear(2, 1)
first, second = torch.optim.Adam(critic.parameters()), torch.optim.Adam(maker.parameters())
scheduler, start = torch.optim.lr_scheduler.StepLR(first, 2), 0
if sys.argv[1:]:
    saved = torch.load(sys.argv[1], weights_only=False)
    maker.load_state_dict(saved["generator"]), critic.load_state_dict(saved["discriminator"])
    first.load_state_dict(saved["optimizer_d"])
    second.load_state_dict(saved["optimizer_g"])
    scheduler.load_state_dict(saved["scheduler"])
    start = saved["step"]
for step in range(start + 1, 30):
    critic(maker(torch.randn(4, 3))).square().mean().backward()
    first.step(), scheduler.step()
    if step % 3 == 0:
        second.step()
    if step == 6:
        state = {"generator": maker.state_dict(), "discriminator": critic.state_dict(), "step": step}
        state["optimizer_d"] = first.state_dict()
        state["optimizer_g"] = second.state_dict()
        torch.save({**state, "scheduler": scheduler.state_dict()}, "gan.pt")
"""


def verified(forks, source):
    Path("gan.py").write_text(source)
    assert forks("run", "--", sys.executable, "gan.py").status == 0
    return forks("verify", "gan.pt", "--", sys.executable, "gan.py", "gan.pt")


def test_verify_compares_an_optimizer_that_steps_later(out, forks):
    done = verified(forks, GAN)
    assert (done.status, "optimizer_g" in done.stdout, "IN PART" in done.stdout) == (0, True, False)


@pytest.mark.parametrize("word", ["second.load", "optimizer_g"])
def test_verify_fails_a_second_optimizer_that_is_not_loaded_or_not_saved(out, forks, word):
    done = verified(forks, "\n".join(line for line in GAN.splitlines() if word not in line))
    assert (done.status, "the optimizer is empty" in done.stdout) == (1, True)


def test_an_optimizer_that_steps_too_late_is_not_proved(out, forks):
    done = verified(forks, GAN.replace("step % 3 == 0", "step % 20 == 0"))
    assert (done.status, "took no step" in done.stdout) == (0, True)


@pytest.mark.parametrize(
    ("load", "status"),
    [('scheduler = saved["scheduler"]', 1), ('scheduler.load_state_dict(saved["scheduler"].state_dict())', 0)],
)
def test_a_pickled_scheduler_must_not_take_the_place_of_the_live_one(out, forks, load, status):
    source = GAN.replace("scheduler.state_dict()", "scheduler")
    done = verified(forks, source.replace('scheduler.load_state_dict(saved["scheduler"])', load))
    assert (done.status, "own copy of the optimizer" in done.stdout) == (status, bool(status))


@pytest.mark.parametrize(("load", "status"), [("load_checkpoint(args.resume)", 0), ("torch.load(args.resume)", 1)])
def test_a_load_of_data_says_nothing_of_how_the_checkpoint_is_loaded(tmp_path, load, status):
    state = save_with(torch.nn.Parameter(torch.zeros(1)), tmp_path / "last.pt", is_in_model=True)
    torch.save({**state, "args": argparse.Namespace(seed=0)}, tmp_path / "last.pt")
    (tmp_path / "mine.py").write_text(f"data = torch.load('data.pt')\nsaved = {load}\n")
    assert Report("inspect", tmp_path / "last.pt", "--", "python", tmp_path / "mine.py").exit_code == status


def test_a_pickled_module_is_named_as_the_reason_for_no_verdict(tmp_path):
    torch.save({"model": torch.nn.Linear(2, 2), "epoch": 1}, tmp_path / "last.pt")
    assert "a whole pickled module as model" in Report("inspect", tmp_path / "last.pt")["error"]


def test_the_versions_in_lightnings_log_folder_are_offered(tmp_path):
    for version in ("version_0", "version_1"):
        (folder := tmp_path / "lightning_logs" / version / "checkpoints").mkdir(parents=True)
        save_with(torch.nn.Parameter(torch.zeros(1)), folder / "last.ckpt", is_in_model=True)
    assert "holds several runs" in Report("inspect", tmp_path)["error"]


OWN_FORMS = """
import sys, torch
from diffusers import EMAModel
class Warmup:
    steps = 0
model, warmup = torch.nn.Linear(3, 2), Warmup()
optimizer, ema = torch.optim.Adam(model.parameters()), EMAModel(model.parameters())
if sys.argv[1:]:
    saved = torch.load(sys.argv[1])
    model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
    ema.load_state_dict(saved["ema"])
    vars(warmup).update(saved["scheduler"])
for step in range(4):
    model(torch.randn(4, 3)).square().mean().backward()
    warmup.steps += 1
    optimizer.step(), ema.step(model.parameters())
state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 4}
torch.save({**state, "ema": ema.state_dict(), "scheduler": vars(warmup)}, "gan.pt")
"""


@pytest.mark.parametrize("key", ["nothing", "ema", "scheduler"])
def test_an_ema_or_a_scheduler_in_a_form_of_its_own_is_looked_for(out, forks, key):
    done = verified(forks, "\n".join(line for line in OWN_FORMS.splitlines() if f'saved["{key}"]' not in line))
    assert re.findall(r"\['(\w+)'\], which no object", done.stdout) == ([] if key == "nothing" else [key])


def test_a_file_called_last_that_another_has_passed_is_warned_of(tmp_path):
    for name, step in (("last.pt", 5), ("last-v1.pt", 15)):
        state = save_with(torch.nn.Parameter(torch.zeros(1)), tmp_path / name, is_in_model=True)
        torch.save({**state, "step": step}, tmp_path / name)
    report = Report("inspect", tmp_path, "--", "python", "mine.py", "--resume", tmp_path / "last.pt")
    assert "last-v1.pt is at 15" in report.finding("latest-fails")["message"]


def save_with(parameter, file, *, is_in_model):
    model = torch.nn.Linear(3, 1)
    optimizers = [torch.optim.Adam(model.parameters()), torch.optim.Adam([parameter])]
    (model(torch.ones(3)).sum() + parameter.exp().sum()).backward()
    state = {"model": model.state_dict(), "target_model": torch.nn.Linear(3, 1).state_dict(), "step": 1}
    for index, optimizer in enumerate(optimizers):
        optimizer.step()
        state[f"optimizer_{index}"] = optimizer.state_dict()
    (state["model"] if is_in_model else state)["transitions"] = parameter.detach()
    torch.save(state, file)
    return state


def test_a_parameter_may_forbid_some_entries(tmp_path):
    transitions = torch.randn(3, 3)
    transitions[0, 1] = -torch.inf
    save_with(torch.nn.Parameter(transitions), tmp_path / "last.pt", is_in_model=True)
    assert Report("inspect", tmp_path / "last.pt").exit_code == 0


def test_nan_in_a_tensor_that_has_an_optimizer_to_itself_is_found(tmp_path):
    state = save_with(torch.nn.Parameter(torch.zeros(1)), tmp_path / "last.pt", is_in_model=False)
    state["transitions"].fill_(torch.nan)
    torch.save(state, tmp_path / "last.pt")
    assert Report("inspect", tmp_path / "last.pt")["verdict"] == "lost"
