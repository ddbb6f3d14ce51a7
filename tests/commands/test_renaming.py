import json

import pytest
import torch

from tests import tiny_models
from tests.runs import PlainRun
from tests.support import CASES, WEIGHTS, Report, Sample, contents, editing, load, rename_keys
from tests.trainer import Trainer

QUERY = "unet.mid_block.attentions.0.transformer_blocks.0.attn1"


@pytest.fixture
def lone(tmp_path, healthy):
    (tmp_path / "loras").mkdir()
    return (healthy / WEIGHTS).rename(tmp_path / "loras/mine.safetensors")


@pytest.mark.parametrize(
    ("to", "key"),
    [("peft", "to_q.lora_A"), ("diffusers", "to_q.lora.down"), ("attn-procs", "processor.to_q_lora.down")],
)
def test_each_spelling_loads_and_the_optimizer_is_put_right_with_the_keys(copy_of, to, key):
    sample, folder = Sample("dblora-0.24.0-te-long"), copy_of("dblora-0.24.0-te-long")
    before = contents(folder)
    report = Report("rename-keys", folder, "--to", to)
    assert (report.exit_code, report["written"], report["unmapped"]) == (0, ["optimizer.bin", WEIGHTS], [])
    assert f"{QUERY}.{key}.weight" in load(folder / WEIGHTS)
    truth = json.loads((CASES / sample.name / "truth.json").read_text())
    assert Trainer.for_sample(sample).resume(folder).digests() == truth["parameters"]
    assert Report("rename-keys", folder, "--to", to)["written"] == []
    Report("undo", folder)
    assert contents(folder) == before


def test_a_bin_stays_true_evidence_of_the_order(copy_of):
    folder = copy_of("dblora-0.17.1-te")
    Report("rename-keys", folder, "--to", "peft")
    assert "moments-misplaced" not in Report("inspect", folder, "--quick").codes


def test_leaks_are_taken_out_of_a_lone_file_and_its_neighbours_are_left(lone):
    Report("rename-keys", lone, "--to", "peft")
    Report("clean", lone)
    clean = load(lone)
    other = lone.with_name("other.safetensors")
    other.write_bytes(lone.read_bytes())
    rename_keys(
        lone.parent,
        lambda k: "module." + k.replace(".weight", ".default.weight").replace("attn1", "_orig_mod.attn1"),
        lone.name,
    )
    leaked = contents(lone.parent)
    assert Report("rename-keys", lone)["written"] == [lone.name]
    torch.testing.assert_close(load(lone), clean, rtol=0, atol=0)
    Report("rename-keys", other, "--to", "diffusers")
    assert Report("undo", lone)["restored"] == [lone.name]
    assert Report("undo", other)["restored"] == [other.name]
    assert contents(lone.parent) == leaked


def test_keys_with_no_such_spelling_are_listed_and_kept(copy_of):
    folder = copy_of("sdxl-dora-te")
    with editing(folder / WEIGHTS) as weights:
        weights["mine.alpha"] = torch.ones(())
    report = Report("rename-keys", folder, "--to", "attn-procs")
    assert set(report["unmapped"]) == {key for key in weights if "magnitude" in key or key == "mine.alpha"}
    assert set(report["unmapped"]) < load(folder / WEIGHTS).keys()
    assert len(load(folder / WEIGHTS)) == len(weights)


def test_maps_act_all_at_once_on_the_file_that_was_named(tmp_path):
    folder = PlainRun({"a": tiny_models.small(), "b": tiny_models.small()}).train().save(tmp_path / "checkpoint-2")
    file = folder / "model_1.safetensors"
    before = load(file)
    report = Report("rename-keys", file, "--map", "^0.=2.", "--map", "^2.=0.")
    assert (report["written"], set(report["unmapped"])) == ([file.name], {key for key in before if key[0] == "1"})
    assert torch.equal(load(file)["2.weight"], before["0.weight"])
    assert torch.equal(load(file)["0.weight"], before["2.weight"])


def test_keys_may_be_mapped_to_names_that_ckptfix_cannot_judge(copy_of):
    folder = copy_of("t2ilora-0.25.0")
    report = Report("rename-keys", folder, "--map", "^unet.=diffusion_model.")
    assert (report.exit_code, report["verdict"], report["written"]) == (0, None, [WEIGHTS])


@pytest.mark.parametrize(
    ("options", "exit_code", "cause"),
    [
        (["--map", "to_k=to_q"], 1, "would collide"),
        (["--map", "nowhere=x"], 2, "matches no key"),
        (["--map", "to_k"], 2, "is not OLD=NEW"),
    ],
)
def test_a_bad_map_changes_nothing(lone, options, exit_code, cause):
    before = contents(lone.parent)
    report = Report("rename-keys", lone, *options)
    assert (report.exit_code, contents(lone.parent)) == (exit_code, before)
    assert cause in json.dumps(report)


def test_two_spellings_merge_only_if_their_numbers_agree(lone):
    for factor, exit_code in ((2, 1), (1, 0)):
        with editing(lone) as weights:
            weights[f"{QUERY}.to_q.lora_A.weight"] = weights[f"{QUERY}.to_q.lora.down.weight"] * factor
        assert Report("rename-keys", lone, "--to", "peft").exit_code == exit_code
    assert len(load(lone)) == len(weights) - 1


def test_output_and_a_dry_run_leave_a_lone_file_alone(tmp_path, lone):
    before = contents(lone.parent)
    assert Report("rename-keys", lone, "--to", "peft", "--dry-run")["written"] == [lone.name]
    assert Report("rename-keys", lone, "--to", "peft", "--output", tmp_path / "new").exit_code == 0
    assert contents(lone.parent) == before
    assert f"{QUERY}.to_q.lora_A.weight" in load(tmp_path / "new" / lone.name)
