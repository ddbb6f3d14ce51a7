"""What the layout believes about diffusers, PEFT and transformers, checked against them."""

import json
import random

import prodigyopt
import pytest
import torch
from diffusers import StableDiffusionPipeline, UNet2DConditionModel
from diffusers.loaders.lora_base import _best_guess_weight_name
from peft import LoraConfig
from transformers import CLIPTextConfig, CLIPTextModelWithProjection

from ckptfix.core.target import Libraries, Reception
from ckptfix.models.lora import keys
from ckptfix.saves import lora_files
from ckptfix.saves.lora_order import AdaptedModel
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.targets import libraries
from tests.stack import needs
from tests.support import BASES, WEIGHTS, Report, editing
from tests.trainer import UNET_LAYERS, Trainer

SD = BASES / "tiny-sd"
UNET = "mid_block.attentions.0.transformer_blocks.0.attn1"
CLIP = "encoder.layers.0.self_attn"


def test_the_order_is_that_of_deep_real_models_with_every_layer_adapted():
    config = UNet2DConditionModel.load_config(BASES / "tiny-sdxl/unet") | {"transformer_layers_per_block": [1, 11]}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 50}
    models = {
        "unet": UNet2DConditionModel.from_config(config),
        "text_encoder_2": CLIPTextModelWithProjection(CLIPTextConfig(num_hidden_layers=12, **sizes)),
    }
    live = []
    for component, model in models.items():
        layers = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)]
        model.requires_grad_(False).add_adapter(LoraConfig(r=1, target_modules=layers, use_dora=True))
        live += [keys.parse(f"{component}.{name}").name for name, p in model.named_parameters() if p.requires_grad]
    assert len(live) > 1000
    assert AdaptedModel(stock.SDXL).order(random.Random(0).sample(live, len(live)), Libraries({})) == tuple(live)


@pytest.mark.parametrize(
    "key",
    [
        *(
            f"{prefix}{UNET}.{ending}.weight"
            for prefix in ("", "unet.", "unet.unet.", "unet.module.", "unet._orig_mod.", "unet.base_model.model.")
            for ending in (
                *("to_q.lora_B", "to_q.lora_B.default", "to_q.lora.up", "processor.to_q_lora.up"),
                *("to_q.lora_layer.up", "to_q.lora_linear_layer.up"),
            )
        ),
        *(
            f"{component}.{inner}{CLIP}.{ending}.weight"
            for component in ("text_encoder", "text_encoder_2")
            for inner in ("", "text_model.")
            for ending in (
                *(
                    "q_proj.lora_B",
                    "q_proj.lora_linear_layer.up",
                    "to_q_lora.up",
                    "q_proj.to_q_lora.up",
                    "q_proj.lora.up",
                ),
            )
        ),
    ],
)
def test_a_key_is_called_ignored_exactly_when_the_real_loader_ignores_it(sdxl, key):
    parsed = keys.parse(key)
    parameter = sdxl.parameters()[f"{parsed.name}.weight"]
    parameter.data.zero_()
    # The text encoders' loader tells a file's dialect by its output projections, which a real file always has.
    ending = "to_out_lora.down" if "to_q_lora" in key else "out_proj.lora_A"
    company = {f"{name}.unused.{ending}.weight": torch.zeros(1) for name in ("text_encoder", "text_encoder_2")}
    sdxl.load_weights({key: torch.ones_like(parameter), **company})
    is_nested = lora_files.wants_text_model(parsed.name.component, stock.SDXL, libraries.read())
    assert (lora_files.reception(parsed, is_nested, libraries.read()) is not Reception.IGNORED) == bool(parameter.all())


@pytest.fixture(scope="module")
def sdxl():
    return Trainer(BASES / "tiny-sdxl", text=True)


@pytest.mark.parametrize(
    ("version", "wanted"), [("4.54.1", True), ("5.5.9", True), ("5.6.0", False), ("5.27.1", False)]
)
def test_only_the_first_encoder_lost_its_prefix(version, wanted):
    target = Libraries({"transformers": version})
    assert lora_files.wants_text_model("text_encoder", stock.SDXL, target) is wanted
    assert lora_files.wants_text_model("text_encoder", stock.SD3, target)
    assert lora_files.wants_text_model("text_encoder_2", stock.SDXL, target)


@pytest.mark.parametrize(
    "names",
    [
        [WEIGHTS, "model.safetensors"],
        ["pytorch_lora_weights.bin", "model.safetensors"],
        ["pytorch_lora_weights.bin", "pytorch_model.bin", "optimizer.bin"],
        ["pytorch_model.bin", "optimizer.bin", "scheduler.bin"],
        pytest.param([WEIGHTS, f"._{WEIGHTS}"], marks=needs("diffusers", "0.43", "this guess among several files")),
    ],
)
def test_the_file_that_diffusers_guesses_is_foreseen(tmp_path, names):
    for name in names:
        (tmp_path / name).touch()
    guess = _best_guess_weight_name(tmp_path, ".safetensors") or _best_guess_weight_name(tmp_path, ".bin")
    opened = lora_files.opened_by_loader(names)
    assert guess in opened
    assert len(opened) == 1 + (f"._{WEIGHTS}" in names)


def test_repaired_weights_also_load_into_a_pipeline(broken):
    Report("repair", broken)
    pipeline = StableDiffusionPipeline.from_pretrained(SD, safety_checker=None, feature_extractor=None)
    pipeline.load_lora_weights(broken, weight_name=WEIGHTS)
    ups = [p for m in (pipeline.unet, pipeline.text_encoder) for name, p in m.named_parameters() if "lora_B" in name]
    assert len(ups) == 40
    assert all(up.any() for up in ups)


@pytest.mark.usefixtures("for_newer_libraries")
def test_header_metadata_survives_a_repair(copy_of):
    folder = copy_of("tf4-sd-lora-te")
    with editing(folder / WEIGHTS, {"format": "pt", "note": "mine"}):
        pass
    assert Report("repair", folder)["written"] == [WEIGHTS]
    data = (folder / WEIGHTS).read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    assert header["__metadata__"] == {"format": "pt", "note": "mine"}


def test_the_lora_is_taken_out_of_a_whole_model_which_is_left_in_place(copy_of):
    folder = copy_of("t2ilora-0.25.0")
    expected = Trainer(SD).resume(folder).digests()
    (folder / WEIGHTS).unlink()
    assert Report("repair", folder)["written"] == ["random_states_0.pkl"]  # Any script without hooks saves this.
    assert Report("repair", folder, "--layout", "text-to-image-lora")["removed"] == []
    assert Trainer(SD).resume(folder).digests() == expected


def test_an_adapter_on_other_layers_is_sound_but_needs_its_own_script(tmp_path):
    folder = (
        Trainer(SD, layers=[*UNET_LAYERS, "proj_in", "ff.net.0.proj", "ff.net.2"])
        .train(3)
        .save(tmp_path / "checkpoint-3")
    )
    report = Report("inspect", folder)
    assert (report["verdict"], report.codes) == ("resumes", set())
    assert Report("verify", folder, "--base", SD)["verdict"] == "proved"
    assert Report("verify", folder, "--base", SD, "--", "python", "train_dreambooth_lora.py")["verdict"] == "failed"


def test_a_rebuilt_optimizer_has_the_commands_settings_in_each_group(copy_of):
    folder = copy_of("sdxl-lora-te")
    for name in ("optimizer.bin", "scheduler.bin"):
        (folder / name).unlink()
    flags = (
        "--train_text_encoder --learning_rate 1e-3 --scale_lr --train_batch_size=2 --adam_beta2 .99 --adam_epsilon 1e-6"
    )
    report = Report(
        "repair", folder, "--", "torchrun", "--nproc_per_node=2", "train_dreambooth_lora_sdxl.py", *flags.split()
    )
    fix = report.finding("optimizer-missing")["fix"]
    assert fix["safety"] == "rebuilt"
    assert all(told in fix["description"] for told in ("warm start", "(0.9, 0.99)", "1e-06", "0.004 and 5e-06"))
    trainer = Trainer(BASES / "tiny-sdxl", text=True, grouped=True).resume(folder)
    groups = [(g["lr"], g["weight_decay"], g["betas"], g["eps"]) for g in trainer.optimizer.param_groups]
    assert groups == [(4e-3, 1e-4, (0.9, 0.99), 1e-6), *[(5e-6, 1e-3, (0.9, 0.99), 1e-6)] * 2]
    assert trainer.scheduler.last_epoch == 4


def test_without_a_command_the_rate_on_the_next_command_line_survives(copy_of):
    folder = copy_of("dblora-0.17.0.dev0-apr28")
    Report("repair", folder)
    assert Trainer(SD, lr=3e-5).resume(folder).train(1).optimizer.param_groups[0]["lr"] == 3e-5


def test_a_rebuilt_prodigy_trains_even_after_a_first_repair_assumed_adamw(copy_of):
    folder = copy_of("dblora-0.17.0.dev0-apr28")
    Report("repair", folder)
    report = Report("repair", folder, "--", "python", "mine.py", "--optimizer=Prodigy", "--learning_rate=1")
    assert "Prodigy" in report.finding("optimizer-missing")["fix"]["description"]
    trainer = Trainer(SD, optimizer=prodigyopt.Prodigy, lr=1.0)
    fresh = set(trainer.optimizer.param_groups[0])
    before = trainer.resume(folder).digests()
    assert set(trainer.optimizer.param_groups[0]) == fresh - {"initial_lr"}
    assert trainer.train(2).digests() != before


def test_steps_that_fp16_skipped_do_not_advance_a_rebuilt_scheduler(copy_of):
    folder = copy_of("sd-lora-fp16")
    folder = folder.rename(folder.with_name("checkpoint-5"))
    (folder / "scheduler.bin").unlink()
    Report("repair", folder)
    assert torch.load(folder / "scheduler.bin")["last_epoch"] == 2
