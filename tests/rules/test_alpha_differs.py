"""A rescaled LoRA is the same function, and its moments are those of its gradients."""

import pytest
import torch
from diffusers import StableDiffusionPipeline

from tests import tiny_models
from tests.runs import LoraRun
from tests.support import WEIGHTS, Report, contents
from tests.tiny_models import FLUX_LAYERS, SD
from tests.trainer import Trainer

FLUX = ["--", "python", "train_dreambooth_lora_flux.py"]


def start(alpha, **lora):
    torch.manual_seed(0)
    return LoraRun(tiny_models.flux(), FLUX_LAYERS, records=True, lora_alpha=alpha, **lora)


@pytest.mark.parametrize(
    ("alpha", "lora", "tolerance"), [(16, {}, 0), (1, {"lora_bias": True, "init_lora_weights": True}, 0), (6, {}, 1e-5)]
)
def test_outputs_and_next_moments_are_as_with_the_old_alpha(tmp_path, alpha, lora, tolerance):
    run = start(alpha, **lora).train(3)
    folder = run.save(tmp_path / "checkpoint-3")
    before = contents(folder)
    report = Report("repair", folder, "--lossy", *FLUX)
    assert (report["verdict"], contents(folder)) == ("resumes-if", before)
    assert f"--lora_alpha {alpha}" in report.finding("alpha-differs")["needs"]
    assert Report("repair", folder, "--allow", "alpha-differs", *FLUX).finding("alpha-differs")["fixed"]

    seen = []
    for training, scale in ((run, 1), (start(4, **lora).resume(folder), alpha / 4)):
        torch.manual_seed(1)
        outputs = list(training.outputs())
        ups = [p for name, p in training.train(1).main.named_parameters() if "lora_B" in name]
        states = [training.optimizers[0].state[up] for up in ups]
        seen.append((outputs, [(state["exp_avg"] * scale, state["exp_avg_sq"] * scale**2) for state in states]))
    torch.testing.assert_close(*seen, rtol=tolerance * 100, atol=tolerance)


def test_a_stated_alpha_is_applied_once_and_pipelines_load_the_result(tmp_path):
    trained = Trainer(SD, text=True, lora_alpha=8).train(3)
    folder = trained.save(tmp_path / "checkpoint-3")
    for written in (["optimizer.bin", WEIGHTS], []):
        assert Report("repair", folder, "--lora-alpha", 8, "--allow", "alpha-differs")["written"] == written
    pipeline = StableDiffusionPipeline.from_pretrained(SD, safety_checker=None, feature_extractor=None)
    pipeline.load_lora_weights(folder, weight_name=WEIGHTS)
    tokens, latents = torch.randint(100, (1, 7)), torch.randn(1, 4, 8, 8)
    outputs = [
        unet(latents, 500, encoder(tokens)[0]).sample
        for unet, encoder in (trained.models.values(), (pipeline.unet, pipeline.text_encoder))
    ]
    torch.testing.assert_close(*outputs)
