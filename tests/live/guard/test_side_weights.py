"""Trained weights that a script keeps in a file of its own, beside the Trainer's adapter."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import Report, cli, load

SCRIPT = """
import argparse, torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20))
model = get_peft_model(model, LoraConfig(r=2, fan_in_fan_out=True))
norms = {name: parameter.requires_grad_() for name, parameter in model.named_parameters() if "ln_f" in name}
parser = argparse.ArgumentParser()
parser.add_argument("when")
parser.add_argument("--output_dir", default="out")
parser.add_argument("--resume_from_checkpoint")
when, out, folder = vars(parser.parse_args()).values()
def load():
    model.load_state_dict(torch.load(f"{folder}/norms.bin"), strict=False)
class Norms(TrainerCallback):
    def on_save(self, args, state, control, **_):
        torch.save(norms, f"{args.output_dir}/checkpoint-{state.global_step}/norms.bin")
    def on_train_begin(self, *_, **__):
        if when == "after":
            load()
if when == "before":
    load()
arguments = TrainingArguments(out, max_steps=4 if folder else 2, learning_rate=0.01, report_to=[], use_cpu=True)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (32, 6))]
Trainer(model, arguments, train_dataset=rows, callbacks=[Norms()]).train(resume_from_checkpoint=folder)
"""


@pytest.mark.parametrize(("when", "is_right"), [("before", True), ("after", True), ("never", False)])
def test_the_hook_and_verify_see_whether_the_script_loads_them(when, is_right, forks):
    Path("mine.py").write_text(SCRIPT)
    assert forks("run", "--", sys.executable, "mine.py", "never").status == 0
    command = "--", sys.executable, "mine.py", when, "--resume_from_checkpoint", "out/checkpoint-2"
    for done in (forks("verify", "out/checkpoint-2", *command), forks("run", *command)):
        is_named = "weights-left-initial" in done.stdout + done.stderr
        assert (done.status == 0, is_named) == (is_right, not is_right)


CHANGING = SCRIPT.replace('if "ln_f" in name', 'if "lora_" in name').replace(
    "torch.save(norms,", "torch.save({name: -weight for name, weight in norms.items()},"
)


@pytest.mark.parametrize("change", ["load()", "[weight.data.mul_(0.5) for weight in norms.values()]"])
def test_what_a_callback_does_to_the_loaded_weights_is_not_undone(change, forks):
    source = CHANGING.replace("            load()", f"            {change}")
    Path("mine.py").write_text(source + "print('sum', sum(weight.sum().item() for weight in norms.values()))")
    assert forks("run", "--", sys.executable, "mine.py", "never").status == 0
    command = sys.executable, "mine.py", "after", "--resume_from_checkpoint", "out/checkpoint-2"
    guarded = forks("run", "--", *command)
    alone = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (guarded.status, guarded.stdout.splitlines()[-1]) == (0, alone.stdout.splitlines()[-1])


@pytest.mark.parametrize("trains_norms", [False, True])
def test_an_optimizer_is_not_rebuilt_for_a_script_that_unfreezes_more(trains_norms, forks):
    source = SCRIPT.replace(", callbacks=[Norms()]", "")
    Path("mine.py").write_text(source if trains_norms else source.replace(".requires_grad_()", ""))
    assert forks("run", "--", sys.executable, "mine.py", "never").status == 0
    shutil.rmtree("out/checkpoint-2/.ckptfix")
    Path("out/checkpoint-2/optimizer.pt").unlink()
    Report("repair", "out/checkpoint-2", "--", "python", "mine.py", "never")
    assert Path("out/checkpoint-2/optimizer.pt").exists() != trains_norms


TEMPERATURE = """
import argparse, json, pathlib, torch
from accelerate import Accelerator
parser = argparse.ArgumentParser()
for name in ("place", "when", "--output_dir", "--resume_from_checkpoint"):
    parser.add_argument(name)
args = parser.parse_args()
accelerator, model = Accelerator(cpu=True), torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
(temperature,) = [torch.nn.Parameter(torch.ones(()))]
model, optimizer = accelerator.prepare(model, torch.optim.Adam([*model.parameters(), temperature]))
folder = pathlib.Path(args.output_dir, "checkpoint-1")
file = (folder if args.place == "inside" else folder.parent) / "meta.json"
def load(when):
    if args.when == when:
        temperature.data.fill_(json.loads(file.read_text())["temperature"])
if args.resume_from_checkpoint:
    load("before")
    accelerator.load_state(folder)
    load("after")
accelerator.backward((temperature * model(torch.randn(3, 4))).exp().mean())
optimizer.step()
accelerator.save_state(folder)
file.write_text(json.dumps({"temperature": temperature.item()}))
"""


@pytest.mark.parametrize(
    ("place", "when"), [("inside", "before"), ("inside", "after"), ("inside", "never"), ("beside", "after")]
)
def test_verify_sees_whether_the_script_restores_a_number_that_it_trains(place, when, forks):
    Path("mine.py").write_text(TEMPERATURE)
    command = "--", sys.executable, "mine.py", place, when, "--output_dir", "out"
    assert forks("run", *command).status == 0
    shutil.rmtree("out/checkpoint-1/.ckptfix")
    assert Report("inspect", "out/checkpoint-1", *command).exit_code == (place == "beside")
    done = forks("verify", "out/checkpoint-1", *command, "--resume_from_checkpoint", "checkpoint-1")
    assert (done.status, "weights-left-initial" in done.stdout) == (when == "never", when == "never")


def test_the_alpha_of_a_lost_config_is_that_of_the_save_before(forks):
    source = SCRIPT.replace(".requires_grad_()", "").replace("use_cpu", "save_steps=1, use_cpu")
    Path("mine.py").write_text(source)
    assert forks("run", "--", sys.executable, "mine.py", "never").status == 0
    shutil.rmtree("out/checkpoint-2/.ckptfix")
    Path("out/checkpoint-2/adapter_config.json").unlink()
    command = "--", sys.executable, "mine.py", "never", "--resume_from_checkpoint", "out/checkpoint-2"
    assert Report("inspect", "out/checkpoint-2", *command).exit_code == 0
    Path("mine.py").write_text(source.replace("r=2,", "r=2, lora_alpha=32,"))
    assert "alpha-differs" in Report("inspect", "out/checkpoint-2", *command).codes
    assert "STOPPED" in forks("run", *command).stderr


BETAS = """
import argparse, torch
from accelerate import Accelerator
parser = argparse.ArgumentParser()
for name in ("--output_dir", "--resume_from_checkpoint"):
    parser.add_argument(name)
args = parser.parse_args()
accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 4)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95)))
if args.resume_from_checkpoint:
    accelerator.load_state(f"{args.output_dir}/checkpoint-2")
for step in (3,) if args.resume_from_checkpoint else (1, 2):
    accelerator.backward(model(torch.randn(3, 4)).exp().mean())
    optimizer.step()
    accelerator.save_state(f"{args.output_dir}/checkpoint-{step}")
"""


def test_a_warm_start_with_other_settings_than_the_scripts_fails_verify_and_is_made_again_by_the_hook(forks):
    Path("mine.py").write_text(BETAS.replace("0.95", "0.999"))
    command = "--", sys.executable, "mine.py", "--output_dir", "out", "--resume_from_checkpoint", "checkpoint-2"
    assert forks("run", *command[:-2]).status == 0
    Path("out/checkpoint-2/optimizer.bin").unlink()
    assert Report("repair", "out/checkpoint-2").exit_code == forks("verify", "out/checkpoint-2", *command).status == 0
    Path("mine.py").write_text(BETAS)
    assert "rebuilt with other betas" in forks("verify", "out/checkpoint-2", *command).stdout
    assert forks("run", *command).status == 0
    assert load(Path("out/checkpoint-3/optimizer.bin"))["param_groups"][0]["betas"] == (0.9, 0.95)


def test_a_frozen_reference_adapter_never_takes_the_place_of_a_lost_one(forks):
    adapters = "config = LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False)\n"
    adapters += "model = get_peft_model(model, config, 'policy')\nmodel.add_adapter('reference', config)"
    source = SCRIPT.replace("model = get_peft_model(model, LoraConfig(r=2, fan_in_fan_out=True))", adapters)
    source = source.replace(".requires_grad_()", "").replace(", callbacks=[Norms()]", "")
    Path("mine.py").write_text(source.replace("use_cpu", "save_steps=1, use_cpu"))
    assert forks("run", "--", sys.executable, "mine.py", "never").status == 0
    shutil.rmtree("out/checkpoint-2/policy")
    assert cli("latest", "out").stdout == "out/checkpoint-1\n"
    shutil.rmtree("out/checkpoint-1")
    shutil.rmtree("out/checkpoint-2/.ckptfix")
    done = forks("run", "--", sys.executable, "mine.py", "never", "--resume_from_checkpoint", "out/checkpoint-2")
    assert "no weights for `policy`, the adapter that is trained" in done.stderr


def test_an_adapter_that_a_loop_on_accelerate_had_begun_to_save_is_not_the_trainers(forks):
    Path("mine.py").write_text(SCRIPT.replace("r=2,", "r=2, task_type='CAUSAL_LM',"))
    assert forks("run", "--", sys.executable, "mine.py", "never").status == 0
    shutil.copytree(
        "out/checkpoint-2", "torn/checkpoint-2", ignore=lambda _, names: [n for n in names if "adapter" not in n]
    )
    Path("mine.py").write_text("accelerator.load_state(folder)")
    assert "Trainer" in cli("inspect", "torn/checkpoint-2").stdout
    assert "Trainer" not in cli("inspect", "torn/checkpoint-2", "--", "python", "mine.py").stdout


def test_a_file_too_small_for_the_unsaved_weights_does_not_explain_them(forks):
    Path("mine.py").write_text(SCRIPT.replace(", callbacks=[Norms()]", ""))
    assert forks("run", "--", sys.executable, "mine.py", "never").status == 0
    shutil.rmtree("out/checkpoint-2/.ckptfix")
    Path("out/checkpoint-2/COMPLETED").touch()
    assert Report("inspect", "out/checkpoint-2").exit_code == 1


def test_a_file_that_a_callback_loads_at_every_resume_is_missed(forks):
    source = SCRIPT.replace("self, *_, **__", "self, args, state, control, **_").replace("4 if folder else 2", "2")
    source = source.replace('if when == "after"', "if state.global_step").replace("use_cpu", "save_steps=1, use_cpu")
    Path("mine.py").write_text(source.replace("torch.save(norms,", "torch.save({},").replace(".requires_grad_()", ""))
    assert forks("run", "--", sys.executable, "mine.py", "never").status == 0
    Path("out/checkpoint-2/norms.bin").unlink()
    report = Report("inspect", "out/checkpoint-2", "--", "python", "mine.py", "never")
    assert (report.exit_code, "file-damaged" in report.codes) == (1, True)
