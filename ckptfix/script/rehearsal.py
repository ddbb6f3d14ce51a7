"""Run the training command up to its first step, and gather what each of its processes proved."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix.proof import Proof, Strength
from ckptfix.script import arming, sandbox
from ckptfix.target import Command, Precision, Resume
from ckptfix.targets.command import ASSIGNMENT

RESUME = "resume.pickle"
_RESUME_FLAG = "--resume_from_checkpoint"


@dataclass(frozen=True)
class Testimony:
    """What one process leaves in the work folder."""

    proof: Proof
    rank: int
    ranks: int
    weights: str | None  # A digest of the trained ones, after the step.


def can_run(command: Command) -> bool:
    return Path(command.words[command.script_at]).is_file()


def rehearse(resume: Resume, device: str | None, precision: Precision | None = None) -> Proof:
    """`precision` replaces the command's own."""
    command, folder = resume.target.command, resume.checkpoint.path.resolve()
    assert command
    with tempfile.TemporaryDirectory(prefix="ckptfix-") as temporary:
        work = Path(temporary).resolve()
        _mirror(folder, resume.checkpoint.listing, work / "out" / folder.name)
        protected = [str(path) for path in _protected(command, folder, work)]
        (work / arming.ORDERS).write_text(json.dumps({"protected": protected}), encoding="utf-8")
        (work / RESUME).write_bytes(pickle.dumps(resume))
        words, environment = _prepared(command, work, folder.name, device, precision)
        try:
            status, tail = _run(words, environment)
        except OSError as error:
            return Proof(Strength.SCRIPT, obstacle=f"{words[0]} can't be run: {error.strerror}")
        testimonies = [pickle.loads(path.read_bytes()) for path in work.glob("testimony-*.pickle")]
    return _joined(sorted(testimonies, key=lambda testimony: testimony.rank), status, tail)


def _mirror(source: Path, names: frozenset[str], destination: Path) -> None:
    """The script looks for the checkpoint in its output folder, and may rotate it away from there."""
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (destination / name).symlink_to(source / name)
        except OSError:
            shutil.copyfile(source / name, destination / name)


def _protected(command: Command, folder: Path, work: Path) -> list[Path]:
    """Not a folder that holds the caches or ckptfix's own work, as a home folder does."""
    outputs = [folder.parent, *(Path(value).resolve() for value in [command.flags.get("output_dir")] if value)]
    needed = (work, Path.home())
    return [folder, *(output for output in outputs if not any(path.is_relative_to(output) for path in needed))]


def _prepared(
    command: Command, work: Path, name: str, device: str | None, precision: Precision | None
) -> tuple[list[str], dict[str, str]]:
    launcher, flags = list(command.words[: command.script_at + 1]), list(command.words[command.script_at + 1 :])
    environment = dict(os.environ)
    while launcher[0] == "env" or ASSIGNMENT.fullmatch(launcher[0]):
        if match := ASSIGNMENT.fullmatch(launcher.pop(0)):
            environment[match[1]] = match[2]
    source = Path(command.words[command.script_at]).read_text(encoding="utf-8", errors="replace")
    values: dict[str, str | None] = {"--push_to_hub": None}
    if "output_dir" in command.flags or "--output_dir" in source:
        values["--output_dir"] = str(work / "out")
    if "resume_from_checkpoint" in command.flags or _RESUME_FLAG in source:
        values[_RESUME_FLAG] = str(work / "out" / name)
    if Path(command.flags.get("logging_dir") or "").is_absolute():
        values["--logging_dir"] = str(work / "logs")
    if precision and "mixed_precision" in command.flags:
        values["--mixed_precision"] = precision.value

    boot = str(Path(__file__).with_name("boot"))
    environment |= sandbox.NO_TRACKERS | {"CKPTFIX_WATCH": str(work), "PYTHONDONTWRITEBYTECODE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (boot, environment.get("PYTHONPATH"))))
    if device == "cpu":
        environment |= {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}
    elif device and ":" in device:
        visible = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
        index = int(device.partition(":")[2])
        environment["CUDA_VISIBLE_DEVICES"] = visible[index] if any(visible) and index < len(visible) else str(index)
    return [*launcher, *_with_flags(flags, values)], environment


def _with_flags(words: Sequence[str], values: Mapping[str, str | None]) -> list[str]:
    """A flag whose value is None is taken out. Each keeps the spelling that it was given in."""
    kept, spellings, is_dropping = [], {}, False
    for word in words:
        if word.startswith("--"):
            typed = word.partition("=")[0]
            spellings[flag := f"--{typed[2:].replace('-', '_')}"] = typed
            is_dropping = flag in values
        if not is_dropping:
            kept.append(word)
    return kept + [f"{spellings.get(flag, flag)}={value}" for flag, value in values.items() if value is not None]


def _run(words: Sequence[str], environment: Mapping[str, str]) -> tuple[int, list[str]]:
    """Its output is shown on a terminal, where loading a large model would otherwise look like a hang."""
    tail: deque[str] = deque(maxlen=2)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, env=environment, start_new_session=True, **pipes) as process:  # type: ignore[call-overload]
        try:
            for data in process.stdout:
                line = data.decode(errors="replace")
                tail.extend(line.strip().splitlines()[-1:])  # A progress bar's last state.
                if sys.stderr.isatty():
                    sys.stderr.write(line)
            return process.wait(), list(tail)
        finally:
            with suppress(OSError):  # Its data loaders' workers too.
                os.killpg(process.pid, signal.SIGKILL) if sys.platform != "win32" else process.kill()


def _joined(testimonies: Sequence[Testimony], status: int, tail: Sequence[str]) -> Proof:
    if not testimonies or len(testimonies) < testimonies[0].ranks:
        how = "was killed, as when memory runs out" if status in (-9, 137) else f"ended with status {status}"
        obstacle = f"the command {how} before its first step: {' | '.join(tail)[-400:] or 'it printed nothing'}"
    else:
        obstacle = next((testimony.proof.obstacle for testimony in testimonies if testimony.proof.obstacle), "")
    if not testimonies:
        return Proof(Strength.SCRIPT, obstacle=obstacle)
    proof = replace(testimonies[0].proof, obstacle=obstacle or None)
    for other in testimonies[1:]:
        known = {finding.code for finding in proof.findings}
        proof.findings += [
            replace(finding, message=f"on rank {other.rank}, {finding.message}")
            for finding in other.proof.findings
            if finding.code not in known
        ]
        proof.not_proved += [text for text in other.proof.not_proved if text not in proof.not_proved]
        proof.peak_memory = max(proof.peak_memory or 0, other.proof.peak_memory or 0)
    if len(testimonies) > 1 and not obstacle and all(testimony.weights for testimony in testimonies):
        if len({testimony.weights for testimony in testimonies}) == 1:
            proof.proved.append(f"all {len(testimonies)} processes hold the same weights after the step")
        else:
            message = (
                "the processes hold different weights after the step: they loaded others, or don't share gradients"
            )
            proof.fail("ranks-differ", message, needs="load on every rank, and change no dtype after `prepare`")
    return proof
