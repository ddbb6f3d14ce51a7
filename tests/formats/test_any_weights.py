"""Weights that are unusual by design are not called damaged, diverged or zeroed. Real damage of the same look is."""

import json
import struct

import pytest
import torch
from accelerate import Accelerator

from tests.formats.test_any_state import complaints
from tests.support import WEIGHTS, Report, Sample, editing

MASK = torch.full((8, 8), -torch.inf).triu(1)


class WithExtraState(torch.nn.Linear):
    def get_extra_state(self):
        return {"calls": 3}

    def set_extra_state(self, state):
        self.loaded = state


def saved(home, model, *others, **options):
    accelerator, optimizer = Accelerator(cpu=True), torch.optim.AdamW(model.parameters())
    accelerator.prepare(model, *others, optimizer)
    for _ in range(2):
        sum(parameter.square().sum() for parameter in model.parameters()).backward()
        optimizer.step()
    accelerator.save_state(home / "checkpoint-2", **options)
    return home / "checkpoint-2", accelerator


@pytest.mark.parametrize(
    ("name", "buffer"),
    [
        ("attn_bias", MASK),
        ("alibi_bias", MASK - torch.arange(8.0)),
        ("logit_bias", torch.tensor([0, -torch.inf, 0.5])),
        ("mask_weight", MASK),
        ("min_val", torch.full((8,), torch.inf)),
    ],
)
def test_a_buffer_may_be_infinite(tmp_path, name, buffer):
    model = torch.nn.Linear(8, 8)
    model.register_buffer(name, buffer)
    assert complaints(saved(tmp_path, model)[0]) == []


@pytest.mark.parametrize("key", ["weight", "bias", "gamma"])
@pytest.mark.parametrize("number", [torch.inf, -torch.inf])
def test_a_trained_parameter_may_not(tmp_path, key, number):
    model = torch.nn.Linear(8, 8)
    model.gamma = torch.nn.Parameter(torch.rand(3))
    folder, _ = saved(tmp_path, model)
    with editing(folder / "model.safetensors") as weights:
        weights[key].view(-1)[0] = number
    assert "weights-not-finite" in Report("inspect", folder).codes


def test_extra_state_is_carried_along_and_follows_its_module(tmp_path):
    model = torch.nn.Sequential(WithExtraState(4, 4))
    model.register_buffer("graph", torch.eye(3).to_sparse())
    folder, accelerator = saved(tmp_path, model, safe_serialization=False)
    assert complaints(folder) == []
    weights = torch.load(folder / "pytorch_model.bin")
    torch.save({f"_orig_mod.{key}": value for key, value in weights.items()}, folder / "pytorch_model.bin")
    assert Report("rename-keys", folder)["written"] == ["pytorch_model.bin"]
    accelerator.load_state(folder)
    assert model[0].loaded == {"calls": 3}


def test_a_module_without_tensors_may_be_prepared_beside_the_model(tmp_path):
    assert complaints(saved(tmp_path, torch.nn.Linear(4, 4), torch.nn.MSELoss())[0]) == []


@pytest.mark.parametrize(
    "value",
    [
        {"model": {"weight": torch.full((4,), 7.0)}, "loss": torch.ones(())},
        torch.nn.ParameterList([torch.full((4,), 7.0)]),
        [torch.full((4,), 7.0)],
    ],
    ids=["nested", "whole model", "list"],
)
def test_any_other_file_of_torch_save_is_only_checked_for_its_crcs(tmp_path, value):
    file = tmp_path / "last.ckpt"
    torch.save(value, file)
    report = Report("inspect", file)
    assert (report["verdict"], "can't judge" in report["error"]) == (None, True)
    file.write_bytes(file.read_bytes().replace(struct.pack("<4f", 7, 7, 7, 7), bytes(16)))
    assert "CRC" in Report("inspect", file).finding("file-damaged")["message"]


def test_a_file_of_another_format_is_damaged_only_under_a_name_that_promises_ours(tmp_path):
    for name, verdict in (("model.gguf", None), ("ggml-model.bin", None), ("model.safetensors", "lost")):
        (tmp_path / name).write_bytes(b"GGUF\x03" + bytes(range(99)))
        assert Report("inspect", tmp_path / name)["verdict"] == verdict


def test_a_zero_lora_a_is_damage_only_if_the_optimizer_has_moved_it(healthy):
    with editing(healthy / WEIGHTS) as weights:
        weights[min(key for key in weights if key.startswith("unet") and "down.w" in key)].zero_()
    assert "weights-zeroed" in Report("inspect", healthy).codes
    with editing(healthy / "optimizer.bin") as optimizer:
        optimizer["state"].clear()
    assert "weights-zeroed" not in Report("inspect", healthy).codes


def test_a_frozen_last_layer_may_be_zero_and_a_trained_one_may_not(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32, bias=False))
    folder, _ = saved(tmp_path, model)
    with editing(folder / "model.safetensors") as weights:
        weights["1.weight"].zero_()
    assert Report("inspect", folder).finding("weights-zeroed")["severity"] == "error"
    with editing(folder / "optimizer.bin") as optimizer:
        del optimizer["state"][2]
    assert complaints(folder) == []


@pytest.mark.parametrize(("start", "stop"), [(1001, 3000), (0, 2070), (2050, 4096)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_zeros_that_cut_through_a_matrix_in_the_middle_of_a_file_are_damage(tmp_path, start, stop, dtype):
    folder, _ = saved(tmp_path, torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).to(dtype))
    with editing(folder / "model.safetensors") as weights:
        weights["1.weight"].view(-1)[start:stop] = 0
    assert Report("inspect", folder).finding("weights-zeroed")["found"] == "zeros in 1.weight"


@pytest.mark.parametrize(
    "mask",
    [
        (torch.arange(64) % 16 > 5).unsqueeze(1),
        (torch.arange(64) < 40).unsqueeze(1) & (torch.arange(64) < 50),
        (torch.arange(64) < 40).unsqueeze(1) & (torch.arange(64) % 4 < 2),
        torch.ones(64, 64).tril(-8).bool(),
        (torch.arange(4096) < 2047).view(64, 64),
        torch.zeros(1).bool(),
    ],
    ids=["pruned rows", "grown", "sparse and padded", "triangular", "a zero beside the padding", "all"],
)
def test_zeros_that_a_mask_has_made_are_no_damage(tmp_path, mask):
    folder, _ = saved(tmp_path, torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))))
    with editing(folder / "model.safetensors") as weights:
        weights["1.weight"].masked_fill_(~mask, 0)
    assert complaints(folder) == []


def test_an_alpha_for_each_layer_is_unchecked_until_the_script_is_known_to_lack_it(healthy):
    header = {"lora_adapter_metadata": json.dumps({"unet.lora_alpha": 4, "unet.alpha_pattern": {"to_q": 16}})}
    with editing(healthy / WEIGHTS, header):
        pass
    assert complaints(healthy) == []
    assert "alpha-varies" in Report("inspect", healthy, *Sample("sd-lora-te").command).codes


def test_a_cuda_random_state_from_torch_2_0_is_cut_to_its_seed_and_offset(healthy):
    old = torch.tensor(list(b"\xff" * 800 + struct.pack("<Qq", 42, 4096)), dtype=torch.uint8)
    with editing(healthy / "random_states_0.pkl") as state:
        state["torch_cuda_manual_seed"] = [old]
    assert Report("repair", healthy)["written"] == ["random_states_0.pkl"]
    (state,) = torch.load(healthy / "random_states_0.pkl", weights_only=False)["torch_cuda_manual_seed"]
    assert torch.equal(state, old[-16:])
