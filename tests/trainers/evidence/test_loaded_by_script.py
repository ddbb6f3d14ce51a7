"""Folders in which accelerate's files are only part of what the script saves, loads or changes."""

from pathlib import Path

import diffusers
import peft
import pytest
import torch
from accelerate import Accelerator

from tests.runs import PlainRun
from tests.stack import needs_lora_header
from tests.support import Report, contents, editing, editing_json

HEAD = """
parser.add_argument('--resume')
parser.add_argument('--rank', type=int, default=2)
parser.add_argument('--lora_alpha', type=int, default=16)
parser.add_argument('--use_rslora', action='store_true')
args = parser.parse_args()
"""
BUILD = "model = get_peft_model(model, LoraConfig(r=args.rank, lora_alpha=args.lora_alpha))"
REBUILD = "model = PeftModel.from_pretrained(model, args.resume, is_trainable=True)"
LOAD = "\nif args.resume:\n    accelerator.load_state(args.resume)\n"
FOLDER = Path("checkpoint-4")
ADAPTER, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(source, *flags, verb="inspect", after=""):
    Path("mine.py").write_text(HEAD + source + LOAD + after)
    return Report(verb, FOLDER, "--", "python", "mine.py", "--resume", FOLDER, *flags)


def layers():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 5))


def save_both(config=None, subfolder=""):
    model = peft.get_peft_model(layers(), config or peft.LoraConfig(r=2, lora_alpha=4, target_modules=["0", "1"]))
    run = PlainRun({"model": model})
    for folder in (Path("checkpoint-2"), FOLDER):
        model.save_pretrained(run.train().save(folder) / subfolder)


def cut(name):
    (FOLDER / name).write_bytes((FOLDER / name).read_bytes()[:-20])


def remove(name):
    (FOLDER / name).unlink()


def test_the_alpha_in_the_config_beside_a_whole_model_is_compared():
    save_both()
    differs = report(BUILD)
    assert (differs.exit_code, differs.finding("alpha-differs")["needs"]) == (1, "pass --lora_alpha 4")
    assert report(BUILD, "--lora_alpha", "4").exit_code == 0
    stray = report(BUILD, "--lora_alpha", "4", "--use_rslora")
    assert stray.finding("alpha-differs")["needs"] == "turn use_rslora off"


@pytest.mark.parametrize(
    "source",
    [f"if args.resume:\n    {REBUILD}\nelse:\n    {BUILD}", BUILD.replace("args.lora_alpha", "args.lora_alpha / 4")],
)
def test_an_alpha_flag_that_does_not_build_the_resumed_adapter_is_not_compared(source):
    save_both()
    assert report(source)["verdict"] == "resumes"


@pytest.mark.parametrize("by_pipeline", [False, True])
@needs_lora_header
def test_the_alpha_in_the_header_of_an_export_beside_a_whole_model_is_compared(by_pipeline):
    sizes = {"block_out_channels": (4,), "norm_num_groups": 2, "cross_attention_dim": 4, "attention_head_dim": 2}
    unet = diffusers.UNet2DConditionModel(down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), **sizes)
    unet.add_adapter(config := peft.LoraConfig(r=2, lora_alpha=4, target_modules=["to_q"]))
    PlainRun({"unet": unet}).train().save(FOLDER)
    if by_pipeline:
        diffusers.StableDiffusionPipeline.save_lora_weights(
            FOLDER, peft.get_peft_model_state_dict(unet), unet_lora_adapter_metadata=config.to_dict()
        )
    else:
        unet.save_lora_adapter(FOLDER)
    assert report(BUILD).finding("alpha-differs")["needs"] == "pass --lora_alpha 4"
    assert report(BUILD, "--lora_alpha", "4").exit_code == 0


@pytest.mark.parametrize(("is_trained", "exit_code"), [(True, 1), (False, 0)])
def test_nan_in_a_scalar_that_is_saved_by_hand_counts_if_an_optimizer_trains_one(is_trained, exit_code):
    model, scalar = layers(), torch.nn.Parameter(torch.ones(()))
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW([*model.parameters(), *[scalar] * is_trained]))
    (model(torch.ones(3)).sum() * scalar).backward()
    optimizer.step()
    accelerator.save_state(FOLDER)
    torch.save(torch.tensor(torch.nan), FOLDER / "log_var.pt")
    assert report("", after="    log_var = torch.load(f'{args.resume}/log_var.pt')").exit_code == exit_code


def test_the_config_of_another_adapter_tells_no_alpha():
    save_both()
    with editing_json(FOLDER / CONFIG) as config:
        config["r"] = 4
    assert report(BUILD)["verdict"] == "resumes"


@pytest.mark.parametrize("damage", [cut, remove])
@pytest.mark.parametrize("name", [ADAPTER, CONFIG])
def test_pefts_files_count_only_if_the_script_is_certain_to_load_them(damage, name):
    save_both()
    damage(name)
    with pytest.raises(Exception, match=r"."):
        peft.PeftModel.from_pretrained(layers(), FOLDER.absolute(), local_files_only=True)
    before = contents(FOLDER)
    for source in (f"if args.resume:\n    {REBUILD}", f"if args.resume is None:\n    pass\nelse:\n    {REBUILD}"):
        found = report(source, verb="repair")
        assert (found.exit_code, found.finding("file-damaged")["file"], contents(FOLDER)) == (1, name, before)
    for source in (
        BUILD,
        f"if has_adapter(args.resume):\n    {REBUILD}",
        f"try:\n    {REBUILD}\nexcept Exception:\n    pass",
        REBUILD.replace("args.resume", "args.start"),
        f"model.save_pretrained(args.resume)\n{REBUILD}",
    ):
        assert report(source, "--lora_alpha", "4")["verdict"] == "resumes"
    assert Report("inspect", FOLDER).exit_code == 0


def test_an_adapter_in_a_subfolder_is_followed():
    save_both(subfolder="adapter")
    source = REBUILD.replace("args.resume", "os.path.join(args.resume, 'adapter')")
    assert report(source).exit_code == 0
    cut(f"adapter/{ADAPTER}")
    assert report(source).finding("file-damaged")["file"] == f"adapter/{ADAPTER}"


def test_the_cut_export_of_another_kind_of_adapter_stops_only_a_script_that_loads_it():
    save_both(peft.IA3Config(target_modules=["0"], feedforward_modules=[]))
    cut(ADAPTER)
    assert (report("").exit_code, report(REBUILD).exit_code) == (0, 1)


def test_with_the_path_alone_a_cut_adapter_beside_a_whole_model_is_a_condition():
    save_both()
    cut(ADAPTER)
    assert Report("inspect", FOLDER)["verdict"] == "resumes-if"


@pytest.mark.parametrize("name", ["train_state.pt", "trainer_state.json", "scheduler.pt", "model.pt", "config.json"])
@pytest.mark.parametrize("is_in_save_before", [True, False])
def test_a_scripts_own_file_is_missed_under_a_name_like_a_trainers(name, is_in_save_before):
    run = PlainRun({"model": layers()})
    if is_in_save_before:
        torch.save({"step": 2}, run.train().save(Path("checkpoint-2")) / name)
    run.train().save(FOLDER)
    found = report("", after=f"    torch.load(os.path.join(args.resume, '{name}'))")
    assert (found.exit_code, found.finding("file-damaged")["file"]) == (1, name)
    assert report("")["verdict"] == "resumes"


def save_without_optimizer(*, adds_group, has_scheduler, goes_on=False):
    model = layers()
    run = PlainRun({"model": model}, trained=list(model[1].parameters()), scheduled=False)
    (optimizer,) = run.optimizers
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    run.registered = [scheduler] if has_scheduler else []
    for step in (2, 4, 6)[: 2 + goes_on]:
        if adds_group and step == 4:
            optimizer.add_param_group({"params": list(model[0].parameters())})
        run.train()
        scheduler.step(1.0)
        run.save(Path(f"checkpoint-{step}"))
    remove("optimizer.bin")


@pytest.mark.parametrize(("adds_group", "verdict"), [(True, "needs-decision"), (False, "repairable")])
def test_an_optimizer_is_not_copied_from_before_a_scheduler_gained_a_group(adds_group, verdict):
    save_without_optimizer(adds_group=adds_group, has_scheduler=True)
    assert Report("inspect", FOLDER)["verdict"] == verdict


@pytest.mark.parametrize(
    ("adds_group", "goes_on", "verdict"),
    [(True, False, "needs-decision"), (True, True, "needs-decision"), (False, True, "repairable")],
)
def test_a_script_that_adds_groups_gets_an_optimizer_only_from_saves_on_both_sides(adds_group, goes_on, verdict):
    save_without_optimizer(adds_group=adds_group, has_scheduler=False, goes_on=goes_on)
    loop = "for epoch in epochs:\n    if epoch == 2:\n        optimizer.add_param_group(group)"
    assert report("", after=loop)["verdict"] == verdict


def test_a_group_that_is_always_added_before_the_load_is_no_change():
    save_without_optimizer(adds_group=False, has_scheduler=False)
    assert report("optimizer.add_param_group(group)")["verdict"] == "repairable"


def test_a_resume_flag_of_the_scripts_own_is_followed():
    save_both()
    assert "unchecked" not in report("").codes
    assert report("", "--resume", "checkpoint-2").finding("resumes-elsewhere")["needs"] == "pass --resume checkpoint-4"
    assert report("args.resume = newest(args.resume)", "--resume", ".").exit_code == 0


def test_nan_in_an_adapter_that_the_load_hook_reads_is_an_error():
    save_both(subfolder="old")
    hook = """
def hook(models, folder):
    set_peft_model_state_dict(model, load_peft_weights(os.path.join(folder, 'old')))
accelerator.register_load_state_pre_hook(hook)
"""
    assert report(hook).exit_code == 0
    with editing(FOLDER / "old" / ADAPTER) as weights:
        weights[min(weights)].fill_(torch.nan)
    assert report(hook).finding("weights-not-finite")["severity"] == "error"


def test_a_file_that_the_load_hook_always_reads_is_missed():
    save_both()
    hook = """
def hook(models, folder):
    scale.data.copy_(torch.load(os.path.join(folder, 'scale.pt')))
accelerator.register_load_state_pre_hook(hook)
"""
    assert "there is no scale.pt" in report(hook).finding("file-damaged")["message"]
    torch.save(torch.ones(()), FOLDER / "scale.pt")
    assert report(hook).exit_code == 0


def test_the_file_of_a_prepared_plateau_scheduler_is_missed():
    PlainRun({"model": layers()}, scheduled=False).train().save(FOLDER)
    source = """
from common import *
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
model, optimizer, plateau = accelerator.prepare(model, optimizer, plateau)
"""
    assert "there is no scheduler.bin" in report(source).finding("file-missing")["message"]


def test_a_scheduler_that_was_prepared_in_another_order_than_its_optimizer_is_missed():
    accelerator, model = Accelerator(cpu=True), layers()
    optimizers = [torch.optim.Adam(layer.parameters(), rate) for layer, rate in zip(model, (0.1, 0.2), strict=True)]
    accelerator.prepare(model, *optimizers, *(torch.optim.lr_scheduler.StepLR(each, 9) for each in optimizers[::-1]))
    for folder in ("checkpoint-2", FOLDER):
        model(torch.randn(3)).sum().backward()
        for optimizer in optimizers * 2:
            optimizer.step()
        accelerator.save_state(folder)
    (FOLDER / "scheduler_1.bin").unlink()
    assert report("model, a, b, c, d = accelerator.prepare(model, a, b, c, d)").exit_code == 1
