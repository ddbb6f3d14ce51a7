"""Folders that a plain loop fills with `save_pretrained` and `torch.save`."""

import os
import re
import runpy
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.support import Report, cli, contents, editing
from tests.trainers import folder_script

WAYS = [
    ("pretrained", "apart", "checkpoint-"),
    ("lora", "together", "step_"),
    ("torch", "apart", "epoch_"),
    ("subfolder", "together", "checkpoint-"),
]


@pytest.fixture(autouse=True)
def _script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(folder_script.__file__, "train.py")


def trained(weights, state, name):
    """Train for 6 steps, and return the last save and the command that resumes it."""
    flags, folder = ["--weights", weights, "--state", state, "--name", name], Path(f"out/{name}6")
    folder_script.main(flags)
    return folder, ["--", sys.executable, "train.py", *flags, "--steps", "8", "--resume", folder]


@pytest.mark.parametrize("way", WAYS)
def test_a_healthy_run_is_judged_and_left_alone(way):
    folder, command = trained(*way)
    before = contents(folder.parent)
    for path in (folder, folder.parent):
        for words in (["inspect", path, "--strict"], ["repair", path, "--lossy"], ["inspect", path, *command]):
            report = Report(*words)
            assert (report.exit_code, report["verdict"]) == (0, "resumes")
    assert (cli("latest", "out").stdout, contents(folder.parent)) == (f"{folder}\n", before)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fault", ["cut", "gone", "stale"])
def test_a_fault_in_any_file_is_named_and_the_save_before_is_taken(way, fault):
    folder, _ = trained(*way)
    before = folder.with_name(f"{way[2]}4")
    files = [file for file in folder.rglob("*") if file.suffix in (".pt", ".pth", ".safetensors")]
    assert len(files) > 1
    for file in files:
        kept = file.rename("kept")
        if fault == "cut":
            file.write_bytes(kept.read_bytes()[:-100])
        elif fault == "stale":
            shutil.copy(before / file.relative_to(folder), file)
        report = Report("repair", folder, "--lossy")
        finding = report.finding("state-mixed" if fault == "stale" else "file-damaged")
        assert (report.exit_code, file.name in finding["file"], finding["fix"]) == (1, True, None)
        assert cli("latest", "out").stdout == f"{before}\n"
        kept.replace(file)


@pytest.mark.parametrize(
    ("file", "verdict"), [("training_state.pt", "needs-decision"), ("adapter_model.safetensors", "lost")]
)
def test_a_save_is_lost_only_with_its_weights(file, verdict):
    folder, _ = trained(*WAYS[1])
    (folder / file).unlink()
    assert Report("inspect", folder)["verdict"] == verdict


def test_a_file_of_counters_may_be_called_trainer_state():
    folder, _ = trained(*WAYS[0])
    (folder / "trainer_state.json").write_text('{"global_step": 12, "train_batch_size": 2, "log_history": []}')
    before = contents(folder)
    assert (Report("repair", folder).exit_code, contents(folder)) == (0, before)


def test_repairing_the_run_goes_back_to_a_save_that_the_script_resumes():
    folder, command = trained(*WAYS[1])
    (folder / "training_state.pt").unlink()
    assert (Report("repair", "out", "--lossy").exit_code, folder.exists()) == (0, False)
    folder_script.main([*command[3:-1], "out/step_4"])
    assert "step 8" in cli("inspect", "out/step_8").stdout


@pytest.mark.parametrize(("flags", "code"), [(["--r", "4"], "command-differs"), (["--alpha", "8"], "alpha-differs")])
def test_a_command_with_another_adapter_is_reported(flags, code):
    folder, command = trained(*WAYS[1])
    report = Report("inspect", folder, *command, *flags)
    assert (report.exit_code, code in report.codes) == (1, True)


@pytest.mark.parametrize(("flags", "exit_code"), [([], 0), (["--forgets_optimizer"], 1)])
def test_verify_sees_what_the_script_loads(flags, exit_code):
    folder, command = trained(*WAYS[1])
    assert Report("verify", folder, *command, *flags).exit_code == exit_code


def test_verify_steps_the_optimizer_on_stand_ins_without_a_command():
    folder, _ = trained(*WAYS[1])
    assert Report("verify", folder).exit_code == 0


LOOP = """
import argparse, json, os, torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel
parser = argparse.ArgumentParser()
parser.add_argument("--resume")
parser.add_argument("--name", default="checkpoint-")
parser.add_argument("--lora_alpha", type=int, default=4)
parser.add_argument("--forgets", action="store_true")
args = parser.parse_args()
torch.manual_seed(0)
model, step = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20)), 0
if args.resume and not args.forgets:
    model = PeftModel.from_pretrained(model, args.resume, is_trainable=True)
else:
    model = get_peft_model(model, LoraConfig(r=2, lora_alpha=args.lora_alpha, fan_in_fan_out=True))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
if args.resume:
    optimizer.load_state_dict(torch.load(os.path.join(args.resume, "optimizer.bin")))  # state
    step = json.load(open(os.path.join(args.resume, "progress.json")))["step"]  # state
for step in range(step + 1, step + 4):
    batch = torch.randint(20, (2, 6))
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    folder = f"out/{args.name}{step}"
    model.save_pretrained(folder)
    torch.save(optimizer.state_dict(), os.path.join(folder, "optimizer.bin"))  # state
    with open(os.path.join(folder, "progress.json"), "w") as file:  # state
        json.dump({"step": step}, file)  # state
"""


def looped(source=LOOP):
    """Run a loop for 3 steps, and return the command that resumes it."""
    Path("loop.py").write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["loop.py"])
        runpy.run_path("loop.py")
    return "--", sys.executable, "loop.py", "--resume", "out/checkpoint-3"


@pytest.mark.parametrize("source", [LOOP, re.sub(r"(?m)^    \S.*# state\n(        .*\n)?", "    pass\n", LOOP)])
def test_a_loop_with_accelerates_file_name_or_no_optimizer_is_known_by_its_source(source):
    command = looped(source)
    for verb in ("inspect", "verify"):
        assert Report(verb, "out/checkpoint-3", *command, "--lora_alpha", "32").exit_code == 0


def test_a_loop_with_accelerates_file_name_is_known_by_two_saves_without_its_other_files():
    looped()
    assert (Report("inspect", "out/checkpoint-3").exit_code, cli("latest", "out").stdout) == (0, "out/checkpoint-3\n")


def test_verify_fails_a_loop_that_never_loads_its_adapter():
    report = Report("verify", "out/checkpoint-3", *looped(), "--forgets")
    assert (report.exit_code, "weights-not-restored" in report.codes) == (1, True)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("file", ["progress.json", "optimizer.bin"])
def test_a_file_that_the_loop_always_saves_and_loads_is_missed_in_any_save(file, is_first):
    command = looped()
    for step in (1, 2) if is_first else ():
        shutil.rmtree(f"out/checkpoint-{step}")
    Path("out/checkpoint-3", file).unlink()
    report = Report("inspect", "out/checkpoint-3", *command)
    assert (report.exit_code, report.finding("file-damaged")["file"]) == (1, file)


def test_a_file_in_the_runs_own_folder_is_not_missed_in_a_save():
    source = LOOP.replace('join(folder, "optimizer.bin")', 'join(out, f"checkpoint-{step}", "optimizer.bin")')
    source = re.sub(r'join\([\w.]+, "progress.json"', 'join(out, "progress.json"', source)
    assert Report("inspect", "out/checkpoint-3", *looped(f"out = 'out'\n{source}")).exit_code == 0


def test_a_config_that_from_pretrained_needs_is_missed():
    command = looped()
    Path("out/checkpoint-3/adapter_config.json").unlink()
    assert "file-missing" in Report("inspect", "out/checkpoint-3", *command).codes


def test_weights_that_are_far_newer_than_the_optimizer_are_of_a_save_that_was_stopped():
    folder = trained(*WAYS[1])[0].rename("last")
    assert Report("inspect", folder).exit_code == 0
    os.utime(folder / "training_state.pt", (0, time.time() - 60))
    assert "state-mixed" in Report("inspect", folder).codes


@pytest.mark.parametrize(("flags", "code"), [(["--alpha", "8"], "logs-differ"), (["--r", "4"], "command-differs")])
def test_a_lora_without_a_config_is_compared_by_its_shapes_and_the_saved_arguments(flags, code):
    folder, command = trained(*WAYS[1])
    for config in folder.parent.glob("*/adapter_config.json"):
        config.unlink()
    (folder / "adapter_model.safetensors").rename(folder / "lora.safetensors")
    with editing(folder / "training_state.pt") as saved:
        saved["args"] = {"alpha": 4, "lora_alpha": 4}
    assert Report("inspect", folder.rename("saved"), *command).exit_code == 0
    report = Report("inspect", "saved", *command, *flags)
    assert (report.exit_code, code in report.codes) == (1, True)


AVERAGING = """
import sys, torch
from diffusers import UNet2DModel
from diffusers.training_utils import EMAModel
model = UNet2DModel(block_out_channels=(4,), norm_num_groups=2, layers_per_block=1, add_attention=False,
                    down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",))
ema = EMAModel(model.parameters(), model_cls=UNet2DModel, model_config=model.config)
optimizer = torch.optim.AdamW(model.parameters())
if sys.argv[1:]:
    model.load_state_dict(UNet2DModel.from_pretrained("last/unet").state_dict())
    optimizer.load_state_dict(torch.load("last/optimizer.pt"))
if "with-ema" in sys.argv:
    ema.load_state_dict(EMAModel.from_pretrained("last/unet_ema", UNet2DModel).state_dict())
for _ in range(3):
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    ema.step(model.parameters())
model.save_pretrained("last/unet")
ema.save_pretrained("last/unet_ema")
torch.save(optimizer.state_dict(), "last/optimizer.pt")
"""


@pytest.mark.parametrize("way", ["with-ema", "without"])
def test_verify_sees_whether_a_loop_loads_its_ema(way):
    looped(AVERAGING)
    report = Report("verify", "last", "--", sys.executable, "loop.py", way)
    assert (report.exit_code, "ema-not-restored" in report.codes) == ((1, True) if way == "without" else (0, False))


PHASES = """
import argparse, os, torch
parser = argparse.ArgumentParser()
parser.add_argument("--resume")
parser.add_argument("--sched", action="store_true")
args = parser.parse_args()
model, critic, first = torch.nn.Linear(2, 3), torch.nn.Linear(3, 1), 1
o = torch.optim.Adam(model.parameters(), 0.01)
other = torch.optim.Adam(critic.parameters(), 0.01)
s = torch.optim.lr_scheduler.ExponentialLR(o, 0.9)
if args.resume:
    o.load_state_dict(torch.load(os.path.join(args.resume, "adam.pt")))
    other.load_state_dict(torch.load(os.path.join(args.resume, "adam_critic.pt")))
    if args.sched:
        s.load_state_dict(torch.load(os.path.join(args.resume, "schedule.pt")))
    first = 4
for step in range(first, 5 if args.resume else 4):
    critic(model(torch.randn(4, 2))).square().mean().backward()
    o.step(), args.sched and s.step(), other.step()
    os.makedirs(d := f"out/step_{step}")
    torch.save(model.state_dict(), d + "/model.pt"), torch.save(critic.state_dict(), d + "/critic.pt")
    torch.save(o.state_dict(), d + "/adam.pt"), torch.save(other.state_dict(), d + "/adam_critic.pt")
    if args.sched:
        torch.save(s.state_dict(), d + "/schedule.pt")
"""


def phase(*flags):
    Path("loop.py").write_text(PHASES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["loop.py", *flags])
        runpy.run_path("loop.py")
    return "--", "python", "loop.py", "--resume"


def test_a_later_phase_may_do_without_its_scheduler():
    phase("--sched")
    command = (*phase("--resume", "out/step_3"), "out/step_4")
    assert [Report("inspect", "out/step_4", *given).exit_code for given in ((), command)] == [0, 0]
    assert Report("inspect", "out/step_4", *command, "--sched").exit_code == 1


def test_a_first_save_lacks_what_the_script_loads_whatever_it_calls_its_optimizer():
    command = phase("--sched")
    for gone in ("out/step_2", "out/step_3"):
        shutil.rmtree(gone)
    Path("out/step_1/schedule.pt").unlink()
    assert (
        Report("inspect", "out/step_1", *command, "out/step_1", "--sched").finding("file-damaged")["file"]
        == "schedule.pt"
    )


def test_one_of_two_optimizers_that_is_of_an_older_save_is_found():
    phase()
    shutil.copy("out/step_1/adam_critic.pt", "out/step_3")
    assert Report("inspect", "out/step_3").finding("state-mixed")["file"] == "adam_critic.pt"


def test_the_folder_that_the_command_names_is_compared():
    command = phase()
    assert "not checked: ckptfix can't tell" not in cli("inspect", "out/step_3", *command, "out/step_3").stdout
    assert "resumes-elsewhere" in Report("inspect", "out/step_3", *command, "out/step_2").codes
    assert cli("latest", "out", *command, "out/step_2").stdout == "out/step_3\n"


OVER = """
import os, sys, torch
model, first = torch.nn.Linear(2, 2), 0
optimizer = torch.optim.Adam(model.parameters())
if os.path.exists("last"):
    saved = torch.load("last/model.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(torch.load("last/optim.pt")["optimizer"])
    model.bias.requires_grad_("freezes" not in sys.argv)
    first = saved["epoch"] + 1
os.makedirs("last", exist_ok=True)
for epoch in range(first, first + 2):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "epoch": epoch}, "last/model.pt")
    if not (epoch and "dies" in sys.argv):
        torch.save({"optimizer": optimizer.state_dict(), "epoch": epoch}, "last/optim.pt")
"""


AVERAGED = """
import copy, json, os, sys, torch
torch.manual_seed(0)
model, step = torch.nn.Linear(2, 2), 0
model.register_buffer("mean", torch.zeros(2))
ema, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
if sys.argv[1:]:
    model.load_state_dict(torch.load(f"{sys.argv[1]}/model.pt"))
    ema.load_state_dict(torch.load(f"{sys.argv[1]}/ema.pt"))
    optimizer.load_state_dict(torch.load(f"{sys.argv[1]}/optim.pt"))
    step = json.load(open(f"{sys.argv[1]}/state.json"))["step"]
for step in range(step + 1, 13):
    model.mean += 1
    model(model.mean).sum().backward()
    optimizer.step()
    ema.weight.data.lerp_(model.weight.data, 0.1)
    if step % 3 == 0:
        os.makedirs(folder := f"avg/step_{step}", exist_ok=True)
        torch.save(model.state_dict(), f"{folder}/model.pt")
        torch.save(ema.state_dict(), f"{folder}/ema.pt")
        torch.save(optimizer.state_dict(), f"{folder}/optim.pt")
        with open(f"{folder}/state.json", "w") as file:
            json.dump({"step": step}, file)
"""
BY_NAME = '[each.data.copy_(torch.load(f"{sys.argv[1]}/model.pt")[name]) for name, each in model.named_parameters()]'


def averaged(forks, folder, old="", new=""):
    """Train with AVERAGED, and return the words that name this folder and resume from it."""
    Path("avg.py").write_text(AVERAGED.replace(old, new))
    forks("run", "--", sys.executable, "avg.py")
    return folder, "--", sys.executable, "avg.py", folder


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("", "", None),
        ('ema.load_state_dict(torch.load(f"{sys.argv[1]}/ema.pt"))', "", "ema.pt, some of whose weights"),
        ('model.load_state_dict(torch.load(f"{sys.argv[1]}/model.pt"))', BY_NAME, "the buffer mean"),
    ],
)
def test_verify_names_an_ema_or_a_buffer_that_is_not_loaded(forks, old, new, told):
    done = forks("verify", *averaged(forks, "avg/step_9", old, new))
    assert told in done.stdout if told else "IN PART" not in done.stdout, done.stdout


def test_an_ema_from_the_save_before_is_found(forks):
    words = averaged(forks, "avg/step_9")
    shutil.copy("avg/step_6/ema.pt", "avg/step_9")
    assert Report("inspect", *words).finding("state-mixed")["file"] == "ema.pt"


def test_a_step_file_that_a_save_over_its_folder_did_not_reach_is_found(forks):
    words = averaged(forks, "avg/last", "step_{step}", "last")
    assert Report("inspect", *words).exit_code == 0
    Path("avg/last/state.json").write_text('{"step": 9}')
    assert "says step 9" in str(Report("inspect", *words)["findings"])
    os.utime("avg/last/state.json", (0, time.time() - 600))
    assert Report("inspect", *words).finding("state-mixed")["file"] == "state.json"


def test_a_script_may_count_one_further_in_one_of_its_files(forks):
    Path("over.py").write_text(OVER.replace('"epoch": epoch}, "last/optim', '"epoch": epoch + 1}, "last/optim'))
    command = "--", sys.executable, "over.py"
    forks("run", *command)
    assert Report("inspect", "last", *command).exit_code == 0
    assert "warning" not in forks("run", *command).stderr


def test_two_files_whose_counters_disagree_are_of_two_saves(forks):
    Path("over.py").write_text(OVER)
    forks("run", "--", sys.executable, "over.py", "dies")
    message = "optim.pt is of epoch 0, and model.pt is of epoch 1"
    assert Report("inspect", "last").finding("state-mixed")["message"] == message
    assert message in forks("run", "--", sys.executable, "over.py").stderr
    assert Report("inspect", "last").exit_code == 0


def test_a_weight_that_was_trained_and_is_frozen_at_the_resume_is_named(forks):
    Path("over.py").write_text(OVER)
    forks("run", "--", sys.executable, "over.py")
    for words in (["verify", "last"], ["run"]):
        done = forks(*words, "--", sys.executable, "over.py", "freezes")
        assert "1 weight that the run had trained" in " ".join((done.stdout + done.stderr).split())
