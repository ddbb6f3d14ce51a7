"""No stop of a change loses a byte or leaves a mix that loads. `faults.py` has the checks; `-s` shows the counts."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.support import BASES, ROOT
from tests.trainer import Trainer
from tests.trainers.one_file import plain_script

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")


def stops(folder, *scenario, within=()):
    command = [*within, sys.executable, "-m", "tests.store.faults", folder, *scenario]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(*scenario[:2], done.stdout)
    return json.loads(done.stdout)


@pytest.mark.parametrize("verb", ["repair", "undo"])
def test_whatever_stops_it_inspect_tells_and_both_repair_and_undo_settle_it(small, verb):
    counts = stops(small, "in_place", verb)
    assert min(counts[how] for how in ("error", "lasting error", "ctrl-c", "death")) > 20
    assert counts["late error"] > 3


@pytest.mark.parametrize("gate", ["kept", "replaced", "added"])
def test_a_change_on_top_of_another_is_as_safe_whatever_becomes_of_the_gate(tmp_path, gate):
    assert stops(tmp_path / "checkpoint-1", "store", gate)["death"] > 50


def test_a_stopped_change_to_a_checkpoint_in_one_file_is_as_safe(tmp_path):
    plain_script.main(["--out", str(tmp_path / "out"), "--steps", "2"])
    assert stops(tmp_path / "out/ckpt_2.pt", "one_file")["death"] > 20


def test_a_stopped_clean_leaves_all_of_the_backups_or_none(small):
    assert stops(small, "clean")["death"] > 10


def test_a_stopped_copy_is_whole_or_marked_or_empty(small):
    assert stops(small, "output")["death"] > 20


def test_a_second_repair_at_any_instant_is_refused_or_harmless_even_without_locks(small):
    assert stops(small, "rival")["second repair"] > 40


def test_a_disk_that_fills_at_any_block_changes_nothing_and_a_full_one_can_still_undo(small, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size=512k none {shlex.quote(str(disk))} && exec "$@"'
    within = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run(["env", *within, "true"], capture_output=True).returncode:
        pytest.skip("needs to mount a small filesystem in a namespace of its own")
    assert stops(small, "full_disk", disk, within=within)["full disk"] > 5


def test_a_folder_without_its_gate_does_not_load(tmp_path):
    run = Trainer(BASES / "tiny-sd").train(1)
    folder = run.save(tmp_path / "checkpoint-1")
    (folder / "optimizer.bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"optimizer\.bin"):
        run.resume(folder)
