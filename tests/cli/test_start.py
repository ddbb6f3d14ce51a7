"""What the program loads, which is most of the time that a small checkpoint takes, and what it shows meanwhile."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

ONLY_FOR_OTHERS = (
    "ckptfix.live ckptfix.commands.plan ckptfix.hub.client ckptfix.commands.apply_fixes"
    " ckptfix.commands.runs.survey rich yaml"
)
INSPECTS_WITH = (
    "advice completion examples exit_codes json_report lazy main options progress_bar dispatch screen text_report"
    " verify_report"
)


def run(before, *words, **options):
    program = f"import atexit, sys\n{before}\nfrom ckptfix.__main__ import start\nstart()"
    return subprocess.run([sys.executable, "-c", program, *words], cwd=ROOT, stdout=subprocess.PIPE, **options)


def test_inspect_loads_no_other_command(healthy):
    """A new command goes in `_ELSEWHERE` in cli/main.py, or imports its work inside its function."""
    done = run("atexit.register(lambda: print(*sys.modules))", "inspect", healthy, text=True, check=True)
    loaded = set(done.stdout.splitlines()[-1].split())
    assert loaded.isdisjoint(ONLY_FOR_OTHERS.split()), loaded.intersection(ONLY_FOR_OTHERS.split())
    assert {name.split(".")[2] for name in loaded if name.startswith("ckptfix.cli.")} == set(INSPECTS_WITH.split())


@pytest.mark.parametrize("verb", ["inspect", "repair"])
def test_click_numpy_pyyaml_and_rich_are_enough(broken, verb):
    allowed = {"ckptfix", "click", "numpy", "yaml", "rich"}
    before = f"""
class Absent:
    def find_spec(name, *_):
        if name.partition(".")[0] not in {allowed} | sys.stdlib_module_names and not name.startswith("_sysconfig"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent)"""
    done = run(before, verb, broken, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (int(verb == "inspect"), b"")


def test_long_work_has_a_bar_with_bytes_and_time_left_on_a_terminal_and_none_in_a_pipe(healthy, monkeypatch):
    pty = pytest.importorskip("pty")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    at_once = "from ckptfix.cli import progress_bar\nprogress_bar.DELAY = 0"
    screen, terminal = pty.openpty()
    shown = run(at_once, "inspect", healthy, stderr=terminal)
    drawn = os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert all(part in drawn for part in (b"Checking ", b" kB", b"-:--:--"))
    piped = run(at_once, "inspect", healthy, stderr=subprocess.PIPE)
    assert (piped.stderr, piped.stdout) == (b"", shown.stdout)
