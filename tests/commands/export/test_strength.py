"""A checkpoint whose LoRA file has no header is exported at the strength that it was trained with."""

import pytest
import torch

import ckptfix
from tests.loras import deltas, export, pair, save
from tests.runs import LoraRun
from tests.support import Report, load
from tests.tiny_transformers import BUILDERS

STOCK = "dreambooth-qwen-image-lora"


def trained(tmp_path, tracker, logged, **lora):
    logs = tmp_path / f"run/logs/{tracker}/1700000000.0/hparams.yml"
    logs.parent.mkdir(parents=True)
    logs.write_text(logged)
    run = LoraRun(BUILDERS["QwenImageTransformer2DModel"](), ["to_q", "to_v"], r=8, lora_alpha=16, **lora).train(2)
    return run, run.save(tmp_path / "run/checkpoint-2")


def assert_same_strength(run, written):
    for stem, delta in deltas(load(written)).items():
        wanted = run.main.get_submodule(stem.removeprefix("transformer.")).get_delta_weight("default")
        torch.testing.assert_close(delta.float(), wanted, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize(
    ("tracker", "logged", "is_stabilized"),
    [
        ("mine", "use_rslora: true", True),
        ("mine", "rslora: 'True'", True),
        ("mine", "use_rslora: false", False),
        (STOCK, "use_rslora: true", True),
        (STOCK, "", False),
        ("renamed", "tracker_name: renamed", False),
    ],
)
def test_logs_that_settle_the_scale_need_no_option(tmp_path, tracker, logged, is_stabilized):
    run, folder = trained(tmp_path, tracker, f"lora_alpha: 16\n{logged}", use_rslora=is_stabilized)
    written = export(folder, "diffusers", tmp_path / "out")
    assert_same_strength(run, written)
    assert Report("diff", folder, written)["verdict"] == "same-numbers"


@pytest.mark.parametrize(("is_stabilized", "answer"), [(False, "16"), (True, "45.254834")])
def test_a_script_of_ones_own_that_logs_only_alpha_is_asked_about(tmp_path, is_stabilized, answer):
    run, folder = trained(tmp_path, "mine", "lora_alpha: 16", use_rslora=is_stabilized)
    report = Report("export", folder, "--to", "diffusers", "--output", tmp_path / "out")
    assert (report.exit_code, (tmp_path / "out").exists()) == (1, False)
    assert answer in report.finding("alpha-unknown")["needs"]
    assert_same_strength(run, export(folder, "diffusers", tmp_path / "out", "--lora-alpha", answer))


def test_an_rslora_whose_alpha_is_not_logged_is_asked_about(tmp_path):
    _, folder = trained(tmp_path, "mine", "use_rslora: true", use_rslora=True)
    assert Report("export", folder, "--to", "peft", "--output", tmp_path / "out").codes == {"alpha-unknown"}


def test_a_header_needs_no_logs(tmp_path):
    run, folder = trained(tmp_path, "mine", "lora_alpha: 16", use_rslora=True, records=True)
    assert_same_strength(run, export(folder, "diffusers", tmp_path / "out"))


@pytest.mark.parametrize("patterns", [{}, {"rank_pattern": {"to_v": 2}, "alpha_pattern": {"to_q": 3}}])
def test_the_hooks_record_settles_the_scale_of_each_layer(tmp_path, patterns):
    run, folder = trained(tmp_path, "mine", "lora_alpha: 16", use_rslora=True, **patterns)
    with run._accelerator() as accelerator:
        accelerator.register_save_state_pre_hook(lambda _, weights, out: run.save_hook(weights, out))
        ckptfix.guard(accelerator)
        accelerator.save_state(str(folder))
    assert_same_strength(run, export(folder, "diffusers", tmp_path / "out"))


def test_a_cogvideox_lora_with_no_record_of_its_alpha_is_not_exported_on_a_guess(tmp_path):
    tensors = pair("transformer.transformer_blocks.0.attn1.to_q", rank=4, parts=("lora_A", "lora_B"))
    words = "export", save(tmp_path / "a.safetensors", tensors), "--to", "comfyui", "--model", "cogvideox", "--output"
    assert "--lora-alpha 128" in Report(*words, tmp_path / "guessed").finding("alpha-unknown")["needs"]
    assert Report(*words, tmp_path / "given", "--lora-alpha", 128).exit_code == 0


@pytest.mark.parametrize("name", ["", "pytorch_lora_weights.safetensors"])
def test_the_final_weights_of_a_run_take_their_alpha_from_its_logs(tmp_path, name):
    run, folder = trained(tmp_path, STOCK, "lora_alpha: 16")
    (folder / "pytorch_lora_weights.safetensors").rename(folder.parent / "pytorch_lora_weights.safetensors")
    assert_same_strength(run, export(folder.parent / name, "comfyui", tmp_path / "out", "--model", "qwen-image"))


def final_weights(folder):
    return (folder / "pytorch_lora_weights.safetensors").rename(folder.parent / "pytorch_lora_weights.safetensors")


def test_inspect_gives_the_logged_alpha_of_a_runs_final_weights(tmp_path):
    _, folder = trained(tmp_path, STOCK, "lora_alpha: 16")
    lora = Report("inspect", final_weights(folder))["lora"]
    assert (lora["alphas"], lora["alpha_is_logged"]) == ([16], True)


def test_a_checkpoint_that_is_rebuilt_from_final_weights_keeps_their_logged_alpha(tmp_path):
    run, folder = trained(tmp_path, STOCK, "lora_alpha: 16")
    rebuilt = tmp_path / "elsewhere/checkpoint-2"
    Report("rebuild", final_weights(folder), "--output", rebuilt)
    assert_same_strength(run, export(rebuilt, "diffusers", tmp_path / "out"))


def test_final_weights_whose_logs_leave_the_scale_open_are_not_rebuilt(tmp_path):
    _, folder = trained(tmp_path, "mine", "lora_alpha: 16")
    report = Report("rebuild", final_weights(folder), "--output", tmp_path / "elsewhere/checkpoint-2")
    assert (report.exit_code, "alpha-unknown" in report.codes, (tmp_path / "elsewhere").exists()) == (1, True, False)


@pytest.mark.parametrize(("logged", "exit_code"), [("network_alpha: 16", 1), ("alpha: 16", 1), ("alpha: 0.5", 0)])
def test_an_alpha_that_is_logged_under_another_name_is_not_passed_over(tmp_path, logged, exit_code):
    _, folder = trained(tmp_path, "mine", logged)
    assert Report("export", folder, "--to", "diffusers", "--output", tmp_path / "out").exit_code == exit_code
