"""LoRAs of the newer transformers go to ComfyUI and kohya, and come back."""

import diffusers.loaders
import pytest
import torch
from accelerate import PartialState
from peft import LoraConfig, get_peft_model_state_dict

from ckptfix.commands.export import tools_for
from ckptfix.core.checkpoint import Name
from ckptfix.formats import detect
from ckptfix.models import catalog
from ckptfix.models.lora import known_models, reading
from tests.loras import deltas, export, layers_of, pair, randomise, save
from tests.runs import LoraRun
from tests.stack import tensorboard_tracker
from tests.support import WEIGHTS, Report, cli, load
from tests.tiny_transformers import BUILDERS

PEFT = ("lora_A", "lora_B")
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
WAN, QWEN = "WanTransformer3DModel", "QwenImageTransformer2DModel"


def trained(class_name, path, layers=None, **changes):
    """Save a LoRA of alpha = rank, and return what it adds to each weight."""
    model = BUILDERS[class_name](**changes)
    model.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=layers or "|".join(layers_of(model))))
    randomise(model)
    tensors = {f"transformer.{key}": tensor for key, tensor in get_peft_model_state_dict(model).items()}
    save(path, tensors)
    return deltas(tensors)


def assert_tripled(found, wanted):
    torch.testing.assert_close(found, {name: 3 * delta for name, delta in wanted.items()}, atol=1e-5, rtol=1e-5)


def attempt(tmp_path, tensors, tool, *words):
    source = save(tmp_path / "in.safetensors", tensors)
    return Report("export", source, "--to", tool, "--output", tmp_path / "out", "--dry-run", *words)


@pytest.mark.parametrize(
    "option", ["flux2", "qwen-image", "z-image", "wan", "lumina2", "hidream", "krea2", "ideogram4", "cogvideox"]
)
def test_every_layer_goes_to_each_tool_and_comes_back_without_a_header(tmp_path, option):
    class_name = known_models.BY_OPTION[option].class_name
    wanted = trained(class_name, tmp_path / "in.safetensors")
    for tool in {"kohya", "comfyui"}.intersection(tools_for(class_name)):
        written = load(export(tmp_path / "in.safetensors", tool, tmp_path / tool, "--lora-alpha", 6))
        bare = save(tmp_path / f"{tool}.safetensors", written)
        assert_tripled(deltas(load(export(bare, "diffusers", tmp_path / f"from-{tool}"))), wanted)


@pytest.mark.parametrize(
    ("option", "tool", "mixin"),
    [("wan", "kohya", "Wan"), ("qwen-image", "musubi", "QwenImage"), ("ideogram4", "comfyui", "Ideogram4")],
)
def test_diffusers_own_converter_agrees_on_the_names_and_the_rows(tmp_path, option, tool, mixin):
    layers = [*ATTENTION, "net.0.proj", "net.2", "w1", "w2", "w3"]
    wanted = trained(known_models.BY_OPTION[option].class_name, tmp_path / "in.safetensors", layers)
    written = export(tmp_path / "in.safetensors", tool, tmp_path / "out", "--lora-alpha", 6, "--model", option)
    loader = getattr(diffusers.loaders, f"{mixin}LoraLoaderMixin")
    assert_tripled(deltas(loader.lora_state_dict(load(written))), wanted)


@pytest.mark.parametrize("family", known_models.TRANSFORMERS, ids=str)
def test_every_layer_that_a_table_names_is_one_of_its_class(family):
    known = catalog.classes()[family.class_name]
    for table in family.tables:
        assert known.has_layers([member.replace("#", "0") for member in table.named_layers])


@pytest.mark.parametrize(
    ("stem", "shape", "wanted"),
    [
        ("lora_unet_single_blocks_0_linear1", (72, 8), "single_transformer_blocks.0.attn.to_qkv_mlp_proj"),
        ("lora_unet_single_blocks_0_linear1", (56, 8), "single_transformer_blocks.0.proj_mlp"),
        ("diffusion_model.layers.0.attention.qkv", (40, 24), "layers.0.attn.to_k"),
        ("diffusion_model.context_refiner.0.attention.qkv", (72, 24), "context_refiner.0.attention.to_k"),
        ("transformer.double_blocks.0.img_mlp.fc1", (32, 8), "transformer_blocks.0.ff.net.0.proj"),
        ("lora_unet__blocks_0_cross_attn_k", (8, 8), "blocks.0.attn2.to_k"),
        ("blocks.0.self_attn.o", (8, 8), "blocks.0.attn1.to_out.0"),
        ("diffusion_model.transformer_blocks.0.ff.conv_point", (8, 8), "transformer_blocks.0.ff.conv_point"),
    ],
)
def test_names_and_shapes_tell_whose_keys_they_are(tmp_path, stem, shape, wanted):
    source = save(tmp_path / "in.safetensors", pair(stem, *shape, parts=("lora_A.default", "lora_B.default")))
    assert f"transformer.{wanted}" in deltas(load(export(source, "diffusers", tmp_path / "out")))


def test_mochis_gated_layers_have_their_halves_swapped(tmp_path):
    tensors = pair("transformer.transformer_blocks.0.ff.net.0.proj", 16, 8, parts=PEFT)
    written = export(save(tmp_path / "in.safetensors", tensors), "comfyui", tmp_path / "out", "--model", "mochi")
    (wanted,) = deltas(tensors).values()
    torch.testing.assert_close(deltas(load(written)), {"diffusion_model.blocks.0.mlp_x.w1": wanted.roll(8, 0)})


def test_keys_that_several_models_read_differently_need_the_model(tmp_path):
    tensors = pair("lora_unet_layers_0_feed_forward_w1")
    assert "lumina2" in attempt(tmp_path, tensors, "diffusers").finding("model-unknown")["needs"]
    assert attempt(tmp_path, tensors, "diffusers", "--model", "lumina2")["verdict"] == "proved"
    assert attempt(tmp_path, tensors, "diffusers", "--model", "wan").codes == {"base-differs"}


def test_layers_that_fit_several_models_are_exported_only_where_all_get_the_same_file(tmp_path):
    trained(QWEN, tmp_path / "a.safetensors", ATTENTION)
    tensors = load(tmp_path / "a.safetensors")
    report = attempt(tmp_path, tensors, "comfyui")
    assert (report["verdict"], report["model"]) == ("proved", None)
    assert "qwen-image" in attempt(tmp_path, tensors, "kohya").finding("model-unknown")["needs"]


@pytest.mark.parametrize(("depth", "model"), [(19, "flux"), (20, "hunyuan-video"), (8, None)])
def test_only_its_depth_tells_flux_from_hunyuan_video(tmp_path, depth, model):
    tensors = pair(f"transformer.transformer_blocks.{depth - 1}.attn.to_q", 3072, 3072, parts=PEFT)
    tensors |= pair(f"transformer.single_transformer_blocks.{2 * depth - 1}.attn.to_q", 3072, 3072, parts=PEFT)
    report = attempt(tmp_path, tensors, "comfyui")
    assert (report["model"], report.exit_code) == (model, 0 if model else 1)


def test_no_option_exports_one_family_as_another_or_guesses_unchecked_names(tmp_path):
    trained("Flux2Transformer2DModel", tmp_path / "flux2.safetensors")
    report = attempt(tmp_path, load(tmp_path / "flux2.safetensors"), "comfyui", "--model", "flux", "--lossy")
    assert "Flux2" in report.finding("base-differs")["message"]
    trained("SanaTransformer2DModel", tmp_path / "sana.safetensors", ["to_q", "conv_point"])
    assert (
        "Sana" in attempt(tmp_path, load(tmp_path / "sana.safetensors"), "comfyui").finding("model-unknown")["message"]
    )
    assert tools_for("SanaTransformer2DModel") == ("diffusers", "peft")
    assert tools_for("UNet2DConditionModel") == ("kohya", "comfyui", "diffusers", "peft")


def test_the_logged_alpha_is_exported_and_compared(tmp_path):
    PartialState(cpu=True)
    tracker = tensorboard_tracker("dreambooth-sana-lora", tmp_path / "run/logs")
    tracker.store_init_configuration({"output_dir": "run", "learning_rate": 1e-3, "lora_alpha": 16})
    tracker.finish()
    PartialState._reset_state()
    folder = LoraRun(BUILDERS[WAN](), ATTENTION, lora_alpha=16).train(2).save(tmp_path / "run/checkpoint-2")
    written = export(folder / WEIGHTS, "kohya", tmp_path / "out")
    assert load(written)["lora_unet_blocks_0_self_attn_q.alpha"] == 16
    assert Report("diff", folder, written)["verdict"] == "same-numbers"


@pytest.mark.parametrize(
    ("ranks", "alphas", "alpha", "codes"),
    [
        ((2, 2), (6.0, 6.0), 6, set()),
        ((2, 1), (4.0, 2.0), 4, {"ranks-padded"}),
        ((2, 2), (1.0, 6.0), 2, {"scale-folded"}),
    ],
)
def test_training_goes_on_from_musubis_file_at_its_strength(tmp_path, ranks, alphas, alpha, codes):
    tensors, wanted = {}, {}
    for block in (0, 1):
        for theirs, ours in (("self_attn", "attn1"), ("cross_attn", "attn2")):
            layer = pair(f"lora_unet_blocks_{block}_{theirs}_q", 16, 16, ranks[block], alpha=alphas[block])
            tensors |= layer
            (wanted[f"blocks.{block}.{ours}.to_q"],) = deltas(layer).values()
    report = Report("rebuild", save(tmp_path / "style.safetensors", tensors), "--step", 7)
    assert (report.exit_code, report.codes & {"ranks-padded", "scale-folded"}) == (0, codes)
    assert f"rank 2 and alpha {alpha}" in report.finding("keys-converted")["message"]
    command = ["--", "python", "mine.py", "--lora_alpha", 32]
    assert (
        f"alpha {alpha} " in Report("inspect", tmp_path / "checkpoint-7", *command).finding("alpha-differs")["message"]
    )

    run = LoraRun(BUILDERS[WAN](), ["to_q"], r=2, lora_alpha=alpha).resume(tmp_path / "checkpoint-7")
    for name, delta in wanted.items():
        torch.testing.assert_close(run.main.get_submodule(name).get_delta_weight("default"), delta.float())
    run.train(2)


def test_nothing_is_rebuilt_from_part_of_a_lora(tmp_path):
    tensors = pair("lora_unet_blocks_0_self_attn_q") | {"diffusion_model.blocks.0.norm3.diff": torch.ones(8)}
    report = Report("rebuild", save(tmp_path / "style.safetensors", tensors))
    assert (report.exit_code, "keys-left-out" in report.codes, len(list(tmp_path.iterdir()))) == (1, True, 1)


@pytest.mark.parametrize(
    ("stem", "parts", "alpha", "spelling", "tools"),
    [
        ("lora_unet_blocks_0_self_attn_q", ("lora_down", "lora_up"), 1.0, "kohya", ["kohya", "musubi", "comfyui"]),
        ("diffusion_model.blocks.0.self_attn.q", PEFT, None, "comfyui", ["comfyui", "diffusers"]),
        ("transformer.blocks.0.ffn.net.2", PEFT, None, "diffusers", ["diffusers"]),
        ("blocks.0.self_attn.q", PEFT, None, "bare", []),
    ],
)
def test_inspect_says_what_a_lone_lora_is(tmp_path, stem, parts, alpha, spelling, tools):
    path = save(tmp_path / "style.safetensors", pair(stem, parts=parts, alpha=alpha, dtype=torch.bfloat16))
    lora = Report("inspect", path)["lora"]
    assert (lora["models"], lora["spellings"], lora["loads_in"]) == (["Wan"], [spelling], tools)
    assert (lora["ranks"], lora["alphas"], lora["alpha_is_recorded"]) == ([2], [alpha or 2], bool(alpha))
    assert (lora["dtypes"], lora["problems"]) == (["bf16"], [])


def test_inspect_names_the_layers_that_are_broken_or_untrained(tmp_path):
    tensors = pair("lora_unet_blocks_0_self_attn_q") | pair("lora_unet_blocks_0_self_attn_k")
    tensors["lora_unet_blocks_0_self_attn_q.lora_up.weight"].zero_()
    tensors["lora_unet_blocks_0_self_attn_k.lora_up.weight"].fill_(torch.nan)
    text = cli("inspect", save(tmp_path / "style.safetensors", tensors)).stdout
    assert "NaN or infinity in 1 layer; no effect in 1 layer" in text


def test_only_keys_that_differ_in_nothing_but_their_names_are_renamed(tmp_path):
    def renamed(tensors, class_name=None):
        saved = detect.state_dict(detect.read(save(tmp_path / "a.safetensors", tensors)))
        return (found := reading.renamed(saved, class_name, {})) and found[0]

    stem = "lora_unet_blocks_0_self_attn_q"
    assert renamed(pair(stem, alpha=2.0), WAN) == {
        f"{stem}.alpha": None,
        f"{stem}.lora_down.weight": Name("transformer", "blocks.0.attn1.to_q", "lora_A"),
        f"{stem}.lora_up.weight": Name("transformer", "blocks.0.attn1.to_q", "lora_B"),
    }
    assert renamed(pair(stem, alpha=1.0)) is None
    assert renamed(pair(stem), QWEN) is None
    assert renamed(pair("lora_unet_double_blocks_0_img_attn_qkv", 24)) is None
    assert renamed(pair("lora_unet_final_layer_adaLN_modulation_1", 16), "FluxTransformer2DModel") is None
