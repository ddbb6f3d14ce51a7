"""Checkpoints of transformers' Trainer and of kohya, up to the Hub and down again."""

import shlex
from pathlib import Path

import pytest
import torch

from tests.live.guard.conftest import in_own_folder  # noqa: F401
from tests.support import Report, cli, contents, editing
from tests.trainers import foreign_runs
from tests.trainers.transformers import train
from tests.trainers.transformers.runs import KOHYA, ending, stopped


def steps(hub):
    return [
        line.strip() for line in hub.repos["me/run"].files()["README.md"].decode().splitlines() if line[:4] == "    "
    ]


def test_the_cards_steps_resume_a_trainer_and_its_token_stays_here(hub, tmp_path):
    folder = stopped("lora", tmp_path / "first", 2)
    with editing(folder / "training_args.bin") as arguments:
        arguments.hub_token, arguments.output_dir = "hf_not_for_others", str(folder.parent)
    assert Report("upload", folder, "me/run").exit_code == 0
    sent = b"".join(hub.repos["me/run"].files().values())
    assert (b"hf_not_for_others" in sent, str(tmp_path).encode() in sent) == (False, False)
    assert Report("inspect", "hf://me/run")["verdict"] == "resumes"

    download, call = steps(hub)
    assert cli(*shlex.split(download)[1:]).exit_code == 0
    assert torch.load("out/checkpoint-2/training_args.bin", weights_only=False).learning_rate == 0.01
    trainer = train.trainer("out", train.model({}, seed=1))
    exec(call)
    assert train.result(trainer) == ending("lora")


def test_the_cards_steps_fetch_a_kohya_state_to_where_they_resume_it(hub):
    assert Report("upload", KOHYA, "me/run").exit_code == 0
    download, training = map(shlex.split, steps(hub))
    assert cli(*download[1:]).exit_code == 0
    assert Report("inspect", training[training.index("--resume") + 1], "--strict").exit_code == 0


@pytest.mark.parametrize("sample", [foreign_runs.ai_toolkit, foreign_runs.onetrainer, foreign_runs.simpletuner])
def test_another_trainers_checkpoint_comes_back_whole(tmp_path, sample):
    folder = sample(tmp_path / "mylora")
    assert Report("upload", folder, "me/run").exit_code == 0
    assert Report("inspect", f"hf://me/run/{folder.name}")["verdict"] == "resumes"
    report = Report("download", f"hf://me/run/{folder.name}", tmp_path / "again")
    assert (report["verdict"], contents(Path(report["path"]))) == ("resumes", contents(folder))
