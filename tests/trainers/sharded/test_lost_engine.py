"""A Trainer's checkpoint whose engine's files are gone is not a plain one."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from tests.support import Report, contents, load
from tests.trainers.sharded.support import resumed_plainly, sample, truth

DEEPSPEED = ["--", "deepspeed", "--num_gpus", "2", "train.py", "--deepspeed", "ds.json"]
ZERO, FSDP = ["global_step2", "latest"], ["pytorch_model_fsdp.bin"]


def without(tmp_path, name, gone):
    folder = sample(name)(tmp_path / "checkpoint-2")
    for path in (folder / entry for entry in gone):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return folder


@pytest.mark.parametrize(
    ("name", "gone", "added", "command"),
    [
        ("fsdp-full-trainer", [*FSDP, "training_args.bin"], [], []),
        ("fsdp-full-trainer", [*FSDP, "optimizer.bin"], [], []),
        ("zero3-trainer-lora", ZERO, [], []),
        ("zero3-trainer-lora", [*ZERO, "training_args.bin"], ["zero_to_fp32.py"], []),
        ("zero3-trainer-lora", [*ZERO, "training_args.bin"], [], DEEPSPEED),
        ("zero3-trainer-lora", [*ZERO, "training_args.bin"], [], ["--", "accelerate launch --use_deepspeed train.py"]),
    ],
)
def test_it_gets_no_warm_start_until_it_is_consolidated(tmp_path, name, gone, added, command):
    folder, plain = without(tmp_path, name, gone), tmp_path / "plain/checkpoint-2"
    for file in added:
        (folder / file).touch()
    before = contents(folder)
    report = Report("repair", folder, *command)
    assert (report.exit_code, "--lossy" in report.finding("shards-missing")["needs"]) == (1, True)
    assert contents(folder) == before
    if not command:
        assert Report("consolidate", folder, "--output", plain, "--lossy").exit_code == 0
        assert "shards-missing" not in Report("inspect", plain).codes


@pytest.mark.parametrize("is_parted", [False, True])
def test_the_gathered_optimizer_goes_on_with_the_model_beside_it(tmp_path, is_parted):
    folder, plain = without(tmp_path, "fsdp-full-trainer", FSDP), tmp_path / "plain/checkpoint-2"
    if is_parted:
        weights = load(folder / "model.safetensors")
        files = {key: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, key in enumerate(weights)}
        for file in set(files.values()):
            safetensors.torch.save_file({k: tensor for k, tensor in weights.items() if files[k] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        (folder / "model.safetensors").unlink()
    assert Report("consolidate", folder, "--output", plain, "--lossy")["verdict"] == "resumes"
    torch.testing.assert_close(
        resumed_plainly("fsdp-full-trainer", plain), truth("fsdp-full-trainer", 3), rtol=0, atol=1e-6
    )


def test_a_consolidated_one_resumes_only_without_the_engine(tmp_path):
    plain = tmp_path / "plain/checkpoint-2"
    Report("consolidate", without(tmp_path, "zero3-trainer-lora", []), "--output", plain)
    assert Report("inspect", plain).codes == set()
    report = Report("inspect", plain, *DEEPSPEED)
    assert (report["verdict"], report.finding("shards-missing")["needs"]) == ("resumes-if", "launch without DeepSpeed")


def test_the_last_ranks_random_state_is_missed(tmp_path):
    report = Report("inspect", without(tmp_path, "fsdp-full-trainer", ["rng_state_1.pth"]))
    assert "2 ranks" in report["checkpoint"]["kind"]
    assert "rank 1" in report.finding("shards-missing")["message"]
