"""What a script of the user's own builds, as its source and its flags show, against what was saved."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model, load_peft_weights

import ckptfix
from tests import tiny_models
from tests.runs import LoraRun, PeftRun, PlainRun
from tests.support import Report, cli, editing
from tests.tiny_transformers import BUILDERS

FOLDER = Path("out/checkpoint-2")
PARSER = """
parser = argparse.ArgumentParser()
parser.add_argument("--pretrained_model_name_or_path", default="base")
parser.add_argument("--rank", type=int, default=4)
parser.add_argument("--lora_alpha", type=int)
parser.add_argument("--layers", nargs="+", default=["to_q", "to_v"])
parser.add_argument("--use_lora", action="store_true")
args = parser.parse_args()
"""
ADAPTER = "model.add_adapter(LoraConfig(r=args.rank, lora_alpha=args.lora_alpha, target_modules=args.layers{}))\n"
WHOLE_MODEL_SCRIPT = """
import sys, accelerate, peft, torch
config = peft.LoraConfig(r=2, lora_alpha=int("32"), target_modules=["0"])
model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), config)
accelerator = accelerate.Accelerator(cpu=True)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(p for p in model.parameters() if p.requires_grad))
accelerator.load_state(sys.argv[-1].rpartition("=")[2])
accelerator.backward(model(torch.ones(4)).sum())
optimizer.step()
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_lora(**config):
    return LoraRun(tiny_models.wan(), ["to_q", "to_v"], records=True, **config).train().save(FOLDER)


def inspected(source, flags="", folder=FOLDER):
    Path("mine.py").write_text(f"{PARSER}{source}\naccelerator.load_state(folder)")
    return Report("inspect", folder, "--", "python", "mine.py", *flags.split())


@pytest.mark.parametrize(
    "fallback", ["if args.lora_alpha is None: args.lora_alpha = args.rank", "args.lora_alpha = args.lora_alpha or 4"]
)
def test_a_typed_alpha_counts_although_the_script_has_a_fallback_for_none(fallback):
    save_lora()
    source = f"{fallback}\n{ADAPTER.format('')}"
    assert [inspected(source, flags).exit_code for flags in ("", "--lora_alpha 4", "--lora_alpha 8")] == [0, 0, 1]


def test_the_rank_is_compared_with_the_layers_outside_a_rank_pattern():
    save_lora(rank_pattern={"to_v": 2})
    source = ADAPTER.format(", rank_pattern={'to_v': 2}")
    assert inspected(source).exit_code == 0
    assert inspected(source, "--rank 2").finding("command-differs")["needs"] == "pass --rank 4"


def test_a_local_base_that_is_the_scripts_default_is_used():
    tiny_models.wan().save_pretrained("base/transformer")
    save_lora()
    source = f"Model.from_pretrained(args.pretrained_model_name_or_path)\n{ADAPTER.format('')}"
    assert [inspected(source, flags).exit_code for flags in ("", "--layers to_q to_v ffn.net.2")] == [0, 1]


def test_a_flag_that_keeps_the_adapter_from_being_added_differs():
    save_lora()
    source = f"if args.use_lora: {ADAPTER.format('')}"
    assert inspected(source, "--use_lora").exit_code == 0
    assert inspected(source).finding("command-differs")["needs"] == "give --use_lora as in the original run"
    assert inspected(f"{source}else: add_my_lora(model)").exit_code == 0


@pytest.mark.parametrize(
    ("building", "exit_code"),
    [
        ("optimizer = AdamW([{'params': a}])", 0),
        ("optimizer = AdamW([{'params': a}, {'params': b, 'lr': 1}])", 1),
        ("groups = [{'params': a}, {'params': b}]\ngroups.pop()\noptimizer = AdamW(groups)", 0),
        ("optimizer = AdamW([{'params': a}, {'params': b}])\nif simple: optimizer = mine(model)", 0),
    ],
)
def test_parameter_groups_that_are_written_out_are_counted(building, exit_code):
    save_lora()
    assert inspected(building).exit_code == exit_code


@pytest.mark.parametrize(("scheduler", "exit_code"), [("CosineAnnealingLR", 1), ("LambdaLR", 0), ("OneCycleLR", 0)])
def test_a_rebuilt_rate_of_zero_needs_a_scheduler_that_can_raise_it(scheduler, exit_code):
    with editing(save_lora() / "optimizer.bin") as saved:
        saved["state"], saved["param_groups"][0]["lr"] = {}, 0.0
    assert inspected(f"scheduler = {scheduler}(optimizer, 100)").exit_code == exit_code


@pytest.mark.parametrize(("flags", "exit_code"), [("--lora_alpha 2", 0), ("--lora_alpha 8", 1)])
def test_an_alpha_that_is_a_product_is_compared_with_the_config_beside_a_whole_model(flags, exit_code):
    model = get_peft_model(tiny_models.wan(), LoraConfig(r=4, lora_alpha=8, target_modules=["to_q"]))
    model.save_pretrained(PlainRun({"model": model}).train().save(FOLDER))
    source = "model = get_peft_model(model, LoraConfig(r=args.rank, lora_alpha=args.lora_alpha * args.rank))"
    assert inspected(source, flags).exit_code == exit_code


def test_a_whole_transformer_is_named_compared_with_the_base_and_verified_on_it():
    tiny_models.wan().save_pretrained("base/transformer")
    BUILDERS["QwenImageTransformer2DModel"]().save_pretrained("other/transformer")
    PlainRun({"model": tiny_models.wan()}).train().save(FOLDER)
    assert Report("inspect", FOLDER)["checkpoint"]["kind"] == "accelerate state of 1 model with Wan's layers"
    assert "base-differs" in Report("inspect", FOLDER, "--base", "other").codes
    for loaded, exit_code in (("WanTransformer3DModel", 1), ("AutoencoderKL", 0)):
        source = f"{loaded}.from_pretrained(args.pretrained_model_name_or_path)"
        assert inspected(source, "--pretrained_model_name_or_path other").exit_code == exit_code
    BUILDERS["WanTransformer3DModel"](image_dim=8, added_kv_proj_dim=16).save_pretrained("i2v/transformer")
    assert "base-differs" in Report("inspect", FOLDER, "--base", "i2v").codes
    assert "base-differs" not in Report("inspect", FOLDER, "--base", "base").codes
    proof = Report("verify", FOLDER, "--base", "base", "--mixed-precision", "no")
    assert (proof.exit_code, proof["strength"]) == (0, "model")


def test_weights_that_were_saved_by_hand_and_went_back_to_an_earlier_saves_are_stale():
    run = PlainRun({"model": torch.nn.Linear(4, 4)})
    for step in (2, 4, 6):
        folder = run.train().save(Path(f"out/checkpoint-{step}"))
        torch.save({"weight": torch.rand(3, 3)}, folder / "head.pt")
    source = "head.load_state_dict(torch.load(os.path.join(folder, 'head.pt')))"
    assert inspected(source, folder=folder).exit_code == 0
    os.utime(shutil.copy(FOLDER / "head.pt", folder), (0, 0))
    assert "is that of checkpoint-2" in inspected(source, folder=folder).finding("state-mixed")["message"]
    assert "head.pt is that of checkpoint-2" in " ".join(cli("latest", "out").stderr.split())


@pytest.mark.parametrize(("reading", "exit_code"), [("config = load(args.config)", 1), ("merge_config(args)", 0)])
def test_a_flag_counts_beside_a_config_file_that_cannot_replace_it(reading, exit_code):
    save_lora()
    source = f"parser.add_argument('--config')\n{reading}\n{ADAPTER.format('')}".replace("args.lora_alpha", "args.a")
    source = f"parser.add_argument('--a', type=int)\n{source}"
    assert inspected(source, "--config mine.yaml --a 8").exit_code == exit_code


@pytest.mark.parametrize(
    ("lowering", "safety"),
    [("scheduler = ExponentialLR(optimizer, 0.9)", "lossy"), ("group['lr'] *= 0.1", "lossy"), ("pass", "rebuilt")],
)
def test_an_optimizer_is_not_rebuilt_by_default_at_a_rate_that_would_stay_wrong(lowering, safety):
    run = PlainRun({"model": torch.nn.Linear(4, 4)}, scheduled=False)
    run.train().save(FOLDER)
    (run.train().save(folder := Path("out/checkpoint-4")) / "optimizer.bin").unlink()
    assert inspected(lowering, folder=folder).finding("optimizer-missing")["fix"]["safety"] == safety


def test_a_flag_that_turns_dora_off_counts():
    save_lora(use_dora=True)
    source = "parser.add_argument('--no_dora', dest='dora', action='store_false')\n" + ADAPTER.format(
        ", use_dora=args.dora"
    )
    assert inspected(source).exit_code == 0
    assert inspected(source, "--no_dora").finding("command-differs")["needs"] == "turn --no_dora off"


def test_no_list_of_layers_is_suggested_if_it_would_select_more():
    LoraRun(tiny_models.flux(), r".*\.to_q|proj_out", records=True).train().save(FOLDER)
    tiny_models.flux().save_pretrained("base/transformer")
    report = inspected(ADAPTER.format(""), "--layers to_q proj_out")
    assert "no list selects just these layers" in report.finding("command-differs")["needs"]


def test_an_order_of_the_scripts_own_is_not_said_to_be_resumed_by_a_stock_script(healthy):
    with editing(healthy / "optimizer.bin") as saved:
        saved["state"] = dict(enumerate(reversed(saved["state"].values())))
    assert "orders its optimizer in its own way" in Report("inspect", healthy)["assumptions"][0]


def test_a_resume_flag_of_another_name_is_followed_whatever_the_arguments_are_called():
    save_lora()
    Path("mine.py").write_text("p.add_argument('--resume')\na = p.parse_args()\naccelerator.load_state(a.resume)")
    assert "resumes-elsewhere" in Report("inspect", FOLDER, "--", "python", "mine.py", "--resume", "typo").codes


def test_verify_sees_another_alpha_in_a_whole_model_although_the_source_hides_it():
    Path("mine.py").write_text(WHOLE_MODEL_SCRIPT)
    command = ["--", sys.executable, "mine.py", "--resume_from_checkpoint", str(FOLDER)]
    model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), LoraConfig(r=2, target_modules=["0"]))
    model.save_pretrained(PlainRun({"model": model}, scheduled=False).train().save(FOLDER))
    assert "strength-not-restored" in Report("verify", FOLDER, *command).codes


def test_an_export_does_not_stand_in_for_the_whole_model_that_accelerate_loads():
    model = get_peft_model(tiny_models.wan(), LoraConfig(r=4, target_modules=["to_q"]))
    model.save_pretrained(PlainRun({"model": model}).train().save(FOLDER))
    (FOLDER / "model.safetensors").unlink()
    source = "accelerator = Accelerator()\nmodel = get_peft_model(model, config)\nmodel = accelerator.prepare(model)"
    assert inspected(source).finding("file-missing")["file"] == "model.safetensors"
    assert inspected(f"{source}\nadd_hooks(accelerator)").exit_code == 0


def test_a_flag_that_decides_on_modules_to_save_is_compared():
    PeftRun(tiny_models.wan(), ["to_q"], modules_to_save=["proj_out"]).train().save(FOLDER)
    source = "config = LoraConfig(r=4, lora_alpha=4, modules_to_save=['proj_out'] if args.use_lora else None)"
    assert [inspected(source, flags).exit_code for flags in ("--use_lora", "")] == [0, 1]


def test_weights_from_a_last_save_at_a_rate_of_zero_are_noticed_in_an_earlier_one():
    run = PlainRun({"model": torch.nn.Linear(4, 4)}, scheduled=False)
    run.train().save(FOLDER)
    run.train().optimizers[0].param_groups[0]["lr"] = 0.0
    last = run.save(Path("out/checkpoint-4"))
    later = time.time() + 600
    os.utime(shutil.copy(last / "model.safetensors", FOLDER), (later, later))
    assert ("state-mixed" in Report("inspect", FOLDER).codes, Report("inspect", last).exit_code) == (True, 0)


def test_a_registered_scheduler_from_another_save_is_noticed_beside_two_optimizers():
    run = PlainRun({"first": torch.nn.Linear(4, 4), "second": torch.nn.Linear(4, 2)}, separate=True, scheduled=False)
    run.registered = [torch.optim.lr_scheduler.LambdaLR(run.optimizers[0], lambda epoch: 1 - epoch / 8)]
    for step in (2, 4, 6):
        run.train().registered[0].step()
        folder = run.save(Path(f"out/checkpoint-{step}"))
    assert Report("inspect", folder).exit_code == 0
    shutil.copy(FOLDER / "custom_checkpoint_0.pkl", folder)
    assert "state-mixed" in Report("inspect", folder).codes


@pytest.mark.parametrize(
    ("reading", "exit_code"),
    [
        ("cfg = yaml.safe_load(open(args.config))", 1),
        ("with open(args.config) as file:\n    cfg = yaml.safe_load(file)", 1),
        ("cfg = OmegaConf.load(args.config)", 1),
        ("cfg = OmegaConf.load(args.config)\ncfg['lora']['alpha'] = 4", 0),
        ("cfg = OmegaConf.load(args.config)\ncfg.update(extra)", 0),
        ("cfg = with_defaults(OmegaConf.load(args.config))", 0),
    ],
)
def test_an_alpha_from_the_scripts_config_file_is_compared(reading, exit_code):
    save_lora()
    source = f"parser.add_argument('--config')\n{reading}\n"
    source += "model.add_adapter(LoraConfig(r=cfg['lora']['r'], lora_alpha=cfg['lora']['alpha']))"
    for alpha, expected in ((4, 0), (16, exit_code)):
        Path("run.yaml").write_text(f"lora: {{r: 4, alpha: {alpha}}}")
        assert inspected(source, "--config run.yaml").exit_code == expected


@pytest.mark.parametrize("was_compiled", [False, True])
@pytest.mark.parametrize(
    ("lines", "matters"),
    [
        (["if args.fast: model = torch.compile(model)", "model = accelerator.prepare(model)"], True),
        (["model = torch.compile(model) if args.fast else model", "model = accelerator.prepare(model)"], True),
        (["model = accelerator.prepare(model)", "if args.fast: model = torch.compile(model)"], False),
        (["if args.fast: forward = torch.compile(model)", "model = accelerator.prepare(model)"], False),
    ],
)
def test_a_flag_that_compiles_the_prepared_model_must_be_as_it_was(lines, matters, was_compiled):
    model = torch.nn.Linear(4, 4)
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(torch.compile(model) if was_compiled else model, torch.optim.SGD(model.parameters()))
    accelerator.save_state(FOLDER)
    source = "\n".join(["parser.add_argument('--fast', action='store_true')", "accelerator = Accelerator()", *lines])
    same, other = ("--fast", "") if was_compiled else ("", "--fast")
    assert inspected(source, same).exit_code == 0
    assert ("command-differs" in inspected(source, other).codes) == matters


@pytest.mark.parametrize(
    ("loading", "exit_code"),
    [
        ("model.load_state_dict(saved['model'])", 1),
        ("model.module.load_state_dict(saved['model'])", 0),
        ("model.load_state_dict(with_prefix(saved['model']))", 0),
    ],
)
def test_a_flag_that_wraps_the_model_of_a_single_file_must_be_as_it_was(loading, exit_code):
    model = torch.nn.Linear(4, 4)
    torch.save({"model": model.state_dict(), "optimizer": torch.optim.SGD(model.parameters()).state_dict()}, "last.pt")
    Path("mine.py").write_text(f"{PARSER}if args.use_lora: model = nn.DataParallel(model)\n{loading}")
    assert Report("inspect", "last.pt", "--", "python", "mine.py").exit_code == 0
    assert Report("inspect", "last.pt", "--", "python", "mine.py", "--use_lora").exit_code == exit_code


@pytest.mark.parametrize(("arguments", "is_reported"), [("", True), ("args.resume_from_checkpoint", False)])
def test_a_script_that_never_gives_its_resume_flag_to_the_trainer_starts_again(arguments, is_reported):
    save_lora()
    source = f"from transformers import Trainer\ntrainer = Trainer(model)\nmodel.train()\ntrainer.train({arguments})"
    assert ("resumes-elsewhere" in inspected(source, f"--resume_from_checkpoint {FOLDER}").codes) == is_reported


@pytest.mark.parametrize(("source", "is_reported"), [("", True), ("adjust_rate(optimizer, epoch)", False)])
def test_a_new_rate_gives_way_to_the_one_in_a_single_file(source, is_reported):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
    Path("mine.py").write_text(f"{PARSER}{source}")
    same, other = (Report("inspect", "last.pt", "--", "python", "mine.py", "--lr", rate) for rate in ("0.1", "0.01"))
    assert ["settings-overridden" in report.codes for report in (same, other)] == [False, is_reported]


LOADS_TWO_ADAPTERS = """
def load(models, folder):
    first = load_peft_weights(os.path.join(folder, "lora"))
    second = load_peft_weights(f"{folder}/lora/old")
accelerator.register_load_state_pre_hook(load)
"""


def save_two_adapters(*steps):
    model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), LoraConfig(r=2, target_modules=["0"]))
    model.add_adapter("old", LoraConfig(r=2, target_modules=["0"]))
    accelerator = Accelerator(cpu=True)
    optimizer = accelerator.prepare(model, torch.optim.AdamW(p for p in model.parameters() if p.requires_grad))[1]

    def save(_, weights, folder):
        weights.pop()
        model.save_pretrained(f"{folder}/lora")

    accelerator.register_save_state_pre_hook(save)
    for step in steps:
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        model.base_model.model[0].lora_B["old"].weight.data += 1
        accelerator.save_state(f"out/checkpoint-{step}")
    return accelerator


def test_a_second_adapter_that_the_script_loads_must_be_there():
    save_two_adapters(1, 2)
    assert inspected(LOADS_TWO_ADAPTERS).exit_code == 0
    shutil.rmtree(FOLDER / "lora/old")
    assert inspected(LOADS_TWO_ADAPTERS).exit_code == 1
    assert Report("inspect", FOLDER)["verdict"] == "resumes-if"


def test_the_hook_does_not_load_in_the_place_of_a_script_that_misses_an_adapter():
    accelerator = save_two_adapters(1, 2)
    shutil.rmtree(FOLDER / "lora/old")
    shutil.rmtree("out/checkpoint-1")
    accelerator.register_load_state_pre_hook(lambda _, folder: load_peft_weights(f"{folder}/lora/old"))
    ckptfix.guard(accelerator)
    with pytest.raises(ckptfix.ResumeError, match="the script's load hook stopped"):
        accelerator.load_state(FOLDER)


def test_a_model_that_a_load_hook_takes_from_a_subfolder_must_be_there():
    save_two_adapters(1, 2)
    source = LOADS_TWO_ADAPTERS.replace("first =", "EMA.from_pretrained(folder, subfolder='ema'); first =")
    assert "no weights in ema/" in inspected(source).finding("file-damaged")["message"]


def test_an_optimizer_is_not_blamed_for_a_lost_file_of_trained_weights():
    run = LoraRun(tiny_models.wan(), ["to_q", "to_v"])
    extra = torch.nn.Parameter(torch.ones(3, 5, 7))
    extra.grad = torch.ones(3, 5, 7)
    run.optimizers[0].param_groups[0]["params"].append(extra)
    torch.save({"weight": extra}, run.train().save(Path("out/checkpoint-1")) / "conv_in.pt")
    run.train().save(FOLDER)
    finding = Report("inspect", FOLDER).finding("optimizer-mismatch")
    assert ("conv_in.pt" in finding["message"], finding["fix"]) == (True, None)
