"""An export is loaded by the real libraries, and the models must compute what the trained ones did."""

import json

import pytest
import torch
from diffusers import FluxPipeline
from diffusers.loaders.single_file_utils import convert_sd3_transformer_checkpoint_to_diffusers
from peft import LoraConfig, PeftModel, get_peft_model

from ckptfix.models.lora import known_models
from tests import loras, tiny_models
from tests.loras import assert_same_outputs, components, deltas, export, loaded, pair, save, trained
from tests.support import CASES, Report, load

FAMILIES = list(loras.PIPELINES)
MIXED = {"rank_pattern": {"to_k": 2, "fc1": 3, "^proj_out": 5}, "alpha_pattern": {"to_v": 1, "q_proj": 20}}
VARIANTS = {"mixed-rslora": MIXED | {"use_rslora": True}, "dora": {"use_dora": True}}
PEFT = ("lora_A", "lora_B")
# One set of patterns serves all the components, and the first text encoder's keys come in two spellings.
pytestmark = pytest.mark.filterwarnings(
    "ignore:The following .*_pattern keys did not match", "ignore:Found unexpected adapter keys.*text_model"
)


def with_peft(family, folder):
    return {name: PeftModel.from_pretrained(model, folder / name) for name, model in components(family).items()}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_acts_the_same_after_going_through_all_four_tools(family, variant, tmp_path):
    wanted = trained(family, tmp_path / "trained", **VARIANTS[variant])
    path = export(tmp_path / "trained", "kohya", tmp_path / "kohya")
    path = export(path, "comfyui", tmp_path / "comfyui")
    export(path, "peft", tmp_path / "peft")
    assert_same_outputs(family, with_peft(family, tmp_path / "peft"), wanted)
    path = export(tmp_path / "peft", "diffusers", tmp_path / "diffusers")
    assert_same_outputs(family, loaded(family, path), wanted)


@pytest.mark.parametrize(
    ("family", "tool", "changes"),
    [
        ("sd", "kohya", {}),
        ("sdxl", "kohya", {"layers_per_block": 2, "transformer_layers_per_block": [1, 2]}),
        ("sdxl", "comfyui", {}),
        ("flux", "kohya", {}),
        ("flux", "comfyui", {}),
    ],
)
def test_diffusers_own_reader_of_such_files_gives_the_same_outputs(family, tool, changes, tmp_path):
    def keep(layer):
        """That reader knows Flux's single blocks only at their real width, and misplaces what is outside the blocks."""
        return layer.startswith(("down_", "mid_", "up_", "transformer_blocks")) or "encoder.layers" in layer

    settings = {"rank_pattern": {"to_k": 2}} if family == "flux" else {}
    wanted = trained(family, tmp_path / "trained", keep, changes, **settings)
    path = export(tmp_path / "trained", tool, tmp_path / "out", "--model", family)
    assert_same_outputs(family, loaded(family, path, **changes), wanted, **changes)
    stems = {key.partition(".")[0] for key in load(path)}
    assert any("input_blocks" in stem for stem in stems) == ((family, tool) == ("sdxl", "kohya"))


def test_a_single_block_of_flux_is_fused_as_diffusers_splits_it(tmp_path):
    block = "transformer.single_transformer_blocks.37"
    tensors = pair(f"{block}.attn.to_q", 3072, 3072, 1, PEFT) | pair(f"{block}.attn.to_v", 3072, 3072, 2, PEFT)
    path = export(save(tmp_path / "a.safetensors", tensors), "kohya", tmp_path / "out", "--lora-alpha", 3)
    assert load(path)["lora_unet_single_blocks_37_linear1.lora_up.weight"].shape == (21504, 3)
    theirs, probe = FluxPipeline.lora_state_dict(load(path)), torch.randn(3072)

    def applied(factors, layer):
        return factors[f"{block}.{layer}.lora_B.weight"] @ (factors[f"{block}.{layer}.lora_A.weight"] @ probe)

    torch.testing.assert_close(applied(theirs, "attn.to_q"), 3 * applied(tensors, "attn.to_q"), atol=0.01, rtol=1e-4)
    torch.testing.assert_close(applied(theirs, "attn.to_v"), 1.5 * applied(tensors, "attn.to_v"), atol=0.01, rtol=1e-4)
    assert not applied(theirs, "attn.to_k").any()
    assert not applied(theirs, "proj_mlp").any()


def test_sd3_for_kohya_changes_the_original_model_as_the_lora_changed_diffusers(tmp_path):
    """What it adds to the original's weights goes through diffusers' converter of whole models."""
    model = trained("sd3", tmp_path / "trained", **MIXED)["transformer"]
    added = deltas(load(export(tmp_path / "trained", "kohya", tmp_path / "out")))
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "get_delta_weight")}
    original = {"pos_embed": torch.zeros(1)}
    for path in {known_models.SD3.comfyui.path(name) for name in layers}:
        delta = added[f"lora_unet_{path.replace('.', '_')}"].float()
        original |= {f"{path}.weight": delta, f"{path}.bias": torch.zeros(len(delta))}
    converted = convert_sd3_transformer_checkpoint_to_diffusers(original)
    for name, layer in layers.items():
        torch.testing.assert_close(converted[f"{name}.weight"], layer.get_delta_weight("default"))


def test_a_fused_layer_that_kohya_trained_is_split_and_fused_again_without_growing(tmp_path):
    tensors = pair("lora_unet_double_blocks_1_img_attn_qkv", 48, 16, 3, alpha=1.0)
    tensors |= pair("lora_unet_double_blocks_0_txt_attn_qkv", 48, 16, 3, alpha=2)
    source = save(tmp_path / "style.safetensors", tensors)
    split = export(source, "diffusers", tmp_path / "split")
    assert_same_outputs("flux", loaded("flux", split), {"transformer": loaded("flux", source)["transformer"]})
    export(source, "peft", tmp_path / "peft")
    again = load(export(tmp_path / "peft", "kohya", tmp_path / "again", "--model", "flux"))
    assert {key: tensor.tolist() for key, tensor in again.items()} == {
        key: tensor.tolist() for key, tensor in tensors.items()
    }


def test_a_single_component_is_one_adapter_with_its_tensors_and_settings_as_they_were(tmp_path):
    config = LoraConfig(r=4, lora_alpha=8, use_rslora=True, target_modules="proj_out|.*to_[qk]", **MIXED)
    model = get_peft_model(components("flux")["transformer"], config)
    loras.randomise(model)
    model.save_pretrained(tmp_path / "trained")
    export(tmp_path / "trained", "peft", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    written = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (written["lora_alpha"], written["use_rslora"]) == (8, True)
    old, new = (load(tmp_path / name / "adapter_model.safetensors") for name in ("trained", "out"))
    torch.testing.assert_close(new, old, atol=0, rtol=0)
    again = PeftModel.from_pretrained(components("flux")["transformer"], tmp_path / "out")
    assert dict(again.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert_same_outputs("flux", {"transformer": again}, {"transformer": model})


def test_the_strength_survives_a_loader_that_never_sees_the_header(tmp_path):
    wanted = trained("sd", tmp_path / "trained", lambda layer: "attn" in layer, lora_alpha=16)
    parts = components("sd")
    loras.pipeline("sd", parts).load_lora_weights(load(export(tmp_path / "trained", "diffusers", tmp_path / "out")))
    assert_same_outputs("sd", parts, wanted)


def test_a_model_of_no_known_family_goes_from_peft_to_diffusers_but_not_to_kohya(tmp_path):
    model = get_peft_model(tiny_models.pixart(), LoraConfig(r=2, lora_alpha=5, target_modules=["to_q", "linear"]))
    loras.randomise(model)
    model.save_pretrained(tmp_path / "trained")
    added = deltas(load(export(tmp_path / "trained", "diffusers", tmp_path / "out")))
    for name in ("adaln_single.linear", "transformer_blocks.1.attn2.to_q"):
        wanted = model.base_model.model.get_submodule(name).get_delta_weight("default")
        torch.testing.assert_close(added[f"transformer.{name}"].float(), wanted)
    report = Report("export", tmp_path / "trained", "--to", "kohya", "--output", tmp_path / "kohya")
    assert "it is for PixArt" in report.finding("model-unknown")["message"]


def test_a_checkpoint_of_2023_is_exported_without_a_repair(tmp_path):
    source = CASES / "dblora-0.19.3-te/checkpoint-2"
    old = load(next(source.glob("pytorch_lora_weights.*")))
    added = deltas(load(export(source, "kohya", tmp_path / "out")))
    key = "unet.mid_block.attentions.0.transformer_blocks.0.attn2.processor.to_out_lora"
    wanted = old[f"{key}.up.weight"].double() @ old[f"{key}.down.weight"].double()
    torch.testing.assert_close(added["lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_out_0"], wanted)
    assert 2 * len(added) == len(old)
