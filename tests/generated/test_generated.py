import subprocess
import sys
from dataclasses import replace

import pytest

from tests.generated import recipes
from tests.generated.damages import DAMAGES
from tests.generated.mirror import what_goes_wrong
from tests.generated.runs import Training
from tests.stack import needs
from tests.support import ROOT

TWIN = Training({step: 1 / step for step in range(1, 7)}, "the twin's", is_finite=True, settings=[{"lr": 0.1}])
RESUMED = replace(TWIN, losses={5: 1 / 5, 6: 1 / 6})
DRIFTED = replace(RESUMED, losses={5: 1 / 5, 6: 0.5}, weights="other")


def test_the_quick_sample_has_every_value_of_every_axis():
    sampled = set().union(*(recipes.draw(seed).values() for seed in recipes.covering_seeds()))
    every = {(axis, value) for axis, values in recipes.AXES.items() for value in values}
    assert every - sampled == {("optimizer", name) for name in recipes.BITSANDBYTES}


@pytest.mark.parametrize(
    ("training", "reported", "is_wrong"),
    [
        (RESUMED, [], False),
        (DRIFTED, [], True),
        (replace(RESUMED, weights="other"), [], True),
        (TWIN, [], True),  # It started again from step 0.
        (DRIFTED, ["warm-start"], False),
        (DRIFTED, ["scaler-missing"], True),  # This run has no scaler.
        (replace(DRIFTED, losses={5: 0.5, 6: 0.5}), ["warm-start"], True),
        (replace(DRIFTED, losses={5: 0.5, 6: 0.5}), ["random-state-missing"], False),
        (replace(DRIFTED, settings=[{"lr": 0.2}]), ["warm-start"], True),
        (replace(DRIFTED, is_finite=False), ["warm-start"], True),
        (Training({}, error="KeyError"), ["warm-start"], True),
    ],
)
def test_a_resume_may_differ_from_its_twin_only_as_reported(training, reported, is_wrong):
    report = {"findings": [{"code": code} for code in reported]}
    recipe = replace(recipes.draw(0), precision="fp32")
    assert bool(what_goes_wrong(training, TWIN, report, recipe)) == is_wrong


@needs("diffusers", "0.34", "a LoRA's header")
@pytest.mark.skipif(sys.platform != "linux", reason="the runs are forks of a process that has imported torch")
def test_ckptfix_harms_no_healthy_run_and_passes_no_damaged_one():
    """The runs are forked from a process of their own, since other tests leave the hook's patches in this one."""
    command = [sys.executable, ROOT / "benchmarks/generated_runs.py", "--sample"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"runs: {len(recipes.covering_seeds())}, excluded: 0," in result.stdout, result.stdout
    assert [name for name in DAMAGES if f" damage {name}\n" not in result.stdout] == []
