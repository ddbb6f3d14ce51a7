"""LoRA on Flux, SD3, PixArt, and on transformers that ckptfix has never seen."""

import json

import pytest
import torch

from tests import tiny_models
from tests.runs import LoraRun, PeftRun
from tests.stack import needs
from tests.support import CASES, WEIGHTS, Report, contents, editing, environment, rename_keys, swap_layers
from tests.tiny_models import ATTENTION, FLUX_LAYERS, JOINT

FLUX = ["--", "python", "train_dreambooth_lora_flux.py"]
PIXART_LAYERS = [*ATTENTION, "proj_out", "proj", "linear", "linear_1", "linear_2", "ff.net.2"]


def real_flux():
    """Of the sizes of the sample."""
    return LoraRun(tiny_models.flux(attention_head_dim=16, axes_dims_rope=(4, 4, 8)), FLUX_LAYERS)


def assert_untouched(folder, *target, codes=frozenset()):
    before = contents(folder)
    report = Report("repair", folder, "--lossy", *target)
    assert (report.exit_code, report["verdict"], report.codes - {"unchecked"}, contents(folder)) == (
        0,
        "resumes",
        codes,
        before,
    )


@needs("diffusers", "0.35", "Flux's new order")
def test_flux_of_diffusers_0_32_resumes_wrongly_until_it_is_repaired(copy_of):
    folder = copy_of("tf4-flux-lora")
    truth = json.loads((CASES / "tf4-flux-lora/truth.json").read_text())["parameters"]

    def is_exact():
        return {n.replace(".default", ""): d[:2] for n, d in real_flux().resume(folder).digests().items()} == truth

    assert not is_exact()
    assert Report("repair", folder)["verdict"] == "needs-decision"  # HunyuanVideo has this order today.
    assert Report("repair", folder, "--layout", "dreambooth-lora-flux").finding("moments-misplaced")["fixed"]
    assert is_exact()


@pytest.mark.usefixtures("for_newer_libraries")
def test_flux_goes_back_to_the_order_of_an_old_environment(tmp_path, copy_of):
    folder, old = copy_of("tf4-flux-lora"), environment(tmp_path / "env", diffusers="0.32.1")
    original = torch.load(folder / "optimizer.bin")["state"]
    assert_untouched(folder, *old)
    Report("repair", folder, "--layout", "dreambooth-lora-flux")
    assert Report("repair", folder, *old).finding("moments-misplaced")["fixed"]
    torch.testing.assert_close(torch.load(folder / "optimizer.bin")["state"], original, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("build", "layers", "lora", "kind"),
    [
        (tiny_models.flux, FLUX_LAYERS, {}, "Flux LoRA"),
        (tiny_models.flux, FLUX_LAYERS, {"records": True, "lora_alpha": 16}, "Flux LoRA"),
        (tiny_models.flux, ["attn.to_k", "attn.add_k_proj", "proj_mlp"], {"r": 8, "records": True}, "Flux LoRA"),
        (tiny_models.sd3, JOINT, {}, "SD3 LoRA"),
    ],
)
def test_a_healthy_run_is_recognised_and_left_alone(tmp_path, build, layers, lora, kind):
    folder = LoraRun(build(), layers, **lora).train(3).save(tmp_path / "checkpoint-3")
    assert Report("inspect", folder)["checkpoint"]["kind"] == kind
    assert_untouched(folder)


@pytest.mark.parametrize(
    "lora", [{"use_dora": True}, {"use_rslora": True}, {"lora_bias": True, "init_lora_weights": True}]
)
def test_variants_that_the_stock_script_lacks_are_sound_for_their_own(tmp_path, lora):
    run = LoraRun(tiny_models.flux(), FLUX_LAYERS, records=True, **lora).train(3)
    folder = run.save(tmp_path / "checkpoint-3")
    report = Report("repair", folder, "--lossy")
    assert (report["verdict"], report.codes, report["written"]) == ("resumes", set(), [])


@pytest.mark.parametrize(
    ("build", "layers"), [(tiny_models.wan, ATTENTION), (tiny_models.qwen, JOINT), (tiny_models.hunyuan, JOINT)]
)
def test_a_model_that_only_its_layers_suggest_is_checked_and_never_reordered(tmp_path, build, layers):
    run = LoraRun(build(), layers).train(3)
    folder = run.save(tmp_path / "checkpoint-3")
    assert_untouched(folder)
    swap_layers(folder, 0, 1)
    assert_untouched(folder, codes={"order-unconfirmed"})
    with editing(folder / "optimizer.bin") as saved:
        saved["state"][3]["exp_avg"].fill_(torch.nan)
    assert Report("inspect", folder).finding("moments-not-finite")["found"].endswith(".to_k.lora_B")
    assert Report("repair", folder, "--lossy").exit_code == 0
    resumed = LoraRun(build(), layers).resume(folder)
    assert [d[0] for d in resumed.digests().values()] == [d[0] for d in run.digests().values()]
    assert resumed.train().optimizers[0].state


def test_an_unknown_models_optimizer_from_another_run_is_not_accepted(tmp_path):
    folder, other = (LoraRun(tiny_models.wan(), ATTENTION).train(3).save(tmp_path / n / "checkpoint-3") for n in "ab")
    (other / "optimizer.bin").replace(folder / "optimizer.bin")
    assert Report("inspect", folder).codes == {"optimizer-mismatch"}


def test_an_unknown_models_keys_get_their_prefix(tmp_path):
    run = LoraRun(tiny_models.qwen(), JOINT).train(3)
    folder = run.save(tmp_path / "checkpoint-3")
    rename_keys(folder, lambda key: key.replace("transformer.", "_orig_mod.", 1))
    assert Report("repair", folder)["verdict"] == "needs-decision"
    assert Report("repair", folder, "--layout", "lora")["written"] == [WEIGHTS]
    assert LoraRun(tiny_models.qwen(), JOINT).resume(folder).digests() == run.digests()


def test_the_user_or_the_base_can_say_that_it_is_not_flux(tmp_path, copy_of):
    folder = copy_of("tf4-flux-lora")
    tiny_models.hunyuan().save_config(tmp_path / "base/transformer")
    assert_untouched(folder, "--layout", "lora", codes={"order-unconfirmed"})
    assert_untouched(folder, "--base", tmp_path / "base")


@needs("diffusers", "0.35", "a Flux script whose alpha is not its rank")
def test_flux_with_no_recorded_alpha_needs_the_flag_unless_its_rank_is_the_default(tmp_path):
    folder = LoraRun(tiny_models.flux(), FLUX_LAYERS, r=8).train(3).save(tmp_path / "checkpoint-3")
    assert Report("inspect", folder, *FLUX, "--rank=8").finding("alpha-differs")["needs"] == "pass --lora_alpha 8"
    assert_untouched(folder, *FLUX, "--rank=8", "--lora_alpha=8")


def test_other_layers_in_the_command_are_named(tmp_path):
    folder = LoraRun(tiny_models.flux(), ["attn.to_k", "attn.to_q"]).train(3).save(tmp_path / "checkpoint-3")
    assert_untouched(folder, *FLUX, "--lora_layers", "attn.to_k, attn.to_q")
    for flags in ([], ["--lora_layers", "attn.to_k"]):
        assert "--lora_layers" in Report("inspect", folder, *FLUX, *flags).finding("command-differs")["needs"]


@pytest.mark.parametrize(("flag", "kind"), [("use_rslora", "PixArt rsLoRA"), ("use_dora", "PixArt DoRA")])
def test_pixart_is_repaired_and_keeps_its_variant(tmp_path, flag, kind):
    def start():
        return PeftRun(tiny_models.pixart(), PIXART_LAYERS, lora_alpha=8, **{flag: True})

    run, script = start().train(3), ["--", "python", "train_pixart_lora_hf.py"]
    folder = run.save(tmp_path / "checkpoint-3")
    assert_untouched(folder, *script, f"--{flag}")
    report = Report("inspect", folder, *script)
    assert (report["checkpoint"]["kind"], report.codes - {"unchecked"}) == (kind, {"command-differs"})
    assert report.finding("command-differs")["needs"] == f"add --{flag}"
    rename_keys(folder, lambda key: f"module.{key}", "adapter_model.safetensors")
    (folder / "scheduler.bin").unlink()
    (folder / "adapter_config.json").write_text("{")
    report = Report("repair", folder, "--lossy", *script, f"--{flag}")
    assert report["written"] == ["adapter_model.safetensors", "scheduler.bin"]
    assert (report["removed"], report.finding("file-damaged")["severity"]) == ([], "warning")
    assert start().resume(folder).digests() == run.digests()


def test_a_peft_run_whose_optimizer_also_holds_frozen_parameters_is_healthy(tmp_path):
    run = PeftRun(tiny_models.unet(), ["to_q", "to_k"])
    run.optimizers = [torch.optim.AdamW(run.main.parameters())]
    run.schedulers = [torch.optim.lr_scheduler.LambdaLR(run.optimizers[0], lambda _: 1)]
    assert_untouched(run.train(3).save(tmp_path / "checkpoint-3"), codes={"order-unconfirmed"})
