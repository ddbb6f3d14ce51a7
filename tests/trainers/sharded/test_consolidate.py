"""A consolidated checkpoint goes on, in one plain process, as the sharded run did."""

import runpy
import shlex
import shutil
import tracemalloc
from importlib.util import find_spec

import peft
import pytest
import torch

from tests.support import CASES, Report, cli, contents, editing, load
from tests.trainers.sharded.support import (
    MODEL,
    NAMES,
    OPTIMIZER,
    PARTITION,
    SAMPLES,
    age_a_shard,
    edit_store,
    load_store,
    resumed_plainly,
    sample,
    save_store,
    source,
    truth,
)


@pytest.fixture
def plain(tmp_path):
    return tmp_path / "plain/checkpoint-2"


@pytest.fixture
def fsdp(tmp_path):
    return sample("fsdp")(tmp_path / "checkpoint-2")


def weights_in(folder):
    names = ("adapter_model.safetensors", "model.safetensors", "pytorch_model.bin")
    return load(next(folder / name for name in names if (folder / name).exists()))


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_those_that_the_engine_held(plain, name):
    before = contents(source(name))
    assert Report("consolidate", source(name), "--output", plain).exit_code == 0
    written = weights_in(plain)
    assert all(torch.equal(written[key.replace(".default", "")], held) for key, held in truth(name, 2).items())
    assert contents(source(name)) == before


@pytest.mark.parametrize("name", [name for name in NAMES if name != "zero3-lora"])
def test_a_plain_run_takes_the_step_that_the_sharded_run_took(plain, name):
    """A step moves a weight by about 0.003 or more, and bf16 has other gradients than this fp32 run."""
    assert Report("consolidate", source(name), "--output", plain)["verdict"] == "resumes"
    torch.testing.assert_close(
        resumed_plainly(name, plain), truth(name, 3), rtol=0, atol=2e-3 if "bf16" in name else 1e-6
    )


def test_the_optimizer_is_the_one_that_torch_reads(fsdp, plain):
    Report("consolidate", fsdp, "--output", plain)
    written, saved = load(plain / "optimizer.bin"), load_store(fsdp / OPTIMIZER)["optimizer"]
    names = [name for group in saved["param_groups"] for name in group["params"]]
    torch.testing.assert_close(
        {names[slot]: state for slot, state in written["state"].items()}, saved["state"], rtol=0, atol=0
    )


def test_an_order_of_the_engines_own_becomes_the_models(fsdp, plain):
    edit_store(OPTIMIZER, lambda store: store["param_groups"][0]["params"].reverse())(fsdp)
    report = Report("consolidate", fsdp, "--output", plain)
    assert any("another order" in finding["message"] for finding in report["findings"])
    torch.testing.assert_close(resumed_plainly("fsdp", plain), truth("fsdp", 3), rtol=0, atol=1e-6)


def test_the_empty_adapter_is_recovered_for_peft(plain):
    report = Report("consolidate", source("zero3-lora"), "--output", plain)
    base = runpy.run_path(SAMPLES / "train.py")["build"](lora=False)
    loaded = peft.PeftModel.from_pretrained(base, plain).state_dict()
    assert all(torch.equal(loaded[key], held) for key, held in truth("zero3-lora", 2).items())
    told = "from DeepSpeed's converter" if find_spec("deepspeed") else "ckptfix[deepspeed]"
    assert any(told in finding["message"] for finding in report["findings"])


@pytest.mark.parametrize(
    ("name", "gone"),
    [
        ("fsdp", f"{OPTIMIZER}/__1_0.distcp"),
        ("zero3-trainer-lora", PARTITION.format(1)),
        ("zero2-bf16", "pytorch_model/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    ],
)
def test_weights_without_their_optimizer_are_kept_only_on_request(tmp_path, plain, name, gone):
    folder = sample(name)(tmp_path / "checkpoint-2")
    (folder / gone).unlink()
    assert (Report("consolidate", folder, "--output", plain).exit_code, plain.exists()) == (1, False)
    assert Report("consolidate", folder, "--output", plain, "--lossy").exit_code == 0
    written = weights_in(plain)
    for key, held in truth(name, 2).items():
        tensor = written[key.replace(".default", "")]
        assert torch.equal(tensor, held.to(tensor.dtype))
    assert not list(plain.glob("optimizer*"))


@pytest.mark.parametrize("cause", [age_a_shard, lambda folder: (folder / MODEL / "__0_0.distcp").unlink()])
def test_nothing_is_written_from_lost_or_mixed_shards(fsdp, plain, cause):
    cause(fsdp)
    assert (Report("consolidate", fsdp, "--output", plain, "--lossy").exit_code, plain.exists()) == (1, False)


def test_a_dry_run_and_wrong_calls_write_nothing(fsdp, plain):
    assert "optimizer.bin" in Report("consolidate", fsdp, "--output", plain, "--dry-run")["written"]
    assert Report("consolidate", fsdp, "--output", fsdp / "inner").exit_code == 2
    assert "no shards" in Report("consolidate", CASES / "sd-lora-te/checkpoint-2", "--output", plain)["error"]
    assert not plain.parent.exists()


def test_a_scripts_own_save_is_consolidated_in_little_memory(tmp_path, plain):
    weight = torch.arange(12 << 20, dtype=torch.float32).reshape(3 << 10, -1)
    optimizer = {"state": {"weight": {"sum": weight}}, "param_groups": [{"params": ["weight"], "lr": 0.1}]}
    folder = save_store({"app": {"model": {"weight": weight}, "optim": optimizer}, "epoch": 7}, tmp_path / "step-9")
    tracemalloc.start()
    try:
        assert Report("consolidate", folder, "--output", plain).exit_code == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weight.nbytes / 2
    assert torch.equal(weights_in(plain)["weight"], weight)
    assert torch.equal(load(plain / "optimizer.bin")["state"][0]["sum"], weight)
    assert load(plain / "extra_state.pt") == {"epoch": 7}


def test_diff_compares_shards_by_parameter(fsdp, plain):
    Report("consolidate", fsdp, "--output", plain)
    assert Report("diff", fsdp, plain).exit_code == 0
    edit_store(OPTIMIZER, lambda store: store["state"]["model.norm.weight"]["exp_avg"].mul_(2))(fsdp)
    assert Report("diff", source("fsdp"), fsdp).exit_code == 1


@pytest.mark.parametrize("name", NAMES)
def test_diff_finds_the_same_numbers_in_the_result(plain, name):
    Report("consolidate", source(name), "--output", plain)
    assert (Report("diff", source(name), plain).exit_code, Report("diff", plain, source(name)).exit_code) == (0, 0)
    file = next(file for file in (*plain.glob("*.safetensors"), plain / "pytorch_model.bin"))
    with editing(file) as weights:
        weights[max(weights)] = weights[max(weights)] + 1
    assert "weights-differ" in Report("diff", source(name), plain).codes


def test_diff_passes_over_a_rounded_copy_but_no_other(tmp_path, plain):
    folder = sample("zero3-trainer-lora")(tmp_path / "checkpoint-2")
    Report("consolidate", folder, "--output", plain)
    for change, exit_code in ((torch.Tensor.bfloat16, 0), (torch.Tensor.neg, 1)):
        with editing(folder / "adapter_model.safetensors") as adapter:
            adapter.update({key: change(tensor) for key, tensor in adapter.items()})
        assert Report("diff", folder, plain).exit_code == exit_code


def test_what_needs_a_plain_checkpoint_says_how_to_get_one(fsdp, plain):
    assert "consolidate" in Report("export", source("fsdp-trainer-lora"), "--to", "peft", "--output", plain)["error"]
    for code, words in (
        ("processes-differ", "torchrun --nproc_per_node 4 train.py"),
        ("settings-overridden", "torchrun --nproc_per_node 2 train.py --learning_rate 0.5"),
    ):
        offered = Report("inspect", fsdp, "--", words).finding(code)["command"].split(" && ")
        assert [cli(*shlex.split(line)[1:]).exit_code for line in offered] == [0, 0]
        shutil.rmtree(plain)


def test_the_report_names_what_bears_on_the_result_once(fsdp, plain, tmp_path):
    assert "another folder" in Report("consolidate", fsdp, "--output", fsdp / "inner")["error"]
    assert "It resumes on accelerate" in cli("consolidate", fsdp, "--output", plain).stdout
    findings = Report("consolidate", source("fsdp-trainer-lora"), "--output", tmp_path / "lora/checkpoint-2")[
        "findings"
    ]
    assert sum("adapter_config.json" in finding["message"] for finding in findings) == 1
    assert cli("consolidate", "--help").stdout.count("--output plain/") == 1
