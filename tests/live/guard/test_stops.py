"""Scripts that catch the hook's stops, and then delete checkpoints or train on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from ckptfix import ResumeError
from ckptfix.live.guard.latest import CHOICE
from tests.live.guard.test_habits import adam, plain, start, steps
from tests.support import contents

OUT = Path("out")


def saved_run(saves=3):
    accelerator, model, optimizer = plain(None, is_guarded=False)
    for number in range(1, saves + 1):
        steps(accelerator, model, optimizer)
        accelerator.save_state(OUT / f"checkpoint-{2 * number}")
    return model


def wider():
    accelerator, _ = start()
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))
    return accelerator, *accelerator.prepare(model, adam(model))


def resume_or_delete(accelerator, caught=Exception):
    for folder in sorted(OUT.glob("checkpoint-*"), reverse=True):
        try:
            accelerator.load_state(folder)
        except caught:
            shutil.rmtree(folder, ignore_errors=True)
        else:
            return folder.name
    return None


def cut(folder):
    os.truncate(folder / "optimizer.bin", 500)


@pytest.mark.parametrize("caught", [Exception, RuntimeError, OSError])
def test_a_script_falls_back_from_a_damaged_checkpoint_which_is_kept_aside(caught):
    saved_run()
    cut(OUT / "checkpoint-6")
    accelerator, model, optimizer = plain(None)
    assert resume_or_delete(accelerator, caught) == "checkpoint-4"
    steps(accelerator, model, optimizer)
    assert sorted(path.name for path in OUT.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    assert list(OUT.glob(".ckptfix/**/checkpoint-6/model.safetensors"))
    shutil.rmtree(OUT / "checkpoint-2")  # Rotation works again.
    assert not (OUT / "checkpoint-2").exists()


def test_a_script_whose_only_save_is_damaged_may_delete_it_and_start_again():
    saved_run(saves=1)
    cut(OUT / "checkpoint-2")
    accelerator, model, optimizer = plain(None)
    assert resume_or_delete(accelerator) is None
    steps(accelerator, model, optimizer)
    accelerator.save_state(OUT / "checkpoint-2")


def test_wrong_flags_cost_no_checkpoint_and_training_does_not_start_again():
    saved_run()
    before = contents(OUT)
    accelerator, model, optimizer = wider()
    assert resume_or_delete(accelerator) is None
    shutil.rmtree(OUT)
    with pytest.raises(ResumeError, match="other shapes"):
        resume_or_delete(accelerator)  # A loop that lists the folder again would never end.
    with pytest.raises(ResumeError, match="other shapes"):
        steps(accelerator, model, optimizer)
    with pytest.raises(ResumeError, match="other shapes"):
        optimizer.step()
    with pytest.raises(ResumeError, match="may not save among those"):
        wider()[0].save_state(OUT / "checkpoint-2")
    assert contents(OUT) == before


@pytest.mark.parametrize(
    "delete",
    [
        lambda folder: (folder / "optimizer.bin").unlink(),
        lambda folder: subprocess.run(["rm", "-rf", folder], check=False),
        lambda folder: os.system(f"rm -r '{folder}'"),
    ],
)
def test_other_ways_of_deleting_are_refused(delete):
    saved_run(saves=1)
    before = contents(OUT)
    with pytest.raises(ResumeError):
        wider()[0].load_state(OUT / "checkpoint-2")
    with pytest.raises(ResumeError, match="other shapes"):
        delete(OUT / "checkpoint-2")
    assert contents(OUT) == before


def test_the_user_of_a_notebook_who_has_seen_the_stop_may_delete(monkeypatch):
    saved_run(saves=1)
    with pytest.raises(ResumeError) as stop:
        wider()[0].load_state(OUT / "checkpoint-2")
    monkeypatch.setattr(sys, "last_value", stop.value, raising=False)
    shutil.rmtree(OUT)
    assert not OUT.exists()


def test_a_loop_that_skips_every_error_is_ended():
    saved_run(saves=1)
    accelerator, model, optimizer = wider()
    resume_or_delete(accelerator)

    def train():
        for _ in range(100):
            try:
                steps(accelerator, model, optimizer)
            except Exception:
                continue

    with pytest.raises(SystemExit):
        train()


@pytest.mark.parametrize("how", ["load_state", "from memory"])
def test_a_run_that_recovers_from_nan_goes_on(how):
    accelerator, model, optimizer = plain("out/checkpoint-2")
    good = {key: value.clone() for key, value in model.state_dict().items()}
    model[0].weight.data.fill_(torch.nan)
    with pytest.raises(ResumeError, match="NaN"):
        accelerator.save_state(OUT / "checkpoint-4")
    if how == "load_state":
        accelerator.load_state(OUT / "checkpoint-2")
    else:
        model.load_state_dict(good)
    steps(accelerator, model, optimizer)
    accelerator.save_state(OUT / "checkpoint-4")


def test_a_secret_in_a_loaders_error_is_not_printed_back(capsys):
    def refuse(*_):
        raise OSError("401 for the key 0123abcd0123abcd")

    sys.argv[1:] = ["--wandb_api_key", "0123abcd0123abcd"]
    accelerator, *_ = plain("out/checkpoint-2")
    accelerator.register_load_state_pre_hook(refuse)
    with pytest.raises(OSError, match="401") as stop:
        accelerator.load_state(OUT / "checkpoint-2")
    assert "0123abcd" not in str(stop.value) + capsys.readouterr().err


def test_a_refused_checkpoint_is_kept_when_the_run_saves_under_its_name_and_the_new_one_is_whole():
    saved_run(saves=2)
    cut(OUT / "checkpoint-4")
    accelerator, *_ = plain(None)
    with pytest.raises(ResumeError):
        accelerator.load_state(OUT / "checkpoint-4")
    accelerator.load_state(OUT / "checkpoint-2")
    (OUT / "checkpoint-4/step.json").write_text("4")
    accelerator.save_state(OUT / "checkpoint-4")
    assert (OUT / "checkpoint-4/step.json").exists()
    assert next(OUT.glob(".ckptfix/**/checkpoint-4/optimizer.bin")).stat().st_size == 500


def test_a_checkpoint_that_does_not_exist_is_no_reason_to_start_again():
    saved_run(saves=1)
    CHOICE.run, CHOICE.asked = OUT.absolute(), "checkpoint-20"
    with pytest.raises(ResumeError, match="would start again at step 0"):
        steps(*plain(None))
