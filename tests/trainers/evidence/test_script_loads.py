"""What a script's source shows that it builds and loads: its rank, its optimizers, and weights of its own."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.optim import lr_scheduler

from ckptfix import targets
from ckptfix.live.guard import fallback
from tests import tiny_models
from tests.runs import LoraRun, PeftRun, PlainRun
from tests.stack import needs_lora_header
from tests.support import Report, cli, editing

MINE = ["--", "python", "mine.py"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lora_script(flag, more=""):
    Path("mine.py").write_text(
        f"parser.add_argument('--{flag}', type=int, default=4)\n"
        "parser.add_argument('--lora_alpha', type=int, default=8)\n"
        f"model = get_peft_model(model, LoraConfig(r=args.{flag}, lora_alpha=args.lora_alpha))\n{more}"
    )


@pytest.mark.parametrize("flag", ["lora_r", "dim"])
@pytest.mark.parametrize("has_hooks", [True, False])
def test_a_rank_that_goes_straight_to_the_config_is_compared(flag, has_hooks):
    run = PeftRun(tiny_models.unet(), ["to_q"], lora_alpha=8)
    if not has_hooks:
        run.save_hook = lambda weights, folder: None
    folder = run.train().save(Path("checkpoint-2"))
    lora_script(flag)
    assert Report("inspect", folder, *MINE).exit_code == 0
    report = Report("inspect", folder, *MINE, f"--{flag}", "8", "--lora_alpha", "16")
    needs = f"pass --{flag} 4 --lora_alpha 8" if has_hooks else f"pass --{flag} 4"  # Only PEFT's files record alpha.
    assert (report.exit_code, report.finding("command-differs")["needs"]) == (1, needs)
    assert report.codes.isdisjoint({"alpha-differs", "arguments-differ"})


def test_the_rank_is_not_compared_if_the_resume_builds_the_adapter_from_its_config():
    folder = PeftRun(tiny_models.unet(), ["to_q"], lora_alpha=8).train().save(Path("checkpoint-2"))
    lora_script("lora_r", "model = PeftModel.from_pretrained(base, folder)")
    assert Report("inspect", folder, *MINE, "--lora_r", "8").exit_code == 0


GAN = """import torch
from torch.optim.lr_scheduler import *
parser.add_argument('--fixed', action='store_true')
og, od = torch.optim.Adam(G.parameters()), torch.optim.RMSprop(D.parameters())
sg = StepLR(og, 5)
sd = StepLR(od, 5)
{}
accelerator.load_state(folder)
"""
PREPARE = "G, D, og, od, sg, sd = accelerator.prepare(G, D, og, od, sg, sd)"


def first_save(schedulers):
    run = PlainRun({"G": torch.nn.Linear(8, 12), "D": torch.nn.Linear(12, 3)}, separate=True, scheduled=False)
    run.schedulers = [lr_scheduler.StepLR(optimizer, 5) for optimizer in run.optimizers[:schedulers]]
    return run.train().save(Path("checkpoint-2"))


def test_a_first_save_that_was_killed_lacks_what_the_script_prepares():
    folder = first_save(schedulers=2)
    Path("mine.py").write_text(GAN.format(PREPARE))
    (folder / "random_states_0.pkl").unlink()
    assert Report("inspect", folder, *MINE).exit_code == 0
    for file in ("scheduler_1.bin", "scheduler.bin", "optimizer_1.bin"):
        (folder / file).unlink()
        report = Report("inspect", folder, *MINE)
        assert (report.exit_code, file in str(report["findings"])) == (1, True)


@pytest.mark.parametrize(
    "lines",
    [
        "accelerator.prepare(G, D, og, od, sg)\nif not args.fixed: accelerator.prepare(sd)",
        f"if args.fixed: sd = None\n{PREPARE}",
        f"from mine import Warmup\nsd = Warmup(od)\n{PREPARE}",
        f"from timm.scheduler import MultiStepLR\nsd = MultiStepLR(od)\n{PREPARE}",
        "accelerator.prepare(G, D, og, od, sg)\nother.prepare(sd)",
        "accelerator.prepare(G, D, og, od, sg)\naccelerator.load_state(folder)\naccelerator.prepare(sd)",
    ],
)
def test_a_scheduler_that_accelerate_may_not_have_is_not_missed(lines):
    folder = first_save(schedulers=0)
    torch.save(lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 5).state_dict(), folder / "scheduler.bin")
    Path("mine.py").write_text(GAN.format(lines))
    assert Report("inspect", folder, *MINE, "--fixed").exit_code == 0


def with_own_file(name, contents):
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    for step in (2, 4):
        folder = run.train().save(Path(f"out/checkpoint-{step}"))
        weights = {key: tensor.clone() for key, tensor in run.main.state_dict().items()}
        if step == 4:
            weights["weight"][0, 0] = torch.nan
        (torch.save if name.endswith(".pt") else safetensors.torch.save_file)(contents(weights), folder / name)
    return folder


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("ema.pt", dict),
        ("head.safetensors", dict),
        ("extra.pt", lambda weights: {"step": 2, "head": weights}),
        ("ema.pt", lambda weights: list(weights.values())),
    ],
)
def test_nan_in_weights_that_the_script_always_loads_is_found_and_skipped(name, contents):
    folder = with_own_file(name, contents)
    Path("mine.py").write_text(f"torch.load(folder / '{name}')")
    assert Report("inspect", folder, *MINE).finding("weights-not-finite")["file"] == name
    assert cli("latest", "out", *MINE).stdout.strip().endswith("checkpoint-2")
    target = targets.resolve(targets.TargetOptions(command=("python", "mine.py")))
    assert fallback.pick(Path("out"), target, lossy=False).path.name == "checkpoint-2"
    alone = Report("inspect", folder)
    assert (alone.exit_code, "NaN" in str(alone["findings"])) == (0, True)


@pytest.mark.parametrize(
    ("line", "contents"),
    [
        ("torch.save(extra, folder / 'extra.pt')", dict),
        ("if evaluates: torch.load(folder / 'extra.pt')", dict),
        ("torch.load(folder / 'extra.pt')", lambda weights: {"losses": weights["weight"]}),
        ("torch.load(folder / 'extra.pt')", lambda weights: {"last_grads": weights}),
        ("torch.load(folder / 'extra.pt')", lambda weights: {"queue": weights["weight"]}),
    ],
)
def test_nan_in_a_record_or_in_a_file_that_may_not_be_loaded_is_no_error(line, contents):
    folder = with_own_file("extra.pt", contents)
    Path("mine.py").write_text(line)
    assert Report("inspect", folder, *MINE).exit_code == 0


def test_nan_in_a_registered_module_is_found():
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    run.registered = [torch.nn.Linear(3, 3)]
    folder = run.train().save(Path("checkpoint-2"))
    with editing(folder / "custom_checkpoint_0.pkl") as weights:
        weights["bias"][0] = torch.nan
    assert Report("inspect", folder).finding("weights-not-finite")["file"] == "custom_checkpoint_0.pkl"


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
def test_plain_adam_has_its_own_name_in_the_text_only(optimizer):
    run = PlainRun({"model": torch.nn.Linear(8, 12)}, optimizer=optimizer)
    folder = run.train().save(Path("checkpoint-2"))
    title = optimizer.__name__ if "decoupled_weight_decay" in run.optimizers[0].defaults else "AdamW"
    assert f", {title}, " in cli("inspect", folder).stdout
    assert "'kind': 'AdamW'" in str(Report("inspect", folder))


@pytest.mark.parametrize(
    ("config", "more", "needs"),
    [
        ("r=4, lora_alpha=8", "", None),
        ("r=args.rank, lora_alpha=args.rank * 2", "", None),
        ("r=args.rank, lora_alpha=args.lora_alpha", "parser.set_defaults(lora_alpha=8)", None),
        ("r=args.rank, lora_alpha=args.lora_alpha", "args.lora_alpha = 2 * args.rank", None),
        ("r=args.rank, lora_alpha=args.lora_alpha", "parser.set_defaults(lora_alpha=2)", "pass --lora_alpha 8"),
        ("r=args.rank, lora_alpha=4 * args.rank", "", "set lora_alpha=8 in the script's LoraConfig"),
        ("r=4, lora_alpha=8, use_rslora=True", "", "turn use_rslora off"),
        ("r=2, lora_alpha=8", "", "set r=4 in the script's LoraConfig"),
    ],
)
@needs_lora_header
def test_what_an_edited_copy_has_in_place_of_its_flags_is_compared(config, more, needs):
    run = LoraRun(tiny_models.flux(), tiny_models.FLUX_LAYERS, lora_alpha=8, records=True)
    folder, script = run.train().save(Path("checkpoint-2")), Path("train_dreambooth_lora_flux.py")
    flags = "".join(f"parser.add_argument('--{flag}', type=int, default=4)\n" for flag in ("rank", "lora_alpha"))
    script.write_text(f"{flags}{more}\nLoraConfig({config})\n")
    findings = Report("inspect", folder, "--", "python", script)["findings"]
    assert [finding["needs"] for finding in findings if finding["needs"]] == ([needs] if needs else [])


@needs_lora_header
@pytest.mark.parametrize(
    ("trained", "config", "flags", "needs"),
    [
        ({}, "lora_alpha=args.alpha", ["--strength", 8], None),
        ({}, "lora_alpha=args.alpha", [], "pass --strength 8"),
        ({}, "lora_alpha=args.alpha or args.rank", [], "pass --strength 8"),
        ({"use_rslora": True}, "lora_alpha=8, use_rslora=args.rs", ["--rs"], None),
        ({"use_rslora": True}, "lora_alpha=8, use_rslora=args.rs", [], "turn --rs on"),
        ({"alpha_pattern": {"to_v": 2}}, "lora_alpha=args.alpha, alpha_pattern=PATTERN", ["--strength", 8], None),
        ({"alpha_pattern": {"to_v": 2}}, "lora_alpha=args.alpha, alpha_pattern=PATTERN", [], "pass --strength 8"),
    ],
)
def test_the_strength_is_followed_through_dest_rslora_and_patterns(trained, config, flags, needs):
    run = LoraRun(tiny_models.flux(), tiny_models.FLUX_LAYERS, lora_alpha=8, records=True, **trained)
    declared = "parser.add_argument('--strength', dest='alpha', type=int, default=4)\n"
    Path("mine.py").write_text(f"{declared}parser.add_argument('--rs', action='store_true')\nLoraConfig({config})")
    report = Report("inspect", run.train().save(Path("checkpoint-2")), *MINE, *flags)
    assert [finding["needs"] for finding in report["findings"] if finding["needs"]] == ([needs] if needs else [])
    assert "no file records" not in str(report["assumptions"])
