import json
import shutil

import pytest
import torch

from ckptfix.formats import safetensors
from ckptfix.models.lora.layers import distance
from ckptfix.models.lora.reading import SavedFile, read
from tests.loras import deltas, export, pair, save
from tests.support import BASES, WEIGHTS, Report, Sample, cli, contents, editing, editing_json, load

LAYER = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
Q = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q"


@pytest.fixture
def twin(healthy, tmp_path):
    return shutil.copytree(healthy, tmp_path / "twin" / healthy.name)


def numbers(report):
    """The differences that count."""
    found = {finding["code"]: finding["items"] for finding in report["findings"] if finding["severity"] == "error"}
    assert (report.exit_code, report["verdict"] == "different") == (int(bool(found)), bool(found))
    return found


def test_a_copy_is_identical_and_nothing_is_changed(healthy, twin, tmp_path):
    before = contents(tmp_path)
    report = Report("diff", healthy, twin, "--strict")
    assert (report.exit_code, report["verdict"], report["findings"]) == (0, "identical", [])
    assert report["compared"] == {"layers": 40, "weights": 0, "optimizers": 1, "files": 1}
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("dblora-0.14.0", {"keys-differ", "fresh-state", "files-differ"}),
        ("dblora-0.19.3-te", {"keys-differ", "order-differs"}),
        ("sdxllora-0.21.4-te", {"order-differs", "groups-differ"}),
        ("tf4-flux-lora", {"order-differs"}),
        ("ti-0.11.1", {"keys-differ", "untrained-unmatched"}),
    ],
)
@pytest.mark.usefixtures("for_newer_libraries")
def test_a_repaired_checkpoint_holds_the_same_numbers_as_its_original(name, codes, tmp_path):
    sample = Sample(name)
    original, repaired = sample.copy(tmp_path / "original"), sample.copy(tmp_path / "repaired")
    assert (
        Report(
            "repair", repaired, "--base", sample.base, *(sample.command if "flux" in name else sample.target)
        ).exit_code
        == 0
    )
    report = Report("diff", original, repaired)
    assert (numbers(report), report["verdict"]) == ({}, "same-numbers")
    assert report.codes >= codes
    assert Report("diff", repaired, original, "--strict").exit_code == 1


def test_the_least_change_of_a_weight_is_found_and_named(healthy, twin):
    with editing(twin / WEIGHTS) as weights:
        key = next(key for key in weights if key.startswith(LAYER))
        weights[key][0, 0] = torch.nextafter(weights[key][0, 0], torch.tensor(9.0))
    assert [item["name"] for item in numbers(Report("diff", healthy, twin))["weights-differ"]] == [LAYER]


def test_a_moment_is_named_by_its_parameter_across_orders(broken, tmp_path):
    repaired = tmp_path / "repaired" / broken.name
    Report("repair", broken, "--output", repaired)
    owners = [name for group in Sample("dblora-0.19.3-te").facts["saved_optimizer_order"] for name in group]
    slot = next(slot for slot, name in enumerate(owners) if "layers.0.self_attn.q_proj" in name)
    with editing(broken / "optimizer.bin") as optimizer:
        optimizer["state"][slot]["exp_avg_sq"] *= 1.01
    (item,) = numbers(Report("diff", broken, repaired))["optimizer-differs"]
    assert item["name"] == "text_encoder.encoder.layers.0.self_attn.q_proj.lora_A.exp_avg_sq"
    assert item["size"] == pytest.approx(0.01, rel=0.02)


@pytest.mark.parametrize(
    ("file", "change", "code", "name"),
    [
        ("optimizer.bin", lambda saved: saved["param_groups"][0].update(lr=0.5), "hyperparameters-differ", "lr"),
        (
            "optimizer.bin",
            lambda saved: saved["param_groups"][0].update(betas=(0.9, 0)),
            "hyperparameters-differ",
            "betas",
        ),
        ("optimizer.bin", lambda saved: saved["state"].pop(0), "optimizer-differs", "unet.down_blocks.0"),
        ("scheduler.bin", lambda saved: saved.update(last_epoch=9), "scheduler-differs", "last_epoch"),
        (
            "random_states_0.pkl",
            lambda saved: saved["torch_manual_seed"].add_(1),
            "contents-differ",
            "torch_manual_seed",
        ),
        ("random_states_0.pkl", lambda saved: saved["numpy_random_seed"][1].fill(1), "contents-differ", "numpy_random"),
    ],
)
def test_each_kind_of_state_counts_unless_only_weights_are_asked_for(healthy, twin, file, change, code, name):
    with editing(twin / file) as value:
        change(value)
    found = numbers(Report("diff", healthy, twin))
    assert list(found) == [code]
    assert found[code][0]["name"].startswith(name)
    assert Report("diff", healthy, twin, "--weights-only")["verdict"] == "identical"


@pytest.mark.parametrize("file", ["optimizer.bin", "scheduler.bin", "random_states_0.pkl", WEIGHTS])
def test_a_damaged_or_missing_file_is_a_difference(healthy, twin, file):
    (twin / file).write_bytes((twin / file).read_bytes()[:-50])
    assert "file-damaged" in numbers(Report("diff", healthy, twin))
    assert "cut short" in Report("diff", healthy, twin / file)["error"]
    (twin / file).unlink()
    assert numbers(Report("diff", twin, healthy)).keys() & {"state-unmatched", "weights-unmatched"}


def test_a_wider_type_is_the_same_numbers_and_a_narrower_is_not(healthy, twin):
    with editing(twin / WEIGHTS) as weights:
        weights.update({key: tensor.bfloat16() for key, tensor in weights.items()})
    assert "weights-differ" in numbers(Report("diff", healthy, twin))
    with editing(healthy / WEIGHTS) as weights:
        weights.update({key: tensor.bfloat16().float() for key, tensor in weights.items()})
    report = Report("diff", healthy, twin)
    assert (numbers(report), report.codes) == ({}, {"dtypes-differ"})


def test_an_export_is_the_same_only_at_the_same_alpha(healthy, tmp_path):
    folded = export(healthy, "diffusers", tmp_path / "folded", "--lora-alpha", 6)
    kohya = export(healthy, "kohya", tmp_path / "kohya", "--lora-alpha", 6)
    report = Report("diff", kohya, folded)
    assert numbers(report) == {}
    assert "factors-differ" in report.codes
    report = Report("diff", healthy, kohya.parent)
    assert numbers(report)["scales-differ"][0]["detail"] == "alpha 4 and 6"
    assert "alpha = rank" in report["assumptions"][0]
    assert numbers(Report("diff", healthy, kohya, "--lora-alpha", 6)) == {}


@pytest.mark.parametrize("prefix", ["", "base_model.model."])
def test_an_adapter_of_an_unknown_model_is_compared_with_its_alpha(tmp_path, prefix):
    tensors = pair(f"{prefix}model.layers.0.q_proj", parts=("lora_A", "lora_B"))
    files = [
        save(tmp_path / f"{alpha}.safetensors", tensors, {"lora_adapter_metadata": json.dumps({"lora_alpha": alpha})})
        for alpha in (2, 4)
    ]
    assert list(numbers(Report("diff", *files))) == ["scales-differ"]


def test_folders_of_unknown_trainers_are_compared_file_by_file(healthy, tmp_path):
    one, other = tmp_path / "a", tmp_path / "b"
    for folder in (one, other):
        folder.mkdir()
        shutil.copy(healthy / "optimizer.bin", folder / "optimizer.pt")
        (folder / "progress.json").write_text('{"current_step": 2}')
    assert Report("diff", one, other)["verdict"] == "identical"
    (other / "progress.json").write_text('{"current_step": 3}')
    with editing(other / "optimizer.pt") as optimizer:
        optimizer["state"][5]["exp_avg"] += 1
    report = Report("diff", one, other)
    assert {item["name"] for finding in report["findings"] for item in finding["items"]} == {
        "current_step",
        "state.5.exp_avg",
    }
    assert "positions" in report["assumptions"][0]
    assert "contents-differ" in numbers(Report("diff", one / "optimizer.pt", other / "optimizer.pt"))


def test_an_ema_on_one_side_counts_unless_it_is_a_copy_of_its_model(tmp_path):
    sample = Sample("t2i-0.12.1-ema")
    averaged = sample.copy(tmp_path / "averaged")
    assert Report("repair", averaged, "--base", sample.base, *sample.target).exit_code == 0
    assert Report("diff", sample.copy(tmp_path / "original"), averaged)["verdict"] == "same-numbers"
    plain = shutil.copytree(averaged, tmp_path / averaged.name, ignore=shutil.ignore_patterns("unet_ema", ".ckptfix"))
    assert "weights-unmatched" in numbers(Report("diff", plain, averaged))
    shutil.copy(*(next((averaged / name).glob("diffusion_pytorch_model.*")) for name in ("unet", "unet_ema")))
    report = Report("diff", plain, averaged)
    assert (numbers(report), "fresh-state" in report.codes) == ({}, True)


def test_a_pipeline_and_its_export_are_compared_by_their_lora(tmp_path):
    pipeline = shutil.copytree(BASES / "tiny-sd", tmp_path / "pipeline")
    save(pipeline / WEIGHTS, pair(LAYER, parts=("lora_A", "lora_B")))
    kohya = export(pipeline, "kohya", tmp_path / "kohya", "--model", "sd").parent
    assert numbers(Report("diff", pipeline, kohya)) == {}
    save(pipeline / WEIGHTS, pair(LAYER, parts=("lora_A", "lora_B")))
    assert list(numbers(Report("diff", pipeline, kohya))) == ["weights-differ"]


def test_whole_models_are_compared_across_formats_with_their_configs(tmp_path):
    one, other = (shutil.copytree(BASES / "tiny-sd/unet", tmp_path / name) for name in "ab")
    file = next(other.glob("diffusion_pytorch_model.*"))
    weights = load(file)
    weights["conv_in.bias"][0] = torch.nan
    torch.save({f"module.{key}": tensor for key, tensor in weights.items()}, tmp_path / "wrapped.bin")
    (item,) = numbers(Report("diff", one, tmp_path / "wrapped.bin"))["weights-differ"]
    assert (item["name"], item["size"]) == ("conv_in.bias", None)
    assert numbers(Report("diff", save(tmp_path / "c.safetensors", weights), tmp_path / "wrapped.bin")) == {}
    with editing_json(other / "config.json") as config:
        config.update(sample_size=99, _diffusers_version="9")
    assert [item["name"] for item in numbers(Report("diff", one, other))["contents-differ"]] == ["sample_size"]


def test_the_distance_of_two_layers_is_that_of_their_products(tmp_path):
    files = [pair(Q, 40, 30, rank, alpha=3.0) for rank in (2, 5)]
    saved = (safetensors.read(save(tmp_path / f"{n}.safetensors", weights)).tensors for n, weights in enumerate(files))
    layers = [next(iter(read([SavedFile("", tensors)]).layers.values())) for tensors in saved]
    one, other = (deltas(weights)[Q] for weights in files)
    assert distance(*layers) == pytest.approx(float((one - other).norm() / max(one.norm(), other.norm())))


def test_the_report_puts_the_verdict_first_and_then_found_beside_found(healthy, twin):
    with editing(twin / "optimizer.bin") as optimizer:
        optimizer["param_groups"][0]["weight_decay"] = 0.5
    assert cli("diff", healthy, twin).stdout.splitlines()[2:-2] == [
        "They differ. Compared 40 LoRA layers, 1 optimizer and 1 other file.",
        "",
        " numbers hyperparameters-differ  other values for 1 setting in optimizer.bin",
        "           weight_decay: 0.01 and 0.5",
    ]
    assert Report("diff", healthy, twin / "nothing").exit_code == 2
    assert "ckptfix download" in Report("diff", healthy, "hf://me/run")["error"]
