"""The families that go only to ComfyUI, against diffusers' converters of their LoRAs or of their whole models."""

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model

from ckptfix.models.lora import known_models
from tests.loras import deltas, export, pair, randomise, save
from tests.support import Report, load
from tests.tiny_transformers import CONFIGS, EXPORTED_ONLY

PEFT = ("lora_A", "lora_B")
OPTIONS = [
    "minimax-music3",
    "hunyuan-dit",
    "ace-step-1.5",
    "anima",
    "flux3",
    "minimax-h3",
    "wan-animate",
    "wan-animate-2",
]


def trained(class_name, path):
    """Save a LoRA on every linear layer, and return what it adds to each weight."""
    kind = getattr(diffusers, class_name, None) or pytest.skip(f"this diffusers has no {class_name}")
    model = kind(**(CONFIGS | EXPORTED_ONLY)[class_name])
    layers = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    randomise(inject_adapter_in_model(LoraConfig(r=2, lora_alpha=2, target_modules="|".join(layers)), model))
    tensors = {f"transformer.{key}": tensor for key, tensor in get_peft_model_state_dict(model).items()}
    save(path, tensors)
    return deltas(tensors)


def for_comfyui(tmp_path, option):
    wanted = trained(known_models.BY_OPTION[option].class_name, tmp_path / "in.safetensors")
    return wanted, load(export(tmp_path / "in.safetensors", "comfyui", tmp_path / "out", "--model", option))


def attempt(tmp_path, tensors, tool, *words):
    source = save(tmp_path / "other.safetensors", tensors)
    return Report("export", source, "--to", tool, "--output", tmp_path / "dry", "--dry-run", *words)


@pytest.mark.parametrize("option", OPTIONS)
def test_every_layer_goes_to_comfyui_and_comes_back(tmp_path, option):
    wanted, written = for_comfyui(tmp_path, option)
    words = ["--model", option] if option == "wan-animate-2" else []  # Its keys in ComfyUI are Wan's.
    back = export(save(tmp_path / "bare.safetensors", written), "diffusers", tmp_path / "back", *words)
    torch.testing.assert_close(deltas(load(back)), wanted)
    assert attempt(tmp_path, written, "kohya", "--model", option).codes == {"model-unknown"}


@pytest.mark.parametrize(
    ("option", "converter"),
    [
        ("flux3", "convert_flux3_transformer_checkpoint_to_diffusers"),
        ("minimax-h3", "convert_minimax_h3_transformer_checkpoint_to_diffusers"),
        ("wan-animate", "convert_wan_transformer_to_diffusers"),
        ("wan-animate-2", "convert_wan_animate_2_transformer_to_diffusers"),
    ],
)
def test_diffusers_converter_of_whole_models_agrees_on_the_names_and_the_rows(tmp_path, option, converter):
    wanted, written = for_comfyui(tmp_path, option)
    added = {f"{stem.removeprefix('diffusion_model.')}.weight": delta for stem, delta in deltas(written).items()}
    converted = getattr(single_file_utils, converter)(added, config={})
    torch.testing.assert_close(
        {f"transformer.{key.removesuffix('.weight')}": d for key, d in converted.items()}, wanted
    )


def test_diffusers_loader_for_anima_agrees_and_its_text_conditioner_is_not_dropped_in_silence(tmp_path):
    wanted, written = for_comfyui(tmp_path, "anima")
    loader = getattr(diffusers.loaders, "AnimaLoraLoaderMixin", None) or pytest.skip("this diffusers has no Anima")
    torch.testing.assert_close(deltas(loader.lora_state_dict(written)), wanted)
    for tensors, stem in (
        (written, "diffusion_model.llm_adapter"),
        (load(tmp_path / "in.safetensors"), "text_conditioner"),
    ):
        both = tensors | pair(f"{stem}.blocks.0.self_attn.q_proj", parts=PEFT)
        assert attempt(tmp_path, both, "comfyui", "--model", "anima").codes == {"keys-left-out"}


@pytest.mark.parametrize(
    ("layer", "shape", "model"),
    [
        ("blocks.39.attn1.to_q", (1408, 1408), "hunyuan-dit"),
        ("blocks.3.attn2.to_k", (1408, 1024), "hunyuan-dit"),
        ("blocks.3.attn1.to_q", (1408, 1408), None),
        ("blocks.29.attn2.to_k", (1536, 1536), "wan"),
        ("blocks.39.attn2.to_k", (5120, 5120), "wan"),
    ],
)
def test_hunyuan_dit_is_not_taken_for_wan_whose_layer_names_it_has(tmp_path, layer, shape, model):
    report = attempt(tmp_path, pair(f"transformer.{layer}", *shape, parts=PEFT), "comfyui")
    assert (report["model"], report.exit_code) == (model, 0 if model else 1)


def test_wans_image_embedder_does_not_make_it_wan_animate(tmp_path):
    tensors = pair("lora_unet_blocks_39_self_attn_q", 5120, 5120) | pair("lora_unet_img_emb_proj_3", 5120, 1280)
    assert attempt(tmp_path, tensors, "diffusers")["model"] == "wan"


def test_minimaxs_rows_in_diffsynths_order_are_refused(tmp_path):
    tensors = pair("blocks.0.attn.qkv_proj", 48, 12, parts=("lora_A.default", "lora_B.default"))
    assert "for each head" in attempt(tmp_path, tensors, "diffusers").finding("not-plain-lora")["message"]


def test_minimaxs_two_h3_models_take_the_same_file(tmp_path):
    tensors = pair("transformer.transformer_blocks.49.attn.to_q", 7168, 5376, parts=PEFT)
    report = attempt(tmp_path, tensors, "comfyui")
    assert (report["verdict"], report["model"]) == ("proved", None)


def test_a_model_with_a_familys_layers_and_its_own_sizes_is_refused(tmp_path):
    tensors = pair("transformer.layers.31.self_attn.to_q", 3072, 3072, parts=PEFT)  # ACE-Step has such layers too.
    assert "OmniGen" in attempt(tmp_path, tensors, "comfyui").finding("model-unknown")["message"]
