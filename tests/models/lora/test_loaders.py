"""What ckptfix says that diffusers loads, against the installed loaders on real exports."""

import json
import shutil

import diffusers
import pytest
import torch

from ckptfix.models import catalog
from ckptfix.models.lora import known_models
from tests.loras import components, export, loaded, pair, save
from tests.runs import LoraRun
from tests.support import WEIGHTS, Report, load
from tests.tiny_transformers import BUILDERS

pytestmark = pytest.mark.skipif(
    json.loads(catalog.DATA.read_text())["versions"]["diffusers"] != diffusers.__version__,
    reason="the catalog describes another release's loaders",
)
MIXINS = {
    "flux": "Flux",
    "flux2": "Flux2",
    "qwen-image": "QwenImage",
    "z-image": "ZImage",
    "wan": "Wan",
    "hidream": "HiDreamImage",
    "krea2": "Krea2",
    "ideogram4": "Ideogram4",
    "cogvideox": "CogVideoX",
}
ATTENTION = r".*(?<!single_)(transformer_blocks|(?<!_)blocks|stream_blocks|layers)\.\d+\..*\.(to_[qkv]|to_out\.0)"
WANS_BLOCKS = r"blocks\..*(to_[qkv]|to_out\.0|net\.0\.proj|net\.2)"


def mixin(option):
    return getattr(diffusers.loaders, f"{MIXINS[option]}LoraLoaderMixin")


def built(option):
    return BUILDERS[known_models.BY_OPTION[option].class_name]()


def loads_as_trained(option, path, run):
    """Return whether a pipeline's `load_lora_weights` gives each layer the effect that it had in training."""

    class Pipeline(diffusers.DiffusionPipeline, mixin(option)):
        def __init__(self, transformer, text_encoder):
            self.register_modules(transformer=transformer, text_encoder=text_encoder)

    model = built(option)
    try:
        Pipeline(model, None).load_lora_weights(path.parent, weight_name=path.name, adapter_name="default")
        adapted = [name for name, layer in run.main.named_modules() if hasattr(layer, "lora_A")]
        found, wanted = ([m.get_submodule(n).get_delta_weight("default") for n in adapted] for m in (model, run.main))
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-8)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("alpha", [4, 12])
@pytest.mark.parametrize(
    ("option", "layers"),
    [*((option, ATTENTION) for option in MIXINS), ("wan", WANS_BLOCKS), ("flux", r".*(to_[qkv]|proj_mlp)")],
)
def test_a_lone_export_is_said_to_load_in_diffusers_exactly_if_it_does(tmp_path, option, layers, alpha):
    run = LoraRun(built(option), layers, lora_alpha=alpha, records=True).train(2)
    folder, family = run.save(tmp_path / "checkpoint-2"), known_models.BY_OPTION[option]
    for tool in ["comfyui", "kohya"] if family.kohya else ["comfyui"]:
        written = export(folder, tool, tmp_path / tool, "--model", option)
        keys_only = {key: tensor for key, tensor in load(written).items() if not key.endswith(".alpha")}
        files = [written, save(written.with_name("b.safetensors"), keys_only, {"ckptfix.model": option})]
        for path in files if alpha == 4 else files[:1]:
            is_listed = "diffusers" in Report("inspect", path)["lora"]["loads_in"]
            assert is_listed == loads_as_trained(option, path, run), path


@pytest.mark.parametrize("option", ["flux", "qwen-image", "wan"])
@pytest.mark.parametrize("patterns", [{"alpha_pattern": {"to_v": 2}}, {"rank_pattern": {"to_k": 2}}])
def test_so_is_one_whose_layers_differ_in_strength(tmp_path, option, patterns):
    run = LoraRun(built(option), ATTENTION, lora_alpha=12, records=True, **patterns).train(2)
    path = export(run.save(tmp_path / "checkpoint-2"), "comfyui", tmp_path / "out", "--model", option)
    assert ("diffusers" in Report("inspect", path)["lora"]["loads_in"]) == loads_as_trained(option, path, run)


@pytest.mark.parametrize(
    ("option", "tool", "layers", "is_converted"),
    [
        ("wan", "comfyui", ATTENTION, True),
        ("wan", "comfyui", ["to_q", "patch_embedding"], False),
        ("wan", "kohya", WANS_BLOCKS, True),
        ("wan", "kohya", ATTENTION, False),
        ("wan", "kohya", WANS_BLOCKS.replace("blocks", r"blocks\.1"), False),
        ("cogvideox", "comfyui", ATTENTION, False),
    ],
)
def test_an_originals_names_in_a_checkpoint_are_renamed_only_if_the_loader_fails(
    tmp_path, option, tool, layers, is_converted
):
    run = LoraRun(built(option), layers).train(2)
    folder = run.save(tmp_path / "checkpoint-2")
    original = load(folder / WEIGHTS)
    shutil.copy(export(folder, tool, tmp_path / "out", "--model", option, "--lora-alpha", 4), folder / WEIGHTS)

    def is_loaded():
        try:
            loaded = mixin(option).lora_state_dict(load(folder / WEIGHTS))
            return all(torch.equal(loaded[key], tensor) for key, tensor in original.items())
        except (KeyError, ValueError):
            return False

    assert is_loaded() == is_converted
    (tmp_path / "mine.py").write_text("model.add_adapter(c); save_lora_weights(f); lora_state_dict(f)")
    report = Report("repair", folder, "--", "python", tmp_path / "mine.py")
    assert (report.exit_code, report["written"]) == (0, [] if is_converted else [WEIGHTS])
    assert "original" not in str(report["findings"])
    assert is_loaded()


@pytest.mark.parametrize(
    ("tensors", "is_listed"),
    [
        (lambda stem: pair(f"lycoris_{stem}_attn1_to_q".replace(".", "_")), True),
        (lambda stem: pair(f"unet.{stem}.attn1.processor.to_q_lora", parts=("down", "up")), True),
        (lambda stem: pair(f"unet.{stem}.attn1.to_q", parts=("lora_A", "lora_B")), False),
    ],
)
def test_comfyui_is_listed_for_the_unet_keys_that_it_maps(tmp_path, tensors, is_listed):
    path = save(tmp_path / "a.safetensors", tensors("down_blocks.0.attentions.0.transformer_blocks.0"))
    assert ("comfyui" in Report("inspect", path)["lora"]["loads_in"]) == is_listed


def test_a_leaked_adapter_name_is_not_said_to_load_in_diffusers(tmp_path):
    tensors = pair("transformer.transformer_blocks.0.attn.to_q", 8, 8, parts=("lora_A.default", "lora_B.default"))
    assert "diffusers" not in Report("inspect", save(tmp_path / "a.safetensors", tensors))["lora"]["loads_in"]


@pytest.mark.parametrize("odd", ["attn1.to_q", "ff.net.2"])
def test_a_kohya_unet_with_several_alphas_is_said_to_load_in_diffusers_exactly_if_it_does(tmp_path, odd):
    unet, tensors = components("sd")["unet"], {}
    layers = {name: layer for name, layer in unet.named_modules() if name.endswith((".to_q", ".to_k", ".net.2"))}
    alphas = {name: 8.0 if name.endswith(odd) else 2.0 for name in layers}
    for name, layer in layers.items():
        stem, (outputs, inputs) = f"lora_unet_{name.replace('.', '_')}", layer.weight.shape
        tensors[f"{stem}.lora_down.weight"] = torch.ones(4, inputs)
        tensors |= {f"{stem}.lora_up.weight": torch.ones(outputs, 4), f"{stem}.alpha": torch.tensor(alphas[name])}
    path = save(tmp_path / "a.safetensors", tensors)
    unet = loaded("sd", path)["unet"]
    is_right = all([*unet.get_submodule(name).scaling.values()] == [alpha / 4] for name, alpha in alphas.items())
    assert ("diffusers" in Report("inspect", path)["lora"]["loads_in"]) == is_right == (odd == "ff.net.2")


@pytest.mark.parametrize("layers", [("q_proj", "v_proj"), ("q_proj", "out_proj")])
def test_a_kohya_text_encoder_is_said_to_load_in_diffusers_only_with_its_output_layer(tmp_path, layers):
    tensors = pair("lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q", alpha=2.0)
    for layer in layers:
        tensors |= pair(f"lora_te_text_model_encoder_layers_0_self_attn_{layer}", alpha=2.0)
    report = Report("inspect", save(tmp_path / "a.safetensors", tensors))
    assert ("diffusers" in report["lora"]["loads_in"]) == ("out_proj" in layers)
