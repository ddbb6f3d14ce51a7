"""Plain values that a script changes as it trains. The hook names one if, and only if, the resume differs for it."""

import ast
import runpy
import textwrap
from pathlib import Path

import pytest

from ckptfix.live.data import liveness
from tests.live.data.conftest import UNCHECKED

SCRIPT = """
import copy, os, types, torch
from tests.live.data.test_own_state import Samples, start
accelerator, loader, model, optimizer = start(Samples(), 1)
step = 0
if os.path.exists("out/checkpoint-8"):
    accelerator.load_state("out/checkpoint-8")
    step = 8
{before}
for epoch in range(step // 6, 3):
    {top}
    for batch in loader:
        if {skips}:
            continue
        accelerator.backward({loss})
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        {in_step}
        if step == 8 and stop:
            accelerator.save_state("out/checkpoint-8")
        if step == stop:
            raise SystemExit
{after_epoch}
{at_end}
"""
CURRICULUM = """
class Curriculum:
    def __init__(self):
        self.floor, self.calls, self.last = 0.0, 0, 0.0
    def advance(self, floor):
        self.floor = floor
    def __call__(self, value):
        self.calls += 1
        self.last = value.item()
        return (value - self.floor).square()
curriculum = Curriculum()
"""
WITH_CURRICULUM = {"before": CURRICULUM, "loss": "curriculum(model(batch).mean())"}
LOST = {
    "`clip.max_val`": {
        "before": "clip = torch.nn.Hardtanh(-9.0, 9.0)",
        "loss": "clip(model(batch)).square().mean()",
        "after_epoch": "if epoch == 0: clip.max_val = 0.01",
    },
    "`curriculum.floor`": {**WITH_CURRICULUM, "after_epoch": "curriculum.advance(0.5) if epoch == 0 else None"},
    "`floor`": {
        "before": "floor = 0.0\ndef loss_of(batch): return (model(batch).mean() - floor).square()",
        "loss": "loss_of(batch)",
        "after_epoch": "globals().update(floor=0.5)",
    },
    "`args.floor`": {
        "before": "args = types.SimpleNamespace(floor=0.0)\ndef loss_of(x, cfg): return (x - cfg.floor).square()",
        "loss": "loss_of(model(batch).mean(), args)",
        "after_epoch": "args.floor = 0.5",
    },
    "`misses`": {
        "before": "misses = 0",
        "after_epoch": "misses = misses + 1\nif misses == 2: optimizer.param_groups[0]['lr'] /= 2",
    },
    "`best` and `kept`": {
        "before": "best, kept = 9, None",
        "after_epoch": "if epoch < best: best, kept = epoch, copy.deepcopy(model.state_dict())",
        "at_end": "model.load_state_dict(kept)",
    },
}
HARMLESS = [
    WITH_CURRICULUM,
    {**WITH_CURRICULUM, "loss": "(curriculum.advance(step / 9), curriculum(model(batch).mean()))[1]"},
    {
        "before": "floor = 0.5 * (step > 6)",
        "loss": "(model(batch).mean() - floor).square()",
        "after_epoch": "floor = 0.5",
    },
    {"top": "ramp = epoch / 20", "loss": "(model(batch).mean() - ramp).square()"},
    {"top": "optimizer.param_groups[0]['lr'] = 0.1 / (epoch + 1)"},
    {"before": "images = []", "after_epoch": "images.append(torch.ones(3, 3))", "at_end": "print(images)"},
    {"before": "best = 9", "after_epoch": "if epoch < best: best = epoch", "at_end": "print(best)"},
    {"before": "args = types.SimpleNamespace(seen=0)", "after_epoch": "args.seen = step"},
]


def trained(stop, after_epoch="", **parts):
    usual = {
        "before": "",
        "top": "",
        "in_step": "",
        "skips": "False",
        "loss": "model(batch).square().mean()",
        "at_end": "",
    }
    Path("script.py").write_text(SCRIPT.format(after_epoch=textwrap.indent(after_epoch, "    "), **usual | parts))
    try:
        return runpy.run_path(str(Path("script.py").absolute()), {"stop": stop}, "__main__")["model"].weight.tolist()
    except SystemExit:
        return None


@pytest.mark.parametrize("stop", [8, 9])
@pytest.mark.parametrize(("names", "parts"), [*LOST.items(), *((None, parts) for parts in HARMLESS)])
def test_a_value_is_named_just_if_the_resume_differs_for_it(capsys, stop, names, parts):
    twin = trained(None, **parts)
    trained(stop, **parts)
    assert (trained(None, **parts) == twin) == (names is None)
    caveat = f"; the script had changed {names}, and the resume has not restored that" if names else ""
    caveat = caveat or (UNCHECKED if stop == 8 else "")
    assert f"continuing at batch 3 of 6{caveat}\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    "ending",
    [
        "if bad > 1: accelerator.set_trigger()\nif accelerator.check_trigger(): break",
        "done = bad > 1\nif done: break",
    ],
)
def test_a_lost_count_for_early_stopping_is_named_however_the_script_stops(capsys, ending):
    parts = {"before": "bad = 0", "after_epoch": f"bad += 1\n{ending}"}
    twin = trained(None, **parts)
    trained(9, **parts)
    assert trained(None, **parts) != twin
    assert "`bad`" in capsys.readouterr().err


def test_a_batch_that_the_script_keeps_for_its_rate_is_named_although_one_line_tests_and_sets_it(capsys):
    parts = {
        "before": "kept = None",
        "in_step": "if kept is None: kept = batch",
        "after_epoch": "optimizer.param_groups[0]['lr'] = 0.01 + kept.mean().item() / 10",
    }
    twin = trained(None, **parts)
    trained(10, **parts)
    assert trained(None, **parts) != twin
    assert "carries `kept` from step to step" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "before", "in_step"),
    [
        (
            "bar.n",
            "import io, tqdm; bar = tqdm.tqdm(file=io.StringIO())",
            "bar.update(1)\n        if bar.n == 11: break",
        ),
        ("calls", "import itertools; calls = itertools.count(1)", "if next(calls) == 11: torch.rand(1)"),
        (None, "import itertools; calls = itertools.count(step + 1)", "if next(calls) == 11: torch.rand(1)"),
    ],
)
def test_a_count_that_a_library_keeps_is_named_just_if_it_is_lost(capsys, name, before, in_step):
    twin = trained(None, before=before, in_step=in_step)
    trained(9, before=before, in_step=in_step)
    assert (trained(None, before=before, in_step=in_step) == twin) == (name is None)
    caveat = f"; the script trains with `{name}`, which the resume has not restored" if name else ""
    assert f"continuing at batch 3 of 6{caveat}\n" in capsys.readouterr().err


def test_a_list_that_a_function_uses_up_is_named_although_the_first_loss_is_the_same(capsys):
    before = "pool = []\ndef take():\n    if not pool: pool.extend([3, 2, 1, 1, 1, 1 + torch.rand(1).item() // 2, 1])\n"
    parts = {"before": f"{before}    return pool.pop()", "loss": "model(batch).square().mean() * take()"}
    twin = trained(None, **parts)
    trained(9, **parts)
    assert trained(None, **parts) != twin
    assert "the script had changed `pool`" in capsys.readouterr().err


AVERAGE = """
class Mean:
    def __init__(self):
        self.sums = {"weight": model.weight.detach().clone()}
    def add(self):
        self.sums["weight"] = (self.sums["weight"] + model.weight.detach()) / 2
mean = Mean()
"""
DROPPING = """
def collate(samples):
    for sample in samples:
        if torch.rand(1) < 0.4:
            sample["x"] = torch.zeros(4)
    return torch.stack([sample["x"] for sample in samples])
loader = torch.utils.data.DataLoader([{"x": torch.ones(4)} for _ in range(12)], 2, collate_fn=collate)
"""
LEVELS = """
import itertools
class Levels:
    def __init__(self):
        self.each = itertools.cycle([1, 2, 3, 4, 5])
    def draw(self):
        return next(self.each)
levels = Levels()
"""
OTHER_STATE = {
    "`mean.sums`": {
        "before": AVERAGE,
        "after_epoch": "mean.add()",
        "at_end": "model.weight.data = mean.sums['weight']",
    },
    "`slow`": {
        "before": "slow = copy.deepcopy(model).requires_grad_(False)",
        "after_epoch": "slow.weight.lerp_(model.weight.detach(), 0.5)",
        "at_end": "model = slow",
    },
    "`ramp`": {"top": "ramp = step / 20", "loss": "(model(batch).mean() - ramp).square()"},
    "another learning rate": {
        "before": "def set_rate(rate): optimizer.param_groups[0]['lr'] = rate",
        "top": "set_rate(0.1 / (step + 1))",
    },
    "`others`": {
        "top": "others = [{'x': torch.rand(4)} for _ in range(6)]",
        "loss": "model(batch + others[step % 6]['x']).square().mean()",
    },
    "`dataset`": {"before": DROPPING},
    "`levels.each`": {"before": LEVELS, "loss": "model(batch * levels.draw()).square().mean()"},
    "`noise`": {
        "before": "noise = {}",
        "loss": "model(batch + noise.setdefault(step % 3, torch.rand(4))).square().mean()",
    },
    "gradient hooks": {"in_step": "if step == 5: model.weight.register_hook(lambda gradient: -gradient)"},
    "`rate`": {"before": "rate = 0.1", "after_epoch": "optimizer.param_groups[0]['lr'] = rate = rate / 2"},
}


@pytest.mark.parametrize(("named", "parts"), OTHER_STATE.items())
def test_a_lost_copy_of_the_weights_or_another_value_for_the_epoch_is_named_without_a_later_step(capsys, named, parts):
    twin = trained(None, **parts)
    trained(8, **parts)
    assert trained(None, **parts) != twin
    assert named in capsys.readouterr().err.partition("continuing at batch 3 of 6; ")[2]


@pytest.mark.parametrize(
    ("method", "skips"),
    [("def had", "place.had()"), ("def __call__", "place()"), ("@property\n    def had", "place.had")],
)
def test_a_script_that_asks_an_object_which_batches_to_pass_over_does_not_skip_twice(capsys, method, skips):
    source = f"""
class Place:
    seen, done = 0, step % 6
    {method}(self):
        self.seen += 1
        return self.seen <= self.done
place = Place()
"""
    twin = trained(None, before=source, skips=skips)
    trained(9, before=source, skips=skips)
    assert trained(None, before=source, skips=skips) == twin
    assert "continuing at batch 3 of 6\n" in capsys.readouterr().err


@pytest.mark.parametrize(("divisor", "is_left_alone"), [("len(loader)", True), ("seen", False)])
def test_an_epoch_is_not_cut_short_if_its_summed_loss_would_pass_for_the_best(capsys, divisor, is_left_alone):
    parts = {
        "before": "best = 9",
        "top": "total = seen = 0",
        "in_step": "total += 1.0; seen += 1",
        "after_epoch": f"mean = total / {divisor}\nif mean < best: best = mean; torch.save(model.bias, 'best.pt')",
    }
    trained(9, **parts)
    trained(None, **parts)
    assert ("picks its best checkpoint by `total`" in capsys.readouterr().err) == is_left_alone


@pytest.mark.parametrize("dropped", [1, 4], ids=["one batch", "the rest of the epoch"])
def test_batches_that_the_script_drops_just_after_its_save_keep_their_random_numbers(capsys, dropped):
    before = f"drops = [1] * {dropped}\ndef is_bad(): return torch.rand(1) < 2 and step == 8 and drops and drops.pop()"
    twin = trained(None, before=before, skips="is_bad()")
    trained(10, before=before, skips="is_bad()")
    assert trained(None, before=before, skips="is_bad()") == twin
    assert "continuing at batch 3 of 6\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("seeds", "is_exact"), [("itertools.count(step // 6)", True), ("(seed for seed in range(step // 6, 9))", False)]
)
def test_a_sampler_that_takes_its_seeds_from_an_iterator_is_not_put_an_epoch_ahead(capsys, seeds, is_exact):
    before = f"""
import itertools, random
class Order:
    def __init__(self):
        self.seeds = {seeds}
    def __iter__(self):
        yield from random.Random(next(self.seeds)).sample(range(12), 12)
loader = torch.utils.data.DataLoader(Samples(), 2, sampler=Order())
"""
    twin = trained(None, before=before)
    trained(9, before=before)
    assert (trained(None, before=before) == twin) == is_exact
    assert ("an iterator that can't be wound back" not in capsys.readouterr().err) == is_exact


@pytest.mark.parametrize(
    ("source", "read"),
    [
        ("a = b\nc = a", {"b"}),
        ("a += 1", {"a"}),
        ("if b:\n a = 1\nc = a", {"a", "b"}),
        ("if b:\n a = 1\nelse:\n a = 2\nc = a.size", {"b"}),
        ("for a in b:\n c.size = a\nd = c.size", {"b", "c"}),
    ],
)
def test_a_variable_counts_as_read_unless_it_is_certain_to_be_set_first(source, read):
    assert liveness.read_before_set(ast.parse(source).body) == read
