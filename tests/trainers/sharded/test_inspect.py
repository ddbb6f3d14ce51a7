"""FSDP's and DeepSpeed's folders, as the real engines wrote them. Each defect is also in tests/rules."""

import os
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from tests.support import ROOT, Report, cli, contents
from tests.trainers.sharded.support import (
    MODEL,
    NAMES,
    OPTIMIZER,
    PARTITION,
    edit_states,
    editing_index,
    flip_a_weight,
    sample,
    save_store,
    source,
)


class Marker:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def fsdp(tmp_path):
    return sample("fsdp")(tmp_path / "checkpoint-2")


@pytest.mark.parametrize("name", NAMES)
def test_a_healthy_one_resumes_and_is_not_touched(tmp_path, name):
    folder = sample(name)(tmp_path / "checkpoint-2")
    before = contents(folder)
    for words in (["inspect"], ["inspect", "--quick"], ["repair", "--lossy"]):
        report = Report(*words, folder)
        assert (report.exit_code, report["verdict"], report.codes - {"adapter-empty"}) == (0, "resumes", set())
        assert report["checkpoint"]["step"] == 2
        assert [optimizer["order"] for optimizer in report["checkpoint"]["optimizers"]] == ["decided"]
    assert contents(folder) == before


def test_neither_torch_nor_deepspeed_is_imported(tmp_path):
    code = "import sys; from ckptfix.cli.main import main\n"
    code += "for path in sys.argv[1:]:\n try: main(['inspect', path])\n except SystemExit as end: assert not end.code\n"
    code += "assert not {'torch', 'deepspeed'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, source("fsdp"), source("zero3-lora")], cwd=ROOT, check=True)


def test_code_in_an_index_is_reported_and_not_run(tmp_path, fsdp):
    with editing_index(fsdp / MODEL / ".metadata") as index:
        index.storage_meta = Marker(tmp_path / "ran")
    for verb in ("inspect", "verify"):
        report = Report(verb, fsdp)
        assert (report.exit_code, "mkdir" in report.finding("pickle-unsafe")["message"]) == (1, True)
    assert Report("consolidate", fsdp, "--output", tmp_path / "plain").exit_code == 0
    assert not (tmp_path / "ran").exists()


def test_an_index_leads_nowhere_outside_its_folder(fsdp):
    with editing_index(fsdp / MODEL / ".metadata") as index:
        next(iter(index.storage_data.values())).relative_path = f"../{OPTIMIZER}/__0_0.distcp"
    assert "not in its own folder" in Report("inspect", fsdp).finding("shards-damaged")["message"]


def test_an_index_whose_pieces_leave_a_gap_is_damaged(fsdp):
    with editing_index(fsdp / MODEL / ".metadata") as index:
        index.state_dict_metadata["model.model.norm.weight"].chunks.pop()
    assert "don't add up" in Report("inspect", fsdp).finding("shards-damaged")["message"]


def test_any_changed_byte_of_an_index_gives_a_report(fsdp):
    index = fsdp / OPTIMIZER / ".metadata"
    data, codes = index.read_bytes(), set()
    for at in range(0, len(data), len(data) // 30):
        index.write_bytes(data[:at] + bytes([data[at] ^ 5]) + data[at + 1 :])
        codes.add(Report("inspect", fsdp, "--quick").exit_code)
    assert 1 in codes


def test_missing_ranks_are_one_finding_that_names_them(fsdp):
    for home in (MODEL, OPTIMIZER):
        (fsdp / home / "__1_0.distcp").unlink()
    report = Report("inspect", fsdp, "--quick")
    assert report.codes == {"shards-missing"}
    assert "rank 1 (of 2)" in report.finding("shards-missing")["message"]


def test_quick_sees_a_short_shard_and_not_a_flipped_bit(fsdp):
    flip_a_weight(fsdp)
    assert Report("inspect", fsdp, "--quick").exit_code == 0
    os.truncate(fsdp / MODEL / "__0_0.distcp", 9000)
    assert "cut short" in Report("inspect", fsdp, "--quick").finding("shards-damaged")["message"]


@pytest.mark.parametrize("part", [MODEL, f"{OPTIMIZER}/__1_0.distcp", f"{MODEL}/.metadata"])
def test_a_part_stands_for_its_checkpoint(fsdp, part):
    assert Report("inspect", fsdp / part)["path"] == str(fsdp)


def test_a_run_goes_on_from_its_last_whole_save(tmp_path, fsdp):
    cut = shutil.copytree(fsdp, tmp_path / "checkpoint-4")
    (cut / MODEL / "__1_0.distcp").unlink()
    for path in [*cut.rglob("*"), cut]:
        os.utime(path, (0, 0))
    report = Report("inspect", tmp_path)
    assert ([row["verdict"] for row in report["checkpoints"]], report.exit_code) == (["resumes", "lost"], 1)
    assert cli("latest", tmp_path).stdout == f"{fsdp}\n"


@pytest.mark.parametrize("words", [["upcast"], ["rename-keys", "--map", "norm=scale"]])
def test_no_command_rewrites_a_shard(tmp_path, words):
    folder = tmp_path / "checkpoint-2"
    groups = [{"params": ["norm"], "lr": 0.1}]
    save_store({"model": {"norm": torch.ones(3).bfloat16()}}, folder / MODEL)
    save_store({"optimizer": {"state": {"norm": {"sum": torch.ones(3)}}, "param_groups": groups}}, folder / OPTIMIZER)
    before = contents(folder)
    report = Report(*words, folder)
    assert (report.exit_code, "consolidate" in report["error"], contents(folder)) == (2, True, before)


@pytest.mark.parametrize(
    ("launcher", "differs"),
    [
        ("torchrun --nproc_per_node 2", False),
        ("torchrun --nproc_per_node 2 --nnodes 2", True),
        ("deepspeed --num_gpus 2", False),
        ("deepspeed", False),
        ("srun python", False),
        ("python", True),
    ],
)
def test_zero_needs_its_own_number_of_ranks(launcher, differs):
    report = Report("inspect", source("zero2-bf16"), "--", *launcher.split(), "train.py")
    assert report.codes - {"unchecked"} == ({"world-size-differs"} if differs else set())


def test_a_partition_from_a_larger_run_is_named(tmp_path):
    folder = sample("zero3-trainer")(tmp_path / "checkpoint-2")
    edit_states(PARTITION.format(1), lambda states: states["optimizer_state_dict"].update(partition_count=4))(folder)
    assert "on 4 ranks" in Report("inspect", folder).finding("shards-damaged")["message"]


def test_a_partition_of_another_model_is_named(tmp_path):
    folder = sample("zero3-trainer")(tmp_path / "checkpoint-2")
    shutil.copy(source("zero3-trainer-lora") / PARTITION.format(1), folder / PARTITION.format(1))
    assert "another run" in Report("inspect", folder).finding("shards-damaged")["message"]


def test_the_adapter_of_forty_bytes_is_found(tmp_path):
    folder = sample("zero3-trainer-lora")(tmp_path / "checkpoint-2")
    safetensors.torch.save_file({}, folder / "adapter_model.safetensors", {"format": "pt"})
    assert "no tensors" in Report("inspect", folder).finding("adapter-empty")["message"]
    assert "Next: ckptfix consolidate" in cli("inspect", folder).stdout


def test_a_new_scheduler_counts_the_ranks_only_under_accelerate(tmp_path):
    for name, file in (("fsdp", "scheduler.bin"), ("fsdp-trainer-lora", "scheduler.pt")):
        folder = sample(name)(tmp_path / name / "checkpoint-2")
        (folder / file).unlink()
        command = (
            "torchrun --nproc_per_node 2 train.py --lr_scheduler constant --lr_warmup_steps 0 --learning_rate 0.01"
        )
        assert Report("repair", folder, "--", command).exit_code == 0
        assert torch.load(folder / file)["last_epoch"] == torch.load(source(name) / file)["last_epoch"]


@pytest.mark.parametrize("name", ["global_step2/mp_rank_01_model_states.pt", "pytorch_model_fsdp_0_rank0.bin"])
def test_other_ways_of_splitting_get_no_verdict(tmp_path, name):
    folder = sample("zero3-trainer")(tmp_path / "checkpoint-2")
    torch.save({}, folder / name)
    assert Report("inspect", folder).exit_code == 2
