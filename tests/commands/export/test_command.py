"""What export says, assumes and refuses."""

import json
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open

from ckptfix.commands import export as exporting
from ckptfix.models.lora import kohya
from ckptfix.store import copy
from tests.loras import deltas, export, pair, save
from tests.support import BASES, CASES, ROOT, WEIGHTS, Report, cli, contents, load

PEFT = ("lora_A", "lora_B")
ATTENTION = "down_blocks.0.attentions.0.transformer_blocks.0.attn1"
Q, K = (f"lora_unet_{ATTENTION.replace('.', '_')}_to_{layer}" for layer in "qk")
CLIP = "base_model.model.text_model.encoder.layers.0.self_attn.q_proj"
JOINT = "transformer.transformer_blocks.0.attn"
T5 = "lora_te3_encoder_block_11_layer_1_DenseReluDense_wi_0"


@pytest.fixture
def attempt(tmp_path):
    def run(tensors, tool, *words, metadata=None):
        source = save(tmp_path / "in/style.safetensors", tensors, metadata)
        report = Report("export", source, "--to", tool, "--output", tmp_path / "out", *words)
        assert (tmp_path / "out").exists() == (report.exit_code == 0 and "--dry-run" not in words)
        report.tensors = next(map(load, (tmp_path / "out").glob("*.safetensors")), None)
        return report

    return run


def header(**settings):
    return {"lora_adapter_metadata": json.dumps({f"unet.{key}": value for key, value in settings.items()})}


@pytest.mark.parametrize(
    ("key", "parts", "wanted"),
    [
        ("lora_unet_input_blocks_4_1_transformer_blocks_1_attn2_to_out_0", None, "down_blocks.1.attentions.0."),
        ("lora_unet_output_blocks_5_2_conv", None, "unet.up_blocks.1.upsamplers.0.conv"),
        ("diffusion_model.output_blocks.2.1.conv", None, "unet.up_blocks.0.upsamplers.0.conv"),
        ("diffusion_model.input_blocks.11.0.emb_layers.1", PEFT, "unet.down_blocks.3.resnets.1.time_emb_proj"),
        ("lora_unet_middle_block_2_in_layers_2", None, "unet.mid_block.resnets.1.conv1"),
        ("lora_unet_label_emb_0_2", None, "unet.add_embedding.linear_2"),
        ("lora_unet_vector_in_out_layer", None, "transformer.time_text_embed.text_embedder.linear_2"),
        ("lora_unet_single_blocks_12_modulation_lin", None, "transformer.single_transformer_blocks.12.norm.linear"),
        ("base_model.model.double_blocks.10.txt_mlp.2", PEFT, "transformer.transformer_blocks.10.ff_context.net.2"),
        ("lora_transformer_transformer_blocks_3_ff_net_0_proj", None, "transformer.transformer_blocks.3.ff.net.0.proj"),
        ("text_encoders.clip_g.transformer.text_model.encoder.layers.31.mlp.fc1", None, "text_encoder_2.text_model."),
        ("transformer.img_in", PEFT, "transformer.img_in"),
    ],
)
def test_other_tools_names_are_read_with_their_alpha(attempt, key, parts, wanted):
    tensors = pair(key, 640, 640, parts=parts or ("lora_down", "lora_up"), alpha=1.0)
    result = attempt(tensors, "diffusers").tensors
    up = next(name for name in result if "lora_B" in name or ".up." in name)
    assert wanted in up
    assert torch.equal(result[up] * 2, list(tensors.values())[1])


def test_an_alpha_that_no_file_records_is_stated_and_can_be_given(attempt, tmp_path):
    tensors = pair(f"unet.{ATTENTION}.to_q", rank=4, parts=PEFT)
    assert "alpha = rank" in attempt(tensors, "kohya", "--dry-run")["assumptions"][0]
    report = attempt(tensors, "kohya", "--lora-alpha", 32, "--dry-run", metadata=header(r=4, lora_alpha=2))
    assert (report["scales"], report.codes) == ({"unet": [0.5]}, {"alpha-recorded"})
    report = attempt(tensors, "kohya", "--lora-alpha", 32)
    assert report.tensors[f"{Q}.alpha"] == 32
    assert not any("alpha = rank" in text for text in report["assumptions"])


@pytest.mark.parametrize(
    ("dtype", "alpha", "wanted"),
    [
        (torch.float16, 2.0, torch.float16),
        (torch.float16, 2.0**-12, torch.float32),
        (torch.bfloat16, 0.5, torch.bfloat16),
        (torch.bfloat16, 3.0, torch.float32),
    ],
)
def test_half_precision_is_widened_rather_than_rounded(attempt, dtype, alpha, wanted):
    tensors = pair(Q, alpha=alpha, dtype=dtype)
    result = attempt(tensors, "diffusers").tensors
    assert {tensor.dtype for tensor in result.values()} == {wanted}
    torch.testing.assert_close(*deltas(result).values(), *deltas(tensors).values(), atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    ("more", "tool"),
    [
        ({f"{K}.hada_w1_a": torch.ones(8, 2)}, "peft"),
        ({f"{K}.lora_down.weight": torch.ones(2, 8)}, "comfyui"),
        (pair(K) | {f"{K}.lora_mid.weight": torch.ones(2, 2, 3, 3)}, "kohya"),
        (pair(K) | {f"{K}.lora_up.weight": torch.ones(8, 3)}, "kohya"),
        (pair(K, alpha=float("nan")), "kohya"),
        (pair(K) | {f"{K}.dora_scale": torch.ones(5, 1)}, "kohya"),
        (pair("lora_unet_blocks_0_self_attn_q"), "diffusers"),
        (pair("unet.class_embedding.linear_1", parts=PEFT), "kohya"),
        (pair(f"controlnet.{ATTENTION}.to_q", parts=PEFT), "diffusers"),
        (pair(K, dtype=torch.float8_e4m3fn), "comfyui"),
        ({"unet.conv_in.weight": torch.ones(8, 8, 3, 3), "unet.conv_in.bias": torch.ones(8)}, "diffusers"),
        ({"clip_l": torch.ones(2, 8)}, "diffusers"),
    ],
)
def test_no_key_is_left_out_without_consent_and_a_name(attempt, more, tool):
    refused = attempt(pair(Q) | more, tool)
    assert (refused.exit_code, refused["verdict"], refused["written"]) == (1, "refused", [])
    assert "--lossy" in refused.finding("keys-left-out")["needs"]
    report = attempt(pair(Q) | more, tool, "--lossy")
    assert report["left_out"].keys() == more.keys()
    assert (report["layers_proved"], report.finding("keys-left-out")["severity"]) == (1, "warning")


def test_a_lora_is_taken_out_of_the_model_that_it_was_saved_inside(attempt):
    model = {f"{ATTENTION}.to_q.base_layer.weight": torch.ones(8, 8), "conv_in.weight": torch.ones(8, 4, 3, 3)}
    report = attempt(pair(f"{ATTENTION}.to_q", parts=PEFT) | model, "diffusers")
    assert (report.exit_code, report["layers_proved"], report["left_out"].keys()) == (0, 1, model.keys())


def test_each_component_is_found_in_its_own_format_and_embeddings_are_named(tmp_path):
    save(tmp_path / "in/unet/adapter_model.safetensors", pair(f"base_model.model.{ATTENTION}.to_q", parts=PEFT))
    save(tmp_path / "in/in_emb.safetensors", {"clip_l": torch.ones(2, 8)})
    (tmp_path / "in/text_encoder").mkdir()
    torch.save(pair(CLIP, parts=PEFT), tmp_path / "in/text_encoder/adapter_model.bin")
    report = Report("export", tmp_path / "in", "--to", "diffusers", "--output", tmp_path / "out")
    assert list(report["ranks"]) == ["unet", "text_encoder"]
    assert "in_emb.safetensors" in report.finding("embeddings-left-out")["message"]


@pytest.mark.parametrize(("width", "prefix"), [(768, "lora_te1_"), (1280, "lora_te2_")])
def test_the_width_of_a_bare_text_encoder_tells_which_it_is(attempt, width, prefix):
    report = attempt(pair(CLIP, width, width, parts=PEFT), "kohya", "--model", "sdxl")
    assert all(key.startswith(prefix) for key in report.tensors)
    assert any("first text encoder" in text for text in report["assumptions"]) == (width == 768)


def test_t5_goes_to_each_tool_but_diffusers_which_would_ignore_it(attempt, tmp_path):
    tensors = pair("lora_unet_double_blocks_0_img_mlp_0") | pair(T5)
    assert attempt(tensors, "diffusers")["left_out"].keys() == pair(T5).keys()
    assert "text_encoder_2/adapter_config.json" in attempt(tensors, "peft")["written"]
    assert T5 in deltas(load(export(tmp_path / "out", "comfyui", tmp_path / "comfyui")))


@pytest.mark.parametrize(
    ("tensors", "tool", "metadata", "code"),
    [
        (pair(Q) | {f"{Q}.lora_up.weight": torch.full((8, 2), torch.inf)}, "peft", None, "weights-not-finite"),
        (pair(Q) | pair(f"unet.{ATTENTION}.to_q", parts=PEFT), "peft", None, "keys-conflict"),
        (pair(Q) | {f"{Q}.dora_scale": torch.ones(1, 8)}, "diffusers", None, "dora-differs"),
        (pair(Q) | pair(K) | {f"{Q}.dora_scale": torch.ones(8, 1)}, "peft", None, "dora-differs"),
        (pair(Q), "kohya", header(lora_alpha=2, init_lora_weights="pissa_niter_4"), "not-plain-lora"),
        (pair(Q), "kohya", header(peft_type="ADALORA"), "not-plain-lora"),
        (pair(Q), "kohya", header(r=4, lora_alpha=2), "settings-malformed"),
        (pair(Q), "kohya", header(lora_alpha="2"), "settings-malformed"),
        (pair(Q), "kohya", header(lora_alpha=2, alpha_pattern={"(": 1}), "settings-malformed"),
        (pair(f"{JOINT}.to_q", parts=PEFT), "comfyui", None, "model-unknown"),
        (pair("lora_unet_input_blocks_4_1_proj_in"), "peft", None, "model-unknown"),
        (pair(Q, alpha=1e38) | {f"{Q}.lora_up.weight": torch.full((8, 2), 99.0)}, "diffusers", None, "proof-failed"),
    ],
)
def test_it_refuses_what_would_act_differently(attempt, tensors, tool, metadata, code):
    report = attempt(tensors, tool, "--lossy", metadata=metadata)
    assert (report.exit_code, report.finding(code)["severity"]) == (1, "error")


def test_a_dora_on_part_of_a_fused_layer_is_for_comfyui_and_not_for_kohya(attempt):
    magnitude = torch.rand(8)
    tensors = pair(f"{JOINT}.to_q", parts=PEFT) | {f"{JOINT}.to_q.lora_magnitude_vector": magnitude}
    assert attempt(tensors, "kohya", "--model", "flux", "--lossy").exit_code == 1
    report = attempt(tensors, "comfyui", "--model", "flux")
    assert torch.equal(report.tensors[f"{JOINT}.to_q.dora_scale"], magnitude[:, None])
    assert "base weight" in report.finding("loader-differs")["message"]


def test_a_dora_by_input_keeps_its_axis(attempt):
    tensors = pair(Q, alpha=1.0) | {f"{Q}.dora_scale": torch.rand(1, 8)}
    torch.testing.assert_close(attempt(tensors, "comfyui").tensors, tensors, atol=0, rtol=0)


def test_a_few_layers_of_stock_sdxl_are_numbered_for_the_whole_model(attempt):
    tensors = pair("unet.up_blocks.0.attentions.1.transformer_blocks.0.attn1.to_q", 1280, 1280, parts=PEFT)
    assert [*deltas(attempt(tensors, "kohya").tensors)] == [
        "lora_unet_output_blocks_1_1_transformer_blocks_0_attn1_to_q"
    ]


def test_the_base_gives_the_size_of_the_blocks_and_must_fit(attempt):
    tensors = pair("unet.down_blocks.1.attentions.0.proj_in", 16, 16, parts=PEFT)
    assert attempt(tensors, "kohya", "--model", "sdxl").codes == {"model-unknown"}
    assert attempt(tensors, "kohya", "--base", BASES / "tiny-sd").codes == {"base-differs"}
    assert attempt(tensors, "kohya", "--model", "flux").codes == {"base-differs"}
    report = attempt(tensors, "kohya", "--base", BASES / "tiny-sdxl")
    assert [*deltas(report.tensors)] == ["lora_unet_input_blocks_3_1_proj_in"]


def test_trigger_words_stay_in_the_header_and_stale_hashes_go(attempt, tmp_path):
    attempt(pair(Q), "comfyui", metadata={"ss_tag_frequency": "sks", "sshs_model_hash": "0"})
    with safe_open(tmp_path / "out/style.safetensors", "pt") as file:
        assert file.metadata() == {"ss_tag_frequency": "sks", "format": "pt"}


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
def test_the_proof_catches_a_writer_that_loses_alpha(attempt, monkeypatch, dry_run):
    def careless(lora, *rest):
        layers = {site: replace(layer, scale=1.0) for site, layer in lora.layers.items()}
        return kohya.for_kohya(replace(lora, layers=layers), *rest)

    monkeypatch.setitem(exporting.TOOLS, "kohya", careless)
    assert attempt(pair(Q, alpha=2.001), "kohya", *dry_run).codes == {"proof-failed"}


def test_the_source_and_an_occupied_output_are_left_alone(healthy, tmp_path):
    before = contents(healthy)
    export(healthy, "kohya", tmp_path / "out")
    written = contents(tmp_path / "out")
    assert list(written) == [f"{healthy.name}.safetensors"]
    for source, output in ((healthy, tmp_path / "out"), (healthy, healthy / "a"), (healthy / WEIGHTS, healthy / "a")):
        assert Report("export", source, "--to", "peft", "--output", output).exit_code == 2
    assert (contents(healthy), contents(tmp_path / "out")) == (before, written)


def test_a_source_that_cannot_be_trusted_is_named(healthy, tmp_path):
    def error(path):
        return Report("export", path, "--to", "kohya", "--output", tmp_path / "out")["error"]

    assert "name one of them" in error(healthy.parent)
    assert "holds no LoRA" in error(BASES / "tiny-sd")
    save(tmp_path / "empty/adapter_model.safetensors", {})
    assert "holds no tensors" in error(tmp_path / "empty")
    (healthy / WEIGHTS).write_bytes((healthy / WEIGHTS).read_bytes()[:-9])
    assert "cut short" in error(healthy)
    (healthy / copy.MARKER).parent.mkdir()
    (healthy / copy.MARKER).touch()
    assert "never finished" in error(healthy)
    assert not (tmp_path / "out").exists()


def test_the_report_gives_the_proof_the_assumptions_and_the_file(tmp_path):
    lines = cli("export", CASES / "sdxl-dora-te/checkpoint-2", "--to", "peft", "--output", tmp_path).stdout.splitlines()
    assert lines[0].endswith("SDXL DoRA of the unet, text_encoder and text_encoder_2, rank 4, scale 1")
    assert lines[1] == "Exported for peft. In 48 layers, scale x B x A and the magnitudes are the same, exactly."
    assert any(line.startswith("Assumed: It had alpha = rank") for line in lines)
    assert f"Read: {WEIGHTS}" in lines
    assert lines[-3] == f"Wrote: {tmp_path}/unet/adapter_model.safetensors"


def test_memory_is_that_of_a_layer_and_not_of_the_file(tmp_path):
    """The file is 100 MiB, well above the fixed buffers: 4 MiB for each thread that scans, and 8 to write."""
    stems = [f"transformer.transformer_blocks.{n}.attn.to_{layer}" for n in range(100) for layer in "qv"]
    source = save(tmp_path / "a.safetensors", {k: t for s in stems for k, t in pair(s, 1024, 1024, 64, PEFT).items()})
    tracemalloc.start()
    export(source, "kohya", tmp_path / "out", "--model", "flux")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.stat().st_size / 3


def test_export_and_diff_import_no_training_library(healthy, tmp_path):
    calls = [["export", str(healthy), "--to", "kohya", "--output", "out"], ["diff", str(healthy), "out"]]
    code = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
sys.modules.update(dict.fromkeys(["torch", "diffusers", "peft", "transformers", "safetensors"]))
from click.testing import CliRunner
from ckptfix.cli.main import main
print([CliRunner().invoke(main, words, catch_exceptions=False).exit_code for words in {calls}])
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "[0, 0]\n"
