"""Scripts with a reference adapter beside the trained one, or with a LoRA scale that they set at each step."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support import Report, cli

SCRIPT = """
import sys, torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict

torch.manual_seed(0)
accelerator, config = Accelerator(), LoraConfig(r=2, lora_alpha=4, target_modules=["0"])
model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(3, 5)), config, adapter_name="policy")
model.add_adapter("REFERENCE", config)
model.set_adapter("policy")
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-2)

def save(models, weights, folder):
    model.save_pretrained(folder)
    weights.clear()

def load(models, folder):
    models.clear()
    for name in ("policy", "REFERENCE"):
        set_peft_model_state_dict(model, load_peft_weights(f"{folder}/{name}"), adapter_name=name)

accelerator.register_save_state_pre_hook(save)
accelerator.register_load_state_pre_hook(load)
model, optimizer = accelerator.prepare(model, optimizer)
if sys.argv[1:]:
    accelerator.load_state(sys.argv[-1].rpartition("=")[2])
for step in range(2):
    # EACH STEP
    accelerator.backward(model(torch.randn(4, 3)).square().mean())
    optimizer.step()
if not sys.argv[1:]:
    accelerator.save_state("checkpoint-2")
"""
COMMAND = "--", sys.executable, "mine.py"
RESUME = "--resume_from_checkpoint", "checkpoint-2"


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("REFERENCE", "anchor"),
        ("REFERENCE", "ref"),
        ("# EACH STEP", 'model.base_model.model[0].set_scale("policy", 0.5)'),
    ],
)
def test_the_hook_and_verify_let_a_healthy_save_resume(forks, old, new):
    Path("mine.py").write_text(SCRIPT.replace(old, new))
    assert forks("run", *COMMAND).status == 0
    for done in (forks("run", *COMMAND, *RESUME), forks("verify", "checkpoint-2", *COMMAND, *RESUME)):
        assert done.status == 0, done.stdout + done.stderr


def test_an_ema_that_is_never_saved_is_named(forks):
    ema = "from diffusers import EMAModel\nema = EMAModel(model.parameters())\nif sys.argv[1:]:"
    Path("mine.py").write_text(SCRIPT.replace("if sys.argv[1:]:", ema))
    forks("run", *COMMAND)
    assert "EMA is at its step 0" in forks("run", *COMMAND, *RESUME).stderr
    assert "EMA is at its step 0" in forks("verify", "checkpoint-2", *COMMAND, *RESUME).stdout


def test_verify_names_a_scheduler_that_is_never_saved(forks):
    scheduler = "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)\nif sys.argv[1:]:"
    Path("mine.py").write_text(SCRIPT.replace("if sys.argv[1:]:", scheduler))
    forks("run", *COMMAND)
    assert "scheduler is at its step 0" in forks("verify", "checkpoint-2", *COMMAND, *RESUME).stdout


def test_an_adapter_that_is_not_loaded_is_still_found(forks):
    Path("mine.py").write_text(SCRIPT.replace('("policy", "REFERENCE")', '["REFERENCE"]'))
    forks("run", *COMMAND)
    assert forks("verify", "checkpoint-2", *COMMAND, *RESUME).status == 1


PLAIN = """
import sys, torch
from peft import LoraConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict

config = LoraConfig(r=2, lora_alpha=int(sys.argv[1]), target_modules=["0"])
model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(3, 5)), config)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-2)
if sys.argv[2:]:
    set_peft_model_state_dict(model, load_peft_weights("last"))
    optimizer.load_state_dict(torch.load("last/optim.pt"))
for step in range(2):
    model(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()
if not sys.argv[2:]:
    model.save_pretrained("last")
    torch.save(optimizer.state_dict(), "last/optim.pt")
"""


@pytest.mark.parametrize(("alpha", "status"), [("4", 0), ("16", 1)])
def test_a_plain_loops_alpha_is_compared_with_the_saved_config(forks, alpha, status):
    Path("mine.py").write_text(PLAIN)
    forks("run", *COMMAND, "4")
    assert forks("verify", "last", *COMMAND, alpha, "resume").status == status
    assert ("trained with lora_alpha=4" in forks("run", *COMMAND, alpha, "resume").stderr) == bool(status)


def test_a_script_that_misses_a_file_of_the_save_fails(forks):
    Path("mine.py").write_text(SCRIPT.replace("# EACH STEP", 'sys.argv[1:] and open("checkpoint-2" + "/" + "extra")'))
    forks("run", *COMMAND)
    assert forks("verify", "checkpoint-2", *COMMAND, *RESUME).status == 1


EXPORTING = """
import sys, torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model

accelerator, config = Accelerator(), LoraConfig(r=2, lora_alpha=int(sys.argv[1]), target_modules=["0"])
model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(3, 5)), config)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-2)
model, optimizer = accelerator.prepare(model, optimizer)
if sys.argv[2:]:
    accelerator.load_state(sys.argv[2])
for step in (1, 2):
    accelerator.backward(model(torch.randn(4, 3)).square().mean())
    optimizer.step()
    if not sys.argv[2:]:
        accelerator.save_state(f"out/step_{step}")
        model.save_pretrained(f"out/step_{step}/adapter")
"""


def test_an_export_in_a_subfolder_tells_the_alpha_and_is_not_needed(forks):
    Path("mine.py").write_text(EXPORTING)
    forks("run", *COMMAND, "4")
    shutil.rmtree("out/step_2/.ckptfix")
    assert [forks("run", *COMMAND, alpha, "out/step_2").status == 0 for alpha in ("4", "16")] == [True, False]
    shutil.rmtree("out/step_2/adapter")
    assert Report("inspect", "out/step_2", *COMMAND, "4", "out/step_2").exit_code == 0
    assert cli("latest", "out", *COMMAND, "4").stdout == "out/step_2\n"
