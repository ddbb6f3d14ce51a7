"""The Trainer saves into an earlier run's folder without clearing it."""

from pathlib import Path

import ckptfix
from tests.support import Report
from tests.trainers.transformers import train
from tests.trainers.transformers.runs import ending, resumed, stopped

OUT, FOLDER = Path("out"), Path("out/checkpoint-2")


def test_a_whole_model_beside_an_earlier_runs_adapter_resumes():
    stopped("lora", OUT, 2)
    for file in stopped("full", Path("other"), 2).iterdir():
        file.replace(FOLDER / file.name)
    report = Report("repair", FOLDER, "--lossy")
    assert (report.exit_code, report["written"]) == (0, [])
    assert resumed("full", FOLDER, callbacks=[ckptfix.TrainerCallback()]) == ending("full")


def test_an_earlier_runs_optimizer_beside_weights_that_were_saved_alone_does_not_pass():
    stopped("full", OUT, 2)
    train.finish(OUT, train.model(seed=1), max_steps=2, save_only_model=True)
    report = Report("inspect", FOLDER)
    assert (report.exit_code, "state-leftover" in report.codes) == (1, True)
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (FOLDER / name).unlink()
    assert (Report("repair", FOLDER).exit_code, Report("inspect", FOLDER).exit_code) == (0, 0)
