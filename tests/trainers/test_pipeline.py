"""Pipelines that were saved with a LoRA attached."""

import shutil

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, StableDiffusionPipeline, UNet2DModel
from safetensors.torch import save_file

from tests.support import WEIGHTS, Report, contents, editing, load
from tests.tiny_models import SD
from tests.trainer import Trainer

UNET = "unet/diffusion_pytorch_model.safetensors"


def as_processors(weights):
    """As diffusers up to 0.20 had them, in place of PEFT's."""
    for key in list(weights):
        old = key.replace("to_out.0.lora", "to_out.lora").replace(".base_layer", "")
        if ".lora_" in old:
            owner, projection, part = old.removesuffix(".default.weight").rsplit(".", 2)
            old = f"{owner}.processor.{projection}_lora.{'down' if part == 'lora_A' else 'up'}.weight"
        weights[old] = weights.pop(key)


@pytest.mark.parametrize("respell", [as_processors, len])
def test_the_model_comes_out_clean_and_the_lora_gives_the_same_output(tmp_path, respell):
    folder = shutil.copytree(SD, tmp_path / "pipeline")
    trained = Trainer(SD).train(3).models["unet"]
    trained.save_pretrained(folder / "unet")
    with editing(folder / UNET, {"format": "pt"}) as weights:
        respell(weights)
    before = contents(folder)
    assert Report("repair", folder)["written"] == [WEIGHTS, UNET]
    torch.testing.assert_close(load(folder / UNET), load(SD / UNET), rtol=0, atol=0)

    pipeline = StableDiffusionPipeline.from_pretrained(folder, safety_checker=None, feature_extractor=None)
    inputs = torch.randn(1, 4, 8, 8), 500, torch.randn(1, 7, trained.config.cross_attention_dim)
    assert not torch.allclose(pipeline.unet(*inputs).sample, trained(*inputs).sample)
    pipeline.load_lora_weights(folder, weight_name=WEIGHTS)
    torch.testing.assert_close(pipeline.unet(*inputs).sample, trained(*inputs).sample)
    Report("undo", folder)
    assert contents(folder) == before


def test_a_sound_pipeline_or_model_is_left_alone_and_a_lost_component_is_found(tmp_path):
    folder = shutil.copytree(SD, tmp_path / "pipeline")
    for path in (folder, folder / "unet"):
        report = Report("repair", path)
        assert (report["verdict"], report.codes, report["written"]) == ("resumes", set(), [])
    shutil.rmtree(folder / "vae")
    assert Report("inspect", folder).finding("file-damaged")["message"] == "vae/config.json is missing"


def test_a_text_encoder_that_was_saved_as_its_adapter_is_left_so(tmp_path):
    folder = shutil.copytree(SD, tmp_path / "pipeline")
    for name, model in Trainer(SD, text=True).train(1).models.items():
        shutil.rmtree(folder / name)
        model.save_pretrained(folder / name)
    assert Report("repair", folder)["written"] == [WEIGHTS, UNET]
    assert all(key.startswith("unet.") for key in load(folder / WEIGHTS))


def test_a_pipeline_among_its_checkpoints_is_repaired_apart_from_them(tmp_path, copy_of):
    folder = shutil.copytree(SD, tmp_path / "out")
    Trainer(SD).train(1).models["unet"].save_pretrained(folder / "unet")
    copy_of("dblora-0.14.0").rename(folder / "checkpoint-2")
    before = contents(folder)
    assert "--layout pipeline" in Report("inspect", folder).finding("lora-attached")["message"]
    report = Report("repair", folder, "--layout", "pipeline")
    assert (report["written"], report["removed"]) == ([WEIGHTS, UNET], [])
    assert Report("repair", folder)["repaired"] == ["checkpoint-2"]
    assert (Report("undo", folder)["repairs"], contents(folder)) == (2, before)


def test_a_flat_pipeline_is_read_from_the_top_as_diffusers_reads_it(tmp_path):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = UNet2DModel(8, block_out_channels=(8,), norm_num_groups=4, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path)
    for part in ("unet", "scheduler"):
        for file in list((tmp_path / part).iterdir()):
            shutil.move(file, tmp_path)
        (tmp_path / part).rmdir()
    DDPMPipeline.from_pretrained(tmp_path)
    report = Report("inspect", tmp_path)
    assert (report["verdict"], report.codes) == ("resumes", set())

    (tmp_path / "diffusion_pytorch_model.safetensors").write_bytes(b"")
    assert Report("inspect", tmp_path).finding("file-damaged")["file"] == "diffusion_pytorch_model.safetensors"


def test_a_component_or_a_model_in_another_format_is_not_called_missing(tmp_path):
    folder = shutil.copytree(SD, tmp_path / "pipeline")
    (weights,) = (folder / "vae").glob("diffusion_pytorch_model.*")
    weights.rename(folder / "vae/diffusion_flax_model.msgpack")
    report = Report("inspect", folder)
    assert (report["verdict"], report.codes) == ("resumes", {"unchecked"})
    assert Report("inspect", folder / "vae")["verdict"] is None


def test_a_model_of_the_users_own_may_have_any_config(tmp_path):
    save_file({"layer.weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"width": 2}')
    assert Report("inspect", tmp_path).codes == set()
