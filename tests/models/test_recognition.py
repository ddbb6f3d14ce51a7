"""`inspect`, `export` and `rebuild` agree on the model that a LoRA is for."""

import shutil

import diffusers
import pytest

from tests.loras import export, pair, save
from tests.runs import LoraRun
from tests.support import BASES, WEIGHTS, Report
from tests.tiny_transformers import BUILDERS

PEFT = ("lora_A", "lora_B")
HEADS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8}


def exported(path, tmp_path):
    return Report("export", path, "--to", "comfyui", "--output", tmp_path / "dry", "--dry-run")


@pytest.mark.parametrize(
    ("layer", "width", "kind", "model"),
    [
        ("transformer_blocks.1.attn.to_q", 1536, "SD3 LoRA", "sd3"),
        ("transformer_blocks.59.attn.to_q", 3072, "Qwen-Image LoRA", "qwen-image"),
        ("transformer_blocks.47.audio_attn2.to_q", 2048, "LTX2Video LoRA", "ltx2"),
        ("transformer_blocks.47.attn1.to_q", 3072, "transformer LoRA", None),  # Mochi and EasyAnimate both have it.
    ],
)
def test_inspect_and_export_name_the_same_model_by_its_sizes(tmp_path, layer, width, kind, model):
    path = save(tmp_path / "a.safetensors", pair(f"transformer.{layer}", width, width, parts=PEFT))
    report = exported(path, tmp_path)
    assert (Report("inspect", path)["checkpoint"]["kind"], report["model"]) == (kind, model)
    assert report.exit_code == (0 if model else 1)


def test_export_takes_the_model_from_the_logged_script_as_inspect_does(tmp_path):
    logs = tmp_path / "run/logs/dreambooth-qwen-image-lora/1700000000.0/hparams.yml"
    logs.parent.mkdir(parents=True)
    logs.write_text("pretrained_model_name_or_path: Qwen/Qwen-Image\nrank: 4\nlora_alpha: 4")
    run = LoraRun(BUILDERS["QwenImageTransformer2DModel"](), ["to_q", "to_k", "to_v", "to_out.0"])
    folder = run.train(2).save(tmp_path / "run/checkpoint-2")
    assert Report("inspect", folder)["checkpoint"]["kind"] == "Qwen-Image LoRA"
    assert exported(folder, tmp_path)["model"] == "qwen-image"


def chroma():
    kind = getattr(diffusers, "ChromaTransformer2DModel", None) or pytest.skip("this diffusers has no Chroma")
    sizes = {"num_single_layers": 2, "joint_attention_dim": 8, "axes_dims_rope": (2, 2, 4)}
    return kind(**HEADS, **sizes, approximator_hidden_dim=8, approximator_layers=1)


@pytest.mark.parametrize("tool", ["kohya", "comfyui", "diffusers"])
def test_a_rebuilt_checkpoint_keeps_the_name_of_its_model(tmp_path, tool):
    folder = LoraRun(chroma(), ["to_q", "to_k", "to_v"]).train(2).save(tmp_path / "checkpoint-2")
    lone = export(folder / WEIGHTS, tool, tmp_path / "out", "--model", "chroma")
    rebuilt = tmp_path / "new/checkpoint-2"
    assert Report("rebuild", lone, "--output", rebuilt).exit_code == 0
    assert Report("inspect", rebuilt)["checkpoint"]["kind"] == "Chroma LoRA"
    assert exported(rebuilt, tmp_path)["model"] == "chroma"
    LoraRun(chroma(), ["to_q", "to_k", "to_v"]).resume(rebuilt).train(1)


def test_a_class_that_is_of_no_family_is_kept_too(tmp_path):
    model = BUILDERS["CogView4Transformer2DModel"]()
    model.save_pretrained(tmp_path / "base/transformer")
    folder = LoraRun(model, ["to_q", "to_v"]).train(2).save(tmp_path / "checkpoint-2")
    lone = export(folder, "diffusers", tmp_path / "out", "--base", tmp_path / "base")
    Report("rebuild", lone, "--output", tmp_path / "new/checkpoint-2")
    assert Report("inspect", tmp_path / "new/checkpoint-2")["checkpoint"]["kind"] == "CogView4 LoRA"


@pytest.mark.parametrize(("width", "rival"), [(1152, "Sana"), (4096, "CogView4")])
def test_a_published_model_with_the_sizes_of_another_is_not_exported_as_that_one(tmp_path, width, rival):
    path = save(
        tmp_path / "a.safetensors", pair("transformer.transformer_blocks.27.attn1.to_q", width, width, parts=PEFT)
    )
    assert rival in Report("inspect", path)["lora"]["models"]
    assert exported(path, tmp_path).codes == {"model-unknown"}


@pytest.mark.parametrize("text_width", [None, 2048, 1024])
def test_only_cross_attention_tells_ltx_video_from_cosmos_predict2(tmp_path, text_width):
    block = "transformer.transformer_blocks.27"
    tensors = pair(f"{block}.attn1.to_q", 2048, 2048, parts=PEFT)
    tensors |= pair(f"{block}.attn2.to_k", 2048, text_width, parts=PEFT) if text_width else {}
    path = save(tmp_path / "a.safetensors", tensors)
    fitting = Report("inspect", path)["lora"]["models"]
    assert ("LTX-Video" in fitting, "Cosmos-Predict2" in fitting) == (text_width != 1024, text_width != 2048)
    assert exported(path, tmp_path)["model"] == ("ltx-video" if text_width == 2048 else None)


def test_a_model_that_only_its_sizes_suggest_stays_a_guess_in_another_tools_keys(tmp_path):
    tensors = pair("diffusion_model.transformer_blocks.47.attn1.to_q", 4096, 4096, parts=PEFT)
    tensors |= pair("diffusion_model.patchify_proj", 4096, 128, parts=PEFT)
    lora = Report("inspect", save(tmp_path / "a.safetensors", tensors))["lora"]
    assert (lora["model_is_guess"], "LTX-Video" in lora["models"]) == (True, True)


def test_a_base_that_lacks_the_optional_layers_of_a_lora_differs(tmp_path):
    build = BUILDERS["WanTransformer3DModel"]
    build().save_pretrained(tmp_path / "t2v/transformer")
    build(image_dim=8, added_kv_proj_dim=16).save_pretrained(tmp_path / "i2v/transformer")
    run = LoraRun(build(image_dim=8, added_kv_proj_dim=16), ["to_q", "add_k_proj"])
    folder = run.train().save(tmp_path / "checkpoint-2")
    assert "base-differs" in Report("inspect", folder, "--base", tmp_path / "t2v").codes
    assert not Report("inspect", folder, "--base", tmp_path / "i2v").codes & {"base-differs", "unchecked"}


def test_diffusers_is_not_said_to_load_a_lora_of_a_class_that_has_no_loader(tmp_path):
    tensors = pair("transformer.transformer_blocks.31.attn1.to_q", 2304, 2304, parts=PEFT)
    lora = Report("inspect", save(tmp_path / "a.safetensors", tensors))["lora"]
    has_loader = hasattr(diffusers.AllegroTransformer3DModel, "load_lora_adapter")
    assert (lora["models"], "diffusers" in lora["loads_in"]) == (["Allegro"], has_loader)


def test_a_video_unet_is_not_taken_for_stable_diffusion(tmp_path):
    layer = "unet.down_blocks.0.motion_modules.0.transformer_blocks.0.attn1.to_q"
    report = Report("inspect", save(tmp_path / "a.safetensors", pair(layer, 320, 320, parts=PEFT)))
    assert (report["checkpoint"]["kind"], report["lora"]["models"]) == ("UNetMotionModel LoRA", ["UNetMotionModel"])


@pytest.mark.parametrize("tool", ["diffusers", "kohya"])
def test_a_lone_lora_differs_only_from_a_base_that_is_not_its_own(healthy, tmp_path, tool):
    path = export(healthy, tool, tmp_path / tool, "--base", BASES / "tiny-sd")
    path = shutil.copy(path, tmp_path / "lone.safetensors")
    assert "base-differs" not in Report("inspect", path, "--base", BASES / "tiny-sd").codes
    assert "base-differs" in Report("inspect", path, "--base", BASES / "tiny-sdxl").codes


def test_a_base_that_is_not_there_is_said_not_to_be_compared(healthy, tmp_path):
    assert "not compared" in Report("inspect", healthy, "--base", tmp_path / "typo").finding("unchecked")["message"]


def test_the_script_that_the_logs_name_is_the_one_that_is_assumed(tmp_path):
    logs = tmp_path / "run/logs/dreambooth-flux2-klein-lora/1700000000.0/hparams.yml"
    logs.parent.mkdir(parents=True)
    logs.write_text("pretrained_model_name_or_path: FLUX.2-klein\nrank: 4\nlora_alpha: 4\nlora_layers: to_q,to_k")
    folder = (
        LoraRun(BUILDERS["Flux2Transformer2DModel"](), ["to_q", "to_k"]).train(2).save(tmp_path / "run/checkpoint-2")
    )
    assert "train_dreambooth_lora_flux2_klein.py" in Report("inspect", folder)["assumptions"][0]


@pytest.mark.parametrize("options", [[], ["--model", "wan"]])
def test_a_guess_stays_one_after_an_export(tmp_path, options):
    tensors = {}
    for block, attention in ((block, attention) for block in range(40) for attention in ("attn1", "attn2")):
        tensors |= pair(f"transformer.blocks.{block}.{attention}.to_q", 5120, 5120, parts=PEFT)
    path = save(tmp_path / "a.safetensors", tensors)
    assert Report("export", path, "--to", "comfyui", "--output", tmp_path / "out", *options).exit_code == 0
    lora = Report("inspect", tmp_path / "out/a.safetensors")["lora"]
    assert (lora["models"], lora["model_is_guess"]) == (["Wan"], not options)
