"""Twin runs in real processes under `ckptfix run`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.live.data import train as script
from tests.live.guard.test_run import LATEST, launcher
from tests.support import ROOT


def result(rank=0):
    return json.loads(Path(f"result-{rank}.json").read_text())


def test_a_run_that_is_killed_in_two_saves_with_a_limit_of_one_equals_its_twin(twin, forks):
    flags = ["--sampler", "buckets", "--accumulation", 2, "--samples", 20, "--limit", 1]
    command = ["run", "--", sys.executable, script.__file__, *flags, *LATEST]
    for step in (4, 9):
        assert forks(*command, "--stop_at", step, "--ends_with", "kill").status == -signal.SIGKILL
        assert Path(f"out/checkpoint-{step - 1}/random_states_0.pkl").exists()
    assert "step 8: continuing at batch 7 of 10" in forks(*command).stderr
    assert result()["weights"] == twin(*flags)["weights"]
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-12"]


def test_the_last_checkpoint_stays_until_the_script_has_added_its_own_files_to_the_next(forks):
    command = ["run", "--", sys.executable, script.__file__, "--limit", 1, "--ends_with", "kill before its note"]
    assert forks(*command, "--stop_at", 4).status == -signal.SIGKILL
    assert Path("out/checkpoint-3/note.json").exists()
    assert forks(*command, "--output_dir", "whole").status == 0
    assert [path.name for path in Path("whole").glob("checkpoint-*")] == ["checkpoint-12"]


def test_two_ranks_equal_their_twins_whichever_of_them_saves():
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}
    command = [sys.executable, *launcher("torchrun"), Path(__file__).with_name("two_ranks.py")]
    subprocess.run(command, env=environment, check=True, timeout=300)
    for rank in (0, 1):
        found = result(rank)
        assert [batch for part in found["parts"] for batch in part["seen"]] == found["twin"]["seen"]
        assert found["parts"][-1]["weights"] == found["twin"]["weights"]
        assert found["validating"]["weights"] == found["validating twin"]["weights"]
        assert found["one rank's data changed"]["seen"][0][0] == 0  # Both ranks start the epoch again.
