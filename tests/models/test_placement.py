"""States in orders that no release had, on real runs of a tiny Llama."""

import random
from collections import Counter
from dataclasses import dataclass

import numpy as np
import peft
import pytest
import torch
import transformers

from ckptfix.core.checkpoint import Certainty, Name
from ckptfix.core.dtypes import FLOAT32
from ckptfix.core.tensor import InMemory, Tensor
from ckptfix.formats import detect
from ckptfix.models.lora.keys import A, B
from ckptfix.models.optimizers import fit, fit_table
from ckptfix.models.optimizers.decide import Candidate, identify
from ckptfix.models.optimizers.fit import Fits, Slot
from ckptfix.models.optimizers.moments import adam_lag

BLOCKS = 12


@dataclass(frozen=True)
class Run:
    """A trained LoRA, whose layers are in the model's order."""

    layers: list[Name]
    weights: dict
    slots: dict[Name, Slot]

    def identify(self, saved_layers, model_layers=None):
        """Judge the optimizer with its states in the order of `saved_layers`, knowing only the model's order."""
        model_order = with_bs(model_layers or self.layers)
        slots = [self.slots[name] for name in with_bs(saved_layers)]
        return identify(slots, {n: self.weights[n] for n in model_order}, [Candidate(model_order)], use_numbers=True)

    def swapping_k_and_v(self, blocks=range(BLOCKS)):
        layers = list(self.layers)
        for block in blocks:
            layers[4 * block + 1], layers[4 * block + 2] = layers[4 * block + 2], layers[4 * block + 1]
        return layers


def with_bs(layers):
    return tuple(name for layer in layers for name in (layer, layer.sibling(B)))


def train(folder, rank, seed=0, loss_scale=1.0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=BLOCKS, **sizes))
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules=r".*\.[qkvo]_proj"), model)
    trained = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer, tokens = torch.optim.AdamW(trained.values(), lr=1e-4), torch.randint(16, (1, 8))
    for _ in range(8):
        optimizer.zero_grad()
        (loss_scale * model(tokens, labels=tokens).loss).backward()
        optimizer.step()
    torch.save([[parameter.detach() for parameter in trained.values()], optimizer.state_dict()], folder / "run.pt")
    tensors, saved = detect.read(folder / "run.pt").value
    names = [Name("model", key.partition(".lora_")[0], A if ".lora_A" in key else B) for key in trained]
    slots = {name: Slot(saved["state"][slot], saved["param_groups"][0]) for slot, name in enumerate(names)}
    return Run(names[::2], dict(zip(names, tensors, strict=True)), slots)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), rank=4)


@pytest.fixture(scope="module")
def rank_1(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), rank=1)


def assert_placed(run, layers, model_layers=None):
    found = run.identify(layers, model_layers)
    assert (found.certainty, found.order) == (Certainty.DECIDED, with_bs(layers))


@pytest.mark.parametrize("name", ["run", "rank_1"])
def test_a_healthy_order_is_confirmed_and_a_swap_in_every_block_is_placed(request, name):
    run = request.getfixturevalue(name)
    assert_placed(run, run.layers)
    assert_placed(run, run.swapping_k_and_v())


def test_a_last_block_with_fewer_layers_follows_the_others(rank_1):
    assert_placed(rank_1, rank_1.swapping_k_and_v()[:-1], rank_1.layers[:-1])


def test_a_swap_in_most_blocks_is_not_taken_for_one_in_all(run, rank_1):
    assert_placed(run, run.swapping_k_and_v(range(2, BLOCKS)))
    assert rank_1.identify(rank_1.swapping_k_and_v(range(2, BLOCKS))).certainty is not Certainty.DECIDED


def test_what_is_left_after_a_swap_in_every_block_is_placed_too(run):
    layers = run.swapping_k_and_v()
    layers[0], layers[-1] = layers[-1], layers[0]
    assert_placed(run, layers)


def test_shuffled_layers_are_placed_from_rank_4(run, rank_1):
    shuffled = random.Random(0).sample(run.layers, len(run.layers))
    assert_placed(run, shuffled)
    assert rank_1.identify(shuffled).certainty is Certainty.UNKNOWN


def as_tensor(array):
    return Tensor.dense(FLOAT32, array.shape, InMemory(array.astype("<f4").tobytes()))


def test_an_exact_balance_outweighs_the_direction_of_a_neighbour():
    """Every state balances its own layer. Those of the first two layers point the way of each other's B."""
    chance, layers = np.random.default_rng(0), [Name("model", f"layer{index}", A) for index in range(24)]
    downs, ups, noise = chance.normal(size=(3, len(layers), 4, 256))
    weights, slots = {}, {}
    for index, layer in enumerate(layers):
        first_b = noise[index] - ups[{0: 1, 1: 0}.get(index, index)]
        first_a = ups[index] @ first_b.T @ np.linalg.pinv(downs[index]).T
        for name, weight, first in ((layer, downs[index], first_a), (layer.sibling(B), ups[index].T, first_b.T)):
            weights[name], slots[name] = as_tensor(weight), Slot({"exp_avg": as_tensor(first)}, {})
    assert_placed(Run(layers, weights, slots), layers[5:] + layers[:5])


@pytest.mark.parametrize(("steps", "beta1"), [(1, 0.9), (20, 0.9), (5000, 0.9), (20, 0.0)])
def test_the_lag_is_the_mean_age_of_the_gradients_in_the_first_moment(steps, beta1):
    ages = np.arange(steps)
    assert adam_lag({"step": steps}, {"betas": (beta1, 0.999)}) == pytest.approx(np.average(ages, weights=beta1**ages))


@pytest.mark.parametrize(("trial", "most_reads"), [("healthy", 1), ("swapped", 2), ("shuffled", 3)])
def test_states_that_are_not_kept_in_memory_are_seldom_read_again(run, monkeypatch, trial, most_reads):
    reads, read = Counter(), fit._motion

    def counting(slot_a, slot_b):
        reads[id(slot_a)] += 1
        return read(slot_a, slot_b)

    monkeypatch.setattr(fit, "_motion", counting)
    monkeypatch.setattr(fit, "_KEPT_BYTES", 0)
    monkeypatch.setattr(fit_table, "_TILE_VALUES", 1000)
    shuffled = random.Random(0).sample(run.layers, len(run.layers))
    assert_placed(run, {"healthy": run.layers, "swapped": run.swapping_k_and_v(), "shuffled": shuffled}[trial])
    assert max(reads.values()) <= most_reads


def test_two_equal_states_are_not_placed_by_a_guess(run):
    layers = random.Random(0).sample(run.layers, len(run.layers))
    assert run.identify([layers[1], *layers[1:]]).certainty is Certainty.UNKNOWN


def test_the_states_of_another_run_are_refused(run, tmp_path):
    other = Run(run.layers, run.weights, train(tmp_path, rank=4, seed=1).slots)
    assert other.identify(run.layers).certainty is Certainty.UNKNOWN


def test_the_table_has_the_scores_of_single_pairs_whatever_is_held_in_memory(run, rank_1, tmp_path, monkeypatch):
    """One state is empty, one has other shapes, and one is so small that its squares underflow in float32."""
    monkeypatch.setattr(fit, "_KEPT_BYTES", 5000)
    monkeypatch.setattr(fit_table, "_BATCH_VALUES", 2000)
    monkeypatch.setattr(fit_table, "_TILE_VALUES", 1000)
    layers, faint = run.layers[:12], train(tmp_path, rank=4, loss_scale=1e-22)
    slots = [run.slots[name] for name in with_bs(layers)]
    slots[:2] = [Slot({}, {})] * 2
    slots[2:4] = [rank_1.slots[name] for name in with_bs(layers[1:2])]
    slots[4:6] = [faint.slots[name] for name in with_bs(layers[2:3])]
    fits, columns = Fits(run.weights, slots), range(0, len(slots), 2)
    expected = np.array([[fits.score(layer, slot) for slot in columns] for layer in layers], float)
    np.testing.assert_allclose(fit_table.fit_table(fits, layers, columns).fit, expected, atol=1e-4)
