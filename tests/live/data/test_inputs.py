"""Plain values that a script changes as it trains. The hook names one if, and only if, the resume differs for it."""

import ast
import runpy
import textwrap
from pathlib import Path

import pytest

from ckptfix.live.data import liveness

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
    for batch in loader:
        accelerator.backward({loss})
        optimizer.step()
        optimizer.zero_grad()
        step += 1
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
    {"before": "best = 9", "after_epoch": "if epoch < best: best = epoch", "at_end": "print(best)"},
    {"before": "args = types.SimpleNamespace(seen=0)", "after_epoch": "args.seen = step"},
]


def trained(stop, before="", loss="model(batch).square().mean()", after_epoch="", at_end=""):
    source = SCRIPT.format(before=before, loss=loss, after_epoch=textwrap.indent(after_epoch, "    "), at_end=at_end)
    Path("script.py").write_text(source)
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
    assert f"continuing at batch 3 of 6{caveat}\n" in capsys.readouterr().err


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
