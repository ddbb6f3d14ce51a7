"""A head start changes no outcome. Each test is a process of its own, since only one without threads may fork."""

import json
import subprocess
import sys

import pytest

from ckptfix.formats import detect
from tests.support import ROOT, Report, contents

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and memfd")

# The parent lets the child finish, does `meanwhile`, and tells which files it had to read itself.
PROGRAM = """
import atexit, os, signal, sys, time
from pathlib import Path
from ckptfix import bulk
from ckptfix.formats import detect, head_start

head_start.SMALLEST, head_start._LONGEST, bulk.cores = 0, 600, lambda: 2
begin, read, own = head_start.begin, detect.read, []
detect.read = lambda path: own.append(path.name) or read(path)
atexit.register(lambda: print(*own, file=sys.stderr))
{before}

def begin_and_wait(words):
    begin(words)
    ((path, child),) = head_start._children.items()
    if {waits}:
        try:
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        except ChildProcessError:
            pass
    {meanwhile}

head_start.begin = begin_and_wait
from ckptfix.__main__ import start
start()
"""
FLIP = "data = bytearray(path.read_bytes()); data[{}] ^= 1; path.write_bytes(data)"


def run(verb, folder, before="", meanwhile="", waits=True):
    """The report, and whether the child's reading of the optimizer was used."""
    program = PROGRAM.format(before=before, meanwhile=meanwhile, waits=waits)
    command = [sys.executable, "-c", program, verb, "--json", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert "scheduler.bin" in done.stderr.split(), done.stderr
    return (json.loads(done.stdout), done.returncode), "optimizer.bin" not in done.stderr.split()


def usual(folder):
    report = Report("inspect", folder)
    return dict(report), report.exit_code


def byte_of_a_tensor(folder, index):
    return detect.read(folder / "optimizer.bin").storages[index].source.offset


@pytest.mark.parametrize("before", ["", "signal.signal(signal.SIGCHLD, signal.SIG_IGN)"], ids=["usual", "unreaped"])
@pytest.mark.parametrize("sample", ["healthy", "broken"])
def test_the_report_is_the_same(request, sample, before):
    folder = request.getfixturevalue(sample)
    assert run("inspect", folder, before) == (usual(folder), True)


def test_the_repair_is_the_same(copy_of, tmp_path):
    folder = copy_of("dblora-0.24.0-te-long")
    Report("repair", folder, "--output", tmp_path / folder.name)
    (report, code), _ = run("repair", folder)
    assert (code, "optimizer.bin" in report["written"]) == (0, True)
    assert contents(folder).items() >= contents(tmp_path / folder.name).items()


@pytest.mark.parametrize("index", [0, 50, -1])
def test_a_crc_that_fails_is_found_wherever_the_child_stops(healthy, index):
    data = bytearray((healthy / "optimizer.bin").read_bytes())
    data[byte_of_a_tensor(healthy, index)] ^= 1
    (healthy / "optimizer.bin").write_bytes(data)
    assert "file-damaged" in Report("inspect", healthy).codes
    assert run("inspect", healthy) == (usual(healthy), True)


def test_what_the_child_found_is_dropped_if_the_file_has_changed_since(healthy):
    result = run("inspect", healthy, meanwhile=FLIP.format(byte_of_a_tensor(healthy, 1)))
    assert "file-damaged" in Report("inspect", healthy).codes
    assert result == (usual(healthy), False)


@pytest.mark.parametrize("length", [0, 1, 1000])
def test_a_child_that_is_killed_while_it_writes_is_done_without(healthy, length):
    assert run("inspect", healthy, meanwhile=f"child.notes.truncate({length})") == (usual(healthy), False)


def test_a_child_that_hangs_is_not_waited_for_and_does_not_outlive_its_parent(healthy):
    """It shares the pipes, so the test would wait for it too."""
    hangs = "head_start._work = lambda *_: time.sleep(600)"
    assert run("inspect", healthy, hangs, waits=False) == (usual(healthy), False)


def test_damage_that_stops_the_child_is_reported_by_the_parent(healthy):
    (healthy / "optimizer.bin").write_bytes((healthy / "optimizer.bin").read_bytes()[:-9999])
    assert run("inspect", healthy) == (usual(healthy), False)
