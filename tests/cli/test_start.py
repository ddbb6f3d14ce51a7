"""What the program loads, which is most of the time that a small checkpoint takes, and what it shows meanwhile."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT

ONLY_FOR_OTHERS = (
    "ckptfix.live ckptfix.commands.plan ckptfix.hub.client ckptfix.commands.apply_fixes"
    " ckptfix.commands.runs.survey rich yaml"
)
INSPECTS_WITH = (
    "advice after_trouble completion examples exit_codes json_report lazy main options progress_bar dispatch screen"
    " text_report verify_report"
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


def test_ctrl_c_during_the_imports_gives_no_traceback(healthy):
    before = """
class Interrupting:
    def find_spec(name, *_):
        if name == "click":
            raise KeyboardInterrupt
sys.meta_path.insert(0, Interrupting)"""
    done = run(before, "inspect", healthy, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (130, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(("redirection", "code", "lines"), [(">/dev/full", 2, 1), (">&-", 0, 0)])
def test_a_full_or_closed_stdout_gives_no_traceback(healthy, redirection, code, lines):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "ckptfix", "inspect", healthy]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (code, lines)


def test_a_read_only_folder_gets_a_command_with_output_that_works(broken, tmp_path):
    mount = 'mount --bind "$1" "$1" && mount -o remount,ro,bind "$1" && cd "$2" && shift 2 && exec "$@"'
    within = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", broken, tmp_path]
    if subprocess.run(["env", *within, "true"], capture_output=True).returncode:
        pytest.skip("needs to mount a folder in a namespace of its own")
    done = subprocess.run([*within, sys.executable, "-m", "ckptfix", "repair", broken], capture_output=True, text=True)
    advice = shlex.split(done.stderr.splitlines()[-1])
    assert (done.returncode, advice[:4]) == (2, ["Next:", "ckptfix", "repair", "--output"])
    assert subprocess.run([*within, sys.executable, "-m", *advice[1:]], capture_output=True).returncode == 0
