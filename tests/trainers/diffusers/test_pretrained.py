"""Whole models in folders, with their EMA, in one file or in shards."""

import json
import shutil
from functools import partial

import diffusers
import pytest
import torch
import transformers

from tests import tiny_models
from tests.runs import FolderRun, PlainRun
from tests.support import CASES, Report, contents, editing, environment, load, rename_keys
from tests.tiny_models import SD
from tests.trainer import digest

TEXT_TO_IMAGE = ["--", "python", "train_text_to_image.py", "--pretrained_model_name_or_path", SD, "--use_ema"]
RUNS = {
    "UNet fine-tune": lambda: {"unet": tiny_models.unet(), "text_encoder": tiny_models.clip()},
    "unconditional model": lambda: {"unet": tiny_models.unconditional()},
    "ControlNet": lambda: {"controlnet": tiny_models.controlnet()},
    "Flux fine-tune": lambda: {"transformer": tiny_models.flux()},
    "SD3 fine-tune": lambda: {"transformer": tiny_models.sd3()},
    "Flux ControlNet": lambda: {"flux_controlnet": tiny_models.flux(diffusers.FluxControlNetModel)},
    "WanTransformer3DModel fine-tune": lambda: {"transformer": tiny_models.wan()},
}


def weights_of(run):
    return {name: hashes[0] for name, hashes in run.digests().items()}


@pytest.mark.parametrize("kind", RUNS)
def test_a_healthy_run_is_left_alone_and_one_without_its_optimizer_goes_on_warm(tmp_path, kind):
    run = FolderRun(RUNS[kind]()).train()
    folder = run.save(tmp_path / "checkpoint-2")
    before = contents(folder)
    report = Report("repair", folder, "--lossy")
    assert (report["checkpoint"]["kind"], report["verdict"], contents(folder)) == (kind, "resumes", before)
    assert report.codes == set()
    (folder / "optimizer.bin").unlink()
    if "Wan" in kind:  # No stock script trains it, so its settings must come from the run.
        assert Report("repair", folder)["verdict"] == "needs-decision"
        FolderRun(RUNS[kind]()).train(1).save(tmp_path / "checkpoint-1")
    assert Report("repair", folder)["written"] == ["optimizer.bin"]
    resumed = FolderRun(RUNS[kind]()).resume(folder)
    assert weights_of(resumed) == weights_of(run) != weights_of(resumed.train())


def test_diffusers_0_12_comes_back_with_its_ema_to_the_bit(copy_of):
    folder = copy_of("t2i-0.12.1-ema")
    truth = json.loads((CASES / "t2i-0.12.1-ema/truth.json").read_text())
    assert Report("repair", folder, *TEXT_TO_IMAGE).exit_code == 0
    run = FolderRun({"unet": tiny_models.unet()}).with_ema().resume(folder)
    assert run.digests() == {name: [*hashes, truth["ema"][name]] for name, hashes in truth["parameters"].items()}
    assert (run.ema.min_decay, run.ema.optimization_step) == (0.0, 2)


def test_the_same_folder_also_goes_on_in_a_script_with_no_hooks(copy_of):
    folder = copy_of("t2i-0.12.1-ema")
    truth = json.loads((CASES / "t2i-0.12.1-ema/truth.json").read_text())
    assert Report("repair", folder, "--", "python", "mine.py").exit_code == 0
    run = PlainRun({"unet": tiny_models.unet()}).with_ema()
    run.registered = [run.ema]
    assert run.resume(folder).digests() == {n: [*hashes, truth["ema"][n]] for n, hashes in truth["parameters"].items()}
    assert run.ema.min_decay == 0.0


def test_an_ema_that_was_never_saved_starts_from_the_weights(copy_of):
    folder = copy_of("t2i-0.12.1-ema")
    (folder / "custom_checkpoint_0.pkl").unlink()
    assert Report("repair", folder, *TEXT_TO_IMAGE).finding("ema-missing")["fix"]["safety"] == "rebuilt"
    run = FolderRun({"unet": tiny_models.unet()}).with_ema().resume(folder)
    assert all(weight == average for weight, _, average in run.digests().values())
    assert run.ema.optimization_step == 0


def test_a_hub_ids_config_is_read_through_the_hubs_client(tmp_path, copy_of, monkeypatch):
    home = tmp_path / "hub/models--me--mine"
    shutil.copytree(SD / "unet", home / "snapshots" / ("0" * 40) / "unet")
    (home / "refs").mkdir()
    (home / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    folder = copy_of("t2i-0.12.1-ema")
    assert "can't be fetched" in Report("repair", folder, "--base", "me/other")["error"]
    assert Report("repair", folder, "--base", "me/mine").exit_code == 0
    assert json.loads((folder / "unet/config.json").read_text()) == json.loads((SD / "unet/config.json").read_text())


def test_an_unconditional_model_with_the_old_attention_names_gets_its_folder(tmp_path):
    run = PlainRun({"unet": tiny_models.unconditional()}).train()
    folder = run.save(tmp_path / "checkpoint-2", safe_serialization=False)
    run.main.save_config(tmp_path / "config")
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        rename_keys(folder, partial(lambda key, new, old: key.replace(new, old), new=new, old=old), "pytorch_model.bin")
    command = ["--", "python", "train_unconditional.py", "--use_ema", "--ema_power=0.5"]
    assert Report("repair", folder, *command)["verdict"] == "needs-decision"
    assert Report("repair", folder, *command, "--model_config_name_or_path", tmp_path / "config").exit_code == 0
    resumed = FolderRun({"unet": tiny_models.unconditional()}).with_ema().resume(folder)
    assert [hashes[:2] for hashes in resumed.digests().values()] == [hashes[:2] for hashes in run.digests().values()]
    assert (resumed.ema.power, resumed.ema.use_ema_warmup) == (0.5, True)


def test_keys_are_renamed_across_shards_and_in_their_index(tmp_path):
    run = FolderRun({"unet": tiny_models.unet(), "text_encoder": tiny_models.clip()}).train()
    run.shard_size = "12KB"
    folder = run.save(tmp_path / "checkpoint-2")
    assert len(list(folder.glob("text_encoder/*-of-*"))) > 1
    assert Report("inspect", folder, "--strict").exit_code == 0
    assert Report("rename-keys", folder, "--map", "^=_orig_mod.")["verdict"] == "repairable"
    assert Report("repair", folder).exit_code == 0
    assert (
        FolderRun({"unet": tiny_models.unet(), "text_encoder": tiny_models.clip()}).resume(folder).digests()
        == run.digests()
    )


def test_a_text_encoder_goes_back_to_transformers_4(tmp_path):
    folder = (
        FolderRun({"unet": tiny_models.unet(), "text_encoder": tiny_models.clip()})
        .train()
        .save(tmp_path / "checkpoint-2")
    )
    file = "text_encoder/model.safetensors"
    rename_keys(folder, lambda key: key.removeprefix("text_model."), file)
    assert Report("repair", folder, *environment(tmp_path / "env", transformers="4.54.1"))["written"] == [file]
    assert all(key.startswith("text_model.") for key in load(folder / file))
    assert Report("inspect", folder, "--strict").exit_code == 0


@pytest.mark.parametrize(
    ("layout", "file"), [("accelerate", "model.safetensors"), ("accelerate-bin", "pytorch_model.bin")]
)
def test_folders_become_accelerates_own_files_and_back(tmp_path, layout, file):
    def fresh():
        return {"unet": tiny_models.unet(), "text_encoder": tiny_models.clip()}

    run = FolderRun(fresh()).train()
    run.shard_size = "80KB"
    folder = run.save(tmp_path / "checkpoint-2")
    assert file in Report("repair", folder, "--layout", layout)["written"]
    assert PlainRun(fresh()).resume(folder).digests() == run.digests()
    assert Report("repair", folder, "--layout", "dreambooth").exit_code == 0
    assert FolderRun(fresh()).resume(folder).digests() == run.digests()


@pytest.mark.parametrize(
    ("optimizer", "kind"),
    [
        (partial(transformers.Adafactor, relative_step=False), "Adafactor"),
        (torch.optim.Adafactor, "Adafactor"),
        (partial(torch.optim.SGD, momentum=0.9), "SGD"),
    ],
)
def test_other_optimizers_are_reordered_by_their_shapes_and_can_start_again(tmp_path, optimizer, kind):
    model = tiny_models.unet()
    parameters = dict(model.named_parameters())
    (old,) = json.loads((CASES / "t2i-0.12.1-ema/case.json").read_text())["saved_optimizer_order"]
    trained = [parameters[name.removeprefix("unet.")] for name in old]
    run = FolderRun({"unet": model}, optimizer=optimizer, trained=trained).train()
    folder = run.save(tmp_path / "checkpoint-2")
    report = Report("repair", folder)
    assert (report["checkpoint"]["optimizers"][0]["kind"], report["written"]) == (kind, ["optimizer.bin"])
    assert FolderRun({"unet": tiny_models.unet()}, optimizer=optimizer).resume(folder).digests() == run.digests()
    with editing(folder / "optimizer.bin") as saved:
        next(value for value in saved["state"][0].values() if torch.is_tensor(value) and value.ndim).fill_(torch.nan)
    assert Report("repair", folder, "--lossy").finding("moments-not-finite")["fixed"]
    resumed = FolderRun({"unet": tiny_models.unet()}, optimizer=optimizer).resume(folder).train()
    assert all(p.isfinite().all() for p in resumed.main.parameters())
    assert digest(resumed.main.conv_in.weight) != digest(model.conv_in.weight)


def test_an_optimizer_of_only_some_parameters_is_sound_for_its_own_script(tmp_path):
    model = tiny_models.unet()
    run = FolderRun({"unet": model}, trained=list(model.mid_block.parameters())).train()
    report = Report("repair", run.save(tmp_path / "checkpoint-2"), "--lossy")
    assert (report["verdict"], report.codes, report["written"]) == ("resumes", {"order-unconfirmed"}, [])
