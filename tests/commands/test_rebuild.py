import shlex
import shutil

import peft
import pytest
import torch

from tests import tiny_models
from tests.loras import export, pair, save
from tests.runs import LoraRun
from tests.support import WEIGHTS, Report, cli, contents, editing, load
from tests.tiny_models import FLUX_LAYERS, SD
from tests.tiny_transformers import BUILDERS
from tests.trainer import Trainer


def weights_of(run):
    return [hashes[0] for hashes in run.digests().values()]


def test_a_lone_file_of_an_old_release_becomes_a_checkpoint_beside_it(tmp_path, broken):
    (tmp_path / "out").mkdir()
    lone = tmp_path / "out/mine.pt"
    lone.write_bytes((broken / "pytorch_lora_weights.bin").read_bytes())
    before = contents(lone.parent)
    assert (Report("rebuild", lone, "--step", 500, "--dry-run").exit_code, contents(lone.parent)) == (0, before)
    assert Report("rebuild", lone, "--step", 500)["verdict"] == "resumes"
    assert before.items() < contents(lone.parent).items()

    Report("repair", broken)
    resumed = Trainer(SD, text=True).resume(tmp_path / "out/checkpoint-500")
    assert resumed.scheduler.last_epoch == 500
    assert weights_of(resumed) == weights_of(Trainer(SD, text=True).resume(broken)) != weights_of(resumed.train(2))
    assert "already exists" in Report("rebuild", lone, "--step", 500)["error"]


@pytest.mark.parametrize(("options", "step"), [([], 0), (["--output", "checkpoint-7"], 7)])
def test_the_step_comes_from_the_output_or_is_said_to_be_unknown(tmp_path, monkeypatch, options, step):
    run = LoraRun(tiny_models.flux(), FLUX_LAYERS).train()
    (run.save(tmp_path / "old") / WEIGHTS).rename(tmp_path / WEIGHTS)
    monkeypatch.chdir(tmp_path)
    report = Report("rebuild", WEIGHTS, *options)
    assert ("lone-file" in report.codes) == (step == 0)
    resumed = LoraRun(tiny_models.flux(), FLUX_LAYERS).resume(tmp_path / f"checkpoint-{step}")
    assert (weights_of(resumed), resumed.schedulers[0].last_epoch) == (weights_of(run), step)


@pytest.mark.usefixtures("for_newer_libraries")
def test_in_a_folder_only_absent_files_are_made(broken):
    for name in ("optimizer.bin", "scheduler.bin"):
        (broken / name).unlink()
    before = contents(broken)
    assert "contradicts" in Report("rebuild", broken, "--step", 9)["error"]
    report = Report("rebuild", broken)
    assert (report["written"], report["verdict"]) == (["optimizer.bin", "scheduler.bin"], "repairable")
    assert before.items() < contents(broken).items()
    Report("undo", broken)
    assert contents(broken) == before


def test_nothing_is_built_around_lost_weights_or_a_whole_model(tmp_path, healthy):
    with editing(healthy / WEIGHTS) as weights:
        next(iter(weights.values())).fill_(float("nan"))
    (tmp_path / "out").mkdir()
    (healthy / WEIGHTS).rename(tmp_path / "out" / WEIGHTS)
    (tmp_path / "out/model.safetensors").write_bytes((SD / "text_encoder/model.safetensors").read_bytes())
    before = contents(tmp_path)
    for path in (healthy, *(tmp_path / "out").iterdir()):
        assert (Report("rebuild", path).exit_code, contents(tmp_path)) == (1, before)


def advised(folder, *words):
    """Run the `rebuild` command that `inspect` prints, and return the folder that it makes."""
    before = contents(folder)
    _, *command = shlex.split(Report("inspect", folder, *words)["error"].split("`")[1])
    assert (Report(*command).exit_code, contents(folder)) == (0, before)
    return command[-1]


@pytest.mark.parametrize(
    ("class_name", "option", "tool", "alpha", "words"),
    [
        ("FluxTransformer2DModel", "flux", "kohya", 4, []),
        ("FluxTransformer2DModel", "flux", "kohya", 4, ["--", "python", "train_dreambooth_lora_flux.py"]),
        ("Lumina2Transformer2DModel", "lumina2", "comfyui", 4, ["--layout", "dreambooth-lora-lumina2"]),
        ("WanTransformer3DModel", "wan", "comfyui", 8, ["--", "python", "mine.py"]),
    ],
)
def test_a_fused_or_scaled_file_in_a_checkpoint_gets_a_command_that_works(
    tmp_path, class_name, option, tool, alpha, words
):
    def fresh():
        return LoraRun(BUILDERS[class_name](), ["to_q", "to_k", "to_v"], lora_alpha=alpha)

    run = fresh().train(2)
    folder = run.save(tmp_path / "my run/checkpoint-2")
    shutil.copy(export(folder, tool, tmp_path / "out", "--model", option, "--lora-alpha", alpha), folder / WEIGHTS)
    resumed = fresh().resume(advised(folder, *words))
    assert resumed.schedulers[0].last_epoch == 2
    torch.testing.assert_close(*({k: v for k, v in r.main.state_dict().items() if "lora" in k} for r in (resumed, run)))


def test_kohyas_file_of_a_unet_in_a_checkpoint_gets_that_command_too(tmp_path):
    run, folder = Trainer(SD).train(2), tmp_path / "checkpoint-2"
    run.save(folder)
    shutil.copy(export(folder, "kohya", tmp_path / "out", "--model", "sd"), folder / WEIGHTS)
    assert weights_of(Trainer(SD).resume(advised(folder))) == weights_of(run)


def test_a_peft_file_keeps_the_alpha_of_its_config(tmp_path):
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=FLUX_LAYERS, init_lora_weights=False)
    peft.get_peft_model(tiny_models.flux(), config).save_pretrained(tmp_path)
    lone = tmp_path / "adapter_model.safetensors"
    assert Report("inspect", lone)["lora"].items() >= {"alphas": [16], "loads_in": ["peft"]}.items()
    Report("rebuild", lone, "--step", 4)
    command = "--", "python", "train_dreambooth_lora_flux.py", "--rank"
    assert Report("inspect", tmp_path / "checkpoint-4", *command, 4).finding("alpha-differs")["needs"].endswith(" 16")
    needs = Report("inspect", tmp_path / "checkpoint-4", *command, 8)["findings"][0]["needs"]
    assert needs == "pass --rank 4 --lora_alpha 16"
    (tmp_path / "adapter_config.json").write_text("{")
    assert "adapter_config.json" in Report("inspect", lone)["lora"]["problems"][0]


def test_a_bare_lora_on_unusual_layers_is_rebuilt(tmp_path):
    layer = "down_blocks.0.attentions.0.transformer_blocks.0.ff.net.2"
    lone = save(tmp_path / "mine.safetensors", pair(layer, 32, 32, parts=("lora_A", "lora_B")))
    assert Report("rebuild", lone, "--step", 4).exit_code == 0
    assert f"unet.{layer}.lora_A.weight" in load(tmp_path / "checkpoint-4" / WEIGHTS)


def test_an_idle_layer_comes_back_out_of_a_fused_one(tmp_path):
    run = LoraRun(BUILDERS["SD3Transformer2DModel"](), ["add_q_proj", "add_k_proj", "add_v_proj"]).train(2)
    folder = run.save(tmp_path / "run/checkpoint-2")
    with editing(folder / WEIGHTS) as saved:
        saved["transformer.transformer_blocks.1.attn.add_q_proj.lora_B.weight"].zero_()
    exported = export(folder, "kohya", tmp_path / "kohya", "--model", "sd3")
    Report("rebuild", exported, "--step", 2)
    assert load(exported.parent / "checkpoint-2" / WEIGHTS).keys() == load(folder / WEIGHTS).keys()


def test_the_spare_scaler_of_a_rebuilt_checkpoint_is_not_missed_in_the_next_save(tmp_path):
    run = LoraRun(tiny_models.flux(), FLUX_LAYERS).train()
    (run.save(tmp_path / "old") / WEIGHTS).rename(tmp_path / WEIGHTS)
    Report("rebuild", tmp_path / WEIGHTS, "--step", 1)
    assert (tmp_path / "checkpoint-1/scaler.pt").exists()
    resumed = LoraRun(tiny_models.flux(), FLUX_LAYERS).resume(tmp_path / "checkpoint-1")
    assert "scaler-missing" not in Report("inspect", resumed.train(2).save(tmp_path / "checkpoint-3")).codes


def test_an_rslora_is_rebuilt_for_a_stock_script_as_a_plain_lora_of_the_same_strength(tmp_path):
    run = LoraRun(tiny_models.flux(), FLUX_LAYERS, records=True, use_rslora=True, lora_alpha=12).train()
    (run.save(tmp_path / "old") / WEIGHTS).rename(tmp_path / WEIGHTS)
    command = "--", "python", "train_dreambooth_lora_flux.py", "--lora_alpha", 24
    assert Report("rebuild", tmp_path / WEIGHTS, "--step", 2, *command).exit_code == 0
    assert Report("inspect", tmp_path / "checkpoint-2", *command[:3]).exit_code == 1


def test_a_rate_that_was_left_to_a_scheduler_is_asked_for_if_the_script_has_none(tmp_path):
    (LoraRun(tiny_models.flux(), FLUX_LAYERS).train().save(tmp_path / "old") / WEIGHTS).rename(tmp_path / WEIGHTS)
    assert "Assumed" in cli("rebuild", tmp_path / WEIGHTS, "--step", 2).output
    (tmp_path / "mine.py").write_text("optimizer = torch.optim.AdamW(parameters, 0.002)")
    folder, command = tmp_path / "checkpoint-2", ("--", "python", tmp_path / "mine.py")
    assert "ckptfix run" in Report("inspect", folder, *command).finding("settings-overridden")["needs"]
    (tmp_path / "mine.py").write_text("scheduler = get_scheduler('cosine', optimizer)")
    assert Report("inspect", folder, *command).exit_code == 0
