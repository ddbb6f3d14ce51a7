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
from ckptfix.models.optimizers import fit, fit_table, placement, unordered
from ckptfix.models.optimizers.decide import Candidate, identify
from ckptfix.models.optimizers.fit import Fits, Slot
from ckptfix.models.optimizers.moments import adam_lag
from ckptfix.models.optimizers.sketch import alignments, sketch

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
    reads, read = {1: Counter(), 2: Counter()}, fit._moments

    def counting(slot_a, slot_b, order):
        reads[order][id(slot_a)] += 1
        return read(slot_a, slot_b, order)

    monkeypatch.setattr(fit, "_moments", counting)
    monkeypatch.setattr(fit, "_KEPT_BYTES", 0)
    monkeypatch.setattr(fit_table, "_TILE_VALUES", 1000)
    shuffled = random.Random(0).sample(run.layers, len(run.layers))
    assert_placed(run, {"healthy": run.layers, "swapped": run.swapping_k_and_v(), "shuffled": shuffled}[trial])
    assert max(reads[1].values()) <= most_reads
    assert max(reads[2].values()) == 1


def test_settled_layers_are_left_out_of_the_full_table(run, monkeypatch):
    sizes = []

    def recording(fits, layers, slots):
        sizes.append(len(layers) * len(slots))
        return fit_table.fit_table(fits, layers, slots)

    monkeypatch.setattr(placement, "fit_table", recording)
    monkeypatch.setattr(placement, "FULL_TABLE", 8)
    assert_placed(run, random.Random(0).sample(run.layers, len(run.layers)))
    assert max(sizes) < len(run.layers) ** 2 / 4


def test_a_layer_that_was_settled_wrongly_makes_the_optimizer_refused(run, monkeypatch):
    """The first layer is settled with the second's state, so the second is left with the first's."""
    shuffled = random.Random(0).sample(run.layers, len(run.layers))

    def settle_wrongly(*_):
        scores = fit_table.FitTable(np.array([1.5]), np.array([1.0]))
        return np.array([0]), np.array([shuffled.index(run.layers[1])]), scores

    monkeypatch.setattr(placement, "_settle", settle_wrongly)
    assert run.identify(shuffled).certainty is Certainty.UNKNOWN


@pytest.mark.parametrize("full_table", [8, 256], ids=["settling first", "in one table"])
def test_two_equal_states_are_not_placed_by_a_guess(run, monkeypatch, full_table):
    monkeypatch.setattr(placement, "FULL_TABLE", full_table)
    layers = random.Random(0).sample(run.layers, len(run.layers))
    assert run.identify([layers[1], *layers[1:]]).certainty is Certainty.UNKNOWN


def test_sketches_of_wide_layers_keep_their_cosine():
    """The values have a mean, which would add up if columns were put in bins without signs."""
    first, second = np.random.default_rng(0).normal(1, size=(2, 4, 3000)).astype("f4")
    cosine = np.vdot(first, second) / np.linalg.norm(first) / np.linalg.norm(second)
    assert np.vdot(sketch(first), sketch(second)) == pytest.approx(cosine, abs=0.1)


def test_alignment_tells_apart_layers_that_share_their_strongest_direction():
    chance = np.random.default_rng(0)
    shared = 3 * np.outer(np.ones(4), chance.normal(size=64))
    first, second = (sketch((shared + own).astype("f4")) for own in chance.normal(size=(2, 4, 64)))
    assert np.vdot(first, second) > 0.8
    np.testing.assert_allclose(alignments([first], [first, second, None]), [[1, 0.3, 0]], atol=0.15)


def test_single_pairs_score_as_they_do_in_the_table(run):
    fits = Fits(run.weights, [Slot({}, {})] * 2 + [run.slots[name] for name in with_bs(run.layers[1:])])
    layers, slots = run.layers[:6], [0, 2, 4, 8, 6, 10]
    for pairs, table in zip(
        fit_table.pair_scores(fits, layers, slots), fit_table.fit_table(fits, layers, slots), strict=True
    ):
        np.testing.assert_allclose(pairs, table.diagonal(), atol=1e-4)


def test_the_states_of_another_run_are_refused(run, tmp_path):
    other = Run(run.layers, run.weights, train(tmp_path, rank=4, seed=1).slots)
    assert other.identify(run.layers).certainty is Certainty.UNKNOWN


@pytest.mark.parametrize(("sharp_lead", "is_refused"), [(0.5, False), (0.1, True)])
def test_in_an_unknown_order_a_state_may_stand_out_by_its_sharp_score_alone(run, monkeypatch, sharp_lead, is_refused):
    monkeypatch.setattr(unordered, "sharp_table", lambda *_: (np.full((8, 8), 0.7), sharp_lead * np.eye(8)))
    assert unordered.fits_no_layer(list(run.slots.values()), run.weights) == is_refused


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


@pytest.mark.parametrize(("own", "is_decisive"), [([0.03, 0.94], False), ([0.03, 0.4], True)])
def test_a_swap_is_not_proved_while_one_layer_fits_its_own_state(own, is_decisive):
    """The first fits are those of two cross-attention layers in a healthy state of kohya's."""
    assert placement._is_decisive(np.array([1.59, 1.11]), np.array(own)) == is_decisive
