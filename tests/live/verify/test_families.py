"""Each kind of run, on its real model and on stand-ins."""

import shutil
from dataclasses import replace
from functools import partial

import diffusers
import pytest
import torch
import transformers

from ckptfix.commands.inspect import inspect
from ckptfix.core.target import Precision
from ckptfix.live.verify.built import runs
from ckptfix.live.verify.built.placement import Placement
from ckptfix.live.verify.built.prove import prove
from ckptfix.live.verify.cpu_half import rounded_products
from ckptfix.targets import TargetOptions, resolve
from tests import tiny_models
from tests.runs import FolderRun, LoraRun, PeftRun, PlainRun
from tests.support import BASES, Report, contents, editing, editing_json, swap_layers
from tests.tiny_models import ATTENTION, FLUX_LAYERS, JOINT, SD

PIXART_LAYERS = [*ATTENTION, "proj_out", "proj", "linear", "ff.net.2"]
ADAPTED = {
    "Flux": (LoraRun, tiny_models.flux, FLUX_LAYERS, {"records": True}),
    "Flux, some layers": (LoraRun, partial(tiny_models.flux, guidance_embeds=True), ["attn.to_k", "proj_out"], {}),
    "SD3": (LoraRun, tiny_models.sd3, JOINT, {}),
    "PixArt": (PeftRun, tiny_models.pixart, PIXART_LAYERS, {"lora_alpha": 8, "use_dora": True}),
    "PixArt, plain": (PeftRun, tiny_models.pixart, PIXART_LAYERS, {"lora_alpha": 8}),
    "Wan": (LoraRun, tiny_models.wan, ATTENTION, {}),
}
WHOLE = {
    "UNet and text encoder": lambda: FolderRun({"unet": tiny_models.unet(), "text_encoder": tiny_models.clip()}),
    "UNet and EMA": lambda: FolderRun({"unet": tiny_models.unet()}).with_ema(),
    "SD 2": lambda: FolderRun({"unet": tiny_models.unet(use_linear_projection=True, upcast_attention=True)}),
    "SDXL": lambda: FolderRun({"unet": diffusers.UNet2DConditionModel.from_pretrained(BASES / "tiny-sdxl/unet")}),
    "unconditional": lambda: FolderRun({"unet": tiny_models.unconditional()}).with_ema(),
    "ControlNet": lambda: FolderRun({"controlnet": tiny_models.controlnet()}),
    "Flux": lambda: FolderRun(
        {"transformer": tiny_models.flux(), "text_encoder": tiny_models.clip(hidden_size=8, num_attention_heads=2)}
    ),
    "Flux ControlNet": lambda: FolderRun({"flux_controlnet": tiny_models.flux(diffusers.FluxControlNetModel)}),
    "SD3": lambda: FolderRun({"transformer": tiny_models.sd3(), **sd3_encoders()}),
    "SD3 ControlNet": lambda: FolderRun({"controlnet": tiny_models.sd3(diffusers.SD3ControlNetModel)}),
}


def sd3_encoders():
    sizes = {"hidden_size": 4, "projection_dim": 4, "num_attention_heads": 2}
    return {
        name: tiny_models.clip(transformers.CLIPTextModelWithProjection, **sizes)
        for name in ("text_encoder", "text_encoder_2")
    }


def proved(folder, *options):
    before = contents(folder)
    report = Report("verify", folder, *options)
    assert (report["verdict"], report["obstacle"], contents(folder)) == ("proved", None, before), report["findings"]
    return report


def adapted(tmp_path, kind):
    run, build, layers, options = ADAPTED[kind]
    model = build()
    model.save_pretrained(tmp_path / "base/transformer")
    return run(model, layers, **options).train(3).save(tmp_path / "checkpoint-3"), tmp_path / "base"


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ADAPTED)
def test_an_adapter_is_proved_on_its_base_and_less_so_without(tmp_path, kind, device):
    folder, base = adapted(tmp_path, kind)
    alone, real = proved(folder, "--device", device), proved(folder, "--base", base, "--device", device)
    assert (alone["strength"], real["strength"]) == ("stand-in", "model")
    assert "base model's forward pass" in alone["not_proved"][0]
    assert any("is on its owner" in text for text in real["proved"])
    assert (real["step_precision"], real["device"].startswith(device)) == ("fp16", True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", WHOLE)
def test_a_whole_model_needs_no_base(tmp_path, kind, device):
    report = proved(WHOLE[kind]().train().save(tmp_path / "checkpoint-2"), "--device", device)
    assert (report["strength"], report["step_precision"]) == ("model", "fp16")


def test_with_a_base_a_controlnet_steers_it_and_an_inversion_prompts_it(tmp_path, copy_of):
    control = WHOLE["ControlNet"]().train().save(tmp_path / "checkpoint-2")
    inversion = copy_of("ti-0.11.1")
    Report("repair", inversion)
    for folder in (control, inversion):
        assert "forward pass" in proved(folder)["not_proved"][0]
        assert not any("forward pass" in text for text in proved(folder, "--base", SD)["not_proved"])
        assert "fp16-overflow" in proved(folder, "--base", BASES / "tiny-sd-hot").codes


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.SGD, torch.optim.Adafactor])
def test_any_models_are_proved_on_stand_ins(tmp_path, optimizer):
    run = PlainRun({"a": tiny_models.small(), "b": tiny_models.small(9)}, separate=True, optimizer=optimizer).train()
    run.schedulers[1] = torch.optim.lr_scheduler.StepLR(run.optimizers[1], 1)
    run.registered = [tiny_models.small()]
    run.main.register_buffer("mask", torch.full((6, 5), -torch.inf))
    report = proved(run.save(tmp_path / "checkpoint_0"))
    assert (report["strength"], sum("scheduler" in text for text in report["proved"])) == ("stand-in", 2)


def test_an_autoencoder_with_its_ema_and_its_critic_is_healthy_and_proved(tmp_path):
    pair = {
        "vqmodel": diffusers.VQModel(block_out_channels=(8,), norm_num_groups=4),
        "discriminator": tiny_models.unconditional(),
    }
    folder = FolderRun(pair, separate=True).with_ema().train().save(tmp_path / "checkpoint-2")
    assert Report("repair", folder, "--lossy")["written"] == []
    assert any("EMA" in text for text in proved(folder)["proved"])


def test_states_that_are_not_in_the_bases_order_are_neither_proved_nor_failed(tmp_path):
    folder, base = adapted(tmp_path, "Wan")
    for first in range(0, 16, 2):
        swap_layers(folder, first, first + 1)
    assert any("the owners are not known" in text for text in proved(folder)["not_proved"])
    report = Report("verify", folder, "--base", base)  # A script of one's own may have chosen that order.
    assert (report.exit_code, "lack their own saved optimizer state" in report["obstacle"]) == (3, True)


@pytest.mark.parametrize("file", ["diffusion_pytorch_model.safetensors", "config.json"])
def test_an_ema_that_differs_from_its_file_fails(tmp_path, file):
    folder = WHOLE["UNet and EMA"]().train().save(tmp_path / "checkpoint-2")
    resume, other = inspect(folder, resolve(TargetOptions())).resume, shutil.copytree(folder, tmp_path / "other")
    with (editing_json if file == "config.json" else editing)(other / "unet_ema" / file) as value:
        value.update({"decay": 0.5} if file == "config.json" else {"conv_in.bias": value["conv_in.bias"] + 1})
    proof = prove(replace(resume, checkpoint=replace(resume.checkpoint, path=other)), "cpu", Precision.FP16)
    assert [failure.code for failure in proof.failures] == ["ema-not-restored"]


def test_an_overflowing_pixart_has_its_module_named(tmp_path):
    folder, base = adapted(tmp_path, "PixArt, plain")
    with editing(base / "transformer/diffusion_pytorch_model.safetensors") as weights:
        for layer in ("0.proj", "2"):
            weights[f"transformer_blocks.1.ff.net.{layer}.weight"] *= 2000
    report = Report("verify", folder, "--base", base, "--mixed-precision", "fp16")
    assert "scaler-missing" in report.codes
    Report("repair", folder, "--mixed-precision", "fp16")
    finding = Report("verify", folder, "--base", base).finding("fp16-overflow")
    assert finding["found"].startswith("transformer.transformer_blocks.1.ff.net.2.base_layer (Linear), whose output")
    assert (finding["severity"], finding["needs"]) == (
        "error",
        "train with --mixed_precision bf16, in which the same step succeeds",
    )
    assert proved(folder, "--base", base, "--mixed-precision", "bf16")["step_precision"] == "bf16"


def test_gradient_checkpointing_gives_the_same_gradients(healthy):
    resume = inspect(healthy, resolve(TargetOptions(base=str(SD)))).resume
    run = runs.build(resume, Placement.of(resume, torch.device("cpu"), Precision.NO))
    trained = [p for model in run.models.values() for p in model.train().parameters() if p.requires_grad]
    plain = torch.autograd.grad(run.loss(0, torch.device("cpu"), torch.float32), trained)
    run.save_memory()
    assert run.denoiser.is_gradient_checkpointing
    torch.testing.assert_close(torch.autograd.grad(run.loss(0, torch.device("cpu"), torch.float32), trained), plain)


def test_products_on_a_cpu_round_and_overflow_as_native_fp16_does():
    layer, inputs = torch.nn.Conv2d(3, 4, 3).half(), torch.randn(2, 3, 8, 8).half().requires_grad_()

    def results():
        output = layer(inputs).flatten(1)
        return (
            output,
            torch.autograd.grad((output @ output.T).sum(), [inputs, layer.weight]),
            (output * 900) @ (output.T * 900),
        )

    native = results()
    with rounded_products(torch.device("cpu"), is_half=True):
        rounded = results()
        with pytest.raises(RuntimeError):
            inputs[0, 0] @ inputs[0, 0].float()
    assert rounded[2].isinf().any()
    torch.testing.assert_close(rounded, native, rtol=1e-2, atol=5e-2)
