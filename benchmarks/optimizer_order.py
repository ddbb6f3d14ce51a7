"""How often ckptfix decides an optimizer's order rightly from the numbers alone, and how long that takes.

    python benchmarks/optimizer_order.py RUNS {tuning,held-out,scaling,fits}

Trains LoRAs, and keeps their checkpoints in the folder RUNS. Runs that are already there are reused.

  tuning    judges the runs on which the thresholds were chosen, as saved and disarranged in five ways
  held-out  does the same for other seeds and models, and downloads three pretrained ones
  scaling   times the placing of 152 and of 1,520 layers on three seeds, and judges shuffled samples of the latter
  fits      prints how well layers fit their own states and others', over 5,000 steps. This trains for 45 minutes
"""

import itertools
import json
import random
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ckptfix.core.checkpoint import Certainty, Name
from ckptfix.formats import detect
from ckptfix.models.optimizers import unordered
from ckptfix.models.optimizers.decide import Candidate, Order, SlotOrder, identify
from ckptfix.models.optimizers.fit import MISFIT, Fits, Slot

SEED = 300  # No threshold was chosen on this seed, or on those that follow it.
RATES = (1e-4, 1e-3, 1e-2)
STEPS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
TRIALS = ("As saved", "Old order", "Two kinds swapped", "All shuffled", "Two layers swapped", "From another run")
# Older releases had these layers of an attention module in this order, by model.
FLUX_ORDER = ("to_q", "to_k", "to_v", "add_k_proj", "add_v_proj", "add_q_proj", "to_out.0", "to_add_out")
OLD_ORDERS = {"SD": ("q_proj", "k_proj", "v_proj", "out_proj"), "Flux-6": FLUX_ORDER}
# One of these pairs is swapped in every block. In distilgpt2, no two kinds have the same shapes.
PAIRS = (
    *(("to_k", "to_v"), ("to_q", "to_k"), ("to_v", "to_out.0")),
    *(("k_proj", "v_proj"), ("q_proj", "k_proj"), ("c_attn", "c_proj")),
)


@dataclass(frozen=True)
class Run:
    """The settings of one training run."""

    model: str
    rank: int
    rate: float
    seed: int
    steps: tuple[int, ...]

    def folder(self, runs: Path, step: int) -> Path:
        return runs / self.model / f"rank{self.rank}-lr{self.rate:g}-seed{self.seed}" / f"checkpoint-{step}"

    def train(self, runs: Path) -> None:
        """Train the run, unless its last checkpoint is there."""
        if not (self.folder(runs, self.steps[-1]) / "order.json").exists():
            from optimizer_order_runs import train  # Judging needs no torch.

            train(self.model, self.rank, self.rate, self.seed, {step: self.folder(runs, step) for step in self.steps})


def series(model: str, ranks: Sequence[int], seed: int, last: int, rates: Sequence[float] = RATES) -> list[list[Run]]:
    """Return for each rank a run at each rate. They have different seeds, so each is "another run" for the next."""
    steps = tuple(step for step in STEPS if step <= last)
    return [[Run(model, rank, rate, seed + index, steps) for index, rate in enumerate(rates)] for rank in ranks]


SETS = {
    "tuning": [*series("SD", (1, 4, 16), 0, 200), *series("Flux-6", (1, 4, 16), 0, 200)],
    "held-out": [
        *series("SD", (1, 2, 4, 64), SEED, 50),
        *series("Flux-6", (1, 2, 4, 64), SEED, 50),
        *series("SD3", (1, 2, 4, 16), SEED, 50),
        *series("Llama", (1,), SEED, 200),
        *series("Llama", (4,), SEED, 1000),
        *series("DDPM", (1, 4, 16), SEED, 50, RATES[:2]),
        *series("distilgpt2", (1, 8), SEED, 50, RATES[:2]),
        *series("SmolLM2", (4, 16), SEED, 50, RATES[:2]),
    ],
}


class Saved:
    """A checkpoint, with the order that its parameters had in the live model."""

    def __init__(self, folder: Path) -> None:
        self.order = tuple(Name(*name) for name in json.loads((folder / "order.json").read_text()))
        tensors = detect.read(folder / "weights.safetensors").tensors
        self.weights = {name: tensors[str(name)] for name in self.order}
        optimizer = detect.read(folder / "optimizer.bin").value
        group = optimizer["param_groups"][0]
        self.slots = [Slot(optimizer["state"].get(slot, {}), group) for slot in group["params"]]
        self.layers = self.order[::2]

    def slots_in(self, order: Order) -> list[Slot]:
        """Return the slots of an optimizer that has the parameters in this order."""
        by_name = dict(zip(self.order, self.slots, strict=True))
        return [by_name[name] for name in order]


def with_bs(layers: Iterable[Name]) -> Order:
    return tuple(name for layer in layers for name in (layer, layer.sibling("lora_B")))


def old_order(layers: Sequence[Name], kinds: Sequence[str]) -> Order:
    """Return the order in which the layers of each attention module come as in `kinds`."""

    def module_and_place(layer: Name) -> tuple[str, int]:
        places = (place for place, kind in enumerate(kinds) if layer.module.endswith(f".{kind}"))
        place = next(places, None)
        return (layer.module, 0) if place is None else (layer.module.removesuffix(kinds[place]), place)

    modules = itertools.groupby(layers, lambda layer: module_and_place(layer)[0])
    return with_bs(layer for _, members in modules for layer in sorted(members, key=module_and_place))


def with_kinds_swapped(layers: Sequence[Name], first: str, second: str) -> Order:
    swaps = {}
    for layer in layers:
        if (other := layer._replace(module=layer.module.removesuffix(first) + second)) in layers:
            swaps |= {layer: other, other: layer}
    return with_bs(swaps.get(layer, layer) for layer in layers)


def disarranged(saved: Saved, old: Order, chance: random.Random) -> Iterator[Order]:
    """Yield the optimizer's true order in each trial but the last."""
    layers = saved.layers
    yield from (saved.order, old)
    yield chance.choice([order for pair in PAIRS if (order := with_kinds_swapped(layers, *pair)) != saved.order])
    yield with_bs(chance.sample(layers, len(layers)))
    shapes = {layer: [saved.weights[name].shape for name in with_bs([layer])] for layer in layers}
    first, second = chance.choice([(a, b) for a, b in itertools.combinations(layers, 2) if shapes[a] == shapes[b]])
    yield with_bs({first: second, second: first}.get(layer, layer) for layer in layers)


def outcome(found: SlotOrder, truth: Order | None, today: Order) -> str:
    """Return right, warned (and left alone), refused (as not matching), missed (left as it is) or misplaced."""
    if not found.certainty.has_names:
        return "refused"
    if found.certainty is Certainty.ASSUMED:
        return "warned"
    return "right" if found.order == truth else "missed" if found.order == today else "misplaced"


def judge(model: str, saved: Saved, other: Saved, chance: random.Random) -> Iterator[tuple[str, str]]:
    """Yield each trial with its outcome."""
    old = old_order(saved.layers, OLD_ORDERS.get(model, ()))
    candidates = [Candidate(saved.order), Candidate(old)]
    for trial, truth in zip(TRIALS, [*disarranged(saved, old, chance), None], strict=True):
        if trial != "Old order" or model in OLD_ORDERS:
            slots = saved.slots_in(truth) if truth else other.slots
            yield trial, outcome(identify(slots, saved.weights, candidates, use_numbers=True), truth, saved.order)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows]), end="\n\n")


def reliability(runs: Path, all_series: list[list[Run]]) -> None:
    """Print the outcomes of the trials, by model and rank."""
    table: dict[tuple[str, str], dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    unknown_order: Counter[str] = Counter()
    for run in itertools.chain(*all_series):
        run.train(runs)
    for alike in all_series:
        for run, other_run in zip(alike, alike[1:] + alike[:1], strict=True):
            ranks = "1-2" if run.rank < 4 else "4+"
            for step in run.steps:
                saved, other = Saved(run.folder(runs, step)), Saved(other_run.folder(runs, step))
                chance = random.Random(str(run.folder(Path(), step)))
                for trial, result in judge(run.model, saved, other, chance):
                    table[ranks, run.model][trial][result] += 1
                for whose, slots in (("its own", saved.slots), ("another run's", other.slots)):
                    verdict = unordered.check(slots, saved.weights, "", use_numbers=True).certainty
                    unknown_order[
                        f"rank {ranks}, {whose}, {'refused' if verdict is Certainty.UNKNOWN else 'kept'}"
                    ] += 1
    rows = [
        [*key, *(", ".join(f"{number} {result}" for result, number in row[trial].most_common()) for trial in TRIALS)]
        for key, row in sorted(table.items())
    ]
    print_table(["Rank", "Model", *TRIALS], rows)
    print(f"In an order that is not known: {dict(sorted(unknown_order.items()))}")


def timed(trials: Sequence[tuple[Saved, Order]]) -> list[tuple[float, str]]:
    """Return for each optimizer the least CPU seconds of five calls of `identify`, and their outcome.

    The optimizers take turns, so that a change in the machine's load affects them alike.
    """
    results = defaultdict(list)
    for _, (index, (saved, truth)) in itertools.product(range(5), enumerate(trials)):
        slots, start = saved.slots_in(truth), time.process_time()
        found = identify(slots, saved.weights, [Candidate(saved.order)], use_numbers=True)
        results[index].append((time.process_time() - start, outcome(found, truth, saved.order)))
    return [min(calls) for calls in results.values()]


def shuffled_samples(saved: Saved) -> Counter[str]:
    """Return the outcomes for 100 random samples of 100 layers, each shuffled."""
    chance, outcomes = random.Random(0), Counter[str]()
    for _ in range(100):
        layers = chance.sample(saved.layers, 100)
        today, truth = with_bs(layers), with_bs(chance.sample(layers, len(layers)))
        weights = {name: saved.weights[name] for name in today}
        outcomes[
            outcome(identify(saved.slots_in(truth), weights, [Candidate(today)], use_numbers=True), truth, today)
        ] += 1
    return outcomes


def scaling(runs: Path) -> None:
    """Print the CPU time for 152 and 1,520 layers."""
    rows, swaps = [], {"Llama": ("k_proj", "v_proj"), "Wide": ("gate", "value")}
    for model, seed in itertools.product(swaps, range(SEED, SEED + 3)):
        trials = defaultdict(list)
        for size in (152, 1520):
            run = Run(f"{model}-{size}", 4, 1e-4, seed, (20,))
            run.train(runs)
            saved = Saved(run.folder(runs, 20))
            trials["As saved"].append((saved, saved.order))
            trials["Two kinds swapped"].append((saved, with_kinds_swapped(saved.layers, *swaps[model])))
            trials["All shuffled"].append((saved, with_bs(random.Random(seed).sample(saved.layers, size))))
        print(f"{model}, seed {seed}, shuffled samples: {dict(shuffled_samples(saved))}")
        for trial, sizes in trials.items():
            (few, few_result), (many, many_result) = timed(sizes)
            times = [f"{few:.3f} s, {few_result}", f"{many:.2f} s, {many_result}", f"{many / few:.1f} x"]
            rows.append([model, trial, seed, *times])
    print_table(["Model", "Optimizer", "Seed", "152 layers", "1,520 layers", "Ratio"], sorted(rows))


def own_and_other_fits(saved: Saved) -> Iterator[tuple[float, float]]:
    """Yield each layer's fit with its own state, and with that of the next layer of its shape."""
    fits, count = Fits(saved.weights, saved.slots), len(saved.layers)
    for index, layer in enumerate(saved.layers):
        others = (fits.score(layer, 2 * ((index + ahead) % count)) for ahead in range(1, count))
        own, other = fits.score(layer, 2 * index), next((fit for fit in others if fit not in (None, MISFIT)), None)
        if own is not None and other is not None:
            yield own, other


def median_fits(runs: Path) -> None:
    """Print the median fits by step and rate, with the percentiles at which the two come closest."""
    scores, steps = defaultdict(list), (2, 20, 200, 1000, 5000)
    for model, rank, rate in itertools.product(("SD", "Flux"), (1, 4, 16, 64), RATES):
        run = Run(model, rank, rate, 0, STEPS)
        run.train(runs)
        for step in steps:
            scores[step, rate] += own_and_other_fits(Saved(run.folder(runs, step)))

    def spread(step: int, rate: float) -> str:
        own, other = np.percentile(scores[step, rate], (10, 50, 90), axis=0).T
        return f"{own[1]:.2f} ({own[0]:.2f}) / {other[1]:.2f} ({other[2]:.2f})".replace("-0.00", "0.00")

    rows = [[step, *(spread(step, rate) for rate in RATES)] for step in steps]
    print_table(["Step", *(f"Rate {rate:g}" for rate in RATES)], rows)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, "scaling"]:
            scaling(Path(folder))
        case [folder, "fits"]:
            median_fits(Path(folder))
        case [folder, name] if name in SETS:
            reliability(Path(folder), SETS[name])
        case _:
            sys.exit(__doc__)
