"""The folder that one step works in, and the processes that it starts."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[2]
TRAIN = (sys.executable, str(Path(__file__).with_name("train.py")))
CKPTFIX = (sys.executable, "-m", "ckptfix")


class FailedError(Exception):
    """A step did not go as it must."""


class SkippedError(Exception):
    """A step can't be run on this machine."""


@dataclass
class Bench:
    device: str
    folder: Path
    deadline: float
    peak_memory: int = 0

    def run(self, *words: str, exit_code: int | None = 0) -> subprocess.CompletedProcess[str]:
        """Run a process until it ends or the check's time is up. It must end with this exit code, if one is given."""
        if time.monotonic() >= self.deadline:
            raise SkippedError("no time was left")
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
        environment |= {"CUDA_VISIBLE_DEVICES": ""} if self.device == "cpu" else {}
        pipe = subprocess.PIPE
        with subprocess.Popen(words, cwd=self.folder, env=environment, stdout=pipe, stderr=pipe, text=True) as process:
            try:
                output, errors = process.communicate(timeout=self.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                _kill(psutil.Process(process.pid))
                raise FailedError("it had not ended when the time was up") from None
        if exit_code not in (None, process.returncode):
            print(*words, "\n", output, errors, file=sys.stderr)
            raise FailedError(f"exit code {process.returncode}, not {exit_code}: {last_line(output + errors)}")
        return subprocess.CompletedProcess(words, process.returncode, output, errors)

    def train(self, *flags: str, under: tuple[str, ...] = ()) -> dict[str, Any]:
        """Return the losses and the adapter's final size, as the script prints them."""
        ending: dict[str, Any] = json.loads(last_line(self.run(*under, *TRAIN, *flags).stdout))
        self.peak_memory = max(self.peak_memory, ending["peak_memory"])
        return ending

    def verify(self, folder: str, *words: str) -> dict[str, Any]:
        ended = self.run(*CKPTFIX, "verify", folder, "--json", "--device", self.device, *words, exit_code=None)
        report: dict[str, Any] = json.loads(ended.stdout)
        self.peak_memory = max(self.peak_memory, report["peak_memory"] or 0)
        if report["verdict"] != "proved":
            print(ended.stdout, file=sys.stderr)
            errors = [finding["message"] for finding in report["findings"] if finding["severity"] == "error"]
            raise FailedError(f"verify says {report['verdict']}: {report['obstacle'] or '; '.join(errors)}")
        if not report["device"].startswith(self.device):
            raise FailedError(f"verify ran on {report['device']}")
        return report


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _kill(parent: psutil.Process) -> None:
    for process in [*parent.children(recursive=True), parent]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
