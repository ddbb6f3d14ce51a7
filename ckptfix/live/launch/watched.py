"""Start the training command with ckptfix's watcher in it, and make sure that it ends."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ckptfix.core.proof import UnverifiableError
from ckptfix.core.target import Command, Precision
from ckptfix.live.launch import arming, environment, sandbox
from ckptfix.targets.command import script_path
from ckptfix.targets.scripts import naming_slips, trainer_arguments

_RESUME_FLAG = "--resume_from_checkpoint"
_START_TIMEOUT = 20  # The watcher must start within this many seconds. Without it, the script would train on and write.
_SIGNALLED = re.compile(r"failed \(exitcode: -(\d+)\) local_rank: (\d+)")  # torchrun and accelerate log this.
_UNWATCHED = "the command doesn't let its Python read PYTHONPATH and sitecustomize, so it can't be watched"


def prepared(
    command: Command, work: Path, name: str | None, precision: Precision | None
) -> tuple[list[str], dict[str, str]]:
    """Return the words and environment that run the command watched, with its folders moved into `work`.

    `name` is the name of the checkpoint's folder, or None to leave the folders as they are. If `precision` is given, it
    replaces the command's.
    """
    launcher, flags = list(command.words[: command.script_at + 1]), list(command.words[command.script_at + 1 :])
    if environment.ignores_sitecustomize(launcher):
        raise UnverifiableError(_UNWATCHED)
    source = script_path(command).read_text(encoding="utf-8", errors="replace")
    values: dict[str, str | None] = {"--push_to_hub": None}
    if name and ("output_dir" in command.flags or "--output_dir" in source):
        values["--output_dir"] = str(work / "out")
    if name and ("resume_from_checkpoint" in command.flags or _RESUME_FLAG in source):
        # A slash that is known to fail is reported without a run. Any other is kept, since the script may need it.
        has_slash = (command.flags.get("resume_from_checkpoint") or "").endswith("/")
        keeps_slash = has_slash and not naming_slips.cannot_take_trailing_slash(command)
        values[_RESUME_FLAG] = str(work / "out" / name) + ("/" if keeps_slash else "")
    if Path(command.flags.get("logging_dir") or "").is_absolute():
        values["--logging_dir"] = str(work / "logs")
    if precision and "mixed_precision" in command.flags:
        values["--mixed_precision"] = precision.value
    if trainer_arguments.file_of(command):  # Such a script takes the file as its only argument.
        values = {}

    orders = sandbox.NO_TRACKERS | {"CKPTFIX_WATCH": str(work), "PYTHONDONTWRITEBYTECODE": "1"}
    launcher, variables = environment.of(launcher, orders)
    return [*launcher, *_with_flags(flags, values)], variables


def for_device(device: str | None, command: Command, variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep the command to this device. `cuda:N` counts within CUDA_VISIBLE_DEVICES."""
    kind, _, number = (device or "").partition(":")
    if kind == "cpu":
        return {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}
    if not number:
        return {}
    if (processes := command.launch.processes or 1) > 1:
        raise UnverifiableError(
            f"{device} is one GPU, and the command starts {processes} processes; give --device cuda"
        )
    if kind != "cuda":
        return {"ACCELERATE_TORCH_DEVICE": f"{kind}:{number}"}
    if (listed := variables.get("CUDA_VISIBLE_DEVICES")) is None:
        return {"CUDA_VISIBLE_DEVICES": str(int(number))}
    visible = [word.strip() for word in listed.split(",") if word.strip()]
    if int(number) >= len(visible):
        raise UnverifiableError(f"there is no {device} among CUDA_VISIBLE_DEVICES={listed}")
    return {"CUDA_VISIBLE_DEVICES": visible[int(number)]}


def _with_flags(words: Sequence[str], values: Mapping[str, str | None]) -> list[str]:
    """Return the words with these flags set, or taken out if the value is None. A flag keeps its given spelling."""
    kept, spellings, awaits_value = [], {}, False
    for word in words:
        typed, equals, _ = word.partition("=")
        flag = f"--{typed[2:].replace('-', '_')}" if word.startswith("--") else ""
        if flag in values:
            spellings[flag] = typed
        elif word.startswith("-") or not awaits_value:
            kept.append(word)
        awaits_value = flag in values and not equals
    return kept + [f"{spellings.get(flag, flag)}={value}" for flag, value in values.items() if value is not None]


@dataclass(frozen=True)
class Ending:
    """The way in which the command ended."""

    status: int
    last_lines: tuple[str, ...]
    first_signal: tuple[int, int] | None  # This is the local rank that a signal ended first, and that signal.


def run(words: Sequence[str], variables: Mapping[str, str], work: Path, redact: Callable[[str], str]) -> Ending:
    """Run the command to its end, kill whatever it leaves running, and return how it ended.

    Its output is shown if stderr is a terminal, where a long load would otherwise look like a hang.
    """
    tail: deque[str] = deque(maxlen=2)
    first_signal = None
    try:
        process = subprocess.Popen(
            words,
            env=variables,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise UnverifiableError(f"{words[0]} can't be run: {error.strerror}") from error

    def kill() -> None:
        with suppress(psutil.Error):  # torchrun gives each rank a session of its own.
            for child in psutil.Process(process.pid).children(recursive=True) if process.returncode is None else ():
                with suppress(psutil.Error):
                    child.kill()
        with suppress(OSError):  # This kills its data loaders' workers too.
            os.killpg(process.pid, signal.SIGKILL) if sys.platform != "win32" else process.kill()

    watchdog = threading.Timer(_START_TIMEOUT, lambda: None if (work / arming.ARMED).exists() else kill())
    with process, _exiting_on_signals():
        watchdog.start()
        try:
            for data in process.stdout or ():
                line = redact(data.decode(errors="replace"))
                tail.extend(line.strip().splitlines()[-1:])  # Keep only a progress bar's last state.
                if first_signal is None and (match := _SIGNALLED.search(line)):
                    first_signal = int(match[2]), int(match[1])
                if sys.stderr.isatty():
                    sys.stderr.write(line)
            status = process.wait()
        finally:
            watchdog.cancel()
            kill()
    if not (work / arming.ARMED).exists() and status <= 0:
        raise UnverifiableError(_UNWATCHED)
    return Ending(status, tuple(tail), first_signal)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Within the block, turn SIGTERM and SIGHUP into `SystemExit`, so that the caller can kill the command.

    The command has a session of its own, so it would outlive a ckptfix that just died.
    """
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if is_main and hasattr(signal, name)]
    previous = {number: signal.signal(number, lambda received, _: sys.exit(128 + received)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
