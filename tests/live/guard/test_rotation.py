"""A save never costs the only good checkpoint."""

import errno
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

import ckptfix
from ckptfix.live.guard import latest, rotation
from ckptfix.store import aside
from tests.support import Report, cli


def trained(**options):
    accelerator = Accelerator(cpu=True, **options)
    ckptfix.guard(accelerator)
    model = torch.nn.Linear(2, 2)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))

    def step():
        accelerator.backward(model(torch.ones(2)).sum())
        optimizer.step()

    step()
    return accelerator, step


def failing(accelerator):
    return accelerator.register_save_state_pre_hook(lambda *_: 1 / 0)


def names(folder="out"):
    return sorted(path.name for path in Path(folder).iterdir() if any(path.iterdir()))


def test_a_deletion_in_another_thread_is_held_too():
    accelerator, step = trained()
    accelerator.save_state("out/checkpoint-1")
    step()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(shutil.rmtree, "out/checkpoint-1").result()
    assert names() == ["checkpoint-1"]
    accelerator.save_state("out/checkpoint-2")
    assert names() == ["checkpoint-2"]


def test_the_last_checkpoint_outlasts_a_save_that_fails_and_goes_after_one_that_succeeds():
    accelerator, step = trained()
    accelerator.save_state("out/checkpoint-1")
    step()
    hook = failing(accelerator)
    shutil.rmtree("out/checkpoint-1")
    with pytest.raises(ZeroDivisionError):
        accelerator.save_state("out/checkpoint-2")
    step()
    assert Report("inspect", "out/checkpoint-1")["verdict"] == "resumes"
    hook.remove()
    accelerator.save_state("out/checkpoint-3")
    assert names() == ["checkpoint-3"]


@pytest.mark.parametrize(("is_by_rmtree", "warnings"), [(True, 0), (False, 1)])
def test_a_deletion_that_can_not_be_held_is_told_of_once(capsys, is_by_rmtree, warnings):
    accelerator, step = trained()
    for number in (1, 2, 3):
        for folder in Path("out").glob("checkpoint-*"):
            shutil.rmtree(folder) if is_by_rmtree else subprocess.run(["rm", "-r", folder], check=True)
        accelerator.save_state(f"out/checkpoint-{number}")
        step()
    assert capsys.readouterr().err.count("would leave no checkpoint") == warnings


@pytest.mark.parametrize("has_begun", [False, True])
def test_after_a_kill_every_command_points_to_a_checkpoint_that_had_to_be_set_aside(has_begun):
    accelerator, step = trained()
    accelerator.save_state("out/checkpoint-1")
    step()
    failing(accelerator)
    while old := list(Path("out").glob("checkpoint-*")):
        shutil.rmtree(old[0])
    with pytest.raises(ZeroDivisionError):
        accelerator.save_state("out/checkpoint-2" if has_begun else "elsewhere/checkpoint-2")
    assert all("ckptfix undo out" in cli(command, "out").output for command in ("inspect", "repair", "latest"))
    with pytest.raises(ckptfix.ResumeError, match="ckptfix undo"):
        latest.pick(Path("out"), lossy=False)
    assert cli("undo", "out").exit_code == 0
    assert cli("latest", "out").stdout == "out/checkpoint-1\n"


def test_the_last_checkpoint_stays_until_a_temporary_save_has_its_name():
    accelerator, step = trained()
    accelerator.save_state("out/checkpoint-1")
    step()
    shutil.rmtree("out/checkpoint-1")
    accelerator.save_state("out/tmp")
    assert names() == ["checkpoint-1", "tmp"]
    Path("out/tmp").rename("out/checkpoint-2")
    step()
    assert names() == ["checkpoint-2"]


def test_accelerates_own_limit_is_held_too():
    accelerator, step = trained(
        project_config=ProjectConfiguration("out", automatic_checkpoint_naming=True, total_limit=1)
    )
    accelerator.save_state()
    accelerator.save_state()
    assert names("out/checkpoints") == ["checkpoint_1"]
    step()
    failing(accelerator)
    with pytest.raises(ZeroDivisionError):
        accelerator.save_state()
    assert names("out/checkpoints") == ["checkpoint_1"]


def test_a_folder_that_is_saved_again_under_its_name_is_set_aside_meanwhile():
    accelerator, step = trained()
    accelerator.save_state("out/last")
    shutil.rmtree("out/last")
    assert not Path("out/last").exists()
    accelerator.save_state("out/last")
    assert names() == ["last"]
    step()
    failing(accelerator)
    shutil.rmtree("out/last")
    with pytest.raises(ZeroDivisionError):
        accelerator.save_state("out/last")
    Path("out/last/optimizer.bin").write_bytes(b"PK")
    for path in ("out", "out/last"):
        assert Report("inspect", path).finding("save-unfinished")["needs"] == "ckptfix undo out"
    assert cli("undo", "out").exit_code == 0
    assert Report("inspect", "out/last")["verdict"] == "resumes"


def test_a_whole_save_is_not_unfinished_for_lacking_a_file_that_the_one_set_aside_had():
    accelerator, _ = trained()
    accelerator.save_state("out/last")
    Path("out/last/notes.json").write_text("{}")
    aside.put(Path("out/last"))
    accelerator.save_state("out/last")
    assert (Report("inspect", "out/last").exit_code, cli("undo", "out").exit_code) == (0, 2)


def test_a_script_that_deletes_until_the_folder_is_gone_does_not_wait_for_ever():
    accelerator, _ = trained()
    accelerator.save_state("out/checkpoint-1")
    for _ in range(2):
        shutil.rmtree("out/checkpoint-1")
    assert not Path("out/checkpoint-1").exists()
    accelerator.save_state("out/checkpoint-2")
    assert names() == ["checkpoint-2"]


@pytest.mark.parametrize("is_in_loop", [True, False])
def test_it_is_held_whatever_the_scripts_functions_are_called(is_in_loop):
    accelerator, step = trained()
    accelerator.save_state("out/checkpoint-1")

    def store():
        assert Path("out/checkpoint-1").exists()
        accelerator.save_state("out/checkpoint-2")

    def in_loop(actions):
        for _ in range(1):
            step()
            for action in actions:
                action()

    if is_in_loop:
        in_loop([lambda: shutil.rmtree("out/checkpoint-1"), store])
    else:
        after_loop(store)
    assert names() == ["checkpoint-2"]


def after_loop(function):
    shutil.rmtree("out/checkpoint-1")
    function()


def test_a_last_clean_up_is_not_held():
    accelerator, step = trained()
    accelerator.save_state("out/checkpoint-1")
    for _ in range(2):
        step()
    shutil.rmtree("out/checkpoint-1")
    assert names() == []


def test_without_room_for_two_it_is_deleted_at_once(monkeypatch, capsys):
    accelerator, _ = trained()
    accelerator.save_state("out/checkpoint-1")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    shutil.rmtree("out/checkpoint-1")
    assert (names(), "no room for a second checkpoint" in capsys.readouterr().err) == ([], True)
    accelerator.save_state("out/checkpoint-2")


def test_a_quota_that_has_room_for_one_checkpoint_does_not_fail_the_save(monkeypatch):
    def over_quota(*_, **__):
        if Path("out/checkpoint-1").exists():
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    accelerator, _ = trained()
    accelerator.save_state("out/checkpoint-1")
    accelerator.register_save_state_pre_hook(over_quota)
    monkeypatch.setattr(rotation.tempfile, "TemporaryFile", over_quota)
    shutil.rmtree("out/checkpoint-1")
    accelerator.save_state("out/checkpoint-2")
    assert names() == ["checkpoint-2"]
