import shutil

import pytest
import torch

from tests import tiny_models
from tests.runs import FolderRun, PlainRun
from tests.stack import TEXT_MODEL
from tests.support import WEIGHTS, Report, contents, editing, load
from tests.tiny_models import SD
from tests.trainer import Trainer


def dtypes(tensors):
    return {tensor.dtype for tensor in tensors.values()}


def test_weights_and_moments_become_fp32_with_the_same_numbers(tmp_path):
    run = Trainer(SD, text=True, dtype=torch.bfloat16).train(2)
    folder = run.save(tmp_path / "checkpoint-2")
    before = contents(folder)
    report = Report("upcast", folder)
    assert report["written"] == ["optimizer.bin", WEIGHTS]
    assert any("Attempting to unscale FP16 gradients" in finding["message"] for finding in report["findings"])
    assert dtypes(load(folder / WEIGHTS)) == dtypes(load(folder / "optimizer.bin")["state"][0]) == {torch.float32}
    assert Trainer(SD, text=True).resume(folder).digests() == run.digests()
    assert Report("upcast", folder)["written"] == []
    Report("undo", folder)
    assert contents(folder) == before


def test_frozen_weights_keep_their_dtype(tmp_path, copy_of):
    encoder = tiny_models.clip().bfloat16()
    folder = (
        PlainRun({"e": encoder}, trained=[encoder.get_input_embeddings().weight])
        .train()
        .save(tmp_path / "checkpoint-2")
    )
    Report("upcast", folder)
    wide = [key for key, tensor in load(folder / "model.safetensors").items() if tensor.dtype == torch.float32]
    assert wide == [f"{TEXT_MODEL}embeddings.token_embedding.weight"]

    folder = copy_of("t2ilora-0.25.0")
    (folder / WEIGHTS).unlink()
    with editing(folder / "model.safetensors") as weights:
        weights.update({key: tensor.half() for key, tensor in weights.items()})
    Report("upcast", folder)
    widened = load(folder / "model.safetensors")
    assert {key: "lora" in key for key in weights} == {key: t.dtype == torch.float32 for key, t in widened.items()}


def test_the_index_of_shards_gets_their_new_size(tmp_path):
    run = FolderRun({"unet": tiny_models.unet().bfloat16()}).train()
    run.shard_size = "40KB"
    folder = run.save(tmp_path / "checkpoint-2")
    assert "unet/diffusion_pytorch_model.safetensors.index.json" in Report("upcast", folder)["written"]
    assert FolderRun({"unet": tiny_models.unet()}).resume(folder).digests() == run.digests()


@pytest.mark.parametrize("eps", [1e-8, 1.0])
def test_underflowed_moments_are_never_widened(copy_of, eps):
    folder = copy_of("sd-lora-fp16-moments-underflow")
    with editing(folder / "optimizer.bin") as saved:
        saved["param_groups"][0]["eps"] = eps
    before = contents(folder)
    assert (Report("upcast", folder).exit_code, contents(folder)) == (1, before)
    assert Report("upcast", folder, "--lossy").exit_code == 0
    assert (dtypes(load(folder / WEIGHTS)), load(folder / "optimizer.bin")["state"]) == ({torch.float32}, {})


def test_in_a_pipeline_the_user_names_what_was_trained(tmp_path):
    folder = shutil.copytree(SD, tmp_path / "pipeline")
    files = ["text_encoder/model.safetensors", "unet/diffusion_pytorch_model.safetensors"]
    for file in files:
        with editing(folder / file) as weights:
            weights.update({key: tensor.half() for key, tensor in weights.items()})
    assert "which of its models were trained" in Report("upcast", folder)["error"]
    assert Report("upcast", folder / files[1])["written"] == files[1:]
