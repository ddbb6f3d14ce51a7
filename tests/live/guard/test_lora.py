"""The hook on real LoRA runs, with load hooks like those of the diffusers scripts."""

import json
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from diffusers import StableDiffusionPipeline
from peft import get_peft_model_state_dict

import ckptfix
from ckptfix.store import record
from tests.support import CASES, WEIGHTS, Report, Sample, contents
from tests.tiny_models import SD
from tests.trainer import Trainer


def guarded(trainer, load=None, **options):
    def save(models, weights, folder):
        weights.clear()
        layers = {f"{name}_lora_layers": get_peft_model_state_dict(model) for name, model in trainer.models.items()}
        StableDiffusionPipeline.save_lora_weights(folder, **layers)

    accelerator = Accelerator(cpu=True)
    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(
        lambda models, folder: (models.clear(), (load or trainer.load_weights)(folder))
    )
    accelerator.prepare(*trainer.models.values(), trainer.optimizer, trainer.scheduler)
    ckptfix.guard(accelerator, **options)
    return accelerator


@pytest.mark.parametrize("script", ["stock", "my_train.py"])
@pytest.mark.parametrize(
    "name",
    [
        "dblora-0.14.0",
        "dblora-0.19.3-te",
        "dblora-0.24.0-te-long",
        "sdxllora-0.21.4-te",
        "tf4-sd-lora-te",
        "sdxl-dora-te",
    ],
)
def test_real_checkpoints_resume_to_the_bit_under_any_scripts_name(copy_of, name, script):
    sample, folder = Sample(name), copy_of(name)
    sys.argv[0] = sample.facts["script"] if script == "stock" else script
    trainer = Trainer.for_sample(sample)
    guarded(trainer).load_state(folder)
    assert trainer.digests() == json.loads((CASES / name / "truth.json").read_text())["parameters"]


def test_a_script_of_the_users_own_is_told_if_no_file_records_the_alpha(healthy, capsys):
    sys.argv[0] = "my_train.py"
    accelerator = guarded(Trainer(SD, text=True))
    accelerator.load_state(healthy)
    assert "no file records the LoRA's alpha" in capsys.readouterr().err
    accelerator.load_state(accelerator.save_state("out/checkpoint-9"))
    assert "no file records" not in capsys.readouterr().err


@pytest.mark.parametrize("active", ["default", "second"])
def test_a_second_adapter_that_the_hook_adds_is_taken_out_again(healthy, active):
    """The SDXL script of diffusers 0.25 adds one, and leaves the first active."""
    reference, trainer = Trainer(SD, text=True), Trainer(SD, text=True)
    reference.models["unet"].half().float()
    reference.resume(healthy)
    unet = trainer.models["unet"]

    def load(folder):
        unet.load_lora_adapter(folder, weight_name=WEIGHTS, prefix="unet", adapter_name="second")
        unet.set_adapter(active)
        unet.half().float()

    accelerator = guarded(trainer, load)
    accelerator.load_state(healthy)
    assert (list(unet.peft_config), unet.active_adapters()) == (["default"], ["default"])
    assert trainer.digests() == reference.digests()
    for run in (trainer, reference):
        torch.manual_seed(0)
        run.train(1)
    assert trainer.digests() == reference.digests()


def test_another_rank_stops_and_changes_nothing(broken):
    before = contents(broken)
    with pytest.raises(ckptfix.ResumeError, match=r"is \[4, 8\], and the process has \[2, 8\]|other shapes"):
        guarded(Trainer(SD, text=True, r=2)).load_state(broken)
    assert contents(broken) == before


@pytest.mark.parametrize(("saved", "told"), [(True, "has no place for 16"), (False, "trains 16 weights")])
def test_another_trained_set_stops(saved, told):
    folder = Trainer(SD, text=saved).train(1).save(Path("checkpoint-1"))
    with pytest.raises(ckptfix.ResumeError, match=told):
        guarded(Trainer(SD, text=not saved)).load_state(folder)


def test_the_record_takes_a_parts_pipeline_for_the_base():
    trainer = Trainer(SD)
    for model in trainer.models.values():
        model.register_to_config(_name_or_path="bases/mine/unet")
    guarded(trainer.train(1)).save_state("checkpoint-1")
    assert record.read(Path("checkpoint-1")).base.endswith("mine")


def test_the_record_tells_later_commands_the_alpha_the_base_and_the_order():
    sys.argv[1:] = ["--pretrained_model_name_or_path", str(SD)]
    trainer, folder = Trainer(SD, lora_alpha=16), Path("checkpoint-1")
    trainer.optimizer.param_groups[0]["params"].reverse()
    guarded(trainer.train(1)).save_state(folder)
    assert Report("repair", folder)["written"] == []

    stock = ["--", "python", "train_dreambooth_lora.py", "--pretrained_model_name_or_path", "other"]
    assert {"alpha-differs", "base-changed", "moments-misplaced"} <= Report("inspect", folder, *stock).codes
    before = contents(folder)
    with pytest.raises(ckptfix.ResumeError, match="trained with alpha 16 and the script uses 4"):
        guarded(Trainer(SD)).load_state(folder)
    assert contents(folder) == before
    resumed = Trainer(SD, lora_alpha=16)
    guarded(resumed).load_state(folder)
    assert resumed.digests() == trainer.digests()
    assert str(SD.parent) not in (folder / ".ckptfix/record-v2/record.json").read_text()


def test_another_alpha_stops_the_run_after_a_load_hook_that_could_have_set_it():
    folder = Path("checkpoint-1")
    guarded(Trainer(SD, lora_alpha=16).train(1)).save_state(folder)
    with pytest.raises(ckptfix.ResumeError, match=r"0\.25 x"):
        guarded(Trainer(SD)).load_state(folder)


def test_a_second_adapter_that_is_added_some_other_way_stops_the_run(healthy):
    trainer = Trainer(SD)
    accelerator = guarded(trainer)
    trainer.models["unet"].load_lora_adapter(healthy, weight_name=WEIGHTS, prefix="unet", adapter_name="second")
    with pytest.raises(ckptfix.ResumeError, match="runs another adapter"):
        trainer.train(1)
    with pytest.raises(ckptfix.ResumeError, match="runs another adapter"):
        accelerator.save_state("checkpoint-1")
