"""Scripts of one's own that have more parts than a stock one: registered objects, twins, adapters in folders."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import Accelerator

from ckptfix.core.target import Precision
from ckptfix.targets import TargetOptions, resolve
from tests.runs import PlainRun
from tests.support import Report

SCRIPT = """
import argparse, torch, diffusers, peft
from accelerate import Accelerator
parser = argparse.ArgumentParser()
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--strength", type=int, default=8)
args = parser.parse_args()
accelerator = Accelerator(cpu=True)
def unet():
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    return diffusers.UNet2DModel(8, norm_num_groups=4, layers_per_block=1, **blocks)
%s
if args.resume_from_checkpoint:
    accelerator.load_state(args.resume_from_checkpoint)
for _ in range(2):
    for model, optimizer in pairs:
        accelerator.backward(model(torch.randn(1, 3, 8, 8), 1).sample.square().mean())
        optimizer.step()
        optimizer.zero_grad()
accelerator.save_state("out/checkpoint-4" if args.resume_from_checkpoint else "out/checkpoint-2")
"""
TWINS = """
models = accelerator.prepare(unet(), unet())
pairs = [(model, accelerator.prepare(torch.optim.AdamW(model.parameters()))) for model in models[::-1]]
"""
ADAPTER_IN_FOLDER = """
torch.manual_seed(0)
model = peft.get_peft_model(unet(), peft.LoraConfig(r=2, lora_alpha=args.strength, target_modules=["to_q"]))
pairs = [accelerator.prepare(model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad]))]
def save(models, weights, folder):
    weights.clear()
    model.save_pretrained(f"{folder}/unet_lora")
def load(models, folder):
    models.clear()
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(f"{folder}/unet_lora"))
accelerator.register_save_state_pre_hook(save)
accelerator.register_load_state_pre_hook(load)
"""
FOLDER = "out/checkpoint-2"
RESUME = (sys.executable, "train.py", "--resume_from_checkpoint", FOLDER)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(parts):
    Path("train.py").write_text(SCRIPT % parts)
    with mock.patch.object(sys, "argv", ["train.py"]):
        runpy.run_path("train.py")


def test_the_optimizers_of_two_models_with_the_same_shapes_may_come_in_any_order(forks):
    train(TWINS)
    assert forks("verify", "--json", FOLDER, "--", *RESUME).report["verdict"] == "proved"


def test_another_frozen_layer_of_the_same_shape_is_found_by_the_save_before(forks):
    frozen = """
torch.manual_seed(0)
model = unet()
model.mid_block.resnets[args.strength % 2].requires_grad_(False)
pairs = [accelerator.prepare(model, torch.optim.AdamW(p for p in model.parameters() if p.requires_grad))]
"""
    train(frozen)
    train(frozen + f"args.resume_from_checkpoint = {FOLDER!r}")
    Path("train.py").write_text(SCRIPT % frozen)
    verify = ("verify", "--json", "out/checkpoint-4", "--", *RESUME[:-1], "out/checkpoint-4")
    assert forks(*verify).report["verdict"] == "proved"
    findings = forks(*verify, "--strength", "1").report["findings"]
    assert [finding["code"] for finding in findings if finding["severity"] == "error"] == ["optimizer-detached"]


def test_another_alpha_is_found_for_an_adapter_in_a_folder():
    train(ADAPTER_IN_FOLDER)
    assert Report("inspect", FOLDER, "--", *RESUME).exit_code == 0
    assert "arguments-differ" in Report("inspect", FOLDER, "--", *RESUME, "--strength", "4").codes
    Path("train.py").write_text(SCRIPT % ADAPTER_IN_FOLDER.replace("args.strength", "4"))
    guarded = subprocess.run([sys.executable, "-m", "ckptfix", "run", "--", *RESUME], capture_output=True, text=True)
    assert (guarded.returncode, "0.5 x the strength" in guarded.stderr) == (1, True)
    Path(FOLDER, "unet_lora/adapter_model.safetensors").unlink()
    assert Report("inspect", FOLDER)["verdict"] == "lost"


EXPORTING = """
config = peft.LoraConfig(r=2, target_modules=["to_q"])
model = peft.get_peft_model(unet(), config)
pairs = [accelerator.prepare(model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad]))]
place = f"out/checkpoint-{4 if args.resume_from_checkpoint else 2}/merged"
unet().save_pretrained(place)
"""


@pytest.mark.parametrize("file", ["config.json", "diffusion_pytorch_model.safetensors"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_an_export_beside_the_whole_model_is_not_taken_for_what_the_script_loads(file, is_cut):
    train(EXPORTING)
    with mock.patch.object(sys, "argv", list(RESUME[1:])):
        runpy.run_path("train.py")
    inspect = ("inspect", "out/checkpoint-4")
    assert Report(*inspect)["verdict"] == "resumes"
    path = Path("out/checkpoint-4/merged", file)
    path.write_bytes(path.read_bytes()[:-9]) if is_cut else path.unlink()
    assert [Report(*inspect, *words).exit_code for words in ([], ["--", *RESUME[:-1], "out/checkpoint-4"])] == [0, 0]


def test_a_subfolder_that_the_script_also_loads_is_no_export():
    train(EXPORTING)
    Path("train.py").write_text(SCRIPT % (EXPORTING + "diffusers.UNet2DModel.from_pretrained(place)"))
    Path(FOLDER, "merged/diffusion_pytorch_model.safetensors").write_bytes(b"")
    assert Report("inspect", FOLDER, "--", *RESUME).exit_code == 1


def test_a_lost_config_in_an_adapters_folder_is_only_a_condition_without_a_command():
    train(ADAPTER_IN_FOLDER)
    train(ADAPTER_IN_FOLDER + f"args.resume_from_checkpoint = {FOLDER!r}")
    Path("out/checkpoint-4/unet_lora/adapter_config.json").unlink()
    report = Report("inspect", "out/checkpoint-4")
    assert (report["verdict"], "-- COMMAND" in report.finding("file-missing")["needs"]) == ("resumes-if", True)


def test_a_file_of_weights_that_repeats_the_save_before_is_noted_without_a_command():
    train(TWINS)
    train(TWINS + f"args.resume_from_checkpoint = {FOLDER!r}")
    shutil.copytree(FOLDER, "out/checkpoint-1")
    for step, value in ((1, 1.0), (2, 2.0), (4, 2.0)):
        torch.save({"norm.weight": torch.full((3,), value)}, "norms.pt")
        shutil.copy("norms.pt", f"out/checkpoint-{step}")
    assert "norms.pt is the same as in checkpoint-2" in str(Report("inspect", "out/checkpoint-4")["findings"])


@pytest.mark.parametrize(("name", "is_warned"), [("checkpoint-1", True), ("checkpoint-4", False), ("best-1", False)])
def test_the_hook_warns_of_a_script_that_numbers_its_saves_anew(capsys, name, is_warned):
    train(TWINS)
    resuming = f"import ckptfix; ckptfix.guard(accelerator); args.resume_from_checkpoint = {FOLDER!r}"
    Path("again.py").write_text((SCRIPT % (TWINS + resuming)).replace("checkpoint-4", name))
    with mock.patch.object(sys, "argv", ["again.py"]):
        runpy.run_path("again.py")
    assert ("it has not restored its step" in capsys.readouterr().err) == is_warned


def test_the_save_before_tells_the_alpha_if_the_adapters_config_is_lost():
    train(ADAPTER_IN_FOLDER.replace("/unet_lora", ""))
    shutil.copytree(FOLDER, "out/checkpoint-1")
    Path(FOLDER, "adapter_config.json").unlink()
    assert "alpha-differs" not in Report("inspect", FOLDER, "--", *RESUME).codes
    assert "alpha-differs" in Report("inspect", FOLDER, "--", *RESUME, "--strength", "4").codes


def test_a_scheduler_that_advances_at_each_batch_is_no_sign_of_more_processes():
    scheduled = """
parser.add_argument("--lr_scheduler")
parser.add_argument("--lr_warmup_steps")
scheduler = accelerator.prepare(diffusers.optimization.get_scheduler("cosine", pairs[0][1], None, 1, 8))
for _ in range(4):
    scheduler.step()
"""
    train(ADAPTER_IN_FOLDER.replace("/unet_lora", "") + scheduled)
    report = Report("inspect", FOLDER, "--", *RESUME, "--lr_scheduler", "cosine", "--lr_warmup_steps", "1")
    assert (report.exit_code, "2 times for each step" in str(report["findings"])) == (0, True)


def guarded(parts, capsys):
    """Resume under the hook, and return what it has said."""
    resuming = f"import ckptfix; ckptfix.guard(accelerator); args.resume_from_checkpoint = {FOLDER!r}"
    train(f"{resuming}\n{parts}")
    return capsys.readouterr().err


@pytest.mark.parametrize(("steps", "is_warned"), [(0, False), (2, True)])
def test_a_scheduler_that_is_wound_forward_from_the_loaded_rate_is_doubted(capsys, steps, is_warned):
    parts = "model = unet()\npairs = [accelerator.prepare(model, torch.optim.AdamW(model.parameters()))]\n"
    train(parts)
    winding = f"""accelerator.load_state(args.resume_from_checkpoint)
args.resume_from_checkpoint = None
scheduler = torch.optim.lr_scheduler.ExponentialLR(pairs[0][1].optimizer, 0.5)
for _ in range({steps}):
    scheduler.step()
"""
    assert ("the learning rate is 0.00025 where the save has 0.001" in guarded(parts + winding, capsys)) == is_warned


@pytest.mark.parametrize("shift", ["0", "len(args.resume_from_checkpoint or '')"])
def test_the_first_loss_is_compared_for_a_script_without_a_data_loader(capsys, shift):
    parts = f"""
torch.manual_seed(0)
model = unet()
pairs = [accelerator.prepare(model, torch.optim.AdamW(model.parameters()))]
model.register_forward_pre_hook(lambda _, given: (given[0] + {shift}, 1))
if not args.resume_from_checkpoint:
    accelerator.save_state({FOLDER!r})
"""
    source = (SCRIPT % ("import ckptfix; ckptfix.guard(accelerator)" + parts)).rpartition("accelerator.save_state(")[0]
    Path("train.py").write_text(source)
    for words in (["train.py"], RESUME[1:]):
        with mock.patch.object(sys, "argv", list(words)):
            runpy.run_path("train.py")
    assert ("step 2: this step has another loss" in capsys.readouterr().err) == (shift != "0")


def test_a_paused_scheduler_is_not_rebuilt_from_a_save_before_its_pause():
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    accelerator.prepare(model, optimizer, scheduler)
    for step in range(1, 7):
        model(torch.randn(2)).square().sum().backward()
        optimizer.step()
        scheduler.step() if step < 4 else None
        accelerator.save_state(f"out/checkpoint-{step}") if step % 2 == 0 else None
    Path("out/checkpoint-6/scheduler.bin").unlink()
    assert (Report("repair", "out/checkpoint-6").exit_code, Path("out/checkpoint-6/scheduler.bin").exists()) == (
        1,
        False,
    )


@pytest.mark.parametrize("step", [2, 4])
def test_a_registered_count_that_is_behind_is_noted_in_a_lone_save(step):
    single = "model = unet()\npairs = [accelerator.prepare(model, torch.optim.AdamW(model.parameters()))]\n"
    train(single)
    train(single + f"args.resume_from_checkpoint = {FOLDER!r}")
    shutil.rmtree(FOLDER)
    torch.save({"step": step}, "out/checkpoint-4/custom_checkpoint_0.pkl")
    assert ("says step" in str(Report("inspect", "out/checkpoint-4")["findings"])) == (step == 2)


def test_a_rank_that_every_lora_config_shares_is_compared_for_several_models():
    config = 'peft.LoraConfig(r=args.strength, target_modules=["to_q"])'
    train(TWINS.replace("unet()", f"peft.get_peft_model(unet(), {config})"))
    assert Report("inspect", FOLDER, "--", *RESUME).exit_code == 0
    report = Report("inspect", FOLDER, "--", *RESUME, "--strength", "4")
    assert (report.exit_code, report.finding("command-differs")["needs"]) == (1, "pass --strength 8")


def test_an_object_that_only_an_earlier_attempt_registered_is_not_missed():
    registering = """parser.add_argument("--use_ema", action="store_true")
args = parser.parse_args()
if args.use_ema:
    accelerator.register_for_checkpointing(torch.nn.Linear(2, 2))
"""
    train(TWINS + registering)
    Path(FOLDER).rename("out/checkpoint-1")
    torch.save(torch.nn.Linear(2, 2).state_dict(), "out/checkpoint-1/custom_checkpoint_0.pkl")
    with mock.patch.object(sys, "argv", ["train.py"]):
        runpy.run_path("train.py")
    assert Report("inspect", FOLDER, "--", *RESUME).exit_code == 0
    assert "file-missing" in Report("inspect", FOLDER, "--", *RESUME, "--use_ema").codes


@pytest.mark.parametrize(("scheduled", "rate"), [(0, 0.005), (1, 0.02)])
def test_a_lost_optimizer_gets_the_rate_of_a_registered_scheduler_only_if_that_is_its_own(scheduled, rate):
    accelerator, models = Accelerator(cpu=True), [torch.nn.Linear(2, width) for width in (2, 3)]
    optimizers = [torch.optim.AdamW(model.parameters(), 0.02) for model in models]
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[scheduled], factor=0.5, patience=0)
    accelerator.prepare(*models, *optimizers)
    accelerator.register_for_checkpointing(scheduler)
    for step in range(1, 4):
        sum(model(torch.randn(2)).square().sum() for model in models).backward()
        for optimizer in optimizers:
            optimizer.step()
        scheduler.step(step)
        accelerator.save_state(f"out/checkpoint-{step}")
    Path("out/checkpoint-3/optimizer.bin").unlink()
    assert Report("repair", "out/checkpoint-3", "--lossy")["written"] == ["optimizer.bin"]
    assert torch.load("out/checkpoint-3/optimizer.bin")["param_groups"][0]["lr"] == pytest.approx(rate)


@pytest.mark.parametrize(("scheduled", "rate"), [((1,), 0.02), ((1, 0), 0.02 * 0.9**4), ((0,), 0.02 * 0.9**4)])
def test_a_lost_optimizer_gets_the_rate_of_its_own_scheduler_or_of_none(scheduled, rate):
    accelerator, models = Accelerator(cpu=True), [torch.nn.Linear(2, width) for width in (2, 3)]
    optimizers = [torch.optim.AdamW(model.parameters(), 0.02) for model in models]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizers[index], (0.9, 0.5)[index]) for index in scheduled]
    accelerator.prepare(*models, *optimizers, *schedulers)
    for step in range(1, 5):
        sum(model(torch.randn(2)).square().sum() for model in models).backward()
        for stepped in (*optimizers, *schedulers):
            stepped.step()
        accelerator.save_state(f"out/checkpoint-{step}")
    Path("out/checkpoint-4/optimizer.bin").unlink()
    assert Report("repair", "out/checkpoint-4")["written"] == ["optimizer.bin"]
    assert torch.load("out/checkpoint-4/optimizer.bin")["param_groups"][0]["lr"] == pytest.approx(rate)


TWO_MODELS = """
first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 3)
optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()])
accelerator.prepare(first, second, optimizer)
"""


def test_a_lone_save_that_lacks_the_second_model_that_the_script_prepares_is_found():
    parts = {"torch": torch, "accelerator": Accelerator(cpu=True)}
    exec(TWO_MODELS, parts)
    parts["accelerator"].save_state(FOLDER)
    Path("train.py").write_text(SCRIPT % TWO_MODELS)
    assert Report("inspect", FOLDER, "--", *RESUME).exit_code == 0
    Path(FOLDER, "model_1.safetensors").unlink()
    assert Report("inspect", FOLDER, "--", *RESUME).finding("file-missing")["file"] == "model_1.safetensors"


REGISTER = "accelerator.register_for_checkpointing(ema)"
IF_EMA = f"parser.add_argument('--ema', action='store_true')\nif args.ema: {REGISTER}"


@pytest.mark.parametrize(
    ("lines", "flags", "was_saved", "exit_code"),
    [
        (REGISTER, [], False, 1),
        (REGISTER, [], True, 0),
        (f"if config.has_ema: {REGISTER}", [], False, 0),
        (f"if config.has_ema: {REGISTER}", [], True, 0),
        (f"def unused(): {REGISTER}", [], False, 0),
        (IF_EMA, [], False, 0),
        (IF_EMA, [], True, 1),
        (IF_EMA, ["--ema"], False, 1),
        (IF_EMA, ["--ema"], True, 0),
    ],
)
def test_the_registered_objects_are_counted_where_the_source_leaves_no_doubt(lines, flags, was_saved, exit_code):
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    run.registered = [torch.nn.Linear(2, 2)] if was_saved else []
    run.train().save(Path(FOLDER))
    Path("train.py").write_text(SCRIPT % lines)
    assert Report("inspect", FOLDER, "--", *RESUME, *flags).exit_code == exit_code


@pytest.mark.parametrize(("flags", "exit_code"), [([], 1), (["--strength", "0"], 0)])
def test_a_flag_may_add_an_adapter_to_a_run_that_had_none(flags, exit_code):
    PlainRun({"model": torch.nn.Linear(8, 12)}).train().save(Path(FOLDER))
    lines = "if args.strength: model = peft.get_peft_model(model, config)\nmodel = accelerator.prepare(model)"
    Path("train.py").write_text(SCRIPT % lines)
    assert Report("inspect", FOLDER, "--", *RESUME, *flags).exit_code == exit_code


@pytest.mark.parametrize(
    ("given", "flags", "precision"),
    [
        ("'fp16'", "", Precision.FP16),
        ("args.amp", "", Precision.FP16),
        ("args.amp", "--amp bf16", Precision.BF16),
        ("None", "", Precision.NO),
    ],
)
def test_the_precision_may_be_set_in_the_scripts_code(given, flags, precision):
    lines = ("parser.add_argument('--amp', default='fp16')", f"accelerator = Accelerator(mixed_precision={given})")
    Path("train.py").write_text("\n".join(lines))
    assert resolve(TargetOptions(command=["python", "train.py", *flags.split()])).precision is precision


def test_another_alpha_is_found_for_an_adapter_with_several_ranks(forks):
    parts = ADAPTER_IN_FOLDER.replace("/unet_lora", "").replace(
        '["to_q"]', '["to_q", "to_k"], rank_pattern={"to_k": 4}'
    )
    train(parts)
    assert forks("run", "--", *RESUME).status == 0
    Path("train.py").write_text(SCRIPT % parts.replace("args.strength", "4"))
    assert "0.5 x" in forks("run", "--", *RESUME).stderr
