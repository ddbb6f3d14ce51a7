"""Run train.py and ckptfix without paying again for the import of the training libraries.

train.py alone, `inspect` and `repair` run in the calling process. The hook and `verify` patch libraries for good, so
they run in a fork. Where they would start a new Python for a script, another fork does what that Python would do.
"""

import atexit
import gc
import importlib
import io
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

from accelerate.state import AcceleratorState, GradientState

from ckptfix.cli.main import main as ckptfix_main
from ckptfix.store import activity

SCRIPT = str(Path(__file__).with_name("train.py"))
# Set this variable to start a real Python for each run of train.py. It is slow, and confirms a failure.
COLD = "GENERATED_RUNS_COLD"
_TIMEOUT_SECONDS = 1800
_CRASHED = 70


@dataclass(frozen=True)
class Output:
    status: int
    stdout: str
    stderr: str

    @property
    def has_crashed(self):
        """Whether it ended with an uncaught exception or a signal."""
        return self.status == _CRASHED or self.status < 0

    @property
    def last_words(self):
        """Return the line that best says why it stopped."""
        if self.status < 0:
            return f"killed by {signal.Signals(-self.status).name}"
        lines = self.stderr.strip().splitlines() or [f"exit code {self.status}"]
        errors = [line for line in lines if line.startswith("ckptfix:") or "Error" in line.partition(":")[0]]
        return (errors or lines)[-1].strip()[:300]

    @property
    def report(self):
        """Return what ckptfix printed for --json."""
        start = self.stdout.find('{\n  "schema"')
        return json.JSONDecoder().raw_decode(self.stdout, start)[0] if start >= 0 else {}


def _exit_code(function):
    """Call a function as Python would run a program."""
    try:
        function()
    except SystemExit as end:
        if isinstance(end.code, str):
            print(end.code, file=sys.stderr)
            return 1
        return end.code or 0
    except Exception:
        sys.excepthook(*sys.exc_info())
        return _CRASHED
    return 0


def _end_process_with(function):
    """Run a function as the rest of a forked process's life."""
    status = _CRASHED
    try:
        atexit._clear()
        signal.alarm(_TIMEOUT_SECONDS)
        status = _exit_code(function)
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def in_this_process(function):
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        status = _exit_code(function)
    return Output(status, stdout.getvalue(), stderr.getvalue())


def in_a_fork(function):
    sys.stdout.flush()
    sys.stderr.flush()
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        child = os.fork()
        if child == 0:
            os.dup2(stdout.fileno(), 1)
            os.dup2(stderr.fileno(), 2)
            _end_process_with(function)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        stdout.seek(0)
        stderr.seek(0)
        return Output(status, stdout.read(), stderr.read())


def train(command):
    """Run a training command without ckptfix."""
    if COLD in os.environ:
        process = subprocess.run(command, capture_output=True, text=True)
        return Output(process.returncode, process.stdout, process.stderr)
    # A fused optimizer doesn't check its state's shapes, so with damaged state it may corrupt its process's memory.
    execute = in_a_fork if "adamw_fused" in command else in_this_process
    with mock.patch.object(sys, "argv", command[1:]), mock.patch.dict(os.environ):
        output = execute(partial(runpy.run_path, SCRIPT, run_name="__main__"))
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return output


def _become_python(command, environment):
    """Do what a new Python does: take the environment, run the first sitecustomize on its path, and run the script."""

    def start():
        variables = dict(environment)
        os.environ.clear()
        os.environ.update(variables)
        sys.argv, sys.orig_argv = list(command[1:]), list(command)
        folders = [folder for folder in variables.get("PYTHONPATH", "").split(os.pathsep) if folder]
        customizations = [Path(folder, "sitecustomize.py") for folder in folders]
        sys.path.insert(0, str(Path(command[1]).absolute().parent))
        if first := next(filter(Path.exists, customizations), None):
            runpy.run_path(str(first), run_name="sitecustomize")
        runpy.run_path(command[1], run_name="__main__")

    _end_process_with(start)


def _fork_in_place_of_new_pythons():
    """Any other program, or any other way to start a script, still gets a real process."""
    real_exec, real_init = os.execvpe, subprocess.Popen.__init__

    def is_training(command):
        return len(command) > 1 and command[0] == sys.executable and command[1].endswith(".py")

    def execvpe(file, command, environment):
        if is_training(command):
            _become_python(command, environment)
        real_exec(file, command, environment)

    def init(self, args, *more, **options):
        def instead_of_exec():
            os.closerange(3, 1024)  # Popen returns once its own pipe to the child is closed, as exec would close it.
            _become_python(args, options.get("env") or os.environ)

        if is_training(args):
            options["preexec_fn"] = instead_of_exec
        real_init(self, args, *more, **options)

    os.execvpe, subprocess.Popen.__init__ = execvpe, init


def ckptfix(*words):
    """Run a ckptfix command line."""
    call = partial(ckptfix_main, [str(word) for word in words], prog_name="ckptfix")
    if words[0] not in ("run", "verify"):
        return in_this_process(call)

    def call_with_forks():
        if COLD not in os.environ:
            _fork_in_place_of_new_pythons()
        call()

    return in_a_fork(call_with_forks)


def import_for_forks():
    for module in ("accelerate", "torch._dynamo", "ckptfix.live.verify.interception", "ckptfix.live.guard.patches"):
        importlib.import_module(module)
    importlib.import_module("diffusers.models.unets")  # This imports peft and transformers too.
    activity._WATCH = 0.05  # As in conftest.py.
    gc.freeze()


def ckptfix_in(folder, variables, *words):
    """Run a ckptfix command line for another process, in its folder and with its environment."""
    os.chdir(folder)
    with mock.patch.dict(os.environ, variables, clear=True):
        return ckptfix(*words)
