import json
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest

from ckptfix.commands import plan
from ckptfix.store import disk, record
from tests.support import ROOT, WEIGHTS, Report, cli, contents, editing_json

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links, modes and locks")


def journal_of(folder):
    return folder / ".ckptfix/0001/journal.json"


def interrupt(folder):
    """The state in which a kill leaves a repair just before its last move."""
    Report("repair", folder)
    journal_of(folder).write_text(journal_of(folder).read_text().replace('"done"', '"moving"'))
    (folder / "optimizer.bin").rename(folder / ".ckptfix/0001/new/optimizer.bin")


def test_a_dry_run_names_the_files_and_changes_nothing(broken, tmp_path):
    before = contents(tmp_path)
    planned = Report("repair", broken, "--dry-run")
    assert Report("repair", broken, "--dry-run", "--output", tmp_path / "new").exit_code == 0
    assert contents(tmp_path) == before
    done = Report("repair", broken)
    assert (planned["written"], planned["removed"]) == (done["written"], ["pytorch_lora_weights.bin"])
    repaired = contents(broken)
    assert Report("undo", broken, "--dry-run")["removed"] == [WEIGHTS]
    assert Report("clean", broken, "--dry-run")["bytes"] > 100_000
    assert contents(broken) == repaired


def test_output_gives_the_same_result_and_leaves_the_source_alone(broken, tmp_path):
    (broken / "notes.txt").write_text("mine")
    before = contents(broken)
    assert Report("repair", broken, "--output", tmp_path / "new/checkpoint-2").exit_code == 0
    assert contents(broken) == before
    Report("repair", broken)
    assert contents(tmp_path / "new/checkpoint-2") == contents(broken, backups=False)
    Report("undo", broken, "--output", tmp_path / "old")
    assert contents(tmp_path / "old") == before


def test_an_output_name_that_no_trainer_accepts_gets_a_warning(broken, tmp_path):
    assert "checkpoint-2" in Report("repair", broken, "--output", tmp_path / "fixed").finding("folder-name")["needs"]


def test_output_never_overwrites(broken, healthy):
    before = contents(broken), contents(healthy)
    for output in (healthy, broken, broken / "inside"):
        assert Report("repair", broken, "--output", output).exit_code == 2
    assert (contents(broken), contents(healthy)) == before


def test_undo_takes_back_several_repairs(broken):
    before = contents(broken)
    Report("repair", broken)
    Report("repair", broken, "--mixed-precision", "fp16")
    assert Report("undo", broken)["repairs"] == 2
    assert contents(broken) == before
    assert Report("undo", broken)["repairs"] == 0


@pytest.mark.parametrize(
    "name", [WEIGHTS, "optimizer.bin", "pytorch_lora_weights.bin", ".ckptfix/0001/old/optimizer.bin"]
)
def test_undo_refuses_when_a_file_has_changed_since(broken, name):
    Report("repair", broken)
    Report("repair", broken, "--mixed-precision", "fp16")
    (broken / name).write_bytes(b"written later")
    before = contents(broken)
    report = Report("undo", broken)
    assert report.exit_code == 2
    assert f"{name} has changed" in report["error"]
    assert contents(broken) == before


def test_clean_keeps_the_repair_and_drops_the_backups(broken):
    Report("repair", broken)
    repaired = contents(broken, backups=False)
    assert "backups-uploaded" in Report("inspect", broken, "--", "python", "t.py", "--push_to_hub").codes
    assert Report("clean", broken).exit_code == 0
    assert contents(broken) == repaired
    assert "backups-uploaded" not in Report("inspect", broken, "--", "python", "t.py", "--push_to_hub").codes


def test_an_interrupted_repair_is_reported_and_not_taken_for_a_missing_optimizer(broken, tmp_path):
    Report("repair", broken, "--output", tmp_path / "checkpoint-2")
    interrupt(broken)
    for verb in ("inspect", "verify"):
        report = Report(verb, broken)
        assert (report.exit_code, report.codes) == (1, {"interrupted"})
    assert Report("clean", broken).exit_code == 2
    assert Report("repair", broken).exit_code == 0
    assert contents(broken, backups=False) == contents(tmp_path / "checkpoint-2")


def test_an_unfinished_copy_is_not_repaired_into_a_warm_start(healthy):
    (healthy / "optimizer.bin").unlink()
    (healthy / ".ckptfix").mkdir()
    (healthy / ".ckptfix/incomplete-copy").touch()
    report = Report("repair", healthy)
    assert (report.exit_code, report.codes) == (1, {"interrupted"})


@pytest.mark.parametrize("state", ["done", "killed"])
def test_what_an_earlier_ckptfix_left_is_undone_even_under_a_later_change(tmp_path, state):
    folder = shutil.copytree(ROOT / "samples/journal-1" / state, tmp_path / "checkpoint-2")
    assert json.loads(journal_of(folder).read_text())["version"] == 1
    assert ("interrupted" in Report("inspect", folder).codes) == (state == "killed")
    if state == "done":
        assert Report("repair", folder, "--mixed-precision", "fp16")["written"] == ["scaler.pt"]
    assert Report("undo", folder).exit_code == 0
    assert contents(folder) == json.loads((ROOT / "samples/journal-1/original.json").read_text())


def test_undo_and_clean_leave_the_hooks_record_alone(broken):
    (broken / record.FILE).parent.mkdir(parents=True)
    (broken / record.FILE).write_text("{}")
    for verb in ("repair", "undo", "repair", "clean"):
        assert Report(verb, broken).exit_code == 0
        assert (broken / record.FILE).read_text() == "{}"
    assert [path.name for path in (broken / disk.HOME).iterdir()] == ["record-v2"]


def test_undo_notices_one_changed_bit_under_the_same_size_and_time(broken):
    Report("repair", broken)
    data, before = bytearray((broken / WEIGHTS).read_bytes()), (broken / WEIGHTS).stat()
    data[-99] ^= 1
    (broken / WEIGHTS).write_bytes(data)
    os.utime(broken / WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "has changed" in Report("undo", broken)["error"]


def test_a_journal_of_format_1_is_undone(tmp_path):
    """Written out by hand, so that a change of format can't go unnoticed."""
    (tmp_path / ".ckptfix/0001/old").mkdir(parents=True)
    (tmp_path / ".ckptfix/0001/old/optimizer.bin").write_bytes(b"a")
    (tmp_path / "optimizer.bin").write_bytes(b"b")
    journal_of(tmp_path).write_text("""{
        "version": 1, "written_by": "ckptfix 0.1.0", "state": "done", "gate": "optimizer.bin", "reasons": ["x"],
        "files": [{"name": "optimizer.bin",
            "before": "sha256:ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb",
            "after": "sha256:3e23e8160039594a33894f6564e1b1348bbd7a0088d42c4acb73eeaed59c009d"}]}""")
    assert Report("undo", tmp_path).exit_code == 0
    assert (tmp_path / "optimizer.bin").read_bytes() == b"a"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "upgrade ckptfix"),
        ({"files": None}, "damaged"),
        ({"gate": "../outside"}, "not a file in the checkpoint"),
        ({"files": [{"name": "/outside", "before": None, "after": "x"}]}, "not a file in the checkpoint"),
    ],
)
def test_a_journal_that_cannot_be_trusted_moves_nothing(broken, change, cause):
    Report("repair", broken)
    journal_of(broken).write_text(json.dumps(json.loads(journal_of(broken).read_text()) | change))
    before = contents(broken)
    assert cause in Report("undo", broken)["error"]
    assert contents(broken) == before


def test_backups_whose_journal_is_gone_are_not_cleared_away(broken):
    Report("repair", broken)
    journal_of(broken).unlink()
    before = contents(broken)
    assert [Report(verb, broken).exit_code for verb in ("repair", "undo")] == [2, 2]
    assert contents(broken) == before


def test_a_full_disk_is_found_before_starting(broken, monkeypatch):
    before, usage = contents(broken), shutil.disk_usage(broken)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    assert "1.0 kB free" in Report("repair", broken)["error"]
    assert contents(broken) == before


def test_a_folder_that_is_still_being_written_is_left_alone(broken, monkeypatch):
    planner = plan.changes_for

    def while_the_trainer_saves(*args):
        shutil.copy(broken / "scheduler.bin", broken / "sampler.bin")
        return planner(*args)

    before = contents(broken)
    monkeypatch.setattr(plan, "changes_for", while_the_trainer_saves)
    assert "still writing" in Report("repair", broken)["error"]
    assert contents(broken).keys() - before.keys() == {"sampler.bin"}


@pytest.mark.usefixtures("for_newer_libraries")
def test_a_result_that_would_not_resume_never_goes_in(broken, monkeypatch):
    planner, before = plan.changes_for, contents(broken)
    monkeypatch.setattr(plan, "changes_for", lambda resume, fixes: planner(resume, fixes[:1]))
    assert "would not resume" in Report("repair", broken)["error"]
    assert contents(broken) == before


@posix
def test_two_repairs_at_once_are_refused(broken):
    with disk.locked(broken):
        assert "another ckptfix" in cli("repair", broken).stderr


@posix
def test_modes_are_kept(broken):
    for path in broken.iterdir():
        path.chmod(0o640)
    Report("repair", broken)
    assert {stat.S_IMODE(path.stat().st_mode) for path in broken.iterdir() if path.is_file()} == {0o640}


@posix
def test_linked_files_are_never_written_through_and_come_back_as_links(broken):
    blobs = broken.rename(broken.with_name("blobs"))
    broken.mkdir()
    for blob in blobs.iterdir():
        (broken / blob.name).symlink_to(Path("../blobs", blob.name))
    before = contents(blobs)
    assert [Report(verb, broken).exit_code for verb in ("repair", "inspect", "undo")] == [0, 0, 0]
    assert contents(blobs) == contents(broken) == before
    assert all(path.is_symlink() for path in broken.iterdir())


@posix
def test_backups_never_go_through_a_link(broken, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (broken / ".ckptfix").symlink_to(tmp_path / "elsewhere")
    assert Report("repair", broken).exit_code == 2
    assert contents(tmp_path / "elsewhere") == {}


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b"x"), Path.unlink])
def test_backups_that_are_the_only_sound_copy_are_pointed_to_and_kept(broken, harm):
    original = contents(broken)
    Report("repair", broken)
    harm(broken / WEIGHTS)
    assert "ckptfix undo" in cli("inspect", broken).output.splitlines()[-1]
    assert "only sound copy" in Report("clean", broken)["error"]
    (broken / WEIGHTS).unlink(missing_ok=True)
    assert (Report("undo", broken).exit_code, contents(broken)) == (0, original)


def test_a_lone_file_that_a_kill_left_in_the_backups_comes_back(tmp_path, healthy):
    lone = (healthy / WEIGHTS).rename(tmp_path / WEIGHTS)
    original = lone.read_bytes()
    Report("rename-keys", lone, "--to", "peft")
    lone.unlink()
    with editing_json(tmp_path / ".ckptfix/0001/journal.json") as saved:
        saved["state"] = "moving"
    assert Report("inspect", lone).codes == {"interrupted"}
    assert (Report("undo", lone).exit_code, lone.read_bytes()) == (0, original)
